"""A record as a frame."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...._base.dtypes import dtype_name
from ...._base.errors import mismatch
from ...._base.libraries import library
from ...._leaves import Ragged, Rows, describe
from ...._record import Record
from ...outgoing import each_column
from ...tree import is_text, to_array

HINTS_KEY = "typedtd"
"""In `frame.attrs`: what the cells cannot say, for `from_pandas` without a class."""
HINTS_VERSION = 1


def to_frame(record: Record, separator: str | None) -> Any:
    """A frame that shares no numbers with the record."""
    pandas = library("pandas")
    columns = each_column(record, separator, lambda _, leaf: _column(leaf, record._batch[0]))
    series = {
        name: pandas.Series(cells, dtype=_dtype(cells)) for name, (cells, _) in columns.items()
    }
    frame = pandas.DataFrame(series, index=pandas.RangeIndex(record._batch[0]))
    frame.attrs[HINTS_KEY] = {
        "version": HINTS_VERSION,
        "name": record._all_names()[0],
        "columns": {name: hint for name, (_, hint) in columns.items() if hint},
        "records": {
            (separator or "").join(path): list(entry._batch[1:])
            for path, entry in record._walk()
            if isinstance(entry, Record) and entry._batch[1:]
        },
    }
    return frame


def _dtype(cells: Any) -> Any:
    """Left to itself, pandas would make floats of mixed numbers, and NaN of None."""
    if isinstance(cells, np.ndarray):
        return cells.dtype
    kinds = set(map(type, cells))
    return None if kinds in ({bool}, {int}, {float}) or all(map(is_text, cells)) else object


def _column(leaf: Any, count: int) -> tuple[Any, dict[str, Any]]:
    """A leaf's cells, and its hint."""
    hint: dict[str, Any] = {"kind": leaf._kind}
    if isinstance(leaf, Rows):
        return leaf.tolist(), hint | {"shape": list(leaf.shape[1:])}
    if not leaf._numeric:
        return [leaf.data] * count, hint | ({} if count else {"value": leaf._type.store(leaf.data)})
    array = to_array(leaf._payload()).copy()
    hint["dtype"] = dtype_name(leaf._payload().dtype)
    if isinstance(leaf, Ragged):
        if len(leaf.partition.batch) > 1:
            raise mismatch("one batch dimension", describe(leaf), "Pad it, or exclude() it")
        rows = np.split(array, leaf.partition.offsets[1:-1].tolist())[:count]
        cells = _objects([np.moveaxis(row, 0, leaf.axis) for row in rows])
        return cells, hint | {"shape": list(leaf.row_shape())}
    if leaf._kind == "unbatched":
        if not count:
            raise mismatch("a row to hold it", describe(leaf), "Call exclude() first")
        return _objects([array] * count), hint
    if array.ndim == 1:
        return array, {}
    return _objects(list(array)), hint | {"shape": list(array.shape[1:])}


def _objects(cells: list[Any]) -> Any:
    return np.fromiter(cells, object, len(cells))
