"""Rewards, and where the sums over them must stop."""

from __future__ import annotations

import math
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from .._base.keys import NestedKey, Path, to_path
from .._leaves import describe
from ._episodes import (
    FLAGS,
    NEXT,
    boundary_paths,
    cuts_of,
    flag_at,
    in_time,
    masks_of,
    misfit,
    padding_of,
    tail_of,
    tensor_at,
    time_dim,
)


class Rewards:
    """The rewards of some steps, and where their trajectories end.

    Its tensors are flat: they have the batch dimensions as one, in which time runs fastest, and
    broadcast against the rewards. So a flag may be one for each step, or one for each agent.
    """

    def __init__(
        self,
        steps: Any,
        key: NestedKey,
        terminated_key: NestedKey | None,
        trajectory_key: NestedKey | None,
        done_key: NestedKey | None,
    ) -> None:
        self.steps = in_time(steps)
        self.time, self._rank = time_dim(steps), len(steps._batch)
        rewards = tensor_at(self.steps, path := to_path(key))
        if not rewards.is_floating_point():
            raise misfit(steps, path, "floating rewards", describe(rewards))
        self._tail = tuple(rewards.shape[self._rank :])
        group = path[path[0] == NEXT : -1]
        # The flags of a group of agents lie under "next", or else beside its rewards.
        own = self._flags_in((NEXT, *group)) or (self._flags_in(path[:-1]) if group else [])
        beside = [*dict.fromkeys(self._flags_in((NEXT,)) + own)]
        self.terminations = [path for path in beside if path[-1] == "terminated"]
        if terminated_key is not None:
            self.terminations = self._present([to_path(terminated_key)])
        ids, flags = boundary_paths(self.steps, trajectory_key, done_key, flag_paths=beside)
        self.flags = {p: self._flag(p) for p in dict.fromkeys([*flags, *self.terminations])}
        nowhere = self.flat(rewards.new_zeros(self.steps._batch, dtype=torch.bool))
        masks = masks_of(self.steps, ids, group)
        self.padding = self.flat(padding_of(self.steps, masks, self._tail, rewards.device))
        self.terminated = _any([self.flags[path] for path in self.terminations], nowhere)
        self.ended = _any([*self.flags.values(), self.padding], nowhere)
        """Marks the steps that a flag ends, and padding."""
        cuts = cuts_of(self.steps, ids, rewards.device)
        self.last = self.ended | self.flat(cuts) | self.padding.roll(-1, 0)
        """Marks each step after which its trajectory does not go on in the next place."""
        self.values = self.flat(rewards).masked_fill(self.padding, 0)

    def _present(self, paths: list[Path]) -> list[Path]:
        return [path for path in paths if self.steps._has(path)]

    def _flags_in(self, home: Path) -> list[Path]:
        return self._present([(*home, flag) for flag in FLAGS])

    def _flag(self, path: Path) -> Tensor:
        tail = tail_of(self.steps, flag := flag_at(self.steps, path))
        if tail != self._tail[: len(tail)]:
            expected = "a flag for each step, or for each reward"
            raise misfit(self.steps, path, expected, describe(flag))
        return self.flat(flag)

    def flat(self, tensor: Tensor) -> Tensor:
        """A tensor of the steps, without its gradient."""
        tail = tail_of(self.steps, tensor)
        ones = [1] * (len(self._tail) - len(tail))
        return tensor.detach().reshape(math.prod(self.steps._batch), *tail, *ones)

    def batched(self, flat: Tensor) -> Tensor:
        """A flat tensor in the batch size that the steps were given in."""
        return flat.reshape(*self.steps._batch, *flat.shape[1:]).movedim(self._rank - 1, self.time)

    def estimates(self, name: str, tensor: Tensor) -> Tensor:
        """A critic's values. torch would broadcast `[B, 1]` against `[B]` without a word."""
        shape = self.batched(self.values).shape
        if not isinstance(tensor, Tensor) or tensor.shape != shape:
            is_column = isinstance(tensor, Tensor) and tensor.shape == (*shape, 1)
            hint = "Drop the last dimension with .squeeze(-1)" * is_column
            expected = f"{name} in the rewards' shape {list(shape)}"
            raise misfit(self.steps, (), expected, describe(tensor), hint)
        return self.flat(tensor.movedim(self.time, self._rank - 1)).masked_fill(self.padding, 0)

    def bootstrap(self, next_value: Tensor, terminated_key: NestedKey | None) -> Tensor:
        """The value of what follows each step."""
        if not self.terminations:
            path = to_path(terminated_key or (NEXT, "terminated"))
            hint = "Pass terminated_key=. A flag that a truncation sets too would bias the values"
            raise misfit(self.steps, path, "flags for where no value follows", "nothing", hint)
        return self.estimates("next_value", next_value).masked_fill(self.terminated, 0)

    def ahead(self, n: int, gamma: float, last: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The sum of up to `n` rewards, the place of the last, and the discount of what follows."""
        places = torch.arange(len(last), device=last.device)
        start = final = places.view(-1, *[1] * len(self._tail)).expand_as(last)
        total = self.values.clone()
        for taken in range(1, min(n, self.steps._batch[-1])):
            going = ~last.gather(0, final)
            final = final + going
            total += torch.where(going, gamma**taken * self.values.take_along_dim(final, 0), 0)
        return total, final, gamma ** (final - start + 1).to(total.dtype)


def _any(marks: list[Tensor], nowhere: Tensor) -> Tensor:
    return reduce(or_, marks, nowhere)
