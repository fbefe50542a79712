"""Which row of a replay buffer a priority is meant for."""

from __future__ import annotations

import numpy as np

from ._places import UNDATED
from ._tree import Flags, Places


class Ledger:
    """Gives out dates, and knows the samples whose priorities have not come back.

    A date counts the rows written so far, and never goes back. A place without one is taken to be
    from its latest sample while a priority is owed for it, and else to mean the present row.
    """

    def __init__(self, capacity: int) -> None:
        self._start = self._latest = 0
        self._given = np.zeros(capacity, np.int64)
        """For each place, when it was last given out."""
        self._owed = np.zeros(capacity, np.int64)

    def date(self, written: int) -> int:
        """The date at which so many rows have been written."""
        self._latest = max(self._latest, self._start + written)
        return self._start + written

    def restart(self) -> None:
        """Count every row as written after all the dates so far, as a checkpoint's rows are."""
        self._start = self._latest

    def give(self, places: Places, date: int) -> None:
        """Note that the user holds these places."""
        self._given[places] = np.maximum(self._given[places], date)

    def ask(self, places: Places, date: int) -> None:
        """Note a sample, for which priorities may come."""
        self._given[places] = date
        np.add.at(self._owed, places, 1)

    def answer(self, places: Places, dates: Places, written: int) -> Flags:
        """Note priorities, and mark those whose rows are still there."""
        given, is_owed, is_dated = self._given[places], self._owed[places] > 0, dates != UNDATED
        dates = np.where(is_owed & ~is_dated, given, dates)
        numbers = written - 1 - (written - 1 - places) % len(self._given)  # of the present rows
        kept: Flags = self._start + numbers < dates
        # A place that is skipped for want of a date stays owed, as it may come again.
        np.subtract.at(self._owed, places[kept & is_owed & ~is_dated], 1)
        self._owed[places[(self._owed[places] < 0) | (is_dated & (dates <= given))]] = 0
        return kept
