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
from .._storage.fetching import is_fetched
from .._storage.views import Indexed, Window
from .columns import cells_of
from .server import Server
from .sightings import Attempt, OutdatedError

T = TypeVar("T")

_LEAST_TRIES = 3
_jitter = random.SystemRandom()  # the global generator is the user's


class Revising:
    """What makes the storages of a store `Contended`."""

    def locate(self) -> tuple[Any, Tensor]:
        """The stored record's storage, and the places of this one's rows there."""
        raise NotImplementedError

    def catch_up(self) -> None:
        """Read again whatever copies it keeps."""

    def undisturbed(self, storages: list[Any], write: Callable[[], T]) -> T:
        """Carry out a write, again if others have written to its rows in between."""

        def once() -> T:
            with _attempt(storages):
                return write()

        return _repeated(storages, once)

    def revise(
        self, record: Any, storages: list[Any], stage: Callable[[], list[Step]]
    ) -> list[Step]:
        """The same for a write to one store, which is only staged."""
        if Attempt.watches(storages[0].handle.sightings):  # this is a part of such a write
            return stage()
        return [_Revision(_Part(record, storages, stage))]

    def has_written(self, rows: Any, record: Any, index: Index) -> bool:
        """To write the rows of `record[index] += 1` again would undo what others have done."""
        marks = self.locate()[0].handle.server.since_writing
        states = [state for marked, state in marks if marked() is rows]
        if not states or not (ours := _located(record)) or not (theirs := _located(rows)):
            return False
        return (
            (ours[0].handle, ours[0].place) == (theirs[0].handle, theirs[0].place)
            and index.take(ours[1]).cpu().equal(theirs[1])
            and states[-1] == _state_of(rows)
        )


def _attempt(storages: list[Any]) -> Attempt:
    attempt = Attempt([storage.handle.sightings for storage in storages])
    with attempt:
        for storage in storages:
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


def _located(record: Any) -> tuple[Any, Tensor] | None:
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
        contents = cells_of(entry) if isinstance(entry, Rows) else None
        state.append((path, id(entry), contents if payload is None else version_of(payload)))
    return state
