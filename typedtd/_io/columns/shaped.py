"""Rows with several ragged dimensions as Arrow columns, and back.

A row is a struct of its `data` and its `shape`, as in Arrow's `variable_shape_tensor`. Nested
lists, which cannot tell the sizes after an empty one, are for text and for other programs' files.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ..._base.errors import mismatch
from ..._leaves import RaggedNode
from ..._leaves.partition import Partition
from ..._leaves.shapes import Shapes
from ..damage import Damage
from ..tree import with_shapes
from .numbers import Numbers, dense_array, in_lists, is_list, lengths_of, with_lengths

_MEMBERS = ["data", "shape"]


def struct_array(node: RaggedNode, shapes: Tensor) -> pa.Array:
    """A struct for each row."""
    sizes = shapes.reshape(-1, shapes.shape[-1])
    if len(sizes) and sizes.max() >= 2**31:
        raise mismatch("sizes below 2**31", str(int(sizes.max())), "Use a safetensors file")
    data = with_lengths(dense_array(node.values), node.partition.offsets.diff().numpy(force=True))
    rows = pa.StructArray.from_arrays([data, dense_array(sizes.int())], _MEMBERS)
    return in_lists(rows, node.partition.batch)


def list_array(node: RaggedNode, shapes: Tensor) -> pa.Array:
    """Lists that nest as a row's dimensions do."""
    sizes = shapes.reshape(-1, shapes.shape[-1]).numpy(force=True)
    array = dense_array(node.values)
    for at in reversed(range(sizes.shape[1])):
        array = with_lengths(array, sizes[:, at].repeat(sizes[:, :at].prod(1)))
    return in_lists(array, node.partition.batch)


def shaped_node(array: pa.Array, rank: int, form: Sequence[Any] | None = None) -> RaggedNode | None:
    """The rows of a column of either sort, if it is one. The first `rank` lists count as the batch.

    Without a form, every dimension is ragged.
    """
    found = _from_structs(array, rank) or _from_lists(array, rank)
    if found is None:
        return None
    values, partition, shapes = found
    if form is None or len(form) != shapes.shape[-1]:
        form = [None] * shapes.shape[-1]
    try:
        return with_shapes(RaggedNode(values, partition, 0), shapes, list(form), "the column")
    except Damage as damage:
        raise mismatch("rows that have as many numbers as their shapes", str(damage)) from None


def _from_structs(array: pa.Array, rank: int) -> tuple[Tensor, Partition, Tensor] | None:
    batch = [len(array)]
    for _ in range(rank):
        size = lengths_of(array) if is_list(array.type) and not array.null_count else None
        if not isinstance(size, int):
            return None
        array, batch = array.flatten(), [*batch, size]
    if isinstance(array.type, pa.BaseExtensionType) and "permutation" not in str(array.type):
        array = array.storage
    if getattr(array.type, "names", None) != _MEMBERS:
        return None
    data, shape = map(Numbers.of, array.flatten())
    node, shapes = data and data.ragged(0), shape and shape.dense()
    if not node or shapes is None or shapes.ndim != 2 or shapes.is_floating_point():
        return None
    return (
        node.values,
        node.partition.reshaped(tuple(batch)),
        torch.unflatten(shapes.long(), 0, batch),
    )


def _from_lists(array: pa.Array, rank: int) -> tuple[Tensor, Partition, Tensor] | None:
    numbers = Numbers.of(array)
    if numbers is None or len(numbers.levels) <= rank or None in numbers.sizes()[:rank]:
        return None
    batch: Any = (numbers.rows, *numbers.sizes()[:rank])
    counts, columns = np.ones(math.prod(batch), np.int64), []
    for level in numbers.levels[rank:]:
        if level is None or not counts.all():  # an empty list has lost its inner dimensions
            return None
        sizes = np.full_like(counts, level) if isinstance(level, int) else level[_starts(counts)]
        if not (isinstance(level, int) or np.array_equal(level, sizes.repeat(counts))):
            return None
        counts = counts * sizes
        columns.append(sizes)
    shapes = torch.unflatten(torch.from_numpy(np.stack(columns, 1)), 0, batch)
    values: Any = Numbers(numbers.values, [], len(numbers.values)).dense()
    return values, Shapes.having(shapes), shapes


def _starts(counts: Any) -> Any:
    return counts.cumsum() - counts
