"""Blank rows, writes that keep a buffer's keys, and rows without some of their entries."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor

from ..._base.errors import Fault, ValidationError
from ..._base.keys import Path
from ..._leaves import Entry, Index, Step, as_leaf
from ..._record import Mode, Record, new, traits_of

_EXACTLY = Mode(stretching=False)


def blank(model: Any, capacity: int) -> Any:
    """So many empty rows like those of a record. Its dense tensors take no memory."""

    def like(entry: Entry) -> Entry:
        if isinstance(entry, Tensor):
            return entry.new_zeros(()).expand(capacity, *entry.shape[1:])
        if isinstance(entry, Record):
            return blank(entry._make_dense(), capacity)
        return as_leaf(as_leaf(entry)._make_blank((capacity,), 1))._map(Tensor.clone)

    data = {key: like(entry) for key, entry in model._data.items()}
    names = model._names and (None, *model._names[1:])
    return new(model._kin, data, (capacity, *model._batch[1:]), traits_of(names, model._device))


def _paths(record: Any) -> list[Path]:
    paths: list[Path] = []
    for key in record._data:
        inner = _paths(record._data[key]) if record._is_record(key) else []
        paths += [(key,), *[(key, *path) for path in inner]]
    return paths


def staged(target: Any, index: Any, rows: Any, whole: bool = True) -> list[Step]:
    """A row that lacked a key would keep the value of the one that it replaces."""
    ours, theirs = dict.fromkeys(_paths(target)), dict.fromkeys(_paths(rows))
    hint = "The first rows of a buffer settle its keys"
    faults = [Fault(path, "a value", "nothing", hint) for path in ours if path not in theirs]
    faults = faults if whole else []
    faults += [Fault(path, "nothing", "a value", hint) for path in theirs if path not in ours]
    if faults:
        raise ValidationError(faults, type(target).__name__)
    return target._put_rows(Index.parse(index, target._batch), rows, _EXACTLY)  # type: ignore[no-any-return]


def split(rows: Any, paths: Container[Path], entries: dict[Path, Entry], path: Path = ()) -> Any:
    """Rows as a plain record without the entries at some paths, which go into `entries`."""
    data = {}
    for key, entry in rows._data.items():
        if (here := (*path, key)) in paths:
            entries[here] = entry
        elif type(entry) is not Tensor and isinstance(entry, Record):
            data[key] = split(entry._make_dense(), paths, entries, here)
        else:
            data[key] = entry
    return new(Record._classes.plain, data, rows._batch, rows._derived_traits())


def rejoined(model: Any, rest: Any, entries: Mapping[Path, Entry], path: Path = ()) -> Any:
    """The inverse of `split`, with the classes and the order of keys that a model has."""
    data = {}
    for key, like in model._data.items():
        if (here := (*path, key)) in entries:
            data[key] = entries[here]
        elif type(like) is not Tensor and isinstance(like, Record):
            data[key] = rejoined(like, rest._data[key], entries, here)
        else:
            data[key] = rest._data[key]
    return new(model._kin, data, rest._batch, rest._traits)
