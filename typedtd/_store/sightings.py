"""What reads have found, so that a write which was computed from one can depend on it.

`store.x += 1` is a read, a change to the copy, and an assignment. So each tensor that is read keeps
its origin for as long as it lives. If it is changed in place and assigned to where it came from,
the server takes it only while the cells still hold what was read.
"""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._base.errors import StoreError
from .._base.statements import WriteKind, write_to_read
from .._base.torch import version_of
from .._leaves import Leaf, RaggedNode
from .columns import Note, Selection, digests_of, name_of
from .server import Condition, Digest

_UNDIGESTED = 4  # reads whose bytes are kept. Most are dropped before anyone needs their digests

Place: TypeAlias = tuple[Any, ...]
"""A member's number, and the keys of an entry in it."""


class Sighting:
    """What some columns held at one time."""

    def __init__(
        self, token: bytes | None, clock: int, digests: Callable[[], dict[str, list[Digest]]]
    ) -> None:
        self.token, self._clock = token, clock
        """The token is that of the header, or None for what cannot be read again."""
        self._digests: Any = digests

    def digested(self) -> dict[str, list[Digest]]:
        """By `name_of` a column's note. The bytes are let go."""
        if callable(digests := self._digests):
            digests = self._digests = digests()
        return digests  # type: ignore[no-any-return]

    def of(self, note: Note) -> Sighting:
        """The part that one entry's copy, which the user has changed, was made from."""
        return Sighting(None, self._clock, lambda: {"": self.digested().get(name_of(note), [])})

    def conditions(self) -> list[Condition]:
        """That the columns still hold the same."""
        return [Condition(*d, self._clock) for group in self.digested().values() for d in group]


class SourceRows(NamedTuple):
    """The rows of one stored record that a copy agrees with."""

    place: Place
    places: Tensor
    notes: dict[str, Note]
    sightings: list[Sighting]

    def of(self, key: str) -> list[Sighting]:
        """What these rows of an entry held."""
        return [sighting.of(self.notes[key]) for sighting in self.sightings]

    def has(self, key: str) -> bool:
        """Whether an entry's cells were read."""
        name = name_of(self.notes.get(key, {}))
        return any([name in sighting.digested() for sighting in self.sightings])

    def is_at(self, place: Place, key: str, places: Tensor) -> bool:
        """Whether a write to an entry at some places goes back to these rows."""
        if place != self.place or key not in self.notes:
            return False
        return self.notes[key]["kind"] == "unbatched" or places.equal(self.places)


class _Provenance(NamedTuple):
    source: SourceRows
    key: str
    size: int
    version: int | None


class OutdatedError(StoreError):
    """What a write was computed from has changed, and it can be computed again."""


class _Running(threading.local):
    attempt: Attempt | None = None


_running = _Running()


class Attempt:
    """In its block, this thread's writes to some stores depend on what it has read from them."""

    def __init__(self, stores: Iterable[Sightings]) -> None:
        self.seen: dict[Sightings, list[Sighting]] = {store: [] for store in stores}

    def __enter__(self) -> Attempt:
        self._outer, _running.attempt = _running.attempt, self
        return self

    def __exit__(self, *exception: object) -> None:
        _running.attempt = self._outer

    @staticmethod
    def joined(attempts: list[Attempt]) -> Attempt:
        """One that has read all that these have."""
        whole = Attempt(())
        for attempt in attempts:
            for store, sightings in attempt.seen.items():
                whole.seen.setdefault(store, []).extend(sightings)
        return whole

    @staticmethod
    def watches(store: Sightings) -> bool:
        """Whether this thread is in the block of one for a store."""
        return _running.attempt is not None and store in _running.attempt.seen


class Sightings:
    """Those of one store."""

    def __init__(self) -> None:
        self._origins: weakref.WeakKeyDictionary[Any, _Provenance] = weakref.WeakKeyDictionary()
        """By storage, which a tensor shares with whatever is wrapped around it."""
        self._recent: collections.deque[weakref.ref[Sighting]] = collections.deque()
        self._augmented = threading.local()

    def relied_on(self) -> list[Sighting]:
        """The list of those that a write by this thread depends on."""
        return [] if _running.attempt is None else _running.attempt.seen.get(self, [])

    def add(self, sighting: Sighting) -> None:
        """Hear of a read."""
        self.relied_on().append(sighting)
        self._recent.append(weakref.ref(sighting))
        if len(self._recent) > _UNDIGESTED and (old := self._recent.popleft()()) is not None:
            old.digested()

    def trace(self, source: SourceRows, entries: dict[str, Any]) -> None:
        """Note that some entries, as they are now, are copies of a source."""
        for key, entry in entries.items():
            if (tensor := _tensor_in(entry)) is not None:
                origin = _Provenance(source, key, tensor.numel(), version_of(tensor))
                self._origins[tensor.untyped_storage()] = origin

    def expect_back(self, source: SourceRows, keys: Iterable[str]) -> None:
        """Note entries that `lazy.x += 1` reads. They come back as parts of another tensor."""
        if write_to_read() is WriteKind.AUGMENTATION:
            vars(self._augmented).update({repr((source.place, key)): source for key in keys})

    def come_back(self, place: Place, key: str) -> SourceRows | None:
        """The source of an entry that such a statement is assigning."""
        expected = vars(self._augmented)
        source = expected.pop(repr((place, key)), None) if expected else None
        return source if source and write_to_read() is WriteKind.AUGMENTATION else None

    def agree(self, place: Place, places: Tensor, columns: dict[str, Selection]) -> None:
        """The same for entries that have just been written."""
        digests = digests_of(list(columns.values()))
        notes = {key: column.note for key, column in columns.items()}
        source = SourceRows(place, places, notes, [Sighting(None, -1, lambda: digests)])
        self.trace(source, {key: column.values for key, column in columns.items()})

    def source_of(self, key: str, value: Any) -> tuple[SourceRows | None, bool]:
        """Where a copy of an entry came from, and whether it has been changed in place since."""
        tensor = _tensor_in(value) if self._origins else None
        origin = None if tensor is None else self._origins.get(tensor.untyped_storage())
        if tensor is None or origin is None or (origin.key, origin.size) != (key, tensor.numel()):
            return None, False
        return origin.source, version_of(tensor) != origin.version


def _tensor_in(value: Any) -> Tensor | None:
    tensor = value._payload() if isinstance(value, Leaf) else value
    if type(tensor) is RaggedNode:
        return tensor.values
    if isinstance(tensor, Tensor) and tensor.layout is torch.jagged:
        return tensor.values()
    return tensor if isinstance(tensor, Tensor) and tensor.layout is torch.strided else None
