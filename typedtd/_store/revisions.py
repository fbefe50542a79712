"""Writes that are computed from what a store holds, and start again if that changes meanwhile."""

from __future__ import annotations

import itertools
import random
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._base.torch import version_of
from .._leaves import Entry, Index, Step, as_leaf, run
from .._leaves.base import holds_row_objects
from .._leaves.steps import Joint
from .._record import Record
from .._record.storage import Contended
from .._record.writes import contended_in
from .._storage.fetching import is_fetched
from .._storage.views import Fetched, Indexed, Window
from .columns import Selection, cells_of, columns_of
from .handle import Handle
from .reading import StoreReader, read
from .server import Server
from .sightings import Attempt, OutdatedError

T = TypeVar("T")

_LEAST_TRIES = 3
_jitter = random.SystemRandom()  # the global generator is the user's


class Revising:
    """What makes the storages of a store `Contended`."""

    handle: Handle

    def locate(self) -> tuple[StoreReader, Tensor]:
        """The stored record's storage, and the places of this one's rows there."""
        raise NotImplementedError

    def catch_up(self) -> None:
        """Read again whatever copies it keeps."""

    def undisturbed(self, storages: list[Revising], write: Callable[[], T]) -> T:
        """Carry out a write, again if others have written to its rows in between."""

        def once() -> T:
            with _attempt(storages):
                return write()

        return _repeated(storages, once)

    def revise(
        self, record: Record, storages: list[Revising], stage: Callable[[], list[Step]]
    ) -> list[Step]:
        """The same for a write to one store, which is only staged."""
        if Attempt.watches(storages[0].handle.sightings):  # this is a part of such a write
            return stage()
        return [_Revision(_Part(record, storages, stage))]

    def has_written(self, rows: Any, record: Record, index: Index) -> bool:
        """To write the rows of `record[index] += 1` again would undo what others have done."""
        marks = self.handle.server.since_writing
        states = [state for marked, state in marks if marked() is rows]
        if not states or not (ours := _located(record)) or not (theirs := _located(rows)):
            return False
        return (
            (ours[0].handle, ours[0].place) == (theirs[0].handle, theirs[0].place)
            and index.take(ours[1]).cpu().equal(theirs[1])
            and states[-1] == _state_of(rows)
        )


def _attempt(storages: list[Revising]) -> Attempt:
    attempt = Attempt([storage.handle.sightings for storage in storages])
    with attempt:
        for storage in storages:
            storage.catch_up()
    return attempt


def _repeated(storages: list[Revising], once: Callable[[], T]) -> T:
    servers: set[Server] = {storage.handle.server for storage in storages}
    server, began = next(iter(servers)), time.monotonic()
    for tries in itertools.count(1):
        start = time.monotonic()
        try:
            return once()
        except OutdatedError:
            if len(servers) > 1:  # another store may have been written
                raise
        now = time.monotonic()
        if tries >= _LEAST_TRIES and now - began > server.address.timeout:
            break
        time.sleep(_jitter.random() * min(tries, 4) * (now - start))
    raise server.error(
        f"others changed these rows during each of {tries} tries to update them, so nothing was "
        "written. Update fewer rows at once, or raise timeout="
    )


class _Part(NamedTuple):
    record: Record
    storages: list[Revising]
    stage: Callable[[], list[Step]]

    def staged(self) -> tuple[Attempt, list[Step]]:
        with _attempt(self.storages) as attempt:
            return attempt, self.stage()


class _Revision(Joint):
    """The records of one store that an operation reaches are written, or staged again, together."""

    def __init__(self, part: _Part) -> None:
        self.owner = self._server = part.storages[0].handle.server
        self._parts, self._staged = [part], [part.staged()]

    def absorb(self, other: Any) -> None:
        self._parts += other._parts
        self._staged += other._staged

    def __call__(self) -> None:
        _repeated(self._parts[0].storages, self._try_once)
        marks = [(weakref.ref(part.record), _state_of(part.record)) for part in self._parts]
        self._server.since_writing.extend(marks)

    def _try_once(self) -> None:
        staged, self._staged = self._staged or [part.staged() for part in self._parts], []
        with Attempt.joined([attempt for attempt, _ in staged]):
            run([step for _, steps in staged for step in steps])


def _located(record: Record) -> tuple[StoreReader, Tensor] | None:
    """The stored record that a record is a view of, and the places of its rows there."""
    storage = record._data
    if isinstance(storage, Revising):
        return storage.locate()
    found = _located(storage._source) if isinstance(storage, Window) else None
    if found and isinstance(storage, Indexed):
        return found[0], storage._index.take(found[1]).cpu()
    return found


def _state_of(record: Any) -> list[Any]:
    """Something that any change to the local copies in a record changes."""
    while isinstance(record._data, Window):
        record = record._data._source
    state = []
    for path, entry in () if is_fetched(record) else record._walk():
        payload = as_leaf(entry)._payload()
        contents = cells_of(entry._to_node()) if holds_row_objects(entry) else None
        state.append((path, id(entry), contents if payload is None else version_of(payload)))
    return state


class StoredRows(Revising, Fetched):
    """Rows that were read from a store and act as a view of it, while others write to it too.

    An update in place starts from what the store holds, and not from what was fetched.
    """

    def __init__(self, parent: Any, places: Tensor, entries: dict[str, Entry]) -> None:
        super().__init__(parent, places, entries)
        self._stored: StoreReader = parent._data
        self.handle = self._stored.handle

    def contended(self) -> list[Contended]:
        """This one, and those of its nested records."""
        nested = [entry for entry in self._entries.values() if isinstance(entry, Record)]
        return [self, *[storage for record in nested for storage in contended_in(record)]]

    def locate(self) -> tuple[StoreReader, Tensor]:
        """The storage that the rows came from, and their places there."""
        return self._stored, self._places

    def catch_up(self) -> None:
        """Read the tensors again, but for those that have been changed only here."""
        sightings, keys = self.handle.sightings, []
        for key, entry in self._shared(self._entries).items():
            source, is_changed = sightings.source_of(key, entry)
            if source is not None and is_changed:
                sightings.relied_on().extend(source.of(key))
            elif as_leaf(entry)._payload() is not None:
                keys.append(key)
        fresh = read(self._stored, self._places, keys)._data if keys else {}
        for key, entry in fresh.items():
            self._entries[key] = _renewed(self._entries[key], entry)
            if source := sightings.source_of(key, entry)[0]:
                sightings.trace(source, {key: self._entries[key]})
        super()._agree(list(fresh))

    def _agree(self, keys: list[str]) -> None:
        super()._agree(keys)
        stored, columns = self._stored, dict[str, Selection]()
        for key in keys:
            if "dtype" in (note := stored.notes.get(key, {})):
                node = as_leaf(self._entries[key])._to_node()
                for column in columns_of(note, node, self._places, 0):
                    columns[key] = column
        self.handle.sightings.agree(stored.place, self._places, columns)


def _renewed(old: Entry, new: Entry) -> Entry:
    """The old entry with the new values if they fit, as the user may hold its tensor."""
    leaf, other = as_leaf(old), as_leaf(new)
    ours, theirs = leaf._payload(), other._payload()
    if ours is None or theirs is None or not leaf._is_alike(other):
        return new
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return new
    with torch.no_grad():
        ours.copy_(theirs)
    return old
