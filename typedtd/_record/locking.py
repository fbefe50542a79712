"""Locking: a locked record keeps its keys and the tensors bound to them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from typing_extensions import Self

from .._base.errors import LockedError
from .record import Record


class Bracket:
    """An undo that also has something to do at the start of each `with` block."""

    def begin(self) -> None:
        """Start a block."""
        raise NotImplementedError


class Locking(Record):
    """`lock_` and `unlock_` also work in a `with` statement, which restores the state before."""

    __slots__ = ()

    @property
    def is_locked(self) -> bool:
        """Whether entries cannot be added, removed or rebound."""
        return self._locked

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
        self._undo_with(Locking._lock if was_locked else Locking._unlock)
        if locked:
            self._lock()
        else:
            self._unlock()
        return self

    def _undo_with(self, undo: Callable[[Any], object]) -> None:
        """Say what the end of a `with` block on the operation that has just run does."""
        undos = self._traits.undos if self._traits else ()
        self._change_traits(undos=(*undos[:-1], undo))

    def _holders(self, but: Record | None) -> tuple[weakref.ref[Record], ...]:
        holders = self._traits.holders if self._traits else ()
        return tuple([ref for ref in holders if ref() is not None and ref() is not but])

    def _lock(self) -> None:
        self._change_traits(locked=True)
        for child in self._children():
            child._change_traits(holders=(*child._holders(but=self), weakref.ref(self)))
            child._lock()

    def _unlock(self) -> None:
        self._change_traits(locked=False)
        for child in self._children():
            others = child._holders(but=self)
            child._change_traits(holders=others)
            if not others:
                child._unlock()

    def __enter__(self) -> Self:
        undos = self._traits.undos if self._traits else ()
        if not undos:
            raise TypeError("`with` works on what lock_(), unlock_(), to() and to_module() return")
        if isinstance(undos[-1], Bracket):
            undos[-1].begin()
        self._change_traits(undos=(*undos, undos[-1]))
        return self

    def __exit__(self, *exception: object) -> None:
        undos = self._traits.undos[:-1] if self._traits else ()
        self._change_traits(undos=undos)
        undos[-1](self)
