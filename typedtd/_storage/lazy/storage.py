"""Reading a lazy stack's entries, as ragged data where its members differ in length."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._base.errors import Fault, KeyFault, ValidationError, gather, plural
from ..._base.statements import refuse_lost_write
from ..._leaves import Entry, Join, Names, Shape, as_leaf, describe
from ..._leaves.partition import Partition
from ..._leaves.strided import Strided
from ..._record import Record, Traits, cat, new, stack
from ..._record.forms import ragged_axis, ragged_leaf
from ..._record.joins import join_column
from ..._record.state import holds_values
from ..._schema import UNSET
from ..composite import Parts, Uneven

_REMEDY = "Index a member, or use get(key, as_list=True) or densify(layout=torch.jagged)"


class Apart(Uneven):
    """The members' entries at a key, which do not stack. Another lazy stack can still take them."""

    __slots__ = ("_dim", "_members")

    def __init__(self, key: str, text: str, faults: list[Fault], source: Stacked) -> None:
        super().__init__(key, text, faults)
        self._members, self._dim = source.members, source.dim

    def along(self, dim: int) -> list[Entry]:
        """Its part at each position of a dimension, with `UNSET` where the key is absent."""
        parts: Sequence[Any] = self._members
        if dim != self._dim:
            whole = self._alone()
            parts = whole._unbind_batch(dim) if dim < len(whole._batch) else ()
        return [part._data.get(self._key, UNSET) for part in parts]

    def cloned(self) -> Entry:
        """The same, of copies."""
        return self._alone()._map(torch.clone)._data[self._key]

    def _alone(self) -> Any:
        members = [member._keep_keys([self._key], True, False) for member in self._members]
        return Record._classes.lazy._from_members(members, self._dim, None)


class Stacked(Parts):
    """Each entry is the stack of the members', made anew whenever it is read."""

    note: ClassVar[str] = "lazy stack"
    gathers_objects: ClassVar[bool] = True

    can_grow = False
    """False if a record may be holding the stack, as that one's size would not follow."""

    holders: tuple[weakref.ref[Stacked], ...] = ()
    """The lazy stacks that this one is a member of, which keep it from growing while they live."""

    def __init__(self, members: list[Any], dim: int, names: Names | None) -> None:
        super().__init__(members)
        self.dim, self.names = dim, names
        self.first_dim = dim
        """For an empty stack, the dimension that was asked for, which it may not have yet."""
        # Kept, so that ragged fields share their offsets.
        self._op = Join(dim, stacking=True, copies=False)
        for member in members:
            if member._is_lazy and (inner := member._data).can_grow:
                alive = [ref for ref in inner.holders if ref() is not None]
                inner.holders = (*alive, weakref.ref(self))

    @property
    def locked(self) -> bool:
        """Whether other records keep every member locked."""

        def is_held(member: Any) -> bool:
            holders: list[Any] = [holder() for holder in member._holders(but=None)]
            is_nested = member._is_lazy and member._data.locked
            return is_nested or any([holder._data is not self for holder in holders])

        return bool(self.members) and all(map(is_held, self.members))

    def relabelled(self, traits: Traits | None) -> None:
        self.names = traits.names if traits else None

    def is_shared(self, key: str) -> bool:
        """Whether every member has a key. The mapping has all, so that no operation loses one."""
        return all([key in member._data for member in self.members])

    def __getitem__(self, key: str) -> Entry:
        column = [member._data.get(key, UNSET) for member in self.members]
        present = [entry is not UNSET for entry in column]
        if not any(present):
            raise KeyError(key)
        if not all(present):
            text = f"in {sum(present)} of {plural(len(column), 'member')}"
            found = f"none in member {present.index(False)}"
            return Apart(key, text, [KeyFault((), "a value in every member", found)], self)
        if not isinstance(column[0], Record) and holds_values(column[0]):
            refuse_lost_write()
        try:
            return self._joined(key, column)
        except ValidationError as error:
            text = f"{describe(column[0])} in member 0, and not in all"
            faults = [replace(fault, hint=_REMEDY) for fault in error.errors]
            return Apart(key, text, faults, self)

    def _joined(self, key: str, column: list[Entry]) -> Entry:
        if all([isinstance(entry, Record) for entry in column]):
            return Record._classes.lazy._from_members(column, self.dim, self.names)
        first, batches = self.members[0], [member._batch for member in self.members]
        if len(set(batches)) > 1 and as_leaf(column[0])._extent() is not None:
            self._op.batch(batches)  # raises: only what has no rows stacks across batch sizes
        if len(self._op.memo) > len(first._data):
            self._op.memo.clear()
        return join_column(first._schema, key, column, self._op, batches)


def stacked_shape(shapes: list[Shape], dim: int) -> Shape:
    """The shape of a stack along `dim`, with -1 where those of its parts differ."""
    sizes = [column[0] if len(set(column)) == 1 else -1 for column in zip(*shapes, strict=True)]
    return (*sizes[:dim], len(shapes), *sizes[dim:])


def ragged_stack(members: list[Any], batch: Shape, layout: torch.layout) -> Any:
    """Records as one along a new first dimension, with whatever differs in length as ragged."""
    first = members[0]
    if batch[1:2] == (-1,) and layout is torch.jagged:
        lengths = torch.tensor([member._batch[0] for member in members], device="cpu")
        flat = cat([member._copy(plain=True) for member in members])
        return Record._classes.jagged._from_flat(flat, Partition.of(lengths), None)
    lazy = Record._classes.lazy._from_members(members, 0, None)
    if -1 in batch or not any([isinstance(entry, Uneven) for _, entry in lazy._walk()]):
        return stack(members)

    def joined(key: str, entry: Entry) -> Entry:
        column = [member._data.get(key, UNSET) for member in members]
        if isinstance(entry, Record):
            return ragged_stack(column, entry._batch, layout)
        if not isinstance(entry, Uneven):
            return entry
        present = [part for part in column if part is not UNSET]
        if all([isinstance(part, Record) for part in present]):
            nothing = new(Record._classes.plain, {}, present[0]._batch)
            column = [nothing if part is UNSET else part for part in column]
            return ragged_stack(column, stacked_shape([part._batch for part in column], 0), layout)
        if not all([isinstance(part, Tensor) for part in present]):
            entry._refuse()
        rank = len(first._batch)
        if len(present) < len(column):
            if present[0].ndim == rank:  # a number has no empty form
                entry._refuse()
            empty = present[0].narrow(max(rank, ragged_axis(present)), 0, 0)
            column = [empty if part is UNSET else part for part in column]
        rows = [row for part in column for row in part[None].flatten(0, rank)]
        return (ragged_leaf if layout is torch.jagged else Strided._from_rows)(rows, batch)

    data = gather(lazy._data.items(), joined, type(first).__name__)
    return new(Record._classes.plain, data, batch, lazy._derived_traits())
