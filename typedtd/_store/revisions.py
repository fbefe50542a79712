"""Writes that are computed from what a store holds, and start again if that changes meanwhile."""

from __future__ import annotations

import itertools
import random
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from .._base.torch import version_of
from .._leaves import Index, Rows, Step, as_leaf, run
from .._leaves.steps import Joint
from .._record.revising import behind
from .._storage.views import Indexed, Live
from .columns import cells_of
from .fetched import StoredRows
from .server import Server
from .sightings import Attempt, OutdatedError
from .storage import Stored

T = TypeVar("T")

_LEAST_TRIES = 3
_jitter = random.SystemRandom()  # the global generator is the user's


def undisturbed(storages: list[Any], write: Callable[[], T]) -> T:
    """Carry out a write that reads some storages, with no other write to their rows in between."""

    def once() -> T:
        with _attempt(storages):
            return write()

    return _repeated(storages, once)


def revised(record: Any, storages: list[Any], stage: Callable[[], list[Step]]) -> list[Step]:
    """The same for a write to one store, which is only staged."""
    if Attempt.watches(storages[0].handle.sightings):  # this is a part of such a write
        return stage()
    return [_Revision(_Part(record, storages, stage))]


def _attempt(storages: list[Any]) -> Attempt:
    attempt = Attempt([storage.handle.sightings for storage in storages])
    with attempt:
        for storage in storages:
            if isinstance(storage, StoredRows):
                storage.catch_up()
    return attempt


def _repeated(storages: list[Any], once: Callable[[], T]) -> T:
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
    record: Any
    storages: list[Any]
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
        _repeated(self._parts[0].storages, self._once)
        marks = [(weakref.ref(part.record), _state_of(part.record)) for part in self._parts]
        self._server.since_writing.extend(marks)

    def _once(self) -> None:
        staged, self._staged = self._staged or [part.staged() for part in self._parts], []
        with Attempt.joined([attempt for attempt, _ in staged]):
            run([step for _, steps in staged for step in steps])


def is_assigned_to_itself(record: Any, index: Index, rows: Any) -> bool:
    """Whether this is the end of `record[index] += 1`, whose update has reached the store already.

    To write the rows again would undo what others have done since.
    """
    marks = behind(rows)._data.handle.server.since_writing
    states = [state for marked, state in marks if marked() is rows]
    if not states or not (ours := _located(record)) or not (theirs := _located(rows)):
        return False
    return (
        (ours[0].handle, ours[0].place) == (theirs[0].handle, theirs[0].place)
        and index.take(ours[1]).cpu().equal(theirs[1])
        and states[-1] == _state_of(rows)
    )


def _located(record: Any) -> tuple[Stored, Tensor] | None:
    """The stored record that a record is a view of, and the places of its rows there."""
    storage = record._data
    if isinstance(storage, Stored):
        return storage, storage.handle.positions(storage.batch)
    if isinstance(storage, StoredRows):
        return storage.stored, storage._places
    found = _located(storage._source) if isinstance(storage, (Indexed, Live)) else None
    if found and isinstance(storage, Indexed):
        return found[0], storage._index.take(found[1]).cpu()
    return found


def _state_of(record: Any) -> list[Any]:
    """Something that any change to the local copies in a record changes."""
    record, state = behind(record), []
    for path, entry in () if record._is_remote else record._walk():
        payload = as_leaf(entry)._payload()
        contents = cells_of(entry) if isinstance(entry, Rows) else None
        state.append((path, id(entry), contents if payload is None else version_of(payload)))
    return state
