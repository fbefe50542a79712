"""Dimension names and locks."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

from typing_extensions import Self

from .._base.errors import LockedError, mismatch, suggest
from .._record import Record


class NameMethods(Record):
    """Names follow every operation, and reach nested records."""

    __slots__ = ()

    @property
    def names(self) -> list[str | None]:
        """A name, or None, for each batch dimension."""
        return list(self._all_names())

    @names.setter
    def names(self, names: Sequence[str | None] | None) -> None:
        self._rename(names)

    def rename(self, *names: str | None, **rename_map: str | None) -> Self:
        """A shallow copy with other names: all of them, some by keyword, or with `None` none."""
        record: Self = self._copy()
        record._rename(self._resolve_names(names, rename_map))
        return record

    def rename_(self, *names: str | None, **rename_map: str | None) -> Self:
        """`rename`, in place."""
        self._rename(self._resolve_names(names, rename_map))
        return self

    def _resolve_names(self, names: tuple[Any, ...], changes: dict[str, Any]) -> Any:
        own = self._all_names()
        if names and changes:
            raise TypeError("give all the names, or some by keyword, but not both")
        for old in changes:
            if old not in own:
                hint = suggest(old, filter(None, own))
                raise mismatch(f"one of the names {list(own)}", repr(old), hint)
        if changes:
            return [changes.get(name or "", name) for name in own]
        return None if names == (None,) else names

    def refine_names(self, *names: str | EllipsisType | None) -> Self:
        """Name dimensions that have no name, in place. `...` stands for those left as they are."""
        own, given = self._all_names(), list(names)
        if ... in given:
            at = given.index(...)
            given[at : at + 1] = own[at : len(own) - (len(given) - at - 1)]
        if len(given) != len(own) or any(
            [old not in (None, new) for old, new in zip(own, given, strict=True)]
        ):
            raise mismatch(f"names that refine {list(own)}", str(list(names)))
        self._rename(given)  # type: ignore[arg-type]
        return self


class LockMethods(Record):
    """`lock_` and `unlock_` also work in a `with` statement, which restores the state before."""

    __slots__ = ()

    @property
    def is_locked(self) -> bool:
        """Whether entries cannot be added, removed or rebound."""
        return self._locked

    @is_locked.setter
    def is_locked(self, locked: bool) -> None:
        (LockMethods.lock_ if locked else LockMethods.unlock_)(self)

    def lock_(self) -> Self:
        """Refuse to add, remove or rebind entries, nested ones too. In-place writes still work."""
        return self._switch(True)

    def unlock_(self) -> Self:
        """Undo `lock_`, on the record that it was called on."""
        if self._schema is not None and self._schema.frozen:
            raise LockedError(f"{type(self).__name__} is frozen. Use replace() for a changed copy")
        if self._holders(but=None) or (type(self._data) is not dict and self._storage.locked):
            raise LockedError("this record is part of a locked one. Call unlock_() on that")
        return self._switch(False)

    def _switch(self, locked: bool) -> Self:
        was_locked = self._traits is not None and self._traits.locked
        self._undo_with(Record._lock if was_locked else Record._unlock)
        if locked:
            self._lock()
        else:
            self._unlock()
        return self
