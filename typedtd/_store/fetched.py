"""Rows that were read from a store and act as a view of it, while others write to it too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._leaves import Entry, Ragged, as_leaf
from .._record import Record
from .._record.storage import Contended
from .._record.writes import contended_in
from .._storage.views import Fetched
from .columns import Selection
from .handle import Handle
from .reading import read
from .revisions import Revising


class StoredRows(Revising, Fetched):
    """An update in place starts from what the store holds, and not from what was fetched."""

    @property
    def stored(self) -> Any:
        """The storage that the rows came from."""
        return self._parent._data

    @property
    def handle(self) -> Handle:
        """That of the store."""
        return self.stored.handle  # type: ignore[no-any-return]

    def contended(self) -> list[Contended]:
        """This one, and those of its nested records."""
        nested = [entry for entry in self._entries.values() if isinstance(entry, Record)]
        return [self, *[storage for record in nested for storage in contended_in(record)]]

    def locate(self) -> tuple[Any, Tensor]:
        """The storage that the rows came from, and their places there."""
        return self.stored, self._places

    def catch_up(self) -> None:
        """Read the tensors again, but for those that have been changed only here."""
        sightings, keys = self.handle.sightings, []
        for key, entry in self._shared(self._entries).items():
            source, is_changed = sightings.source_of(key, entry)
            if source is not None and is_changed:
                sightings.relied_on().extend(source.of(key))
            elif as_leaf(entry)._payload() is not None:
                keys.append(key)
        fresh = read(self.stored, self._places, keys)._data if keys else {}
        for key, entry in fresh.items():
            self._entries[key] = _renewed(self._entries[key], entry)
            if source := sightings.source_of(key, entry)[0]:
                sightings.trace(source, {key: self._entries[key]})
        super()._agree(list(fresh))

    def _agree(self, keys: list[str]) -> None:
        super()._agree(keys)
        storage = self.stored
        nodes = {key: storage.nodes.get(key, {}) for key in keys}
        columns = {
            key: Selection(node, self._places, self._entries[key])
            for key, node in nodes.items()
            if "dtype" in node
        }
        storage.handle.sightings.agree(storage.place, self._places, columns)


def _renewed(old: Any, new: Any) -> Entry:
    """The old entry with the new values if they fit, as the user may hold its tensor."""
    ours, theirs = as_leaf(old)._payload(), as_leaf(new)._payload()
    if type(old) is not type(new) or not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
        return new
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape) or (
        isinstance(old, Ragged) and not old.partition.offsets.equal(new.partition.offsets)
    ):
        return new
    with torch.no_grad():
        ours.copy_(theirs)
    return old
