"""Serving typedtd under tensordict's name, to libraries that import that."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Literal

from .._schema import UNSET

VERSION = "0.15.0"
"""The release of tensordict whose names typedtd has."""

# tensordict's submodules import one another's names freely, and clients rely on that. So each
# alias offers every name.
_HOMES = ("typedtd", "typedtd.utils", "typedtd.nn")
_SUBMODULES = """
    base functional memmap persistent store tabular tensorclass tensordict testing typedtensordict
    utils nn nn.common nn.cudagraphs nn.ensemble nn.functional_modules nn.params nn.probabilistic
    nn.sequence nn.tensorclass_module nn.utils nn.distributions nn.distributions.composite
    nn.distributions.continuous nn.distributions.discrete nn.distributions.truncated_normal
""".split()  # noqa: SIM905


class _Alias(ModuleType):
    def __init__(self, name: str) -> None:
        super().__init__(name, "typedtd, under tensordict's name.")
        self.__spec__ = ModuleSpec(name, None, is_package=True)
        self.__path__, self.__package__ = [], name
        self.__version__ = VERSION
        self.NO_DEFAULT, self.STORE_BACKENDS = UNSET, Literal["redis", "dragonfly"]

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return sorted({name for home in _homes() for name in home.__all__})
        for home in () if name.startswith("_") else map(importlib.import_module, _HOMES):
            if name in home.__all__ or name in getattr(home, "_HOMES", ()):
                return vars(self).setdefault(name, getattr(home, name))
        if (submodule := sys.modules.get(f"{self.__name__}.{name}")) is not None:
            return submodule
        raise AttributeError(f"{self.__name__} is an alias of typedtd, which has no {name!r}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.__all__]

    def __repr__(self) -> str:
        return f"<module {self.__name__!r} (an alias of typedtd)>"


def _homes() -> list[ModuleType]:
    return [importlib.import_module(home) for home in _HOMES]


def is_aliased() -> bool:
    """Whether `import tensordict` gives typedtd."""
    return isinstance(sys.modules.get("tensordict"), _Alias)


def alias_tensordict() -> None:
    """Make `import tensordict`, and its public submodules, give typedtd in this process.

    Call it before importing a library that uses tensordict, which need not be installed.
    `tensordict.__version__` is then that of the release whose names typedtd has. A second call does
    nothing.

    Raises:
        RuntimeError: If tensordict itself has been imported, as some code then holds its classes.
    """
    if is_aliased():
        return
    if any(name.partition(".")[0] == "tensordict" and m for name, m in list(sys.modules.items())):
        raise RuntimeError(
            "tensordict has been imported already, and the code that imported it would keep its "
            "classes. Call alias_tensordict() before importing anything that uses tensordict"
        )
    for name in ["tensordict", *[f"tensordict.{name}" for name in _SUBMODULES]]:
        sys.modules[name] = _Alias(name)
