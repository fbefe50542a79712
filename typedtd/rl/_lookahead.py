"""Making n-step transitions of a replay buffer's rows, when they are sampled."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.keys import Path
from ._episodes import NEXT, tensor_at
from ._marks import ReturnMarks
from ._source import RingSource


class Lookahead:
    """Gives for stored steps what `n_step_transitions` would give for their whole streams."""

    def __init__(self, source: RingSource, marks: ReturnMarks, n: int, gamma: float) -> None:
        self._source, self._marks, self._n, self._gamma = source, marks, n, gamma
        self._powers = gamma ** np.arange(n + 1.0)
        self._known: tuple[Any, bool] = None, False
        """A timeline, and whether the agents of its rows can end apart."""

    def take(self, places: Tensor, packed: bool) -> tuple[Any, Tensor]:
        """The transitions that start at some places, and their discounts."""
        source = self._source
        timeline = source._get_timeline(self._marks)
        ahead = source._list_ahead(source._number(places.numpy().reshape(-1)), self._n)
        stops = timeline.last[ahead]
        stops[:, -1] = True
        further = stops.argmax(1)
        final = torch.from_numpy(ahead[np.arange(len(ahead)), further].reshape(places.shape))
        rows = source._ring.take(places, packed, next_places=final)
        if self._known[0] is not timeline:
            self._known = timeline, self._can_end_apart(ahead[:1], timeline.paths)
        if self._known[1]:
            own = self._merge(source.read(torch.from_numpy(ahead), timeline.paths))
        else:
            own = [(self._marks.reward_key, self._sum(torch.from_numpy(ahead), further))]
        for path, values in own:
            (target := tensor_at(rows, path)).copy_(values.view(target.shape))
        discount = torch.from_numpy(self._powers[further + 1].reshape(places.shape))
        return rows, discount.to(target)

    def _can_end_apart(self, ahead: Any, paths: list[Path]) -> bool:
        rewards = self._marks.read_rewards(self._source.read(torch.from_numpy(ahead), paths))
        return rewards.last[0].numel() > 1 or any([path[0] != NEXT for path in rewards.flags])

    def _merge(self, steps: Any) -> list[tuple[Path, Tensor]]:
        own, _, _ = self._marks.read_rewards(steps).merge(self._n, self._gamma)
        return [(path, values[:: self._n]) for path, values in own]

    def _sum(self, ahead: Tensor, further: Any) -> Tensor:
        """All that is left to do where the agents end together, as a single one does."""
        key = self._marks.reward_key
        rewards = tensor_at(self._source.read(ahead, [key]), key).reshape(*ahead.shape, -1)
        is_beyond = torch.from_numpy((np.arange(self._n) > further[:, None])[..., None])
        powers = torch.from_numpy(self._powers[:-1, None]).to(rewards)
        return (rewards.masked_fill(is_beyond.to(rewards.device), 0) * powers).sum(1)
