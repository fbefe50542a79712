"""Programs and pickles from before masks marked padding, and before `info` filled fields."""

import pickle
from pathlib import Path
from typing import Annotated

import gymnasium
import numpy as np
import pytest
import torch
from support import refused
from torch import Tensor

from typedtd import TensorDict, TypedTensorDict, fill, rl

Flag = Annotated[Tensor, torch.bool, ""]
Number = Annotated[Tensor, torch.float32, ""]


class Counter(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 9, ())
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32(0), {"prob": 1.0}

    def step(self, action):
        self.time += 1
        return np.float32(self.time), 1.0, self.time == 3, False, {"prob": 1.0}


class Outcome(TypedTensorDict):
    obs: Number
    reward: Number
    terminated: Flag


class Step(TypedTensorDict):
    obs: Number
    action: Annotated[Tensor, torch.int64, ""]
    next: Outcome
    traj_ids: Annotated[Tensor, torch.int64, ""]


class Masked(Step):
    mask: Flag


class Memory(TypedTensorDict):
    memory: Number


def act(state):
    return torch.zeros(len(state)).long()


def not_done():
    steps = rl.Collector(Counter(), act, TensorDict).collect(9)
    return steps.set("mask", ~steps["next", "terminated"])


def spending():
    """Environments whose resets take a step."""
    return gymnasium.wrappers.vector.RecordEpisodeStatistics(
        gymnasium.vector.SyncVectorEnv([Counter] * 2)
    )


@pytest.mark.parametrize(
    "sampler", [rl.RandomSampler, rl.SamplerWithoutReplacement, rl.PrioritizedSampler]
)
def test_a_plain_buffer_samples_every_row(sampler):
    buffer = rl.ReplayBuffer(TensorDict, 9, sampler=sampler(), seed=0)
    buffer.extend(not_done())
    assert len(buffer.sample(200, return_info=True)[1].index.unique()) == 9


@pytest.mark.parametrize(
    "options", [{"streams": 1}, {"n_step": 2}, {"sampler": rl.SliceSampler(2)}]
)
def test_a_mask_that_means_not_done_is_not_taken_for_padding(options):
    buffer, steps = rl.ReplayBuffer(TensorDict, 9, **options), not_done()
    buffer.extend(steps[:2])
    buffer.sample(1, return_info=True)
    buffer.add(steps[2])
    with refused("mask", "not done"):
        buffer.sample(1, return_info=True)
    buffer.set_at_("mask", True, slice(None))
    assert buffer.sample(99, return_info=True)[0]["next", "terminated"].any()


def test_nor_in_returns():
    with refused("mask", "not done"):
        rl.gae(not_done(), torch.zeros(9), torch.zeros(9))
    with refused("mask", "not done"):
        rl.n_step_transitions(not_done(), 2)


def test_a_plain_buffer_refuses_a_collectors_padding():
    with refused("mask", "streams="):
        rl.ReplayBuffer(Masked, 99).extend(
            rl.Collector(spending(), act, Masked, flat=False).collect(5)
        )


def test_the_collector_leaves_a_mask_that_is_the_users():
    class Unset(Step):
        mask: Flag = fill(False)

    def policy(state):
        return {"action": act(state), "mask": state["obs"] != 1}

    steps = rl.Collector(spending(), policy, Masked).collect(8)
    assert steps.mask.equal(steps.obs != 1)
    assert not rl.Collector(spending(), act, Unset).collect(8).mask.any()
    given = {"mask": torch.ones(2).bool()}
    steps = rl.Collector(spending(), act, Masked, flat=False, metadata=given).collect(8)
    assert steps.mask.all() and (steps.next.obs == steps.obs + 1).all()
    with refused("mask", "marks padding"):
        rl.Collector(spending(), policy, Masked, flat=False).collect(8)


def test_the_policy_comes_before_info_and_after_the_outcome():
    class Likely(Step):
        prob: Number

    def policy(state):
        return {"action": act(state), "prob": state["obs"] / 2, "next": {"reward": torch.zeros(2)}}

    steps = rl.Collector(spending(), policy, Likely).collect(8)
    assert steps.prob.equal(steps.obs / 2) and (steps.next.reward == 1).all()


def test_what_the_policy_carries_comes_before_info():
    class After(Outcome):
        prob: Number

    class Likely(Step):
        prob: Number
        next: After

    def policy(state):
        return {"action": act(state), "next": {"prob": state["prob"] + 1}}

    assert rl.Collector(Counter(), policy, Likely).collect(3).prob.tolist() == [1, 2, 3]


def test_the_golden_pickles_go_on():
    """Version 0.1 made them with cloudpickle, of a `Counter` that had taken four steps."""

    class Loader(pickle.Unpickler):
        def find_class(self, module, name):
            return globals()[name] if module == "golden" else super().find_class(module, name)

    with (Path(__file__).with_name("golden") / "collector-1.pickle").open("rb") as file:
        collector, buffer = Loader(file).load()
    steps = collector.collect(3)
    assert steps["obs"].tolist() == [1, 2, 0] and steps["traj_ids"].tolist() == [1, 1, 2]
    assert steps["memory"].tolist() == [7, 7, 7] and collector.episode_returns == [3]
    buffer.extend(steps)
    assert buffer.sample(99)["obs"].unique(dim=0).tolist() == [[0, 1, 2]]
