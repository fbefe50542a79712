"""What a record that was read without a class remembers of its file."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from .._leaves import Branch, Ragged
from .._leaves.strided import Strided

_T = TypeVar("_T")

_inferred: weakref.WeakSet[type] = weakref.WeakSet()
_arrow_schemas: dict[int, Any] = {}
_contents: dict[int, dict[Any, tuple[Callable[[], Any], int]]] = {}
"""Each entry of a record as it was then, and how often a tensor had been written to."""


def mark_inferred(cls: type) -> None:
    """Note that a class only describes a file's values, so that its version means nothing."""
    _inferred.add(cls)


def is_inferred(cls: type) -> bool:
    """Whether `mark_inferred` has noted a class."""
    return cls in _inferred


def remember_types(holder: Any, schema: Any) -> None:
    """Have a record, or all of a class, written with the Arrow types that it was read from.

    A tensor cannot tell a `list` from a `fixed_size_list`, nor a nested record a struct from dots.
    """
    _arrow_schemas[id(holder)] = schema
    weakref.finalize(holder, _arrow_schemas.pop, id(holder), None)
    if not isinstance(holder, type):
        _contents[id(holder)] = {
            path: (_refer_to(entry), _writes_to(entry)) for path, entry in holder._walk()
        }
        weakref.finalize(holder, _contents.pop, id(holder), None)


def remembered_types(record: object) -> Any:
    """The Arrow schema that was remembered for a record or its class, or None."""
    return _arrow_schemas.get(id(record), _arrow_schemas.get(id(type(record))))


def passed_on(record: object, copy: _T) -> _T:
    """A copy of a record, which remembers what the record does.

    One that has been changed is no longer known to be of the file's class and version.
    """
    if (schema := remembered_types(record)) is not None:
        if _is_changed(record):
            metadata = {k: v for k, v in (schema.metadata or {}).items() if k != b"typedtd"}
            schema = schema.with_metadata(metadata)
        remember_types(copy, schema)
    return copy


def _is_changed(record: Any) -> bool:
    if (before := _contents.get(id(record))) is None:
        return False
    entries = dict(record._walk())
    return entries.keys() != before.keys() or any(
        entries[path] is not entry() or _writes_to(entries[path]) != writes
        for path, (entry, writes) in before.items()
    )


def _refer_to(entry: Any) -> Callable[[], Any]:
    """Numbers that are taken out of the record are not kept alive."""
    return (
        weakref.ref(entry)
        if isinstance(entry, (Tensor, Ragged, Strided, Branch))
        else lambda: entry
    )


def _writes_to(entry: Any) -> int:
    tensor = entry._payload() if isinstance(entry, (Ragged, Strided)) else entry
    return tensor._version if isinstance(tensor, Tensor) and not tensor.is_inference() else 0
