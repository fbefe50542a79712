"""pandas frames: a row per row, and a column per field."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._base.dtypes import BY_NAME, dtype_name
from ..._base.errors import ValidationError, brief, gather, mismatch
from ..._base.keys import MAX_DEPTH, Path
from ..._base.libraries import library
from ..._leaves import (
    Entry,
    MetaData,
    Node,
    ObjectsNode,
    Ragged,
    RaggedNode,
    Repeated,
    Rows,
    Shape,
    SharedTensorNode,
    SharedValueNode,
    Tree,
    UnbatchedLeaf,
    as_leaf,
    describe,
)
from ..._leaves.dense import to_tensor
from ..._leaves.nodes import STRIDED
from ..._leaves.ops import bad_rows
from ..._leaves.partition import Partition
from ..._leaves.rows import map_rows, renest
from ..._leaves.shapes import Shapes
from ..._leaves.strided import Strided
from ..._record import Record
from ..._schema import Schema, StridedSpec, nested_schema, spec_of
from ..._schema.parsing import Column, convert
from ..._values import ANY
from ..table import each_column
from ..tree import is_text, to_array

_HINTS_KEY = "typedtd"
"""In `frame.attrs`: what the cells cannot say, for `from_pandas` without a class."""
_HINTS_VERSION = 1
_NUMERIC = "biufc"


# A record as a frame


def to_frame(record: Record, separator: str | None) -> Any:
    """A frame that shares no numbers with the record."""
    pandas = library("pandas")
    columns = each_column(record, separator, lambda _, node: _column(node, record._batch[0]))
    series = {
        name: pandas.Series(cells, dtype=_dtype(cells)) for name, (cells, _) in columns.items()
    }
    frame = pandas.DataFrame(series, index=pandas.RangeIndex(record._batch[0]))
    frame.attrs[_HINTS_KEY] = {
        "version": _HINTS_VERSION,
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


def _column(node: Node, count: int) -> tuple[Any, dict[str, Any]]:
    """A node's cells, and its hint."""
    hint: dict[str, Any] = {"kind": node.kind}
    if isinstance(node, ObjectsNode):
        return renest(node.values, node.batch), hint | {"shape": list(node.batch[1:])}
    if isinstance(node, SharedValueNode):
        stored = {} if count else {"value": node.declared.store(node.value)}
        return [node.value] * count, hint | stored
    tensor = node.values if isinstance(node, RaggedNode) else node.tensor
    array = to_array(tensor).copy()
    hint["dtype"] = dtype_name(tensor.dtype)
    if isinstance(node, RaggedNode):
        rows = node._replace(values=torch.from_numpy(array)).rows()
        cells = _objects([row.numpy() for row in rows])
        return cells, hint | {"shape": list(node.row_shape())}
    if isinstance(node, SharedTensorNode):
        if not count:
            raise mismatch("a row to hold it", describe(node), "Call exclude() first")
        return _objects([array] * count), hint
    if array.ndim == 1:
        return array, {}
    return _objects(list(array)), hint | {"shape": list(array.shape[1:])}


def _objects(cells: list[Any]) -> Any:
    return np.fromiter(cells, object, len(cells))


# A frame as a record's entries


def from_frame(
    frame: Any, schema: Schema | None, separator: str | None, dtype: torch.dtype | None
) -> Tree:
    """Copies of a frame's columns, and of its index if that holds data."""
    if not isinstance(frame, library("pandas").DataFrame):
        raise TypeError(f"expected a pandas DataFrame, not {describe(frame)}")
    hints = frame.attrs.get(_HINTS_KEY)
    if not isinstance(hints, dict) or hints.get("version") != _HINTS_VERSION:
        hints = {"name": None, "columns": {}, "records": {}}
    columns: dict[str, Any] = {}
    for label, series in [*_index_columns(frame.index), *frame.items()]:
        _place(columns, _path(label, separator), series)
    return _FrameReader(hints, separator or "", dtype).tree(columns, schema, (), (len(frame),))


def _index_columns(index: Any) -> list[tuple[Any, Any]]:
    """An index of integers without a name only numbers the rows."""
    if index.nlevels == 1 and index.name is None and (index.dtype.kind in "iu" or index.empty):
        return []
    unnamed = ["index"] if index.nlevels == 1 else [f"level_{at}" for at in range(index.nlevels)]
    return [
        (unnamed[at] if name is None else name, index.get_level_values(at).to_series())
        for at, name in enumerate(index.names)
    ]


def _path(label: Any, separator: str | None) -> Path:
    levels = [str(level) for level in (label if isinstance(label, tuple) else (label,))]
    while len(levels) > 1 and not levels[-1]:  # pandas pads the short labels of a MultiIndex
        levels.pop()
    path = [
        key
        for level in levels
        for key in ([level] if separator is None else level.split(separator))
    ]
    if len(path) > MAX_DEPTH:
        raise mismatch(f"at most {MAX_DEPTH} levels of nested records", brief(label))
    return tuple(path)


def _place(columns: dict[str, Any], path: Path, series: Any) -> None:
    node: Any = columns
    for key in path[:-1]:
        node = node.setdefault(key, {}) if isinstance(node, dict) else node
    if not isinstance(node, dict) or path[-1] in node:
        raise mismatch("one column for each key", f"several for {'.'.join(path)!r}", "Rename one")
    node[path[-1]] = series


class _FrameReader:
    """One conversion of a frame."""

    def __init__(self, hints: dict[str, Any], separator: str, dtype: torch.dtype | None) -> None:
        self._hints, self._separator, self._dtype = hints, separator, dtype

    def tree(
        self, columns: dict[str, Any], schema: Schema | None, path: Path, batch: Shape
    ) -> Tree:
        def entry(key: str, column: Any) -> Entry:
            spec = spec_of(schema, key)
            if isinstance(column, dict):
                return self.tree(column, nested_schema(spec), (*path, key), batch)
            if _is_unset(schema, key, column):
                return None
            hint = self._hints["columns"].get(self._separator.join((*path, key)), {})
            return self._cast(_entry(column, spec, hint), batch)

        entries = gather(columns.items(), entry, "the frame")
        extra = self._hints["records"].get(self._separator.join(path)) if path else ()
        if extra is None:  # then a declared field, or the parent, gives the batch size
            return Tree(entries, None)
        return Tree(entries, (*batch, *extra), (self._hints["name"], *[None] * len(extra)))

    def _cast(self, entry: Entry, batch: Shape) -> Entry:
        leaf = as_leaf(entry)
        if self._dtype is None or (payload := leaf._payload()) is None:
            return entry
        return leaf._with_payload(convert(payload, self._dtype, batch if payload is entry else ()))


def _is_unset(schema: Schema | None, key: str, series: Any) -> bool:
    """Whether an optional field's column has nothing but gaps. NaN in floats is a value."""
    field = schema and schema.fields.get(schema.aliases.get(key, key))
    if not (field and field.optional) or series.empty:
        return False
    is_float = series.dtype.kind in "fc" and not hasattr(series.dtype, "numpy_dtype")
    return not is_float and bool(series.isna().all())


# A column as an entry


def _entry(series: Any, spec: Any, hint: dict[str, Any]) -> Entry:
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
    if kind == STRIDED or isinstance(spec, StridedSpec):
        return _strided(series, spec, hint)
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


def _strided(series: Any, spec: Any, hint: dict[str, Any]) -> Any:
    form = tuple(hint.get("shape", ()))
    if series.empty:
        values, sizes = _nothing(hint).view(0), torch.zeros(0, len(form), dtype=torch.int64)
        return Strided.around(values, Shapes.having(sizes, form))
    rows = [to_tensor(array) for array in _arrays(series)]
    leaf = Strided.of(rows, (len(rows),))
    axes = [at for at, size in enumerate(form) if size is None]
    return leaf.ragged_in(axes) if spec is None and len(form) == rows[0].ndim else leaf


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
