"""The public record classes, put together from the families of methods."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from typing_extensions import Self

from .._base.errors import ValidationError
from .._base.torch import default_collate_fn_map, higher_order_name
from .._distributed import transport
from .._record import BatchSize, Device, Record, entries_of, pytree, shared_start, stack, to_batch
from .._record.applying import Applying
from .._record.casts import Casts
from .._record.masking import Masking
from .._record.padding import Padding
from .._record.reorder import Reordering
from .._schema import audit
from .arithmetic import Arithmetic
from .copying import Conversion
from .datasets import Datasets
from .devices import Devices
from .display import Display
from .distributed import Distributed
from .elementary import Elementary
from .exporting import Exporting
from .features import Packing
from .importing import Importing
from .indexing import Indexing
from .interop import Interop
from .memory import Memory
from .modules import Modules
from .naming import Naming
from .operators import Operators
from .pickling import Pickling
from .properties import Properties
from .reductions import Reductions
from .stores import Stores
from .workers import Parallel

TORCH_FUNCTIONS: dict[Any, Callable[..., Any]] = {}


class TensorCollection(
    Indexing,
    Operators,
    Arithmetic,
    Elementary,
    Applying,
    Masking,
    Reductions,
    Packing,
    Padding,
    Reordering,
    Parallel,
    Exporting,
    Importing,
    Properties,
    Devices,
    Casts,
    Conversion,
    Pickling,
    Naming,
    Memory,
    Datasets,
    Interop,
    Stores,
    Distributed,
    Modules,
    Display,
):
    """Any record: named tensors, and other values, that share leading batch dimensions."""

    __slots__ = ()

    def __init__(self) -> None:
        raise TypeError("TensorCollection is abstract; use TensorDict, or subclass TypedTensorDict")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        pytree.register(cls)
        transport.register(cls)

    @property
    def batch_size(self) -> torch.Size:
        """The leading dimensions that all fields share. A plain record's can be assigned."""
        return torch.Size(self._batch)

    @batch_size.setter
    def batch_size(self, batch_size: BatchSize) -> None:
        if (batch := to_batch(batch_size)) != self._batch:
            self._check_resizable(batch)
            self._become(self._resized(batch))

    def auto_batch_size_(self, batch_dims: int | None = None) -> Self:
        """Give a plain record, and its nested ones, the longest batch size that fits."""
        for child in self._children():
            if child._schema is None:
                TensorCollection.auto_batch_size_(child, batch_dims)
        if (batch := (shared_start(self._data) or ())[:batch_dims]) != self._batch:
            self._check_resizable(batch)
            self._become(self._resized(batch))
        return self

    def _construct(self, values: dict[str, Any], batch_size: Any, device: Any, names: Any) -> None:
        if (
            type(batch_size) in (list, tuple, torch.Size)
            and -1 in batch_size
            and batch_size[0] >= 0
        ):
            at = list(batch_size).index(-1)
            outer, inner = to_batch(batch_size[:at]), to_batch(batch_size[at + 1 :])
            ragged = self._classes.jagged._from_values(values, outer, inner, names)
            ragged = ragged if device is None else ragged._on(device, False)
            self.__class__ = type(ragged)
            self._data, self._batch, self._traits = ragged._data, ragged._batch, ragged._traits
            return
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

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        key = func if func in TORCH_FUNCTIONS else higher_order_name(func)
        if key not in TORCH_FUNCTIONS:
            return NotImplemented
        return TORCH_FUNCTIONS[key](*args, **(kwargs or {}))


class TensorDict(TensorCollection):
    """A record without a schema. Its entries need only start with its batch size.

    Nested dicts become nested records, and numbers and arrays become tensors. A list of other
    objects holds one per row, and any other object is every row's value.

    Args:
        source: A mapping, whose keys may be nested keys, or a record.
        batch_size: By default `[]`, or that of the record given. -1 marks a ragged dimension.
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
        if isinstance(source, Record):
            source = source._copy()
            device = source._device if device is None else device
            if batch_size is None:
                batch_size, names = source._batch, names or source._names
        if source is not None:
            entries = entries_of(source) | entries if entries else entries_of(source)
        self._construct(entries, batch_size, device, names)
        if lock:
            self._lock()


default_collate_fn_map[TensorCollection] = lambda batch, **_: (
    batch if isinstance(batch, Record) else stack(batch)
)
