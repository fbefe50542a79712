"""Schema-first typed records for PyTorch."""

from ._dtypes import Complex, Floating, Integer
from ._errors import Fault, FileFormatError, LockedError, SchemaError, ValidationError
from ._keys import NestedKey
from ._leaves import MetaData, NonTensor, Rows
from ._leaves import restore as _restore  # noqa: F401 (pickles name it)
from ._record import TensorCollection, TensorDict, cat, load, stack
from ._schema import FieldInfo, Finite, OneHot, SchemaInfo, Unbatched, field, fill, validator
from ._typed import TypedTensorDict, schema_of

__version__ = "0.1.0"

TensorDictBase = TensorCollection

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
    "field",
    "fill",
    "load",
    "schema_of",
    "stack",
    "validator",
]
