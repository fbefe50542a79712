"""What a record that was read without a class remembers of its file."""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

_T = TypeVar("_T")

_inferred: weakref.WeakSet[type] = weakref.WeakSet()
_arrow_schemas: dict[int, Any] = {}


def mark_inferred(cls: type) -> None:
    """Note that a class only describes a file's values, so that its version means nothing."""
    _inferred.add(cls)


def is_inferred(cls: type) -> bool:
    """Whether `mark_inferred` has noted a class."""
    return cls in _inferred


def remember_types(holder: object, schema: Any) -> None:
    """Have a record, or all of a class, written with the Arrow types that it was read from.

    A tensor cannot tell a `list` from a `fixed_size_list`, nor a nested record a struct from dots.
    """
    _arrow_schemas[id(holder)] = schema
    weakref.finalize(holder, _arrow_schemas.pop, id(holder), None)


def remembered_types(record: object) -> Any:
    """The Arrow schema that was remembered for a record or its class, or None."""
    return _arrow_schemas.get(id(record), _arrow_schemas.get(id(type(record))))


def passed_on(record: object, copy: _T) -> _T:
    """A copy of a record, which remembers what the record does."""
    if (schema := remembered_types(record)) is not None:
        remember_types(copy, schema)
    return copy
