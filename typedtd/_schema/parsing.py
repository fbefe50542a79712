"""What `parse` converts: rows of dicts into columns, and those into tensors without loss."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.dtypes import Family, dtype_name, holds
from .._base.errors import ValidationError, brief, mismatch
from .._base.keys import nest
from .._leaves import Shape, describe, is_mapping
from .._leaves.casting import check_fits
from .._leaves.dense import NUMBERS, innermost, to_tensor
from .._leaves.rows import map_rows, renest, unnest
from .._values import ValueType, json, same_value
from .._values.marks import unmarked, without_refused_nulls
from .._values.nanoseconds import listed
from .markers import UNSET

GAP = (
    "a value in every row",
    "nothing",
    "Even an optional field is in all rows or none; a ragged one takes []",
)
"""What is expected of a row that lacks a key, what is found, and the fix."""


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
        raise mismatch(*GAP)


def other_shape(first: Sequence[Any], shape: Sequence[Any]) -> tuple[str, str, str]:
    """What is expected of a row whose shape is not the first row's, what is found, and the fix."""
    hint = "If rows differ in length, declare that dimension as '~name'"
    return f"the first row's shape {list(first)}", f"shape {list(shape)}", hint


def from_cell(declared: ValueType, cell: Any) -> Any:
    """A value as its declared type, also from JSON text or a struct, as tables hold it."""
    if type(cell) in declared.builtins:
        return cell
    cell = unmarked(cell, declared)
    try:
        return declared.convert(cell)
    except ValidationError:
        with contextlib.suppress(ValueError, RecursionError):
            if not isinstance(cell, str):
                return declared.convert(without_refused_nulls(cell, declared))
            if cell[:1] in ("[", "{"):
                return declared.convert(declared.restore(json.load_unique(cell)))
        raise


def _mapping(row: Any) -> Mapping[str, Any]:
    if type(row) is not dict and not is_mapping(row):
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


_NOT_IN_JSON = {"nan": math.nan, "infinity": math.inf, "-infinity": -math.inf}
_ARRAYS = (Tensor, np.ndarray, np.generic)


def measure(value: Any) -> Shape | None:
    """The shape of a tensor, an array or nested lists, going by their first items."""
    shape: Shape = ()
    while isinstance(value, (list, tuple)):
        shape += (len(value),)
        value = value[0] if value else 0
    if isinstance(value, _ARRAYS) and not getattr(value, "is_nested", False):
        return (*shape, *value.shape)
    return shape if isinstance(value, NUMBERS) else None


def convert(value: Any, declared: torch.dtype | Family | None, batch: Shape) -> Tensor:
    """The value as a tensor of the declared dtype. A floating dtype rounds; no other changes it."""
    tensor = _read(value, declared, batch)
    dtype = dtype_for(tensor, declared, chosen=isinstance(innermost(value), _ARRAYS))
    if tensor.dtype is dtype or tensor.numel() == 0:
        return tensor.to(dtype)
    if tensor.is_complex() and not dtype.is_complex:
        raise mismatch(dtype_name(dtype), dtype_name(tensor.dtype))
    check_fits(tensor, dtype, len(batch))
    return tensor.to(dtype)


def _read(value: Any, declared: torch.dtype | Family | None, batch: Shape) -> Tensor:
    """The numbers in whichever dtype holds them as they are."""
    if isinstance(value, Tensor):
        return value
    if isinstance(innermost(value), Tensor):
        if len(set(_dtypes_in(value))) == 1:
            return to_tensor(value)
        value = _as_numbers(value)  # torch would promote them, and round
    try:
        array = np.array(value)  # always a copy: environments reuse their buffers
    except (TypeError, ValueError, RuntimeError):
        array = np.array(None)
    if array.dtype.kind == "U" and isinstance(value, (str, list)):
        with contextlib.suppress(ValueError):
            array = np.array(_as_numbers(value))
    exact = isinstance(declared, torch.dtype) and not (
        declared.is_floating_point or declared.is_complex
    )
    if array.dtype.kind == "O" and array.ndim and all(type(x) in NUMBERS for x in array.flat):
        array = _from_objects(array, declared if exact else None, batch)
    elif exact and isinstance(value, (list, tuple)) and _may_have_rounded(array):
        array = _from_objects(np.array(value, dtype=object), declared, batch)
    if array.dtype.kind not in "biufc":
        _blame_rows(value, batch)
        raise mismatch("numbers in a regular shape", describe(value))
    # NumPy gives Python's largest integers a twin of uint64, which torch does not know.
    return to_tensor(array.view(np.uint64) if array.dtype.char == "Q" else array)


def _dtypes_in(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [dtype for item in value for dtype in _dtypes_in(item)]
    return [getattr(value, "dtype", None)]


def _as_numbers(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_as_numbers(item) for item in value]
    if isinstance(value, str):
        return _NOT_IN_JSON.get(value.lower(), value)
    return listed(value) if isinstance(value, _ARRAYS) else value


def _may_have_rounded(array: Any) -> bool:
    """NumPy makes floats of integers that stand beside a float."""
    return array.dtype.kind == "f" and bool((np.abs(array) >= 2**53).any())


def _from_objects(array: Any, dtype: Any, batch: Shape) -> Any:
    dtype = dtype or torch.float64

    def check(numbers: Any) -> None:
        for number in numbers:
            if not holds(dtype, number):
                raise mismatch(f"values that {dtype_name(dtype)} can hold", brief(number))

    if batch and array.shape[: len(batch)] == batch:
        map_rows(check, list(array.reshape(math.prod(batch), -1)), batch)
    else:
        check(array.flat)
    return array.astype(dtype_name(dtype))


def _blame_rows(value: Any, batch: Shape) -> None:
    """Raise for the rows that are not numbers, or whose shape is not the first row's."""
    if not batch or not isinstance(value, (list, tuple)):
        return
    rows = unnest(value, batch)

    def check(row: Any) -> None:
        shape, first = tuple(_read(row, None, ()).shape), measure(rows[0])
        if first is not None and shape != first:
            raise mismatch(*other_shape(first, shape))

    map_rows(check, rows, batch)


def dtype_for(
    tensor: Tensor, declared: torch.dtype | Family | None, *, chosen: bool
) -> torch.dtype:
    """`chosen`: the dtype came with the data, where Python numbers have none."""
    if isinstance(declared, torch.dtype):
        return declared
    if declared is not None:
        return tensor.dtype if chosen and tensor.dtype in declared.members else declared.default
    if chosen or not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.dtype
    real = torch.get_default_dtype()
    return real.to_complex() if tensor.is_complex() else real
