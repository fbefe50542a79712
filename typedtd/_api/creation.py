"""New records in the likeness of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import EllipsisType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.keys import Path
from .._leaves import Entry, Shape, as_leaf
from .._leaves.dense import from_number
from .._record import BatchSize, Device, Record, new, to_batch, to_device, traits_of
from .._record.shapes import to_sizes
from .._schema import Scope

if TYPE_CHECKING:
    from .collection import TensorDict


class Creation(Record):
    """`new_zeros` and its kin keep the keys, and each tensor's dimensions after the batch.

    What the batch shares stays. Ragged rows are empty, and a per-row value is its field's default,
    or None.
    """

    __slots__ = ()

    def new_zeros(
        self,
        *size: int | Sequence[int],
        dtype: torch.dtype | None = None,
        device: Device | None = None,
        requires_grad: bool = False,
    ) -> Self:
        """A record of zeros, of another batch size."""
        return self._new(to_sizes(size), torch.zeros, dtype, device, requires_grad)

    def new_ones(
        self,
        *size: int | Sequence[int],
        dtype: torch.dtype | None = None,
        device: Device | None = None,
        requires_grad: bool = False,
    ) -> Self:
        """A record of ones, of another batch size."""
        return self._new(to_sizes(size), torch.ones, dtype, device, requires_grad)

    def new_empty(
        self,
        *size: int | Sequence[int],
        dtype: torch.dtype | None = None,
        device: Device | None = None,
        requires_grad: bool = False,
    ) -> Self:
        """A record of tensors that are not initialised, of another batch size."""
        return self._new(to_sizes(size), torch.empty, dtype, device, requires_grad)

    def new_full(
        self,
        size: BatchSize,
        fill_value: complex,
        *,
        dtype: torch.dtype | None = None,
        device: Device | None = None,
        requires_grad: bool = False,
    ) -> Self:
        """A record of one number, of another batch size."""
        return self._new(to_batch(size), filled_with(fill_value), dtype, device, requires_grad)

    def _new(self, batch: Shape, make: Any, dtype: Any, device: Any, requires_grad: bool) -> Self:
        place = None if device is None else to_device(device)

        def like(model: Tensor, shape: Shape) -> Tensor:
            made: Tensor = make(shape, dtype=dtype or model.dtype, device=place or model.device)
            return made.requires_grad_() if requires_grad and made.is_floating_point() else made

        record = self._fresh(to_batch(batch), len(self._batch), like)
        return record if place is None else record._moved(place)

    def _fresh(self, batch: Shape, rank: int, like: Callable[[Tensor, Shape], Tensor]) -> Self:
        """A record with `batch` in place of the first `rank` dimensions, and empty rows."""
        record, own = self._dense(), batch + self._batch[rank:]
        fields = self._schema.fields if self._schema else {}

        def fresh(key: str, entry: Entry) -> Entry:
            leaf = as_leaf(entry)
            if isinstance(entry, Tensor):
                return like(entry, batch + entry.shape[rank:])
            if isinstance(entry, Creation):
                return entry._fresh(batch, rank, like)
            if leaf._extent() is None:
                return leaf._map(Tensor.clone)
            if leaf._kind == "rows" and key in fields and fields[key].has_default:
                return fields[key].spec.default(fields[key].options, Scope(own))
            return leaf._blank(batch, rank)._map(lambda values: like(values, values.shape))

        names = self._names if len(batch) == rank else None
        traits = traits_of(names, self._device)
        return new(type(record), record._compute(fresh, own), own, traits)._rechecked()  # type: ignore[no-any-return]

    def new_tensor(
        self,
        data: Any,
        *,
        dtype: torch.dtype | None = None,
        device: Device | None = None,
        requires_grad: bool = False,
    ) -> TensorDict:
        """A plain record with a copy of `data` in place of each tensor, in that tensor's dtype.

        Given a record, it copies that one, with the dtypes of this one's tensors at the same keys.
        """
        models = {
            path: payload
            for path, entry in self._walk()
            if (payload := as_leaf(entry)._payload()) is not None
        }

        def like(path: Path, tensor: Tensor) -> Tensor:
            model = models.get(path, tensor)
            made = tensor.detach().to(device or model.device, dtype or model.dtype, copy=True)
            return made.requires_grad_(requires_grad)

        if isinstance(data, Record):
            return _mapped_by_key(data._dense(), like, ())
        given = torch.as_tensor(data, device=getattr(data, "device", "cpu"))
        return self._classes.plain({path: like(path, given) for path in models}, given.shape)

    def empty(
        self,
        recurse: bool = False,
        *,
        batch_size: BatchSize | None = None,
        device: Device | EllipsisType | None = ...,
        names: Sequence[str | None] | EllipsisType | None = ...,
    ) -> TensorDict:
        """A plain record with no entries; with `recurse`, with empty nested records."""
        batch = self._batch if batch_size is None else to_batch(batch_size)
        children = {
            key: Creation.empty(entry, True, batch_size=batch + entry._batch[len(self._batch) :])
            for key, entry in (self._data.items() if recurse else ())
            if isinstance(entry, Creation)
        }
        if names is ...:
            names = self._names if len(batch) == len(self._batch) else None
        return self._classes.plain(
            children, batch, self._device if device is ... else device, names
        )


def _mapped_by_key(record: Record, fn: Callable[[Path, Tensor], Tensor], path: Path) -> TensorDict:
    data = {
        key: _mapped_by_key(entry, fn, (*path, key))
        if isinstance(entry, Record)
        else as_leaf(entry)._map(partial(fn, (*path, key)))
        for key, entry in record._data.items()
    }
    return record._classes.plain(data, record._batch, None, record._names)


def filled_with(value: complex) -> Callable[..., Tensor]:
    """A factory like `torch.zeros`, which refuses a dtype that cannot hold the value."""
    return lambda shape, dtype, device: from_number(value, dtype, device, shape)
