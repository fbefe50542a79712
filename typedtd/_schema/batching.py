"""What `parse` makes of the lists in a dict, which may or may not have an item for each row."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._base.errors import Fault, ValidationError, brief
from .._base.keys import Path
from .._leaves import Shape
from .._leaves.rows import unnest
from .._values import ValueType, same_value
from .._values.nanoseconds import listed
from .model import Schema, nested_schema, spec_of
from .objects import MetaSpec, RecordSpec, RowsSpec
from .parsing import from_cell
from .spec import Spec


def batch_of_lists(schema: Schema, values: Mapping[str, Any]) -> Shape | None:
    """The batch size of per-row lists, if their types leave only one way to read them."""
    columns = [
        (spec.type, listed(value) if isinstance(value, np.ndarray) else value)
        for _, spec, value in _given(schema, values, ())
        if isinstance(spec, RowsSpec)
    ]
    if not columns or not isinstance(columns[0][1], (list, tuple)):
        return None
    declared, cell = columns[0]
    batch: Shape = ()
    batches = [batch] if _converts(declared, cell) else []
    while isinstance(cell, (list, tuple)):
        batch, is_empty = (*batch, len(cell)), not cell
        cell = None if is_empty else cell[0]
        if is_empty or _converts(declared, cell):
            batches.append(batch)
    if not batches:  # a bad value, which its field will report
        return batch[:1]
    if len(batches) > 1:
        batches = [each for each in batches if all(_fills(*column, each) for column in columns)]
    if len(batches) != 1 or (len(batches[0]) > 1 and batches[0][-1] == 1):
        return None
    return batches[0] or None


def check_metadata(schema: Schema, values: Mapping[str, Any], batch: Shape) -> None:
    """Refuse a list that could be a metadata field's value, or a column that repeats the value."""
    faults = [
        Fault(
            path,
            f"one {spec.type} for the whole batch",
            f"{brief(value)}, which may be that, or its first item repeated in every row",
            "Wrap the one that you mean in MetaData(...), or parse the table itself",
        )
        for path, spec, value in _given(schema, values, ())
        if type(value) is list
        and isinstance(spec, MetaSpec)
        and value
        and batch == (len(value),)
        and all(same_value(item, value[0]) for item in value)
        and _converts(spec.type, value)
        and _converts(spec.type, value[0])
    ]
    if faults:
        raise ValidationError(faults, schema.name)


def _given(
    schema: Schema, values: Mapping[str, Any], path: Path
) -> Iterator[tuple[Path, Spec | None, Any]]:
    """The values, with those of the nested records that add no dimension."""
    for key, value in values.items():
        spec = spec_of(schema, key)
        if not isinstance(spec, RecordSpec):
            yield (*path, key), spec, value
        elif isinstance(value, dict) and not spec.shape and (inner := nested_schema(spec)):
            yield from _given(inner, value, (*path, key))


def _converts(declared: ValueType, cell: Any) -> bool:
    try:
        from_cell(declared, cell)
    except ValidationError:
        return False
    return True


def _fills(declared: ValueType, value: Any, batch: Shape) -> bool:
    try:
        return all(_converts(declared, cell) for cell in unnest(value, batch))
    except ValidationError:
        return False
