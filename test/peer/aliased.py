"""The pytest plugin of `run.py`. It allows for what tensordict keeps private.

tensordict's test files import private names. Each is given as a class that fails any test that
calls it, so that the other tests of the file can run. The two that the fixtures need are given: a
check of private state does nothing, and a view is `at`. And as typedtd words its own errors, a test
that expects an error checks only its class.
"""

import importlib.util
import sys
import types

import pytest
import pyvers

from typedtd.interop import alias_tensordict

alias_tensordict()
import tensordict.utils  # noqa: E402

tensordict.utils._check_recursive_properties = lambda record: None
tensordict.TensorDictBase._get_sub_tensordict = lambda record, index: record.at[index]


def absent(name):
    def refuse(*args, **kwargs):
        raise NotImplementedError(f"{name} is private to tensordict")

    return type(name, (), {"__new__": refuse})


class Lenient(types.ModuleType):
    """A module of the alias, or a private one of tensordict's, from which anything imports."""

    def __init__(self, name):
        super().__init__(name)
        self.__path__, self.__version__ = [], tensordict.__version__

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        try:
            return getattr(ALIASES.get(self.__name__, tensordict), name)
        except AttributeError:
            return getattr(pyvers, name, None) or absent(name)  # tensordict passes on its names

    def __setattr__(self, name, value):
        if not isinstance(value, Lenient):  # `tensorclass` is both a module and a function
            super().__setattr__(name, value)


class Importer:
    def find_spec(self, name, path=None, target=None):
        is_ours = name.partition(".")[0] == "tensordict"
        return importlib.util.spec_from_loader(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return Lenient(spec.name)

    def exec_module(self, module):
        pass


ALIASES = {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] == "tensordict"}
sys.meta_path.insert(0, Importer())

raises = pytest.raises
pytest.raises = lambda *args, match=None, **kwargs: raises(*args, **kwargs)
