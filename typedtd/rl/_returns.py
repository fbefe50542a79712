"""Discounted sums along trajectories.

All bootstrap where a trajectory is truncated or the batch cuts it off, and not where it terminates.
A step whose "mask" is false is padding: it cuts a trajectory off, and nothing is read from it.
"""

from __future__ import annotations

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .._api.collection import TensorCollection
from .._base.keys import NestedKey, nest
from .._leaves import Index
from ._episodes import NEXT, counted, dim_moved, misfit, tensor_at
from ._rewards import Rewards

_Steps = TypeVar("_Steps", bound=TensorCollection)


class Advantages(NamedTuple):
    """What `gae` gives, in the shape of the rewards."""

    advantage: Tensor
    """The generalised advantage estimate."""
    value_target: Tensor
    """The advantage plus the value."""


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
    terminated_key: NestedKey | None = None,
    trajectory_key: NestedKey | None = None,
    done_key: NestedKey | None = None,
) -> Advantages:
    """Generalised advantage estimates, and the targets for a critic. Neither has a gradient.

    `value` and `next_value` are the critic's, before and after each step, in the shape of the
    rewards. Trajectories are told apart as by `split_trajectories`, but flags may also be one for
    each agent. By default they are those under "next" and beside the rewards. Where a boolean
    "mask" is false, a step is padding, and its results are 0.
    """
    _check_fractions(gamma=gamma, lmbda=lmbda)
    rewards = Rewards(steps, reward_key, terminated_key, trajectory_key, done_key)
    before = rewards.estimates("value", value)
    total = rewards.values + gamma * rewards.bootstrap(next_value, terminated_key) - before
    # Each pass doubles the number of steps that a sum covers.
    going, reach = ~rewards.last, 1
    while reach < rewards.steps._batch[-1]:
        later = (gamma * lmbda) ** reach * total[reach:]
        total[:-reach] += torch.where(going[:-reach], later, 0)
        going[:-reach] &= going[reach:].clone()
        reach *= 2
    return Advantages(rewards.batched(total), rewards.batched(total + before))


def n_step_returns(
    steps: TensorCollection,
    next_value: Tensor,
    n: int,
    *,
    gamma: float = 0.99,
    reward_key: NestedKey = (NEXT, "reward"),
    terminated_key: NestedKey | None = None,
    trajectory_key: NestedKey | None = None,
    done_key: NestedKey | None = None,
) -> Tensor:
    """For each step, `n` discounted rewards, or as many as are left, and the value after them.

    The arguments are those of `gae`.
    """
    _check_fractions(gamma=gamma)
    rewards = Rewards(steps, reward_key, terminated_key, trajectory_key, done_key)
    after = rewards.bootstrap(next_value, terminated_key)
    total, final, discount = rewards.ahead(counted("n", n), gamma, rewards.last)
    return rewards.batched(total + discount * after.take_along_dim(final, 0))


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
    discount of the value that follows: `gamma` to the power of their number. An agent that
    terminates before the others has its own rewards and flags up to there. Steps that all stand
    alone, as those of `collect(1)` do, are refused.
    """
    _check_fractions(gamma=gamma)
    rewards = Rewards(steps, reward_key, None, trajectory_key, done_key)
    record, batch, n = rewards.steps, rewards.steps._batch, counted("n", n)
    if n > 1:
        _check_runs(rewards, n)
    # The agents share one "next", so all stop where one of them needs the value that follows.
    agents = tuple(range(1, rewards.last.ndim))
    last = rewards.last
    is_cut = last & ~rewards.terminated & ~rewards.padding
    shared = last.all(agents, keepdim=True) | is_cut.any(agents, keepdim=True)
    total, final, discount = rewards.ahead(n, gamma, shared)
    ends = final
    if last.shape != shared.shape:
        total, ends, _ = rewards.ahead(n, gamma, last | shared)
    own: list[tuple[NestedKey, Tensor]] = []
    for path, flag in rewards.flags.items():
        if (is_each := flag.shape != shared.shape) or path[0] != NEXT:
            taken = flag.take_along_dim(ends if is_each else final, 0)
            own.append((path, taken.sum_to_size(flag.shape) > 0))
    own.append((reward_key, total))
    places = Index(torch.unravel_index(final.reshape(batch), batch), batch)
    record = record._replaced({NEXT: record._find((NEXT,))._rebatch(places.rebatch())})
    shaped = [(key, flat.reshape(tensor_at(record, key).shape)) for key, flat in own]
    merged = dim_moved(record._replaced(nest(shaped)), len(batch) - 1, rewards.time)
    return merged, rewards.batched(discount.reshape(-1))


def _check_runs(rewards: Rewards, n: int) -> None:
    """Raise if no step is followed by another, though their episodes go on."""
    if not rewards.last.all():
        return
    length = rewards.steps._batch[-1]
    unfinished = ~rewards.ended & ~rewards.padding.roll(-1, 0)
    if length > 1:  # any batch may end within an episode
        unfinished[length - 1 :: length] = False
    if unfinished.any():
        hint = "Collect more steps at a time"
        raise misfit(rewards.steps, (), f"runs of steps, to merge {n}", "single steps", hint)
