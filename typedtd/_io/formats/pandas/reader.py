"""A frame as a record's entries."""

from __future__ import annotations

from typing import Any

import torch

from ...._base.errors import brief, gather, mismatch
from ...._base.keys import MAX_DEPTH, Path
from ...._base.libraries import library
from ...._leaves import Entry, Shape, Tree, as_leaf, describe
from ...._schema import Schema, nested_schema, spec_of
from ...._schema.numbers import convert
from .columns import to_entry
from .writer import HINTS_KEY, HINTS_VERSION


def from_frame(
    frame: Any, schema: Schema | None, separator: str | None, dtype: torch.dtype | None
) -> Tree:
    """Copies of a frame's columns, and of its index if that holds data."""
    if not isinstance(frame, library("pandas").DataFrame):
        raise TypeError(f"expected a pandas DataFrame, not {describe(frame)}")
    hints = frame.attrs.get(HINTS_KEY)
    if not isinstance(hints, dict) or hints.get("version") != HINTS_VERSION:
        hints = {"name": None, "columns": {}, "records": {}}
    columns: dict[str, Any] = {}
    for label, series in [*_index_columns(frame.index), *frame.items()]:
        _place(columns, _path(label, separator), series)
    return _Builder(hints, separator or "", dtype).tree(columns, schema, (), (len(frame),))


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


class _Builder:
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
            return self._cast(to_entry(column, spec, hint), batch)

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
