"""What an Arrow column could be a field of, from its type and Arrow's kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..._base.dtypes import BY_NAME, Floating, dtype_name
from ..._leaves import RaggedNode
from ..._leaves.nodes import STRIDED
from ..table import Hint
from .numbers import Numbers, dtype_of, innermost_type, is_list
from .shaped import shaped_node


class Look(NamedTuple):
    """A column that a tensor can hold."""

    shape: tuple[int | None, ...]
    """Of a row, with None for a ragged axis."""
    dtype: str | None
    """None if the column has only empty lists, and so no type."""
    lengths: bytes
    """Of the ragged axis, or else of the first."""
    extremes: tuple[int, ...] = ()
    """The least and the greatest integer."""


def look_at(array: pa.Array, hint: Hint, rank: int) -> Look | None:
    """None if no tensor can hold a column. Its first `rank` lists count as the batch."""
    if hint.get("kind") == STRIDED and (rows := saved_rows(array, hint, rank)):
        return Look(rows.row_shape(), dtype_name(rows.values.dtype), b"")
    is_untyped = pa.types.is_null(innermost_type(array.type)) and is_list(array.type)
    numbers = Numbers.of(array.cast(_typed(array.type)) if is_untyped else array)
    if numbers is None or len(numbers.levels) < rank:
        return None
    shape, levels = numbers.sizes()[rank:], numbers.levels[rank:]
    varying = [axis for axis, size in enumerate(shape) if size is None]
    if not varying and hint.get("kind") == "ragged" and hint["axis"] < len(shape):
        varying = [hint["axis"]]
    elif not numbers.rows and levels and levels[0] is None:
        varying = [0]
    lengths = np.full(numbers.rows * bool(shape), shape[0] or 0 if shape else 0, np.int64)
    if varying:
        node: RaggedNode | None = numbers.ragged(varying[0], rank)
        if node is None:
            return None
        shape, lengths = list(node.row_shape()), node.partition.lengths().numpy()
    dtype = None if is_untyped else dtype_name(saved_dtype(numbers, hint))
    is_counted = pa.types.is_integer(numbers.values.type) and len(numbers.values)
    extremes = tuple(pc.min_max(numbers.values).as_py().values()) if is_counted else ()
    return Look(tuple(shape), dtype, lengths.tobytes(), extremes)


def _typed(kind: pa.DataType) -> pa.DataType:
    return pa.large_list(_typed(kind.value_type)) if is_list(kind) else pa.float32()


def saved_dtype(numbers: Numbers, hint: Hint) -> torch.dtype:
    """The column's, or the one that was widened to it if that still holds every number."""
    own: Any = dtype_of(numbers.values.type)
    if own is torch.float32 and "dtype" in hint:
        own = _narrowed(Numbers(numbers.values, [], len(numbers.values)).dense(), hint).dtype
    return own  # type: ignore[no-any-return]


def saved_rows(array: pa.Array, hint: Hint, rank: int) -> RaggedNode | None:
    """A column that had several ragged dimensions, if it still has."""
    node = shaped_node(array, rank, hint.get("shape"))
    return node and node._replace(values=_narrowed(node.values, hint))


def _narrowed(values: Any, hint: Hint) -> Any:
    saved = BY_NAME.get(hint.get("dtype", ""))
    if values.dtype is not torch.float32 or saved is values.dtype or saved not in Floating.members:
        return values
    narrow = values.to(saved)
    return narrow if torch.allclose(narrow.float(), values, 0, 0, equal_nan=True) else values


def may_spell_numbers(array: pa.Array, spellings: list[str]) -> bool:
    """Whether a column has nothing but these words, in lists or not."""
    if innermost_type(array.type) != pa.string():
        return False
    while is_list(array.type):
        array = array.flatten()
    return len(array) > 0 and array[0].as_py() in spellings
