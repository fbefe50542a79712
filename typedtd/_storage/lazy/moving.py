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

from ..._base.errors import ValidationError, mismatch
from ..._base.torch import shares_memory
from ..._leaves import Index, Join, Names, Rebatch, Shape
from ..._leaves.dense import disagreement
from ..._leaves.ops import broadcasts, expansion, positions, selection
from ..._record import Record, cat, new, stack
from ..._record.joins import joined_traits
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
        for at, part in enumerate(parts):
            if not isinstance(part, Record):
                raise disagreement(self, part, at)
        if op.stacking:
            try:
                return self._stack_peers(parts, op.dim, stack)
            except ValidationError:
                copies = [part._map(torch.clone) for part in parts]
                return Record._classes.lazy._from_members(copies, op.dim, None)
        # This raises unless the sizes agree. Those that are -1 are left to the members' joins.
        is_ragged = op.dim == dim and any([-1 in part._batch for part in parts])
        if not is_ragged:
            op.batch([tuple([max(size, 0) for size in part._batch]) for part in parts])
        if op.dim == dim:
            members = [member for part in parts for member in part._unbind_batch(dim)]
            return self._rebuild_around([member._map(torch.clone) for member in members])
        if not self._members:
            return cat([part._make_dense() for part in parts], op.dim)
        # A part without rows is dense, and so has the fields of only one member.
        filled = [part for part in parts if part._batch[op.dim]] or parts
        peers = zip(*[part._unbind_batch(dim) for part in filled], strict=True)
        return self._rebuild_around([cat(members, op.dim - (op.dim > dim)) for members in peers])

    def _stack_peers(self, parts: Sequence[Any], dim: int, join: Callable[[Any, int], Any]) -> Any:
        """Stack lazy stacks like this one, by joining the members that they have at each place."""
        own = self._data.dim
        for at, part in enumerate(parts):
            if not (self._members and self._is_arranged_as(part) and part._batch == self._batch):
                raise disagreement(self, part, at)
        traits = joined_traits(parts, Join(dim, stacking=True))
        peers = zip(*[part._members for part in parts], strict=True)
        return Record._classes.lazy._from_members(
            [join(members, dim - (dim > own)) for members in peers],
            own + (dim <= own),
            traits and traits.names,
        )

    def _rebatch(self, op: Rebatch, batch: Shape | None = None) -> Any:
        if (rows := self._pick_ragged(op, op.copies)) is not None:
            return rows
        numbers = self._grid.numbers()
        self._check_addressable(op)
        picked = op.fn(numbers)
        is_view = shares_memory(picked, numbers) and not op.copies
        if is_view and _is_expanded(picked):
            if (rows := self._expand_members(picked, numbers, op)) is not None:
                return rows
            is_view = False  # an assignment would keep only one value for a row in several places
        return self._pick_rows(picked, op, not is_view)

    def _view_members(self, index: Index) -> Any:
        op = index.rebatch()
        if (rows := self._pick_ragged(op, False)) is not None:
            return rows
        self._check_addressable(op)
        return self._pick_rows(index.take(self._grid.numbers()), op, copies=False)

    def _expand_members(self, picked: Tensor, numbers: Tensor, op: Rebatch) -> Any:
        """The stack of the members' expansions, if that is what `op` comes to."""
        shape, grid = tuple(picked.shape), self._grid
        dim = grid.dim + len(shape) - len(grid.shape)
        if not (self._members and broadcasts(grid.shape, shape)):
            return None
        if shape[dim] != len(self._members) or not picked.equal(numbers.expand(shape)):
            return None
        each = expansion(grid.inner, shape[:dim] + shape[dim + 1 :])
        members = [member._rebatch(each) for member in self._members]
        return Record._classes.lazy._from_members(
            members, dim, self._names and op.rename(self._names)
        )

    def _addresses_ragged(self, op: Rebatch) -> bool:
        """Whether an operation takes some rows along a dimension in which the members differ."""
        if not (op.narrows and -1 in self._batch):
            return False
        try:
            self._check_addressable(op)
        except (IndexError, RuntimeError):
            return True
        return -1 in self._batch[: self._data.dim]

    def _pick_ragged(self, op: Rebatch, copies: bool) -> Any:
        """The result of such an operation, which each member follows at its own size; else None."""
        if not self._addresses_ragged(op) or any([-1 in m._batch for m in self._members]):
            return None
        members, dim = self._members, self._data.dim

        def followed(values: Tensor, inner: Shape) -> Tensor:
            return op.fn(values.expand(*inner[:dim], len(members), *inner[dim:]))

        def piece(member: Any, take: Callable[[Tensor], Tensor], names: Names | None) -> Any:
            rows = followed(positions(member._batch).unsqueeze(dim), member._batch)
            return _rows_of(member, take(rows), member._batch, names, copies)

        largest = tuple(map(max, zip(*[member._batch for member in members], strict=True)))
        chosen = followed(positions((len(members), *[1] * (len(largest) - dim))), largest)
        if not chosen.numel():
            return None
        names = self._names and op.rename(self._names)
        crossing = [at for at in range(chosen.ndim) if Places(chosen, chosen).varies(at)]
        if not crossing:
            return piece(members[int(chosen.reshape(-1)[0])], lambda rows: rows, names)
        if len(crossing) > 1:
            return None
        [at] = crossing
        rest = names and names[:at] + names[at + 1 :]
        pieces = [
            piece(members[int(part.reshape(-1)[0])], selection(at, place).fn, rest)
            for place, part in enumerate(chosen.unbind(at))
        ]
        return Record._classes.lazy._from_members(pieces, at, names)

    def _pick_rows(self, numbers: Tensor, op: Rebatch, copies: bool) -> Any:
        """The record of the rows with these numbers, which `op` has picked."""
        grid = self._grid
        if not numbers.numel():
            return self._stand_in()._rebatch(op)
        places = grid.locate(numbers)
        if _is_scattered(places, grid):
            view = Indexed.view(self, index_of(numbers, grid.shape, self._batch, op.rename))
            return view._map(lambda tensor: tensor) if copies else view
        rows = self._assemble_stack(places, self._names and op.rename(self._names), copies)
        if self._data.can_grow and len(rows._batch) >= len(self._batch) and rows._is_lazy:
            rows._data.can_grow = True
        return rows

    def _stand_in(self) -> Any:
        """The first member in the place of each, to give a result without rows its fields."""
        if not self._members:
            return new(Record._classes.plain, {}, self._batch, self._derived_traits())
        grid, first = self._grid, self._members[0]
        record = first._unsqueeze_batch(grid.dim)._expand_batch(
            grid.shape + first._batch[len(grid.inner) :]
        )
        record._rename(self._names)
        return record

    def _assemble_stack(self, places: Places, names: Names | None, copies: bool) -> Any:
        """Stack along each dimension that crosses members, down to pieces of one member."""
        inner, shape = self._grid.inner, places.member.shape
        crossing = [dim for dim in range(len(shape)) if places.varies(dim)]
        if not crossing and len(shape) > len(inner):
            crossing = [dim for dim, size in enumerate(shape) if size == 1 or not inner]
        if crossing:
            dim = crossing[0]
            rest = names and names[:dim] + names[dim + 1 :]
            pieces = [self._assemble_stack(part, rest, copies) for part in places.unbind(dim)]
            return Record._classes.lazy._from_members(pieces, dim, names)
        member = self._members[int(places.member.reshape(-1)[0])]
        return _rows_of(member, places.row, inner, names, copies)


def _rows_of(member: Any, rows: Tensor, lead: Shape, names: Names | None, copies: bool) -> Any:
    """A member's rows, by their numbers within `lead`, its first dimensions."""
    if rows.shape == lead and rows.equal(positions(lead)):
        return member._map(torch.clone) if copies else member
    own = names[: rows.ndim] if names else (None,) * rows.ndim
    index = index_of(rows, lead, member._batch, lambda old: own + old[len(lead) :])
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
