"""Discounted sums along trajectories.

All bootstrap where a trajectory is truncated or the batch cuts it off, and not where it terminates.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._keys import NestedKey, Path, nest, to_path
from .._leaves import Index, describe
from .._record import TensorCollection
from ._episodes import (
    NEXT,
    boundary_paths,
    counted,
    flag_at,
    in_time,
    last_steps,
    misfit,
    tensor_at,
)

_Steps = TypeVar("_Steps", bound=TensorCollection)


class Advantages(NamedTuple):
    """What `gae` gives, in the shape of the rewards."""

    advantage: Tensor
    """The generalised advantage estimate."""
    value_target: Tensor
    """The advantage plus the value."""


class _Rewards:
    """The rewards of some steps, with all batch dimensions as one, and where trajectories end."""

    def __init__(self, steps: Any, key: NestedKey, trajectory_key: Any, done_key: Any) -> None:
        self.steps = in_time(steps)
        rewards = tensor_at(self.steps, key)
        if not rewards.is_floating_point():
            raise misfit(steps, to_path(key), "floating rewards", describe(rewards))
        self.shape = rewards.shape
        self.values = self._flat(rewards)
        paths = boundary_paths(self.steps, trajectory_key, done_key)
        self.last = (last_steps(self.steps, *paths) | self._padded(*paths)).view(-1)

    def _padded(self, id_paths: list[Path], flag_paths: list[Path]) -> Tensor | bool:
        """Marks the steps that only padding follows. Its ids are 0, as a trajectory's may be."""
        steps = self.steps
        for path in [*[(*path[:-1], "mask") for path in id_paths], ("mask",)]:
            mask = steps._find(path) if len(steps._batch) > 1 and steps._has(path) else None
            if isinstance(mask, Tensor) and (mask.dtype, mask.shape) == (torch.bool, steps._batch):
                # Other masks go by this name too, but the steps that they hide are not blank.
                real = mask | (self.values != 0).unsqueeze(-1).flatten(1).any(1).view(mask.shape)
                for place in (*id_paths, *flag_paths):
                    real |= tensor_at(steps, place).reshape(mask.shape) != 0
                return real.cumsum(-1) == real.sum(-1, keepdim=True)
        return False

    def _flat(self, tensor: Tensor) -> Tensor:
        return tensor.detach().flatten(0, len(self.steps._batch) - 1)

    def spread(self, tensor: Tensor) -> Tensor:
        """A flat tensor, with dimensions of 1 for those that a reward has beyond its own."""
        return tensor[(..., *[None] * (self.values.ndim - tensor.ndim))]

    def estimates(self, name: str, tensor: Tensor) -> Tensor:
        """A critic's values. torch would broadcast `[B, 1]` against `[B]` without a word."""
        if not isinstance(tensor, Tensor) or tensor.shape != self.shape:
            is_column = isinstance(tensor, Tensor) and tensor.shape == (*self.shape, 1)
            hint = "Drop the last dimension with .squeeze(-1)" * is_column
            expected = f"{name} in the rewards' shape {list(self.shape)}"
            raise misfit(self.steps, (), expected, describe(tensor), hint)
        return self._flat(tensor)

    def bootstrap(self, next_value: Tensor, terminated_key: NestedKey) -> Tensor:
        """The value of what follows each step."""
        if not self.steps._has(path := to_path(terminated_key)):
            hint = "Pass terminated_key=. A flag that a truncation sets too would bias the values"
            raise misfit(self.steps, path, "flags for where no value follows", "nothing", hint)
        flags = flag_at(self.steps, terminated_key)
        if flags.numel() == self.last.numel():
            flags = flags.reshape(self.steps._batch)
            self.last = self.last | flags.reshape(-1)
        elif flags.shape != self.shape:
            expected = "a flag for each step, or for each reward"
            raise misfit(self.steps, path, expected, describe(flags))
        values = self.estimates("next_value", next_value)
        return values.masked_fill(self.spread(self._flat(flags)), 0)

    def ahead(self, n: int, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
        """The sum of up to `n` rewards, the place of the last, and the discount of what follows."""
        n = counted("n", n)
        _check_fractions(gamma=gamma)
        start = final = torch.arange(len(self.last), device=self.last.device)
        total = self.values.clone()
        for taken in range(1, min(n, self.steps._batch[-1])):
            going = ~self.last[final]
            final = final + going
            total += torch.where(self.spread(going), gamma**taken * self.values[final], 0)
        return total, final, gamma ** (final - start + 1).to(total.dtype)


def _check_fractions(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise ValueError(f"{name} lies between 0 and 1, not at {value}")


def gae(
    steps: TensorCollection,
    value: Tensor,
    next_value: Tensor,
    *,
    gamma: float = 0.99,
    lmbda: float = 0.95,
    reward_key: NestedKey = (NEXT, "reward"),
    terminated_key: NestedKey = (NEXT, "terminated"),
    trajectory_key: NestedKey | None = None,
    done_key: NestedKey | None = None,
) -> Advantages:
    """Generalised advantage estimates, and the targets for a critic. Neither has a gradient.

    `value` and `next_value` are the critic's, before and after each step, in the shape of the
    rewards. Trajectories are told apart as by `split_trajectories`.
    """
    _check_fractions(gamma=gamma, lmbda=lmbda)
    rewards = _Rewards(steps, reward_key, trajectory_key, done_key)
    before = rewards.estimates("value", value)
    total = rewards.values + gamma * rewards.bootstrap(next_value, terminated_key) - before
    # Each pass doubles the number of steps that a sum covers.
    going, reach = rewards.spread(~rewards.last), 1
    while reach < steps._batch[-1]:
        later = (gamma * lmbda) ** reach * total[reach:]
        total[:-reach] += torch.where(going[:-reach], later, 0)
        going[:-reach] &= going[reach:].clone()
        reach *= 2
    return Advantages(total.reshape(rewards.shape), (total + before).reshape(rewards.shape))


def n_step_returns(
    steps: TensorCollection,
    next_value: Tensor,
    n: int,
    *,
    gamma: float = 0.99,
    reward_key: NestedKey = (NEXT, "reward"),
    terminated_key: NestedKey = (NEXT, "terminated"),
    trajectory_key: NestedKey | None = None,
    done_key: NestedKey | None = None,
) -> Tensor:
    """For each step, `n` discounted rewards, or as many as are left, and the value after them.

    The arguments are those of `gae`.
    """
    rewards = _Rewards(steps, reward_key, trajectory_key, done_key)
    after = rewards.bootstrap(next_value, terminated_key)
    total, final, discount = rewards.ahead(n, gamma)
    return (total + rewards.spread(discount) * after[final]).reshape(rewards.shape)


def n_step_transitions(
    steps: _Steps,
    n: int,
    *,
    gamma: float = 0.99,
    reward_key: NestedKey = (NEXT, "reward"),
    trajectory_key: NestedKey | None = None,
    done_key: NestedKey | None = None,
) -> tuple[_Steps, Tensor]:
    """Steps that each stand for `n`, or for as many as are left, to put in a replay buffer.

    Each has the "next" of the last of those, and their discounted reward. The tensor is the
    discount of the value that follows: `gamma` to the power of their number.
    """
    rewards = _Rewards(steps, reward_key, trajectory_key, done_key)
    record, batch = rewards.steps, rewards.steps._batch
    if record._has(path := (NEXT, "terminated")):  # whichever keys are given, as for the returns
        flags = flag_at(record, path)
        if flags.numel() == rewards.last.numel():
            rewards.last |= flags.reshape(-1)
    total, final, discount = rewards.ahead(n, gamma)
    following = record._find((NEXT,))
    places = Index(torch.unravel_index(final.view(batch), batch), batch)
    record = record._replaced({NEXT: following._rebatch(places.rebatch())})
    return record._replaced(nest([(reward_key, total.reshape(rewards.shape))])), discount.view(
        batch
    )
