"""The public record classes, put together from the families of methods."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from typing_extensions import Self

from .._compat import default_collate_fn_map
from .._errors import ValidationError, mismatch
from .._formats import FilePath
from .._leaves import Leaf, Shape
from .._leaves.ops import common_start
from .._schema import audit
from .._schema.numbers import measure
from . import pytree
from .arithmetic import Arithmetic
from .conversion import Conversion
from .core import BatchSize, Core, Device, entries_of, to_batch
from .display import outline
from .files import Files
from .indexing import Indexing
from .joins import Joins, cat, stack
from .shapes import Shapes

_TORCH_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.stack: stack,
    torch.cat: cat,
    torch.concat: cat,
    torch.concatenate: cat,
}


class TensorCollection(Indexing, Shapes, Joins, Arithmetic, Conversion, Files):
    """Any record: named tensors, and other values, that share leading batch dimensions."""

    __slots__ = ()

    def __init__(self) -> None:
        raise TypeError("TensorCollection is abstract; use TensorDict, or subclass TypedTensorDict")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        pytree.register(cls)

    @property
    def batch_size(self) -> torch.Size:
        """The leading dimensions that all fields share. A plain record's can be assigned."""
        return torch.Size(self._batch)

    @batch_size.setter
    def batch_size(self, batch_size: BatchSize) -> None:
        batch = to_batch(batch_size)
        if batch == self._batch:
            return
        if self._schema is not None or type(self._data) is not dict:
            hint = "A typed record's, or a view's, changes only through reshape() and the like"
            raise mismatch(f"batch size {list(self._batch)}", str(list(batch)), hint)
        self._check_unlocked(["batch_size"])
        resized = self._resized(batch)
        self._data, self._batch = resized._data, batch
        self._change_traits(names=resized._names)

    @property
    def device(self) -> torch.device | None:
        """The device that every tensor is moved to on its way in; None if each keeps its own."""
        return self._device

    @property
    def names(self) -> list[str | None]:
        """A name, or None, for each batch dimension."""
        return list(self._names or [None] * len(self._batch))

    @names.setter
    def names(self, names: Sequence[str | None] | None) -> None:
        self._rename(names)

    @classmethod
    def from_dict(
        cls,
        input_dict: Mapping[Any, Any] | TensorCollection,
        *,
        batch_size: BatchSize | None = None,
        device: Device | None = None,
        names: Sequence[str | None] | None = None,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
    ) -> Self:
        """A record from nested mappings, whose keys may be nested keys.

        With `auto_batch_size`, the batch size is the longest start that all shapes share, of at
        most `batch_dims` dimensions.
        """
        values = entries_of(input_dict)
        if batch_size is None and (auto_batch_size or batch_dims is not None):
            batch_size = (shared_start(values) or ())[:batch_dims]
        elif batch_size is None and isinstance(input_dict, Core):
            batch_size = input_dict._batch
        record = object.__new__(cls)
        record._construct(values, batch_size, device, names)
        return record

    def _construct(self, values: dict[str, Any], batch_size: Any, device: Any, names: Any) -> None:
        """What `__init__` does, from a dict."""
        self._batch = () if batch_size is None else to_batch(batch_size)
        self._data = self._admit(values, self._batch)
        self._traits = None
        if device is not None or names is not None:
            self._place(device, names)

    def validate(self) -> Self:
        """Check everything, values and validators included, and return this record.

        Raises one `ValidationError` that lists every fault, in nested records too.
        """
        return self._validated()

    def _validated(self) -> Self:
        if faults := audit(self._schema, self):
            raise ValidationError(faults, type(self).__name__)
        return self

    def __repr__(self) -> str:
        facts = [f"batch_size={list(self._batch)}"]
        facts += [f"names={list(self._names)}"] if self._names else []
        facts += [f"device={self._device}"] if self._device else []
        facts += ["locked=True"] if self._traits and self._traits.locked else []
        note = "" if type(self._data) is dict else self._storage.note
        return outline(self, type(self).__name__, facts, note)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # Not Tensor.mul and its kin: Dynamo turns `record *= t` into `t.mul(record)`, and
        # answering that would lose the write, where declining makes it run the operator eagerly.
        if func not in _TORCH_FUNCTIONS:
            return NotImplemented
        spelling = {"tensors": "input", "axis": "dim"}
        options = {spelling.get(name, name): value for name, value in (kwargs or {}).items()}
        return _TORCH_FUNCTIONS[func](*args, **options)


class TensorDict(TensorCollection):
    """A record without a schema. Its entries need only start with its batch size.

    Nested dicts become nested records, and numbers and arrays become tensors. A list of other
    objects holds one per row, and any other object is every row's value.

    Args:
        source: A mapping, whose keys may be nested keys, or a record.
        batch_size: By default `[]`, or that of the record given.
        device: Where every tensor is moved, now and later.
        names: A name, or None, for each batch dimension.
        lock: Call `lock_()`.
        entries: More entries.
    """

    __slots__ = ()

    def __init__(
        self,
        source: Mapping[Any, Any] | TensorCollection | None = None,
        batch_size: BatchSize | None = None,
        device: Device | None = None,
        names: Sequence[str | None] | None = None,
        *,
        lock: bool = False,
        **entries: Any,
    ) -> None:
        if isinstance(source, Core):
            source = source._copy()
            device = source._device if device is None else device
            if batch_size is None:
                batch_size, names = source._batch, names or source._names
        values = entries if source is None else {**entries_of(source), **entries}
        self._construct(values, batch_size, device, names)
        if lock:
            self._lock()


Core._plain = TensorDict
default_collate_fn_map[TensorCollection] = lambda batch, **_: stack(batch)


def load(path: FilePath, *, device: Device | None = None, verify: bool = False) -> TensorDict:
    """Read a record file, or any safetensors file, without a class. See `TensorDict.load`."""
    return TensorDict.load(path, device=device, verify=verify)


def shared_start(values: Mapping[str, Any]) -> Shape | None:
    """The leading sizes that all numbers, arrays and tensors in nested mappings share."""
    shared = None
    for value in values.values():
        if isinstance(value, Mapping):
            shape = shared_start(value)
        else:
            shape = value._extent() if isinstance(value, Leaf) else measure(value)
        if shape is not None:
            shared = shape if shared is None else common_start(shared, shape)
    return shared
