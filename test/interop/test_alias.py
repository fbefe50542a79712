"""`alias_tensordict`, each time in a process of its own."""

import importlib
import pkgutil
import subprocess
import sys
import textwrap

import tensordict
from needs import since_torch


def run(program):
    header = "import typedtd\nfrom typedtd.interop import alias_tensordict\n"
    command = [sys.executable, "-c", header + textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_public_module_and_name_is_there():
    modules = [
        module.name
        for module in pkgutil.walk_packages(tensordict.__path__, "tensordict.")
        if "._" not in module.name and ".prototype" not in module.name
    ]
    names = {
        name: [*getattr(importlib.import_module(name), "__all__", ())]
        for name in ["tensordict", *modules]
    }
    lacking = run(f"""
        import importlib
        alias_tensordict()
        alias_tensordict()
        import tensordict
        from tensordict import *
        from tensordict.nn import TensorDictModule
        assert (TensorDict, TensorDictModule) == (typedtd.TensorDict, typedtd.nn.TensorDictModule)
        assert tensordict.__version__.startswith("0.15.")
        assert tensordict.tensorclass is typedtd.tensorclass
        for module, names in {names}.items():
            found = importlib.import_module(module)
            for name in names:
                if not (name.startswith("_") or hasattr(found, name)):
                    print(module, name)
    """)
    assert not lacking


@since_torch("2.11", "tensordict")
def test_it_refuses_once_tensordict_is_imported():
    message = run("""
        import tensordict
        try:
            alias_tensordict()
        except RuntimeError as error:
            print(error)
        assert tensordict.TensorDict is not typedtd.TensorDict
    """)
    assert "imported already" in message


def test_a_name_that_is_not_there_says_why():
    message = run("""
        alias_tensordict()
        import tensordict
        try:
            tensordict.utils._private
        except AttributeError as error:
            print(error)
    """)
    assert "alias of typedtd" in message
