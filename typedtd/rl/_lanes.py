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

from ._ledger import Marks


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

    def enter(self, marks: Marks) -> None:
        """Take note of one step of each environment."""
        for env in marks.is_first.nonzero()[0].tolist():
            if env in self._running:  # an error has cut it short
                self._running[env].stop = self._now
            self._running[env] = _Episode(env, self._now)
            self._waiting.append(self._running[env])
        self._now += 1
        for env in marks.ended.nonzero()[0].tolist():
            if env in self._running:
                self._running.pop(env).stop = self._now

    def shortage(self, steps: int) -> int:
        """Deal what has been made, and give how many steps the shortest row lacks."""
        lengths = [sum([self._length(episode) for episode in row]) for row in self._rows]
        free = [(lengths[at], at) for at in range(self._count) if self._is_free(at)]
        heapify(free)
        while self._waiting and free and free[0][0] < steps:
            _, at = heappop(free)
            self._rows[at].append(episode := self._waiting.popleft())
            lengths[at] += self._length(episode)
            if self._is_free(at):
                heappush(free, (lengths[at], at))
        return max(steps - min(lengths), 0)

    def take(self, steps: int) -> Any:
        """For so many steps of each row, `time * count + env`."""
        places: list[int] = []
        for row in self._rows:
            lacking = steps
            while lacking:
                episode = row[0]
                taken = min(lacking, self._length(episode))
                first = episode.start * self._count + episode.env
                places += range(first, first + taken * self._count, self._count)
                episode.start += taken
                lacking -= taken
                if episode.start == episode.stop:
                    row.popleft()
        return np.array(places)

    def oldest(self) -> int:
        """The time of the first step that is yet to be given."""
        firsts = [queue[0].start for queue in (self._waiting, *self._rows) if queue]
        return min(firsts, default=self._now)

    def _is_free(self, at: int) -> bool:
        return not self._rows[at] or self._rows[at][-1].stop is not None

    def _length(self, episode: _Episode) -> int:
        return (self._now if episode.stop is None else episode.stop) - episode.start
