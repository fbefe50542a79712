"""Where a record's entries live.

The ordinary storage is a `dict`, which the record reads and writes directly. Any other is a
`Storage`: a mapping that also gets a say in each write. None implements an operation.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, MutableMapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

from .._leaves import Branch, Entry, Index, Rebatch, Step


class Mode(NamedTuple):
    """What sort of write this is."""

    assigning: bool = False
    """Item or attribute assignment, as opposed to `set` and `update`."""
    whole_rows: bool = False
    """`record[index] = rows`, which must give every field of a typed record."""
    creating: bool = False
    """A write to rows may add keys to a plain record."""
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

    is_snapshot: ClassVar[bool] = False
    """Whether a record on it is copied, cutting its ties, when it is nested in another."""

    is_direct: ClassVar[bool] = False
    """Whether the tensors that it gives are the ones that it holds, and not copies."""

    is_remote: ClassVar[bool] = False
    """Whether its entries are elsewhere, so that a record on it must `fetch` what it needs."""

    is_contended: ClassVar[bool] = False
    """Whether it gives copies of what others may change, so that an update can be outdated."""

    ties_views: ClassVar[bool] = False
    """Whether it gives copies, and has `rebatched` make the views of them write through."""

    def fetch(self, op: Rebatch, keys: Collection[str] | None = None) -> Any:
        """A local record of the rows that an operation leaves; given keys, a plain one of those."""
        raise NotImplementedError

    def rebatched(self, record: Any, op: Rebatch) -> Any:
        """A batch operation's result, if it must be more than that of each entry; else None."""
        return None

    def put_row(self, index: int, row: Any) -> bool:
        """Write a whole row at once, if that is quick and sure. On no, nothing has changed."""
        return False

    def outline(self, key: str) -> Entry:
        """An entry, or something that describes itself as that would."""
        return self[key]

    def reference(self) -> dict[str, Any] | None:
        """What another process is sent in place of the entries, if they stay where they are."""
        return None

    @property
    def block(self) -> Any:
        """Packed rows' one buffer, if an operation on it does the same as one on each entry."""
        return None

    @property
    def target(self) -> Any:
        """`block`, for a write, which need not ask about autograd."""
        return None

    def relabelled(self, traits: Any) -> None:
        """Hear that the record has been given other names, or another device."""

    def abandon(self) -> None:
        """Hear that the record is about to take another storage."""

    def is_record(self, key: str) -> bool:
        """Whether an entry is a nested record."""
        return isinstance(self[key], Branch)

    @property
    def locked(self) -> bool:
        """Whether whatever lies behind this storage is locked."""
        return False

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        """Stage replacing or removing entries, ordinarily by `__setitem__` and `__delitem__`."""
        return here(changes)[1]

    def put(self, index: Index, values: Changes, mode: Mode, here: Here) -> list[Step]:
        """Stage writing rows in place, ordinarily into the leaves that this storage gives."""
        return here(values)[1]
