"""Rows of equal length, from environments that make unequal numbers of steps.

An environment that spends a step on each reset falls behind those with longer episodes, and they
cannot be paused. If each kept its own row, their surplus would grow without end. So a row whose
episode is over goes on with the oldest episode that has no row yet, from whichever environment.
What waits is then no more than what was made during one episode.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from typing import Any

import numpy as np

from .tally import Marks


@dataclass(slots=True)
class _Episode:
    """The times of the steps of an episode that are yet to be given. No `stop`: it goes on."""

    env: int
    start: int
    stop: int | None = None


class Lanes:
    """Deals episodes to as many rows as there are environments. Time counts from the first step."""

    def __init__(self, count: int) -> None:
        self._count, self._now = count, 0
        self._running: dict[int, _Episode] = {}
        self._waiting: deque[_Episode] = deque()
        self._rows: list[deque[_Episode]] = [deque() for _ in range(count)]
        self._lasts = [_Episode(env, 0, 0) for env in range(count)]
        """The episode that each row was dealt last."""
        self._origins = [0] * count
        """When each row would have begun, had its steps been made without a break until then."""

    def enter(self, marks: Marks) -> None:
        """Take note of one step of each environment."""
        for env in marks.is_first.nonzero()[0].tolist():
            if env in self._running:  # an error has cut it short
                self._running.pop(env).stop = self._now
            if marks.is_real is None or marks.is_real[env]:
                self._running[env] = _Episode(env, self._now)
                self._waiting.append(self._running[env])
        self._now += 1
        for env in marks.ended.nonzero()[0].tolist():
            if env in self._running:
                self._running.pop(env).stop = self._now

    def shortage(self, steps: int) -> int:
        """Deal what has been made, and give how many steps the shortest row lacks."""
        now, lasts = self._now, self._lasts
        pairs = zip(lasts, self._origins, strict=True)
        lengths = [(now if last.stop is None else last.stop) - origin for last, origin in pairs]
        free = [(n, at) for at, n in enumerate(lengths) if n < steps and lasts[at].stop is not None]
        heapify(free)
        while self._waiting and free:
            length, at = heappop(free)
            episode = lasts[at] = self._waiting.popleft()
            self._rows[at].append(episode)
            self._origins[at] = episode.start - length
            lengths[at] = (now if episode.stop is None else episode.stop) - self._origins[at]
            if lengths[at] < steps and episode.stop is not None:
                heappush(free, (lengths[at], at))
        return max(steps - min(lengths), 0)

    def take(self, steps: int) -> Any:
        """For so many steps of each row, `time * count + env`."""
        places, count = list[int](), self._count
        for row in self._rows:
            lacking = steps
            while lacking:
                episode = row[0]
                start, stop = episode.start, episode.start + lacking
                if episode.stop is not None and episode.stop <= stop:
                    stop = episode.stop
                    row.popleft()
                places += range(start * count + episode.env, stop * count, count)
                episode.start, lacking = stop, lacking - (stop - start)
        self._origins = [origin + steps for origin in self._origins]
        return np.array(places)

    def oldest(self) -> int:
        """The time of the first step that is yet to be given."""
        starts = [episode.start for row in self._rows for episode in row]
        return min([self._waiting[0].start if self._waiting else self._now, *starts])
