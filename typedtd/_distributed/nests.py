"""Records inside the dicts, lists, tuples and dataclasses that modules take and return."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from .._leaves import Entry, as_leaf
from .._record import Record
from .precision import holding

Place: TypeAlias = tuple[Any, ...]
"""The keys, positions and field names that lead to a value."""


def replaced(
    value: Any,
    kind: Any,
    change: Callable[[Place, Any], Any],
    *,
    fields: bool = True,
    at: Place = (),
) -> Any:
    """A nest with each instance of `kind` changed. Only the containers around those are copied.

    Without `fields` it does not look into dataclasses.
    """
    items: Iterable[tuple[Any, Any]]
    if isinstance(value, kind):
        return change(at, value)
    if isinstance(value, dict):
        items = value.items()
    elif isinstance(value, (list, tuple)):
        items = enumerate(value)
    elif fields and hasattr(type(value), "__dataclass_fields__"):
        items = [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    else:
        return value
    changes = {
        key: item
        for key, old in items
        if (item := replaced(old, kind, change, fields=fields, at=(*at, key))) is not old
    }
    return _changed(value, changes) if changes else value


def _changed(container: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        items, cls = [changes.get(at, old) for at, old in enumerate(container)], type(container)
        return cls(*items) if hasattr(cls, "_fields") else cls(items)
    result = copy.copy(container)
    for key, item in changes.items():
        if isinstance(result, (dict, list)):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def found(value: Any, kind: Any = Record, *, fields: bool = True) -> dict[Place, Any]:
    """The instances of `kind` in a nest."""
    places: dict[Place, Any] = {}
    replaced(value, kind, places.setdefault, fields=fields)
    return places


def around(record: Any, tensors: Iterator[Tensor]) -> Any:
    """A record like this one, with other tensors in place of those that `_tensors` lists.

    They may differ in device and in floating dtype.
    """
    if record._members:
        return record._around([around(member, tensors) for member in record._members])

    def entry_for(entry: Entry) -> Entry:
        if isinstance(entry, Tensor):
            return next(tensors)
        if isinstance(entry, Record):
            return around(entry, tensors)
        return entry if as_leaf(entry)._payload() is None else entry._with_payload(next(tensors))

    result = holding(record, {key: entry_for(entry) for key, entry in record._data.items()})
    if record._device is not None and (devices := {t.device for t in result._tensors()}):
        result._change_traits(device=devices.pop() if len(devices) == 1 else None)
    return result


def mapped(record: Any, fn: Callable[[Tensor], Tensor]) -> Any:
    """`around`, for a function of each tensor."""
    record = fetched(record)
    return around(record, map(fn, record._tensors()))


def fetched(record: Any) -> Any:
    """A record whose tensors are in this process."""
    return record._fetch()


class _Shell:
    """What torch passes along without looking into it."""

    def __init__(self, record: Any) -> None:
        self.record, self.local = record, fetched(record)
        self.tensors = tuple(self.local._tensors())


class Opened(NamedTuple):
    """A record, in a form in which every part of torch finds and replaces its tensors."""

    shell: _Shell
    tensors: tuple[Tensor, ...]

    @staticmethod
    def of(at: Place, record: Any) -> Opened:
        """For `replaced`."""
        shell = _Shell(record)
        return Opened(shell, shell.tensors)

    @staticmethod
    def closed(at: Place, opened: Opened) -> Any:
        """The inverse of `of`: the very record, unless a tensor has been replaced."""
        shell, tensors = opened
        if all([ours is theirs for ours, theirs in zip(shell.tensors, tensors, strict=True)]):
            return shell.record
        return around(shell.local, iter(tensors))


def with_open_records(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that works on the tensors in its arguments, and may return those."""
    given = args, kwargs
    if (opened := replaced(given, Record, Opened.of)) is given:
        return original(*args, **kwargs)
    return replaced(original(*opened[0], **opened[1]), Opened, Opened.closed)
