"""The public record classes, their methods and their functions."""

from .._record import Record
from .._record.record import Classes
from .._storage.jagged import Jagged
from .._storage.lazy.record import LazyStackedTensorDict
from . import (
    collection,  # noqa: F401 # isort: split
    torch_functions,  # noqa: F401 (it registers itself)
)
from .collection import TensorDict
from .typed import TypedTensorDict

Record._classes = Classes(TensorDict, TypedTensorDict, LazyStackedTensorDict, Jagged)
