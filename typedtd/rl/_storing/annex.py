"""The entries of a ring's rows that are kept in pools: frames, ragged rows and per-row values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._base.keys import Path
from ..._io.paths import FilePath
from ..._leaves import Entry, Step, run
from ..._leaves.partition import Partition
from ..._record import Record
from .._steps.episodes import NEXT, misfit
from .._steps.places import Places
from .following import Following
from .frame_pool import FramePool, StoredFrames
from .frames import Frames, frames_by_path
from .pools import RaggedPool, ValuePool, pools_for
from .rows import blank, rejoined, split, staged


class Annex:
    """Takes rows apart, and puts them together again. The ring packs the rest of them."""

    def __init__(
        self, model: Any, pools: dict[Path, ValuePool | RaggedPool], frames: dict[Path, FramePool]
    ) -> None:
        self.model, self.pools, self.frames = model, pools, frames
        self.sides = {
            (*home, *path): (pool, side)
            for path, pool in frames.items()
            for side, home in enumerate([(), (NEXT,)])
        }
        self.paths: dict[Path, Any] = pools | {path: pool for path, (pool, _) in self.sides.items()}
        records = [model, *[entry for _, entry in model._walk() if isinstance(entry, Record)]]
        self._scans = any([record._scans for record in records])

    @classmethod
    def of(
        cls, model: Any, capacity: int, frames: Sequence[Frames], directory: FilePath | None
    ) -> Annex | None:
        """The annex for rows like the one in a record, if they need one."""
        model = model._map(Tensor.clone)
        stacks = {
            path: FramePool(capacity, each, model._find(path), directory)
            for path, each in frames_by_path(frames, model).items()
        }
        pools = pools_for(model, capacity)
        return cls(model, pools, stacks) if pools or stacks else None

    def split(self, rows: Any) -> tuple[Any, dict[Path, Entry]]:
        """The rest of some rows, and the entries that go into pools."""
        entries: dict[Path, Entry] = {}
        return split(rows, self.paths, entries), entries

    def count_bytes(self) -> int:
        """What its pools have allocated."""
        return sum([pool.count_bytes() for pool in (*self.pools.values(), *self.frames.values())])

    # Writing

    def stage_append(self, ring: Any, rows: Any, following: bool) -> tuple[Any, list[Step]]:
        """Stage a ring's next row or rows, and give the rest of those that it has room for.

        With `following`, their frames must follow on.
        """
        rest, entries = self.split(rows)
        batch, first, capacity = rows._batch, ring.written, ring.capacity
        fits = [pool.fits(entries.get(path), batch) for path, pool in self.paths.items()]
        if self._scans or not all(fits):
            rest, entries = self.split(rows := self._conform(rows))
        count, steps = batch[0] if batch else 1, []
        for path, pool in self.frames.items():
            stacks = entries[path], entries[(NEXT, *path)]
            if (step := pool.stage_quickly(first, count, *stacks)) is None:
                step, breaks = pool.stage(first, count, ring.streams, *stacks)
                if following and (breaks.before | breaks.within).any():
                    self.conform_rest(rest, rows)
                    Following(ring, rows).check(pool.frames, breaks)
            steps.append(step)
        if count > capacity:
            rest, entries = self.split(rows[-capacity:])
        if self.pools:
            places = np.arange(first + max(count - capacity, 0), first + count) % capacity
            steps += [pool.stage(places, entries[path]) for path, pool in self.pools.items()]
        return rest, steps

    def _conform(self, rows: Any) -> Any:
        """A copy of rows as a record like the model would hold them. It explains if it cannot."""
        with torch.no_grad(), torch.inference_mode(False):
            target = blank(self.model, rows._batch[0] if rows._batch else 1)._map(Tensor.clone)
            run(staged(target, slice(None), rows if rows._batch else rows[None]))
        return target if rows._batch else target[0]

    def conform_rest(self, rest: Any, rows: Any) -> Any:
        """The rest of some rows, checked as their class would, which a plain record does not."""
        if _forms(rest, len(rest._batch)) == _forms(self.split(self.model)[0], 1):
            return rest
        return self.split(self._conform(rows[-len(rest) :] if rest._batch else rows))[0]

    def stage_put(self, places: Tensor, rest: Any, changes: Any) -> tuple[Any, list[Step]]:
        """Stage a change to stored rows, given a copy of their rest. Gives the changed rest."""
        at, batch = places.numpy(), rest._batch
        entries = self._read_pools(at, at)
        for path, (pool, side) in self.sides.items():
            entries[path] = pool.read(at, side) if changes._has(path) else pool.make_blank(batch)
        rows = rejoined(self.model, rest, entries)
        run(staged(rows, slice(None), changes, whole=False))
        rest, entries = self.split(rows)
        for path, (pool, side) in self.sides.items():
            if changes._has(path) and not pool.holds(at, side, entries[path]):
                hint = "With frames=, neighbouring steps share them, so they cannot be changed"
                raise misfit(self.model, path, "the frames that are stored", "others", hint)
        changed = {path: pool for path, pool in self.pools.items() if changes._has(path)}
        return rest, [pool.stage(at, entries[path]) for path, pool in changed.items()]

    # Reading

    def complete(self, rest: Any, places: Tensor, next_places: Tensor | None = None) -> Any:
        """Whole rows, given a copy of their rest. Their "next" may be from other places."""
        at = places.numpy()
        next_at = at if next_places is None else next_places.numpy()
        entries = self._read_pools(at, next_at)
        for path, (pool, side) in self.sides.items():
            entries[path] = pool.read(next_at if side else at, side)
        return rejoined(self.model, rest, entries)

    def _read_pools(self, places: Places, next_places: Places) -> dict[Path, Entry]:
        partitions: list[Partition] = []
        return {
            path: pool.read(next_places if path[0] == NEXT else places, partitions)
            for path, pool in self.pools.items()
        }

    def read(self, path: Path, places: Tensor) -> Entry:
        """A copy of one of the annex's entries."""
        if path in self.pools:
            return self.pools[path].read(places.numpy(), [])
        pool, side = self.sides[path]
        return pool.read(places.numpy(), side)

    # Checkpoints and pickles

    def export(self, rest: Any) -> tuple[Any, tuple[StoredFrames, ...]]:
        """Given the rest of the first rows: those rows but for their frames, and the frames."""
        places = np.arange(len(rest))
        model = split(self.model, self.sides, {}) if self.frames else self.model
        rows = rejoined(model, rest, self._read_pools(places, places))
        return rows, tuple([pool.export(len(rest)) for pool in self.frames.values()])

    def restore(self, rows: Any, frames: Sequence[StoredFrames]) -> Any:
        """Fill a new annex with what one like it has exported, and give the rest."""
        rest, entries = self.split(rows)
        for path, pool in self.pools.items():
            pool.stage(np.arange(len(rows)), entries[path])()
        for stored in frames:
            self.frames[stored.path].restore(stored)
        return rest

    def trimmed(self, size: int) -> Annex:
        """For pickling: an annex that can only be read, of the first places."""
        pools = {path: pool.trimmed(size) for path, pool in self.pools.items()}
        frames = {path: pool.trimmed(size) for path, pool in self.frames.items()}
        return Annex(self.model, pools, frames)


def _forms(record: Any, rank: int) -> dict[Path, Any]:
    return {
        path: (entry.dtype, entry.shape[rank:]) if isinstance(entry, Tensor) else None
        for path, entry in record._walk()
    }
