"""A frame's column as an entry."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._base.dtypes import BY_NAME
from ...._base.errors import ValidationError, brief, mismatch
from ...._base.libraries import library
from ...._leaves import Entry, MetaData, Ragged, Repeated, Rows, UnbatchedLeaf
from ...._leaves.dense import to_tensor
from ...._leaves.ops import bad_rows
from ...._leaves.partition import Partition
from ...._leaves.rows import map_rows
from ...._schema.columns import Column
from ...._values import ANY

_NUMERIC = "biufc"


def to_entry(series: Any, spec: Any, hint: dict[str, Any]) -> Entry:
    """The kind is the declared field's, or else the hint's, or else the first that fits."""
    if isinstance(series.dtype, library("pandas").CategoricalDtype):
        series = series.astype(object if series.hasnans else series.dtype.categories.dtype)
    if spec is not None:
        return _as_kind(spec.kind, series, spec, hint)
    # A hint may be stale, as the frame may have been edited since.
    for kind in filter(None, (hint.get("kind"), "tensor", "ragged")):
        try:
            return _as_kind(kind, series, None, hint if kind == hint.get("kind") else {})
        except ValidationError:
            continue
    return Rows._of(_cells(series, {}), (len(series),))


def _as_kind(kind: str, series: Any, spec: Any, hint: dict[str, Any]) -> Entry:
    batch = (len(series),)
    if kind == "tensor":
        return _dense(series, hint)
    if kind == "ragged":
        return _ragged(series, spec, hint)
    if kind == "unbatched":
        rows = _dense(series, hint)
        return UnbatchedLeaf(_only(list(rows)).clone())
    cells = _cells(series, hint)
    if kind not in ("metadata", "repeated"):
        inner = hint.get("shape", ()) if hint.get("kind") == "rows" else ()
        return Rows._nested(cells, (*batch, *inner))
    stored = not cells and "value" in hint
    value = getattr(spec, "type", ANY).restore(hint["value"]) if stored else _only(cells)
    return (MetaData if kind == "metadata" else Repeated)(value)


def _only(cells: list[Any]) -> Any:
    if not cells:
        raise mismatch("a row to take the value from", "none")
    return Column(cells, (len(cells),)).only_value()


def _cells(series: Any, hint: dict[str, Any]) -> list[Any]:
    """Python values, with None for each of pandas' ways to say that one is missing."""
    pandas, cells = library("pandas"), series.tolist()
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in _NUMERIC:
        return cells  # type: ignore[no-any-return]
    gaps = series.isna().tolist()
    is_text = all(gap or isinstance(cell, str) for cell, gap in zip(cells, gaps, strict=True))
    if series.dtype == object and (hint or not is_text):  # there NaN may be a value
        gaps = [cell is pandas.NA or cell is pandas.NaT for cell in cells]
    return [None if gap else _builtin(cell, pandas) for cell, gap in zip(cells, gaps, strict=True)]


def _builtin(cell: Any, pandas: Any) -> Any:
    if isinstance(cell, pandas.Timestamp) and not cell.nanosecond:
        return cell.to_pydatetime()
    if isinstance(cell, pandas.Timedelta) and not cell.nanoseconds:
        return cell.to_pytimedelta()
    return cell


def _dense(series: Any, hint: dict[str, Any]) -> Tensor:
    dtype = getattr(series.dtype, "numpy_dtype", getattr(series.dtype, "subtype", series.dtype))
    if series.dtype.kind in _NUMERIC:
        if hasattr(series.dtype, "numpy_dtype") and series.hasnans:
            gaps = torch.tensor(series.isna().tolist(), device="cpu")
            raise bad_rows(gaps, "a number", "a missing value", "Call fillna() or dropna() first")
        return to_tensor(series.to_numpy(dtype, copy=True))
    if series.empty:
        return _nothing(hint)
    arrays = _arrays(series)

    def check(array: Any) -> None:
        if array.shape != arrays[0].shape:
            raise mismatch(f"the first row's shape {list(arrays[0].shape)}", str(list(array.shape)))

    map_rows(check, arrays, (len(arrays),))
    return to_tensor(np.stack(arrays))


def _ragged(series: Any, spec: Any, hint: dict[str, Any]) -> Ragged:
    shape = hint.get("shape", ())
    hinted = shape.index(None) if None in shape else None
    if series.empty:
        lengths = torch.zeros(0, dtype=torch.int64, device="cpu")
        return Ragged(_nothing(hint), Partition.of(lengths), hinted or 0)
    arrays = _arrays(series)
    model = max(arrays, key=lambda array: array.ndim)
    # An empty list has lost its inner dimensions.
    rows = [to_tensor(model[:0] if array.shape == (0,) else array) for array in arrays]
    sizes = zip(*[row.shape for row in rows], strict=False)
    varying = next((axis for axis, column in enumerate(sizes) if len(set(column)) > 1), 0)
    axis = varying if hinted is None else hinted
    return Ragged.of(rows, (len(rows),), spec.axis if spec else lambda rank: axis)


def _nothing(hint: dict[str, Any]) -> Tensor:
    if hint.get("dtype") not in BY_NAME or "shape" not in hint:
        raise mismatch("rows to take a dtype and shape from", "none")
    rest = [size for size in hint["shape"] if size is not None]
    return torch.empty((0, *rest), dtype=BY_NAME[hint["dtype"]], device="cpu")


def _arrays(series: Any) -> list[Any]:
    """The cells as arrays of one dtype, which an empty one takes from the others."""
    batch = (len(series),)
    arrays = map_rows(_array, series.tolist(), batch)
    dtype = next((array.dtype for array in arrays if array.size), arrays[0].dtype)

    def alike(array: Any) -> Any:
        if array.size and array.dtype != dtype:
            raise mismatch(f"{dtype} as in the first rows", str(array.dtype))
        return array.astype(dtype, copy=False)

    return map_rows(alike, arrays, batch)


def _array(cell: Any) -> Any:
    try:
        array = np.asarray(cell)
        if array.dtype == object and array.ndim:  # Arrow gives a matrix as an array of arrays
            array = np.array(array.tolist())
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in _NUMERIC or _rounded(cell, array):
        raise mismatch("numbers in a regular shape", brief(cell))
    return array


def _rounded(cell: Any, array: Any) -> bool:
    """NumPy makes floats of the integers in a list that also has a float."""
    if not isinstance(cell, (list, tuple)) or array.dtype.kind != "f":
        return False
    large = np.abs(array) >= 2**53
    return bool(large.any() and (np.array(cell, object) != array.astype(object))[large].any())
