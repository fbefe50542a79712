"""Drawing places in proportion to their weights."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._steps.places import Floats, Places

_FAN = 32  # a level costs a few NumPy calls however wide it is, so there are few of them


class WeightTree:
    """Weights, under levels of their sums and of their least positive values.

    A node is always computed anew from its children, so it depends on the weights alone, and not on
    the order in which they were set.
    """

    def __init__(self, size: int) -> None:
        self._sums: list[Floats] = []
        while not self._sums or size > 1:
            size = -(-size // _FAN)
            self._sums.append(np.zeros((size, _FAN)))
        self._least = [np.full_like(level, np.inf) for level in self._sums]

    @property
    def weights(self) -> Floats:
        """By place, with zeros after the last."""
        return self._sums[0].reshape(-1)

    @property
    def total(self) -> float:
        """The sum of the weights."""
        return float(self._sums[-1].sum())

    @property
    def least(self) -> float:
        """The least weight that is not zero."""
        return float(self._least[-1].min())

    def set(self, places: Places, weights: Floats | float) -> None:
        """Of two weights for one place, the later counts."""
        least = np.where(np.greater(weights, 0), weights, np.inf)
        at: Any = places
        for sums, leasts in zip(self._sums, self._least, strict=True):
            sums.reshape(-1)[at], leasts.reshape(-1)[at] = weights, least
            is_most = isinstance(at, slice) or len(at) >= len(sums)
            at = slice(len(sums)) if is_most else at // _FAN
            weights, least = sums[at].sum(1), leasts[at].min(1)

    def draw(self, count: int, generator: torch.Generator) -> Places:
        """So many places, independently. None has a weight of zero."""
        points = torch.rand(count, dtype=torch.float64, device="cpu", generator=generator)
        # To search a whole level is quicker than to reach it, while it has few nodes.
        top = next(n for n, level in enumerate(self._sums) if len(level) <= count)
        flat = self._sums[top].reshape(-1)
        running = flat.cumsum()
        left = np.minimum(points.numpy() * running[-1], np.nextafter(running[-1], 0))
        places: Places = running.searchsorted(left, "right")
        rows = np.arange(count)
        left -= running[places] - flat[places]
        for sums in reversed(self._sums[:top]):
            children = sums[places]
            running = children.cumsum(1)
            left = left.clip(0, np.nextafter(running[:, -1], 0))  # rounding may have overshot
            picked = (running > left[:, None]).argmax(1)
            left -= running[rows, picked] - children[rows, picked]
            places = places * _FAN + picked
        return places
