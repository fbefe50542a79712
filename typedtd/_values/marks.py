"""The members by which a struct in one of our tables says how it is to be read.

They are part of the values because `datasets`, polars and pandas drop a column's metadata.
"""

from __future__ import annotations

from typing import Any, Final

from .._base.errors import brief, mismatch
from . import json
from .types import ValueType

JSON_MARK: Final = "$typedtd.json"
"""The only member of a struct: the value, in the JSON of a record file."""
SPARSE_MARK: Final = "$typedtd.sparse"
"""A member that is always null: each null in its struct stands for a key that is not there."""


def without_nulls(value: Any) -> Any:
    """A value without the keys that are None, as a struct has those for keys that a row lacks."""
    if type(value) is dict:
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if type(value) is list else value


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
