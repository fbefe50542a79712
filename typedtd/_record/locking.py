"""Locking: a locked record keeps its keys and the tensors bound to them."""

from __future__ import annotations

import weakref

from typing_extensions import Self

from .._errors import LockedError
from .core import Core, Traits


class Locking(Core):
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
        traits = self._traits or Traits()
        self._change_traits(was_locked=(*traits.was_locked[:-1], traits.locked))
        if locked:
            self._lock()
        else:
            self._unlock()
        return self

    def _holders(self, but: Core | None) -> tuple[weakref.ref[Core], ...]:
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
        history = self._traits.was_locked if self._traits else ()
        if not history:
            raise TypeError("use `with record.lock_():` or `with record.unlock_():`")
        self._change_traits(was_locked=(*history, history[-1]))
        return self

    def __exit__(self, *exception: object) -> None:
        history = self._traits.was_locked[:-1] if self._traits else ()
        self._switch(history[-1])
        self._change_traits(was_locked=history)
