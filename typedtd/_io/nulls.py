"""Refusing, filling and marking the nulls of an Arrow table."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from .._base.errors import Fault, ValidationError
from .._base.keys import Path

IsObjects = Callable[[Path], bool]
"""Whether a column, or a member of a struct, is read as objects whatever its type."""


def refuse(table: pa.Table) -> None:
    """Raise if there is a null at any depth."""
    faults = [
        Fault((name,), "no null, as nulls='raise'", "some")
        for name, column in zip(table.column_names, table.columns, strict=True)
        if any(map(_has_null, column.chunks))
    ]
    if faults:
        raise ValidationError(faults, "the table")


def filled(table: pa.Table, is_objects: IsObjects) -> pa.Table:
    """The table with NaN, zero or an empty list for each null in what becomes a tensor."""
    columns = [
        pa.chunked_array(
            [_filled(part, (name,), is_objects) for part in column.chunks], column.type
        )
        for name, column in zip(table.column_names, table.columns, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=table.schema) if columns else table


def masks(table: pa.Table, is_objects: IsObjects) -> Iterator[tuple[Path, torch.Tensor]]:
    """Which rows have a value, for each column or member of a struct that has a null row."""

    def walk(path: Path, column: Any) -> Iterator[tuple[Path, torch.Tensor]]:
        if pa.types.is_struct(column.type) and column.type.num_fields and not is_objects(path):
            for field, member in zip(column.type, column.flatten(), strict=True):
                yield from walk((*path, field.name), member)
        elif column.null_count:
            yield path, torch.from_numpy(column.is_valid().to_numpy().copy())

    for name, column in zip(table.column_names, table.columns, strict=True):
        yield from walk((name,), column)


def _has_null(array: Any) -> bool:
    kind = array.type
    if array.null_count:
        return True
    if isinstance(array, pa.ExtensionArray):
        return _has_null(array.storage)
    if pa.types.is_dictionary(kind):
        return _has_null(array.dictionary) and _has_null(array.dictionary_decode())
    if pa.types.is_struct(kind):
        return any(map(_has_null, array.flatten()))
    if pa.types.is_map(kind):
        return _has_null(pa.ListArray.from_arrays(array.offsets, array.values).flatten())
    return hasattr(array, "flatten") and _has_null(array.flatten())


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def _is_dense(kind: Any) -> bool:
    if isinstance(kind, pa.FixedShapeTensorType) or pa.types.is_fixed_size_list(kind):
        return _is_dense(kind.value_type)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def _filled(array: Any, path: Path, is_objects: IsObjects) -> Any:
    kind = array.type
    if is_objects(path) or not _has_null(array):
        return array
    if pa.types.is_struct(kind) and kind.num_fields:
        members = [
            _filled(member, (*path, field.name), is_objects)
            for field, member in zip(kind, array.flatten(), strict=True)
        ]
        return pa.StructArray.from_arrays(members, fields=list(kind))
    if _is_list(kind) and _is_dense(kind.value_type):
        ends = np.cumsum([0, *array.value_lengths().fill_null(0).to_numpy()])
        return type(array).from_arrays(ends, _filled_dense(array.flatten()), type=kind)
    return _filled_dense(array) if _is_dense(kind) else array


def _filled_dense(array: Any) -> Any:
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return pa.ExtensionArray.from_storage(kind, _filled_dense(array.storage))
    is_null = array.is_null().to_numpy(zero_copy_only=False)
    if not pa.types.is_fixed_size_list(kind):
        blank = np.full(1, np.nan if pa.types.is_floating(kind) else 0, kind.to_pandas_dtype())
        places = np.where(is_null, len(array), np.arange(len(array)))
        return pa.concat_arrays([array, pa.array(blank)]).take(places)
    if not (size := kind.list_size):
        return pa.array([[]] * len(array), kind)
    # What lies under a null row is arbitrary.
    places = np.arange(len(array) * size) + array.offset * size
    values = array.values.take(pa.array(places, mask=is_null.repeat(size)))
    return pa.FixedSizeListArray.from_arrays(_filled_dense(values), type=kind)
