"""Rows of dicts, turned into a dict of columns for `parse`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._base.errors import brief, mismatch
from .._base.keys import nest
from .._leaves import Shape, describe
from .._leaves.rows import map_rows, renest, unnest
from .._values import same_value
from .markers import UNSET


class Column(list[Any]):
    """One key's values in every row, as lists nested like the rows."""

    def __init__(self, cells: list[Any], batch: Shape) -> None:
        super().__init__(renest(cells, batch))
        self.cells = cells
        self.batch = batch

    def is_blank(self) -> bool:
        """Whether no row has a value."""
        return all(cell is UNSET or cell is None for cell in self.cells)

    def require_every_row(self) -> None:
        """Raise if some rows lack the key."""
        if any(cell is UNSET for cell in self.cells):
            map_rows(_present, self.cells, self.batch)

    def only_value(self) -> Any:
        """The value that every row repeats."""

        def repeated(cell: Any) -> None:
            if not same_value(cell, self.cells[0]):
                raise mismatch(
                    f"the first row's {brief(self.cells[0])} in all",
                    brief(cell),
                    "For one value per row, declare it NonTensor[...]",
                )

        map_rows(repeated, self.cells, self.batch)
        return self.cells[0]


def _present(cell: Any) -> None:
    if cell is UNSET:
        raise mismatch(
            "a value in every row",
            "nothing",
            "Even an optional field is in all rows or none; a ragged one takes []",
        )


def _mapping(row: Any) -> Mapping[str, Any]:
    if type(row) is not dict and not isinstance(row, Mapping):
        raise mismatch("a dict for each row", describe(row))
    return row if all(type(key) is str for key in row) else nest(row.items())


def to_columns(rows: list[Any] | tuple[Any, ...], schema: Any) -> tuple[dict[str, Column], Shape]:
    """The columns of dicts that lie in nested lists, and the shape of those lists."""
    batch: Shape = ()
    level: Any = rows
    while isinstance(level, (list, tuple)):
        batch += (len(level),)
        level = level[0] if level else None
    dicts = map_rows(_mapping, unnest(rows, batch), batch)
    keys = dict.fromkeys(key for row in dicts for key in row)
    if not dicts and schema is not None:  # no row names the keys
        keys = {key: None for key, f in schema.fields.items() if f.required and f.spec.is_batched}
    return {key: Column([row.get(key, UNSET) for row in dicts], batch) for key in keys}, batch
