"""Numbering a lazy stack's rows.

A batch operation on the rows' numbers says which rows of which member end up where, so no
operation needs a rule of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..._base.errors import mismatch
from ..._leaves import Index, Names, Shape
from ..._leaves.ops import positions
from ..composite import regular


class Places(NamedTuple):
    """For each of some rows, its member and its number within that member."""

    member: Tensor
    row: Tensor

    def varies(self, dim: int) -> bool:
        """Whether a step along a dimension can lead to another member."""
        return bool((self.member != self.member.narrow(dim, 0, 1)).any())

    def unbind(self, dim: int) -> list[Places]:
        """The places at each position along a dimension."""
        return list(map(Places, self.member.unbind(dim), self.row.unbind(dim)))


class Grid(NamedTuple):
    """The batch dimensions before any in which the members differ."""

    shape: Shape
    dim: int
    """Where the members lie."""

    @classmethod
    def of(cls, batch: Shape, dim: int) -> Grid:
        """The grid of a stack along `dim`."""
        shape = regular(batch)
        if len(shape) <= dim:
            raise mismatch("members that agree before the stacked dimension", str(list(batch)))
        return cls(shape, dim)

    @property
    def inner(self) -> Shape:
        """One member's part of the shape."""
        return self.shape[: self.dim] + self.shape[self.dim + 1 :]

    def numbers(self) -> Tensor:
        """Each row's number."""
        return positions(self.shape)

    def locate(self, numbers: Tensor) -> Places:
        """Where the rows with these numbers are."""
        run, members = math.prod(self.shape[self.dim + 1 :]) or 1, self.shape[self.dim]
        return Places(numbers // run % members, numbers // (run * members) * run + numbers % run)


def index_of(
    numbers: Tensor, lead: Shape, batch: Shape, rename: Callable[[Names], Names] | None = None
) -> Index:
    """The index of rows that are counted through `lead`, the first dimensions of a batch."""
    key = tuple([numbers // math.prod(lead[at + 1 :]) % size for at, size in enumerate(lead)])
    return Index(key, batch, shape=(*numbers.shape, *batch[len(lead) :]), renaming=rename)
