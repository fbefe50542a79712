"""The shapes, dtypes and devices of a record's tensors as data, and records made from such data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from .._base.errors import brief, dotted
from .._base.keys import NestedKey, nest, to_path
from .._leaves import Entry, as_leaf
from .._record import BatchSize, Device, Record, new, to_batch
from .._record.state import holds_values

Where = Literal["memmap", "h5", "zarr", "shared", "redis", "dragonfly"]
ATTRIBUTES = ("device", "dtype", "shape")


class DescriptionMethods(Record):
    """For a description that is also checked, declare a class."""

    __slots__ = ()

    def attrs(self, *, fields: Sequence[str] = ATTRIBUTES, num_threads: int | None = None) -> Any:
        """A plain record of batch size `[]`, with a `TensorAttrs` in place of each tensor.

        `to` takes it, and gives each tensor the device and dtype at its key.

        Args:
            fields: Which of "device", "dtype" and "shape" to note.
            num_threads: Has no effect.
        """
        check_attributes(fields)
        return _described(self._make_dense(), fields)

    @classmethod
    def from_schema(
        cls,
        schema: Mapping[Any, tuple[Sequence[int], torch.dtype]],
        *,
        batch_size: BatchSize | None = None,
        storage: Where | None = None,
        device: Device | None = None,
        **kwargs: Any,
    ) -> Any:
        """A plain record of zeros, which a typed class gives as a view.

        Args:
            schema: For each key, a row's shape and the dtype.
            batch_size: By default `[]`.
            storage: Where the zeros are, if not in ordinary memory.
            device: Where they are made, or for a file or a server, where they are read to.
            kwargs: Those of `memmap_like`, `to_h5`, `to_zarr` or `to_store`, as `storage` says.
        """
        if storage is not None and storage not in get_args(Where):
            raise ValueError(f"storage is None or one of {get_args(Where)}, not {brief(storage)}")
        is_local = storage in (None, "shared")
        if is_local and kwargs:
            raise TypeError(f"storage={storage!r} takes no {next(iter(kwargs))!r}")
        batch = () if batch_size is None else to_batch(batch_size)
        zeros = {key: _zeros(key, entry, batch) for key, entry in schema.items()}
        record = Record._classes.plain(nest(zeros.items()), batch)
        if cls._schema is not None:
            cls._view_checked(record)  # type: ignore[attr-defined]
        if is_local:
            record = record._map(partial(torch.zeros_like, device=device))
            record = record if device is None else record._place_on(device)
        record = _stored(record, storage, device, kwargs)
        return record if cls._schema is None else cls._view_checked(record)  # type: ignore[attr-defined]


def _zeros(key: NestedKey, entry: Any, batch: tuple[int, ...]) -> Tensor:
    """Zeros that take no memory."""
    if not (isinstance(entry, Sequence) and len(entry) == 2 and isinstance(entry[1], torch.dtype)):
        raise TypeError(f"{dotted(to_path(key))}: expected (shape, dtype), not {brief(entry)}")
    return torch.zeros((), dtype=entry[1]).expand((*batch, *to_batch(entry[0])))


def _stored(record: Any, storage: Where | None, device: Any, options: dict[str, Any]) -> Any:
    if storage is None:
        return record
    if storage == "shared":
        return record.share_memory_()
    if storage == "memmap":
        return record.memmap_like(**options)
    if storage in ("h5", "zarr"):
        return Record._classes.persistent.from_dict(
            record, backend=storage, device=device, **options
        )
    return record.to_store(device=device, **options)


def check_attributes(fields: Sequence[str]) -> None:
    """Refuse names that `TensorAttrs` has no field for."""
    if isinstance(fields, str) or not set(fields) <= set(ATTRIBUTES):
        raise ValueError(f"fields is a list of some of {ATTRIBUTES}, not {brief(fields)}")


def _described(record: Record, fields: Sequence[str]) -> Record:
    data: dict[str, Entry] = {}
    for key, entry in record._data.items():
        if isinstance(entry, Record):
            data[key] = _described(entry, fields)
        elif holds_values(entry):
            data[key] = Record._classes.attrs.from_tensor(as_leaf(entry)._payload(), fields=fields)
    return new(Record._classes.plain, data, ())  # type: ignore[no-any-return]


def holds_attrs(record: Record) -> bool:
    """Whether a record is, or is like, what `attrs` gives."""
    return any([isinstance(c, Record._classes.attrs) or holds_attrs(c) for c in record._children()])


def moved_as(record: Any, targets: Any, non_blocking: bool) -> Any:
    """A record whose tensors have the devices and dtypes that `targets` has at their keys."""
    if record._is_lazy:
        return record._rebuild_around([moved_as(m, targets, non_blocking) for m in record._members])
    data = dict(record._make_dense()._copy()._data)
    for key, entry in data.items():
        target = targets._data.get(key)
        if isinstance(target, Record._classes.attrs):
            device, dtype = target.tgt_device, target.tgt_dtype
            # Nothing would wait for a copy to the host.
            waits = not non_blocking or device is None or torch.device(device).type == "cpu"
            move = partial(Tensor.to, device=device, dtype=dtype, non_blocking=not waits)
            data[key] = as_leaf(entry)._map_aliasing(move)
        elif isinstance(target, Record) and isinstance(entry, Record):
            data[key] = moved_as(entry, target, non_blocking)
    moved = new(record._kin, data, record._batch, record._derived_traits())
    if any([tensor.device != record._device for tensor in moved._tensors()]):
        moved._change_traits(device=None)
    return moved._recheck()._separate_from(record)
