"""The members by which a struct in one of our tables says how it is to be read.

They are part of the values because `datasets`, polars and pandas drop a column's metadata.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Annotated, Any, Final, NamedTuple, get_args, get_origin

from .._base.errors import brief, mismatch
from . import json
from .structures import form_of, members_of
from .types import UNIONS, ValueType, value_type

JSON_MARK: Final = "$typedtd.json"
"""The only member of a struct: the value, in the JSON of a record file."""
SPARSE_MARK: Final = "$typedtd.sparse"
"""A member that is always null: each null in its struct stands for a key that is not there."""


def without_nulls(value: Any) -> Any:
    """A value without the keys that are None, as a struct has those for keys that a row lacks."""
    if type(value) is dict:
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if type(value) is list else value


def without_refused_nulls(value: Any, declared: ValueType) -> Any:
    """The same, but a None stays under a key that is declared to take it."""
    if type(value) not in (list, dict):
        return value
    named, other = _parts(declared)
    if type(value) is list:
        return [without_refused_nulls(item, other.type) for item in value]
    return {
        key: without_refused_nulls(item, named.get(key, other).type)
        for key, item in value.items()
        if item is not None or named.get(key, other).takes_none
    }


class _Slot(NamedTuple):
    type: ValueType
    takes_none: bool


def _find_parts(declared: ValueType) -> tuple[dict[str, _Slot], _Slot]:
    """What a type's named keys hold, and what its other keys or its items do."""

    def slot(hint: Any) -> _Slot:
        return _Slot(value_type(hint), value_type(hint).accepts(None))

    hint, unknown = declared.hint, _Slot(value_type(dict), False)
    origin, args = get_origin(hint), [arg for arg in get_args(hint) if arg is not type(None)]
    if origin is Annotated or (origin in UNIONS and len(args) == 1):
        return _parts(value_type(args[0]))
    with contextlib.suppress(NameError):
        if form_of(hint):
            return {member.name: slot(member.hint) for member in members_of(hint)}, unknown
    if origin in (list, dict) and args:
        return {}, slot(args[-1])
    return {}, slot(Any) if hint is Any else unknown


_parts = functools.lru_cache(1024)(_find_parts)


def mark_of(cell: Any) -> str | None:
    """The mark on the outermost dicts of a cell. They all have it if the first does."""
    if type(cell) is list:
        for item in cell:
            if type(item) is list and (mark := mark_of(item)):
                return mark
            if item is not None and type(item) is not list:
                return SPARSE_MARK if mark_of(item) == SPARSE_MARK else None
    elif type(cell) is dict:
        if len(cell) == 1 and type(cell.get(JSON_MARK)) is str:
            return JSON_MARK
        if cell.get(SPARSE_MARK, True) is None:
            return SPARSE_MARK
    return None


def unmarked(cell: Any, declared: ValueType) -> Any:
    """The value that was saved as a cell; the cell itself if it has no mark."""
    mark = mark_of(cell)
    if mark != JSON_MARK:
        return without_nulls(cell) if mark else cell
    try:
        return declared.restore(json.load_unique(cell[JSON_MARK]))
    except (ValueError, RecursionError) as error:
        raise mismatch(f"JSON in {JSON_MARK}", brief(cell[JSON_MARK]), f"Why: {error}") from None
