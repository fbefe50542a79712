"""Locking: a locked record keeps its keys and the tensors bound to them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from .._base.torch import is_compiling
from .base import RecordBase
from .state import _set

Inverse: TypeAlias = Callable[[Any, Any], Any]
"""Undoes an operation: it takes a record like the result, and the record that gave that."""

_R = TypeVar("_R")


class Bracket:
    """An undo that also has something to do at the start of each `with` block."""

    def begin(self) -> None:
        """Start a block."""
        raise NotImplementedError


class LockPrimitives(RecordBase):
    """A lock reaches nested records, which remember who holds them."""

    __slots__ = ()

    def _undo_with(self, undo: Callable[[Any], object]) -> None:
        """Say what the end of a `with` block on the operation that has just run does."""
        undos = self._traits.undos if self._traits else ()
        self._change_traits(undos=(*undos[:-1], undo))
        _set(self, "_way_back", None)

    def _invertible(self, result: _R, inverse: Inverse) -> _R:
        """The result of an operation, on which a `with` block writes back to this record."""
        if not is_compiling():
            _set(result, "_way_back", (weakref.ref(self), inverse))
        return result

    def _holders(self, but: RecordBase | None) -> tuple[weakref.ref[RecordBase], ...]:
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
