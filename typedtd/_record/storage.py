"""Where a record's entries live.

The ordinary storage is a `dict`, which the record reads and writes directly. Any other is a
`Storage`: a mapping that also gets a say in each write. None implements an operation.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor

from .._base.keys import Path
from .._leaves import (
    Branch,
    Entry,
    Index,
    Join,
    Names,
    Rebatch,
    Step,
)
from .._leaves.ops import Cut

T = TypeVar("T")


class Traits(NamedTuple):
    """What few records have. The rest hold None instead, which makes them quicker to build."""

    names: Names | None = None
    device: torch.device | None = None
    locked: bool = False
    holders: tuple[weakref.ref[Any], ...] = ()
    """The records whose `lock_` reached this one."""
    undos: tuple[Callable[[Any], object], ...] = ()
    """For `with`: what ends each enclosing block, then what undoes the last operation."""
    thawed: bool = False
    """Whether a frozen `TensorClass` is in its `__post_init__`, which may assign."""


class Mode(NamedTuple):
    """What sort of write this is."""

    assigning: bool = False
    """Item or attribute assignment, as opposed to `set` and `update`."""
    whole_rows: bool = False
    """`record[index] = rows`, which must give every field of a typed record."""
    creating: bool = False
    """A write to rows may add keys to a plain record."""
    stretching: bool = True
    """A tensor or a nested record may be broadcast to the shape of the rows."""
    scanning: bool = False
    """A record further up checks values on every write."""
    verdicts: list[Any] | None = None
    """Where those checks leave what they find, to be read in one go."""


REMOVE: Any = object()
"""In place of a value: delete the entry."""

Changes: TypeAlias = dict[str, Any]

Here: TypeAlias = Callable[[Changes], tuple[Changes, list[Step]]]
"""Stages a write in the ordinary way: it checks values against the record, and gives the entries
that they become and the steps that store those."""


class Storage(MutableMapping[str, Entry]):
    """Entries by key. A write is staged as steps, which run only if nobody refuses it.

    Writes to nested records do not pass through here, but through those records' own storages.
    """

    __slots__ = ()

    note: ClassVar[str]
    """What a record's repr says of this storage."""

    is_direct: ClassVar[bool] = False
    """Whether the tensors that it gives are the ones that it holds, and not copies."""

    is_atomic: ClassVar[bool] = False
    """Whether it keeps concurrent writes apart itself, so that they need no lock here."""

    ties_views: ClassVar[bool] = False
    """Whether it gives copies, and has `rebatch` make the views of them write through."""

    gathers_objects: ClassVar[bool] = False
    """Whether the per-row values that it gives may be put together anew for each read."""

    @property
    def locked(self) -> bool:
        """Whether whatever lies behind this storage is locked."""
        return False

    # Reading

    def is_record(self, key: str) -> bool:
        """Whether an entry is a nested record."""
        return isinstance(self[key], Branch)

    def outline(self, key: str) -> Entry:
        """An entry, or something that describes itself as that would and is quicker to get."""
        return self[key]

    def reference(self) -> dict[str, Any] | None:
        """What another process is sent in place of the entries, if they stay where they are."""
        return None

    # Writing

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        """Stage replacing or removing entries, ordinarily by `__setitem__` and `__delitem__`."""
        return here(changes)[1]

    def put(self, index: Index, values: Changes, mode: Mode, here: Here) -> list[Step]:
        """Stage writing rows in place, ordinarily into the leaves that this storage gives."""
        return here(values)[1]

    def move(self, moves: Mapping[Path, Path], overwriting: bool) -> list[Step] | None:
        """Stage giving entries other keys. None has them bound anew, and the old keys removed."""
        return None

    def contended(self) -> list[Contended]:
        """If others may change its values: the storages that they come through, its own first."""
        return []

    # What happens to its record

    def for_nesting(self, record: T, parent: Traits | None) -> T:
        """The record or a copy, for another to hold; or a refusal, of the parent's traits."""
        return record

    def relabelled(self, traits: Traits | None) -> None:
        """Hear that the record has been given other names, or another device."""

    def close(self) -> None:
        """Let go of a file or a connection."""

    def abandon(self) -> None:
        """Hear that the record is about to take another storage."""

    # Hooks that take the whole record at once. None or False means "go entry by entry".

    def rebatch(self, record: Any, op: Rebatch) -> Any:
        """The result of a batch operation."""
        return None

    def pieces(self, record: Any, cut: Cut) -> Sequence[Any] | None:
        """The results of one batch operation per piece."""
        return tuple(map(record._rebatch, cut.ops())) if self.ties_views else None

    def join(self, parts: Sequence[Any], op: Join) -> Any:
        """The join of records, of which the first is on this storage."""
        return None

    def transfer(
        self,
        fn: Callable[[Tensor], Tensor],
        other: Callable[[Entry, bool], Entry],
        traits: Traits | None,
    ) -> Any:
        """A record of `fn`, which only copies bytes, of the memory that holds the entries.

        `other` takes each entry that lies outside that, and whether `fn` left the memory as it was.
        """
        return None

    def materialize(self, record: Any) -> Any:
        """A local copy, if the entries are elsewhere."""
        return None

    def unpack(self, record: Any, positions: Tensor | None = None) -> Any:
        """An ordinary record of contiguous copies: of all rows, or those at some positions."""
        return None

    def put_rows(self, index: Any, rows: Any) -> bool:
        """Write a record to a user's index, if that is quick and sure. On no, nothing changed."""
        return False


class Contended(Protocol):
    """A storage whose values others may change between a read and the write that follows it."""

    def revise(
        self, record: Any, storages: list[Any], stage: Callable[[], list[Step]]
    ) -> list[Step]:
        """Stage a write that reads some storages, to be staged again if they change meanwhile."""

    def undisturbed(self, storages: list[Any], write: Callable[[], T]) -> T:
        """Carry out a write that reads them, with no other write to their rows in between."""

    def has_written(self, rows: Any, record: Any, index: Index) -> bool:
        """Whether `record[index] = rows` ends a `+=` whose update has arrived already."""
