"""Reading a lazy stack's entries, as ragged data where its members differ in length."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._base.errors import Fault, ValidationError, gather, plural
from ..._base.statements import refuse_lost_write
from ..._leaves import Entry, Join, Names, Ragged, Shape, as_leaf, describe
from ..._leaves.partition import Partition
from ..._record import Record, cat, new, stack
from ..._record.joins import join_column
from ..._record.state import holds_values
from ..._schema import UNSET
from ..composite import Parts, Uneven

_REMEDY = "Index a member, or use get(key, as_list=True) or densify(layout=torch.jagged)"


class Apart(Uneven):
    """The members' entries at a key, which do not stack. Another lazy stack can still take them."""

    __slots__ = ("column", "dim")

    def __init__(self, key: str, text: str, faults: list[Fault], column: list[Entry], dim: int):
        super().__init__(key, text, faults)
        self.column = column
        """`UNSET` for a member that lacks the key."""
        self.dim = dim


class Stacked(Parts):
    """Each entry is the stack of the members', made anew whenever it is read."""

    note: ClassVar[str] = "lazy stack"

    def __init__(self, members: list[Any], dim: int, names: Names | None) -> None:
        super().__init__(members)
        self.dim, self.names = dim, names
        self.can_grow = False
        """Only where no record can be holding the stack, as that one's size would not follow."""
        # Kept, so that ragged fields share their offsets.
        self._op = Join(dim, stacking=True, copies=False)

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
            faults = [
                Fault((), "a value in every member", f"none in member {present.index(False)}")
            ]
            return Apart(key, text, faults, column, self.dim)
        if not isinstance(column[0], Record) and holds_values(column[0]):
            refuse_lost_write()
        try:
            return self._joined(key, column)
        except ValidationError as error:
            text = f"{describe(column[0])} in member 0, and not in all"
            faults = [Fault(f.path, f.expected, f.found, _REMEDY) for f in error.errors]
            return Apart(key, text, faults, column, self.dim)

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
    return new(Record._classes.plain, data, batch, lazy._derived_traits())
