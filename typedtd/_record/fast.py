"""The fast paths: the commonest reads and writes, without staging.

Each only answers yes or no, like a class's generated code. On no it has changed nothing, and the
ordinary path takes over and explains.
"""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._base import kernel
from .._base.dtypes import SIGNED
from .._base.errors import ValidationError
from .._base.torch import can_fuse, foreach, is_compiling, raw_storage_of
from .._leaves import Entry, Rebatch, as_leaf
from .base import RecordBase, unusual_items
from .state import new

__all__ = [
    "bind_quickly",
    "gather_quickly",
    "peek",
    "put_by_torch",
    "put_quickly",
    "put_row_quickly",
    "rows_quickly",
    "set_quickly",
    "update_quickly",
]

_copy_all = foreach("copy_")
_shape = attrgetter("shape")
_TENSOR = {Tensor}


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
    return new(type(record), rows, batch if type(index) is int else (view.shape[0],) + batch)


def gather_quickly(entries: Mapping[str, Entry], op: Rebatch) -> dict[str, Entry] | None:
    """The result of an operation that has `positions` on each entry, or None."""
    if type(entries) is not dict or is_compiling():
        return None
    dense = {key: entry for key, entry in entries.items() if type(entry) is Tensor}
    data: dict[str, Entry] | None = kernel.gather((*dense.values(),), op.positions, dense)
    if data is None:
        return None
    if len(data) == len(entries):
        return data
    return {k: data[k] if k in data else as_leaf(e)._rebatch(op) for k, e in entries.items()}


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


def put_row_quickly(record: Any, index: int, row: Any) -> bool | None:
    """Write a row of the record's own class, if that has only dense tensors."""
    data, given, schema = record._data, row._data, record._schema
    if not (type(data) is type(given) is dict and schema and schema.get_flat):
        return None
    if not len(data) == len(given) == schema.flat_size or not record._batch:
        return None
    get = schema.get_flat
    return row._batch == record._batch[1:] and kernel.scatter(get(data), index, get(given))


def put_quickly(record: RecordBase, index: Any, rows: RecordBase) -> bool:
    """Write, along the first dimension, rows that have just the record's tensors and dtypes."""
    kind, batch = type(index), record._batch
    if not batch or is_dynamo_compiling():
        return False
    if type(record._data) is not dict and record._storage.put_rows(index, rows):
        return True
    if kind is int:
        fits = rows._batch == batch[1:]
    else:
        fits = (kind is slice or kind is Tensor) and len(rows._batch) == len(batch)
    targets: list[Any] = []
    sources: list[Any] = []
    if not (fits and _pair_tensors(record, rows, targets, sources)):
        return False
    if not targets:
        return kind is int and -batch[0] <= index < batch[0]
    if kernel.scatter((*targets,), index, (*sources,)):
        return True
    return put_by_torch(targets, index, sources, batch[0])


def _pair_tensors(record: Any, rows: Any, targets: list[Any], sources: list[Any]) -> bool:
    """Add the tensors at every depth, if the two records agree in all else."""
    data, given, schema = record._data, rows._data, record._schema
    if not (type(data) is dict or data.is_direct) or not (type(given) is dict or given.is_direct):
        return False
    if len(data) != len(given) or (schema is not None and schema.check_values):
        return False
    if (schema and schema.flat_size == len(data)) or {*map(type, data.values())} == _TENSOR:
        targets += data.values()
        sources += map(given.get, data)
        return True
    for key, target in data.items():
        source = given.get(key)
        if isinstance(target, Tensor):
            targets.append(target)
            sources.append(source)
        elif isinstance(target, RecordBase) and isinstance(source, RecordBase):
            if source._batch != rows._batch + target._batch[len(record._batch) :]:
                return False
            if not _pair_tensors(target, source, targets, sources):
                return False
        elif not as_leaf(target)._is_unchanged_by(source):
            return False
    return True


def put_by_torch(targets: list[Tensor], index: Any, sources: list[Any], size: int) -> bool:
    """`kernel.scatter` for what that declines, such as tensors on an accelerator."""
    if is_compiling() or not all(map(_can_copy, targets, sources)):
        return False
    if not can_fuse(targets + sources):
        return False
    if not set(map(raw_storage_of, targets)).isdisjoint(map(raw_storage_of, sources)):
        return False
    if type(index) is not Tensor:
        if type(index) is int and not -size <= index < size:
            return False
        views = [*map(itemgetter(index), targets)]
        if fits := [*map(_shape, views)] == [*map(_shape, sources)]:
            _copy_all(views, sources)
        return fits
    pairs = list(zip(targets, sources, strict=True))
    if not _are_positions(index, size) or any(
        [
            s.shape != (len(index), *t.shape[1:]) or t.device != s.device or t.dtype in SIGNED
            for t, s in pairs
        ]
    ):
        return False
    index = index.clone()  # it may be one of the targets
    for target, source in pairs:
        target[index] = source
    return True


def _are_positions(index: Tensor, size: int) -> bool:
    if index.dtype is not torch.int64 or index.ndim != 1 or not index.is_cpu or not len(index):
        return False
    low, high = index.aminmax()
    return -size <= int(low) and int(high) < size


def _can_copy(target: Tensor, source: Any) -> bool:
    if not isinstance(source, Tensor) or target.dtype is not source.dtype or target.is_inference():
        return False
    return target.is_contiguous() or not (target.is_sparse or 0 in target.stride())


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
