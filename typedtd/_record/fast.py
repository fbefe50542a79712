"""The fast paths: the commonest reads and writes, without staging.

Each only answers yes or no, like a class's generated code. On no it has changed nothing, and the
ordinary path takes over and explains.
"""

from __future__ import annotations

from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from .._base.errors import ValidationError
from .._base.torch import can_fuse, foreach, is_compiling, raw_storage_of
from .._leaves import as_leaf
from .base import RecordBase, unusual_items
from .state import _set

__all__ = [
    "bind_quickly",
    "gather_quickly",
    "peek",
    "put_quickly",
    "rows_quickly",
    "set_quickly",
    "update_quickly",
]

_copy_all = foreach("copy_")
_shape = attrgetter("shape")


def peek(record: Any, key: Any) -> Any:
    """The entry at a flat tuple of stored keys, or None."""
    entry, cls = record, type(record)
    for name in key if type(key) is tuple else (None,):
        # `isinstance` takes as long as all the rest, as a record has many bases.
        if (
            not (type(entry) is cls or isinstance(entry, RecordBase))
            or type(entry._data) is not dict
        ):
            return None
        entry = entry._data.get(name) if type(name) is str else None
    return entry


def rows_quickly(record: Any, index: int | slice) -> Any:
    """Some rows of a record that is known to hold only dense tensors, or None."""
    data, schema = record._data, record._schema
    if type(data) is not dict or not schema or schema.flat_size != len(data) or record._traits:
        return None
    rows, batch = data.copy(), record._batch[1:]
    for key, tensor in data.items():
        rows[key] = view = tensor[index]
    result = object.__new__(type(record))  # `new`, without the time of a call
    _set(result, "_data", rows)
    _set(result, "_batch", batch if type(index) is int else (view.shape[0],) + batch)
    _set(result, "_traits", None)
    return result


def gather_quickly(record: Any, positions: Tensor) -> Any:
    """`record[positions].contiguous()` for a few packed rows, or None."""
    return None if type(record._data) is dict else record._storage.unpack(record, positions)


def set_quickly(record: Any, key: Any, value: Any) -> bool:
    """Bind a key of an ordinary plain record to a tensor."""
    data, traits = record._data, record._traits
    if type(data) is not dict or record._schema is not None or (traits and traits.locked):
        return False
    if type(key) is not str:
        child = data.get(key[0]) if type(key) is tuple and len(key) > 1 else None
        return isinstance(child, RecordBase) and set_quickly(
            child, key[1:] if key[2:] else key[1], value
        )
    if type(value) is not Tensor or value.is_nested:
        return False
    batch = record._batch
    if tuple(value.shape)[: len(batch)] != batch or (
        traits and traits.device not in (None, value.device)
    ):
        return False
    data[key] = value
    return True


def update_quickly(record: RecordBase, source: Any) -> bool:
    """Bind keys of an ordinary plain record, and of those in it, to tensors."""
    merges: list[tuple[Any, Any]] = []
    if not _can_merge(record, source, merges):
        return False
    for data, tensors in merges:
        data.update(tensors)
    return True


def _can_merge(record: Any, source: Any, merges: list[tuple[Any, Any]]) -> bool:
    data, traits = record._data, record._traits
    if type(data) is not dict or record._schema is not None or (traits and traits.locked):
        return False
    is_record = type(source) is type(record) or isinstance(source, RecordBase)
    if is_record and source._batch == record._batch:
        tensors = source._data
        if type(tensors) is not dict or (traits and traits.device not in (None, source._device)):
            return False
        nested = [key for key, entry in tensors.items() if type(entry) is not Tensor]
    elif type(source) is dict and all([type(key) is str for key in source]):
        tensors, nested = source, [key for key, _ in unusual_items(source, record._batch)]
        if traits and traits.device:
            return False
    else:
        return False
    if nested:
        tensors = dict(tensors)
        for key in nested:
            child = data.get(key)
            if not (isinstance(child, RecordBase) and _can_merge(child, tensors.pop(key), merges)):
                return False
    merges.append((data, tensors))
    return True


def put_quickly(record: RecordBase, index: Any, rows: RecordBase) -> bool:
    """Write, along the first dimension, rows that have just the record's tensors and dtypes."""
    kind, batch = type(index), record._batch
    if not batch or is_compiling():
        return False
    if type(record._data) is not dict and record._storage.put_rows(index, rows):
        return True
    if kind is int:
        fits = -batch[0] <= index < batch[0] and rows._batch == batch[1:]
    elif kind is slice:
        fits = len(rows._batch) == len(batch)
    else:
        fits = kind is Tensor and _are_positions(index, batch[0])
        fits = fits and rows._batch == (len(index), *batch[1:])
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    if not (fits and _can_copy(record, rows, targets, sources) and can_fuse(targets + sources)):
        return False
    if not targets or not set(map(raw_storage_of, targets)).isdisjoint(
        map(raw_storage_of, sources)
    ):
        return False
    if kind is Tensor:
        pairs = list(zip(targets, sources, strict=True))
        if any(
            [
                t.shape[1:] != s.shape[1:] or t.device != s.device or t.dtype in _UNSIGNED
                for t, s in pairs
            ]
        ):
            return False
        index = index.clone()  # it may be one of the targets
        for target, source in pairs:
            target[index] = source
        return True
    views = [*map(itemgetter(index), targets)]
    if [*map(_shape, views)] != [*map(_shape, sources)]:
        return False
    _copy_all(views, sources)
    return True


_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def _are_positions(index: Tensor, size: int) -> bool:
    if index.dtype is not torch.int64 or index.ndim != 1 or not index.is_cpu or not len(index):
        return False
    low, high = index.aminmax()
    return -size <= int(low) and int(high) < size


def _can_copy(record: Any, rows: Any, targets: list[Tensor], sources: list[Tensor]) -> bool:
    data, given, schema = record._data, rows._data, record._schema
    if not (type(data) is dict or data.is_direct) or not (type(given) is dict or given.is_direct):
        return False
    if len(data) != len(given):
        return False
    if schema is not None and schema.check_values:
        return False
    for key, target in data.items():
        source = given.get(key)
        if isinstance(target, Tensor) and isinstance(source, Tensor):
            if target.dtype is not source.dtype or target.is_inference():
                return False
            if not target.is_contiguous() and (target.is_sparse or 0 in target.stride()):
                return False
            targets.append(target)
            sources.append(source)
        elif isinstance(target, RecordBase) and isinstance(source, RecordBase):
            extra = target._batch[len(record._batch) :]
            if source._batch != rows._batch + extra or not _can_copy(
                target, source, targets, sources
            ):
                return False
        elif not as_leaf(target)._is_unchanged_by(source):
            return False
    return True


def bind_quickly(record: Any, key: Any, value: Any, replaced: list[Any]) -> bool:
    """Only answers yes or no. `replaced` hears what to put back if a later key is refused."""
    data, schema = record._data, record._schema
    if type(data) is not dict or type(value) is not Tensor:
        return False
    if type(key) is not str:
        child = data.get(key[0])
        if not isinstance(child, RecordBase) or record._locked or (schema and schema.check_values):
            return False
        return bind_quickly(child, key[1:] if key[2:] else key[1], value, replaced)
    if schema is None:
        replaced.append((data, key, data.get(key)))
        return set_quickly(record, key, value)
    if key not in schema.fields:
        return False
    replaced.append((data, key, data.get(key)))
    try:
        record._setters[schema.fields[key].name](record, value)
    except (ValidationError, RuntimeError):
        return False
    return True
