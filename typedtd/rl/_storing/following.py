"""Refusing rows whose frames do not follow on, within an episode."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._base.keys import to_path
from ..._record import Record
from .._steps.episodes import FLAGS, NEXT, TRAJECTORY, misfit
from .._steps.places import Flags, Places
from .frame_pool import Breaks
from .frames import Frames


class Following:
    """Rows on their way into a ring, of which only those with a break in their frames are read."""

    def __init__(self, ring: Any, rows: Any) -> None:
        self._ring, self._rows = ring, rows

    def check(self, frames: Frames, breaks: Breaks) -> None:
        """Raise unless each break is where an episode ends, or in padding."""
        ring, path = self._ring, to_path(frames.key)
        gaps, jumps = map(np.flatnonzero, breaks)
        gaps = gaps[gaps - ring.streams >= -min(ring.written, ring.capacity)]
        if len(rows := gaps[~self._are_parted(gaps - ring.streams, gaps)]):
            expected = f"the {NEXT}.{'.'.join(path)} of the step before, as its episode goes on"
            hint = (
                "With frames=, each step must follow on. Before an early reset, set truncated in "
                "the last step, or change traj_ids. Several environments need streams=, or ids"
            )
            raise misfit(self._rows, path, expected, f"another{self._locate(rows[0])}", hint)
        if len(rows := jumps[~self._are_parted(jumps, jumps)]):
            stack = f"{frames.stack} frames along dimension {frames.dim}"
            expected = f"one new frame to follow on from {'.'.join(path)}, which has {stack}"
            hint = (
                "Check the stack and dim of Frames. A step that only resets needs a false mask. "
                "For n-step transitions, add single steps and give the buffer n_step="
            )
            found = f"other frames{self._locate(rows[0])}"
            raise misfit(self._rows, (NEXT, *path), expected, found, hint)

    def _are_parted(self, ones: Places, others: Places) -> Flags:
        """Whether no episode leads from one row to the other. Stored rows count back from -1."""
        ring, rows, rule = self._ring, self._rows, self._ring.marks
        paths = [path for path in rule.list_paths() if rows._has(path)] if len(ones) else []
        paths = [path for path in paths if isinstance(rows._find(path), Tensor)]
        if not paths or not (any(rule) or {TRAJECTORY, *FLAGS} & {path[-1] for path in paths}):
            return np.zeros(len(ones), np.bool_)
        pairs, back = torch.from_numpy(np.stack([ones, others], 1)), max(-int(ones[0]), 0)
        stored = ring.take_keys(ring.places(ring.written - back, back), paths) if back else None
        marks = {}
        for path in paths:
            mark = rows._find(path) if rows._batch else rows._find(path)[None]
            if stored is not None:
                mark = torch.cat([earlier := stored._find(path), mark.to(earlier)])
            marks[path] = mark[pairs + back]
        last, _ = rule.read(Record._classes.plain(marks, pairs.shape))
        return np.asarray(last[:, 0].cpu())

    def _locate(self, row: int) -> str:
        streams, batch = self._ring.streams, self._rows._batch
        if streams == 1:
            return f" in row {row}" if batch else ""
        time = f", at step {row // streams}" if batch[0] > streams else ""
        return f" in stream {row % streams}{time}"
