"""Finding what a function has bound in the copy of a record that it was given."""

from __future__ import annotations

from typing import Any

from .._leaves import Entry, as_leaf
from .._record import REMOVE, Changes, Record


def changes_of(target: Any, before: Any, after: Any) -> list[tuple[Any, Changes]]:
    """What to bind, in a record and in those within it, to repeat what was done to its copy."""
    if before._members:
        triples = list(zip(target._members, before._members, after._members, strict=True))
        return [change for triple in triples for change in changes_of(*triple)]
    old, nested = before._data, []
    own: Changes = {key: REMOVE for key in old if key not in after._data}
    for key, entry in after._data.items():
        if isinstance(entry, Record) and _is_alike(old.get(key), entry):
            nested += changes_of(target._data[key], old[key], entry)
        elif key not in old or _content(old[key]) is not _content(entry):
            own[key] = entry
    return [(target, own)] * bool(own) + nested


def _is_alike(old: Entry, record: Record) -> bool:
    return type(old) is type(record) and old._batch == record._batch


def _content(entry: Entry) -> object:
    payload = as_leaf(entry)._payload()
    return entry if payload is None else payload
