"""Batch operations on a lazy stack.

A batch operation on the rows' numbers says which rows of which member end up where, so no
operation needs a rule of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from ..._base.errors import mismatch
from ..._base.torch import shares_memory
from ..._leaves import Index, Join, Names, Rebatch, Shape
from ..._leaves.ops import positions
from ..._record import Record, cat
from ..composite import Composite, regular
from ..views import Indexed, live_view
from .storage import Stacked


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


class LazyMoves(Composite):
    """A result is a stack of the members or of views of them; of copies where torch would copy."""

    __slots__ = ()

    _data: Stacked
    _is_lazy: ClassVar[bool] = True

    @property
    def _grid(self) -> Grid:
        return Grid.of(self._batch, self._data.dim)

    def _unbind_batch(self, dim: int) -> tuple[Self, ...]:
        return tuple(self._members) if dim == self._data.dim else super()._unbind_batch(dim)

    def _join(self, parts: Sequence[Any], op: Join, batches: Sequence[Shape]) -> Any:
        dim = self._data.dim
        if op.stacking:
            return Record._classes.lazy._from_members(
                [part._map(torch.clone) for part in parts], op.dim, None
            )
        if op.dim == dim:
            members = [member for part in parts for member in part._unbind_batch(dim)]
            return self._rebuild_around([member._map(torch.clone) for member in members])
        # This raises unless the sizes agree. Those that are -1 are left to the members' joins.
        op.batch([tuple([max(size, 0) for size in part._batch]) for part in parts])
        peers = zip(*[part._unbind_batch(dim) for part in parts], strict=True)
        return self._rebuild_around([cat(members, op.dim - (op.dim > dim)) for members in peers])

    def _rebatch(self, op: Rebatch, batch: Shape | None = None) -> Any:
        numbers = self._grid.numbers()
        self._check_addressable(op)
        picked = op.fn(numbers)
        # With one row in several places, an assignment would keep only one of their values.
        is_view = shares_memory(picked, numbers) and not _is_expanded(picked)
        return self._pick_rows(picked, op, op.copies or not is_view)

    def _view_members(self, index: Index) -> Any:
        op = index.rebatch()
        self._check_addressable(op)
        return self._pick_rows(index.take(self._grid.numbers()), op, copies=False)

    def _pick_rows(self, numbers: Tensor, op: Rebatch, copies: bool) -> Any:
        """The record of the rows with these numbers, which `op` has picked."""
        grid = self._grid
        if not numbers.numel():
            return self._stand_in()._rebatch(op)
        places = grid.locate(numbers)
        if _is_scattered(places, grid):
            view = Indexed.view(self, index_of(numbers, grid.shape, self._batch, op.rename))
            return view._map(lambda tensor: tensor) if copies else view
        return self._assemble_stack(places, self._names and op.rename(self._names), copies)

    def _stand_in(self) -> Any:
        """The first member in the place of each, to give a result without rows its fields."""
        grid, first = self._grid, self._members[0]
        record = first._unsqueeze_batch(grid.dim)._expand_batch(
            grid.shape + first._batch[len(grid.inner) :]
        )
        record._rename(self._names)
        return record

    def _assemble_stack(self, places: Places, names: Names | None, copies: bool) -> Any:
        """Stack along each dimension that crosses members, down to pieces of one member."""
        inner, shape = self._grid.inner, places.member.shape
        for dim, size in enumerate(shape):
            is_spare = len(shape) > len(inner) and (size == 1 or not inner)
            if is_spare or places.varies(dim):
                rest = names and names[:dim] + names[dim + 1 :]
                pieces = [self._assemble_stack(part, rest, copies) for part in places.unbind(dim)]
                return Record._classes.lazy._from_members(pieces, dim, names)
        member = self._members[int(places.member.reshape(-1)[0])]
        if shape == inner and places.row.equal(positions(inner)):
            return member._map(torch.clone) if copies else member
        own = names[: len(shape)] if names else (None,) * len(shape)
        index = index_of(places.row, inner, member._batch, lambda old: own + old[len(inner) :])
        if copies:
            return member._rebatch(index.rebatch())._map(torch.clone)
        return live_view(member, index)


def _is_expanded(numbers: Tensor) -> bool:
    return any(
        [size > 1 and not step for size, step in zip(numbers.shape, numbers.stride(), strict=True)]
    )


def _is_scattered(places: Places, grid: Grid) -> bool:
    """Whether a stack would have to cut members into several pieces, at worst one for each row."""
    shape = places.member.shape
    pieces = math.prod([size for dim, size in enumerate(shape) if places.varies(dim)])
    is_partial = math.prod(shape) // pieces < math.prod(grid.inner)
    return is_partial and pieces > len(torch.unique(places.member))
