"""`with` blocks: those that restore a state, and those that write their changes back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from typing_extensions import Self

from .._base.keys import Path, nest
from .._base.torch import storage_of
from .._leaves import Entry, as_leaf, run
from .._record import REMOVE, Record
from .._record.locking import Bracket, Inverse


class BlockMethods(Record):
    """A `with` block ends by undoing the operation that gave its record."""

    __slots__ = ()

    def __enter__(self) -> Self:
        if (origin := getattr(self, "_way_back", None)) is not None:
            self._undo_with(_WriteBack(self, *origin))
            object.__setattr__(self, "_way_back", origin)  # for the next block
        undos = self._traits.undos if self._traits else ()
        if not undos:
            raise TypeError(
                "`with` works on what lock_(), unlock_() and to_module() return; and outside "
                "compiled code on what to(), flatten_keys() and the shape operations return"
            )
        if isinstance(undos[-1], Bracket):
            undos[-1].begin()
        self._change_traits(undos=(*undos, undos[-1]))
        return self

    def __exit__(self, kind: object = None, *exception: object) -> None:
        undos = self._traits.undos[:-1] if self._traits else ()
        self._change_traits(undos=undos)
        if kind is None or not isinstance(undos[-1], _WriteBack):
            undos[-1](self)

    def clear_refs_for_compile_(self) -> Self:
        """Forget, in nested records too, the operation that a `with` block would undo."""
        object.__setattr__(self, "_way_back", None)
        for child in self._children():
            BlockMethods.clear_refs_for_compile_(child)
        return self


class _WriteBack:
    """Gives a record, all at once, what a block has done to the result of an operation on it."""

    def __init__(self, result: Record, origin: Callable[[], Any], inverse: Inverse) -> None:
        self._before: Record = result._copy(plain=True)
        self._origin, self._inverse = origin, inverse

    def __call__(self, result: Record) -> None:
        record = self._origin()
        if record is None or record is result:
            return
        changed = result._exclude_paths(self._list_shared(result, record), False)
        removal = nest([(path, REMOVE) for path in self._list_removed(result, record)])
        with torch.set_grad_enabled(torch.is_grad_enabled() and not record._locked):
            changes = dict(self._inverse(changed, record)._data)
            run(record._bind(removal) + record._stage_update(changes, record._locked, True))

    def _list_shared(self, result: Record, record: Record) -> list[Path]:
        """The entries that are still the views that they were, so that they need no writing."""
        before = dict(self._before._walk())
        own = set(map(storage_of, record._memory())) if type(record._data) is dict else set()

        def is_view(entry: Entry) -> bool:
            memory = as_leaf(entry)._memory()
            return bool(memory) and own.issuperset(map(storage_of, memory))

        return [path for path, e in result._walk() if before.get(path) is e and is_view(e)]

    def _list_removed(self, result: Record, record: Record) -> list[Path]:
        """By their outermost paths in the record."""
        if all([result._has_anywhere(path) for path, _ in self._before._walk()]):
            return []
        was, now = self._inverse(self._before, record), self._inverse(result, record)
        gone = {path for path, _ in was._walk() if not now._has_anywhere(path)}
        return [path for path in gone if path[:-1] not in gone and record._has_anywhere(path)]
