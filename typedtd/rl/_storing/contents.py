"""What a ring holds, on its way to a checkpoint or to another ring."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .annex import Annex
from .frame_pool import FramePool, StoredFrames
from .frames import Frames, frames_by_path

_PART_BYTES = 1 << 24


class Contents(NamedTuple):
    """Rows, whose observations may still be in frames."""

    rows: Any
    """In the order of their places; None if there are none. With frames, a plain record."""
    frames: tuple[StoredFrames, ...] = ()
    example: Any = None
    """With frames, one whole row."""
    migrate: Callable[[Any], Any] | None = None
    """What makes whole rows those of the buffer's class, unless they are like the example."""

    @classmethod
    def of(cls, rest: Any, annex: Annex) -> Contents:
        """The contents of a ring with an annex."""
        return cls(*annex.export(rest), annex.model if annex.frames else None)

    def select(self, places: Tensor) -> Contents:
        """The rows at some places, in that order."""
        frames = tuple([each._replace(slots=each.slots[places]) for each in self.frames])
        return self._replace(rows=self.rows._take_rows(places), frames=frames)

    def has_frames_as(self, frames: Sequence[Frames]) -> bool:
        """Whether a ring with these settings can take the frames as they are."""
        if not self.frames or self.migrate is not None:
            return False
        return frames_by_path(frames, self.example) == {s.path: s.frames for s in self.frames}

    def build(self, part: slice) -> Any:
        """Some whole rows."""
        if not self.frames:
            return self.rows[part]
        pools = {s.path: FramePool.over(s, self.example._find(s.path)) for s in self.frames}
        places = torch.arange(*part.indices(len(self.rows)), device="cpu")
        rest = self.rows._take_rows(places)
        rows = Annex(self.example, {}, pools).complete(rest, places)
        return rows if self.migrate is None else self.migrate(rows)

    def build_parts(self, into_frames: bool) -> Iterator[Any]:
        """All the whole rows: a few at a time, if they come from frames or go into them."""
        if self.rows is None:
            return
        if not (self.frames or into_frames):
            yield self.rows
            return
        size = sum([tensor.nbytes for tensor in self.build(slice(1))._tensors()])
        count = max(_PART_BYTES // max(size, 1), 1)
        for start in range(0, len(self.rows), count):
            yield self.build(slice(start, start + count))
