"""Schema-first typed records for PyTorch."""

import importlib
import sys
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# mypy imports this package on its way to the plugin, and must not wait for torch.
if TYPE_CHECKING or "mypy.build" not in sys.modules or "torch" in sys.modules:
    from . import _data  # noqa: F401 (it teaches `load` the other formats)
    from ._dtypes import Complex, Floating, Integer
    from ._errors import Fault, FileFormatError, LockedError, SchemaError, ValidationError
    from ._keys import NestedKey
    from ._leaves import MetaData, NonTensor, Rows
    from ._leaves import restore as _restore  # noqa: F401 (pickles name it)
    from ._record import TensorCollection, TensorDict, cat, load, stack
    from ._schema import (
        FieldInfo,
        Finite,
        OneHot,
        SchemaInfo,
        Unbatched,
        field,
        fill,
        migration,
        validator,
    )
    from ._typed import TypedTensorDict, derive, schema_of

    TensorDictBase = TensorCollection
else:

    def __getattr__(name):
        if name not in __all__ and name != "_restore":
            raise AttributeError(f"module 'typedtd' has no attribute {name!r}")
        importlib.import_module("torch")
        return getattr(importlib.reload(sys.modules[__name__]), name)


__all__ = [
    "Complex",
    "Fault",
    "FieldInfo",
    "FileFormatError",
    "Finite",
    "Floating",
    "Integer",
    "LockedError",
    "MetaData",
    "NestedKey",
    "NonTensor",
    "OneHot",
    "Rows",
    "SchemaError",
    "SchemaInfo",
    "TensorCollection",
    "TensorDict",
    "TensorDictBase",
    "TypedTensorDict",
    "Unbatched",
    "ValidationError",
    "cat",
    "derive",
    "field",
    "fill",
    "load",
    "migration",
    "schema_of",
    "stack",
    "validator",
]
