"""The public record classes, their methods and their functions."""

from .._record import Record
from . import torch_functions  # noqa: F401 (it registers itself)
from .collection import TensorCollection, TensorDict, TensorDictParams
from .composites import Jagged, LazyStackedTensorDict
from .persistent import PersistentTensorDict
from .typed import TypedTensorDict

Record._classes.collection = TensorCollection
Record._classes.plain = TensorDict
Record._classes.typed = TypedTensorDict
Record._classes.lazy = LazyStackedTensorDict
Record._classes.jagged = Jagged
Record._classes.params = TensorDictParams

# A TensorClass can be built only now.
from .tensor_attrs import TensorAttrs  # noqa: E402
from .tensorclass import from_dataclass  # noqa: E402

Record._classes.attrs = TensorAttrs
Record._classes.from_dataclass = from_dataclass
Record._classes.persistent = PersistentTensorDict
