"""Members that differ in their lengths, as ragged data."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._base.errors import gather
from ..._leaves import Entry, Ragged, Shape
from ..._leaves.partition import Partition
from ..._record import Record, cat, new, stack
from ..composite import Uneven


def ragged_leaf(rows: list[Any], batch: Shape) -> Ragged:
    """Tensors as a ragged leaf, along the first axis in which they differ."""
    shapes = [tuple(row.shape) for row in rows if isinstance(row, Tensor)]
    sizes = list(zip(*shapes, strict=False))
    axis = next((at for at, column in enumerate(sizes) if len(set(column)) > 1), 0)
    return Ragged._from_rows(rows, batch, lambda rank: axis)


def ragged_stack(members: list[Any], batch: Shape) -> Any:
    """Records as one along a new first dimension, with whatever differs in length as ragged."""
    first = members[0]
    if batch[1:2] == (-1,):
        lengths = torch.tensor([member._batch[0] for member in members], device="cpu")
        flat = cat([member._copy(plain=True) for member in members])
        return Record._classes.jagged._from_flat(flat, Partition.of(lengths), None)
    lazy = Record._classes.lazy._from_members(members, 0, None)
    if -1 in batch or not any([isinstance(entry, Uneven) for _, entry in lazy._walk()]):
        return stack(members)

    def joined(key: str, entry: Entry) -> Entry:
        column = [member._data.get(key) for member in members]
        if isinstance(entry, Record):
            return ragged_stack(column, entry._batch)
        if not isinstance(entry, Uneven):
            return entry
        if not all([isinstance(part, Tensor) for part in column]):
            entry._refuse()
        rank = len(first._batch)
        return ragged_leaf([row for part in column for row in part[None].flatten(0, rank)], batch)

    data = gather(lazy._data.items(), joined, type(first).__name__)
    return new(first._classes.plain, data, batch, lazy._derived_traits())
