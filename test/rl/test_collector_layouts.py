"""Steps by environment, fields from `info`, and casts."""

import copy
import pickle
from functools import partial
from typing import Annotated

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from support import refused
from torch import Tensor
from walk import Walk

from typedtd import TensorDict, TypedTensorDict, cat, fill
from typedtd.rl import Collector, ReplayBuffer, check_env, gae, step_class
from typedtd.rl._collecting import tape

Flag = Annotated[Tensor, torch.bool, ""]
Count = Annotated[Tensor, torch.int64, ""]
Step = step_class(Walk(1))
LENGTHS = (1, 3, 7)


def ones(state):
    return torch.ones(len(state)).long()


def made(mode, env=Walk, vector=SyncVectorEnv, **options):
    if mode is None:
        return env(3)
    return vector([partial(env, n) for n in LENGTHS], autoreset_mode=mode, **options)


def assert_whole_episodes(steps):
    """Each row is episodes from their first steps on, and no step comes twice."""
    obs, after = steps["obs"], steps["next", "obs"]
    ended = steps["next", "terminated"] | steps["next", "truncated"]
    assert steps.names == [None, "time"] and steps["next"].names == [None, "time"]
    assert after.equal(obs + torch.tensor([0, 0, 1])) and ended.equal(after[..., 2] == obs[..., 0])
    assert obs[:, 0, 2].eq(0).all() and obs[:, 1:, 2][ended[:, :-1]].eq(0).all()
    assert obs[:, 1:][~ended[:, :-1]].equal(after[:, :-1][~ended[:, :-1]])
    assert steps["traj_ids"].diff().ne(0).equal(ended[:, :-1])
    assert len(obs.flatten(0, 1).unique(dim=0)) == ended.numel()


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_each_environment_has_a_row(mode, vector):
    envs = wrappers.ClipReward(made(mode, vector=vector), -9, 9)
    collector = Collector(envs, ones, Step, flat=False)
    parts = [collector.collect(n) for n in (1, 1, 9, 4)]
    envs.close()
    assert [part.batch_size for part in parts] == [(3, 1), (3, 1), (3, 9), (3, 4)]
    assert_whole_episodes(steps := cat(parts, 1))
    assert steps.obs[..., 0].eq(torch.tensor(LENGTHS)[:, None]).all()


class Hooked(Step):
    def __post_init__(self):
        self.next.reward.mul_(2)


@pytest.mark.parametrize(
    ("kind", "cls"), [("pipes", Step), ("statistics", Hooked), ("statistics", TensorDict)]
)
def test_without_partial_resets_no_step_is_lost_or_piles_up(kind, cls):
    if kind == "pipes":
        envs = made(AutoresetMode.NEXT_STEP, vector=AsyncVectorEnv, shared_memory=False)
    else:
        envs = wrappers.RecordEpisodeStatistics(made(AutoresetMode.NEXT_STEP))
    collector, parts, returns = Collector(envs, ones, cls, flat=False), [], []
    for count in [1, 5, 1, 1, 30, 2] * 3:
        parts.append(collector.collect(count))
        returns += collector.episode_returns
        assert parts[-1].batch_size == (3, count)
    envs.close()
    assert_whole_episodes(steps := cat(parts, 1))
    assert steps["next", "reward"].eq(2 if cls is Hooked else 1).all()
    for length in LENGTHS:
        episodes = steps["obs"][steps["obs"][..., 0] == length][:, 1].unique()
        assert episodes.tolist() == list(range(1, len(episodes) + 1))
    assert sum(returns) - steps.numel() <= 3 * 30


def test_a_native_vector_environment_feeds_streams():
    envs = gymnasium.make_vec("CartPole-v1", 4)
    collector = Collector(envs, ones, step_class(envs), flat=False, seed=0)
    buffer = ReplayBuffer(step_class(envs), 400, streams=4)
    parts = [collector.collect(1) for _ in range(60)]
    for part in parts:
        buffer.extend(part)
    steps = cat(parts, 1)
    going = ~steps.next.terminated[:, :-1]
    assert len(buffer) == 240 and steps.next.reward.eq(1).all() and not going.all()
    assert steps.obs[:, 1:][going].equal(steps.next.obs[:, :-1][going])
    assert steps.obs[:, 1:][~going].abs().max() <= 0.05


class Masked(Step):
    mask: Flag


def test_a_class_with_a_mask_has_its_resets_padded():
    envs = wrappers.RecordEpisodeStatistics(made(AutoresetMode.NEXT_STEP))
    steps = Collector(envs, ones, Masked, flat=False).collect(8)
    assert steps.mask.long().tolist() == [[1, 0] * 4, [1, 1, 1, 0] * 2, [1] * 7 + [0]]
    zeros = torch.zeros(3, 8)
    assert gae(steps, zeros, zeros, gamma=1, lmbda=1).advantage[1].tolist() == [3, 2, 1, 0] * 2


def test_an_endless_episode_beside_short_ones_is_refused(monkeypatch):
    monkeypatch.setattr(tape, "BACKLOG", 20)
    envs = wrappers.RecordEpisodeStatistics(SyncVectorEnv([partial(Walk, n) for n in (1, 999)]))
    collector = Collector(envs, ones, Step, flat=False)
    with refused("at most 20 steps", "'mask'"):
        for _ in range(50):
            collector.collect(2)


def test_a_result_shares_no_memory_with_the_collector():
    collector = Collector(Walk(5), ones, Step, flat=False)
    for time in range(4):
        steps = collector.collect(1)
        assert steps.obs.tolist() == [[[5, 1, time]]] and not steps.next.truncated.any()
        steps.apply_(lambda tensor: torch.ones_like(tensor))


def test_a_copy_goes_on_alike():
    collector = Collector(Walk(3), ones, TensorDict, first_id=0)
    collector.collect(2)
    for twin in (copy.deepcopy(collector), pickle.loads(pickle.dumps(collector))):
        assert twin.collect(3)["obs"][:, 2].tolist() == [2, 0, 1]


class Told(Walk):
    """Its info has a mask that follows the time, and success at the end of odd episodes."""

    def reset(self, **options):
        return super().reset()[0], {"legal": self.legal()}

    def legal(self):
        return (np.arange(8) == self.obs[2]).astype(np.int8)

    def step(self, action):
        *results, info = super().step(action)
        info = {"legal": self.legal(), "stats": {"time": int(self.obs[2])}, "note": "text"}
        return *results, info | ({"success": np.True_} if results[3] else {})


class Seen(TypedTensorDict):
    obs: Tensor
    legal: Annotated[Tensor, torch.bool, "8"]


class Stats(TypedTensorDict):
    time: Annotated[Tensor, torch.int16, ""]


class Result(Seen):
    reward: Tensor
    truncated: Flag
    stats: Stats
    success: Flag = fill(False)


class Informed(Seen):
    action: Count
    next: Result
    traj_ids: Count


@pytest.mark.parametrize("flat", [True, False])
@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("mode", [*AutoresetMode, None])
def test_fields_come_from_info(mode, as_list, flat):
    envs = made(mode, Told)
    envs = wrappers.DictInfoToList(envs) if as_list and mode else envs

    def policy(state):
        assert state.legal.sum(-1).eq(1).all()
        return state.legal.long().argmax(-1)

    collector = Collector(envs, policy, Informed, state=Seen, flat=flat)
    steps = cat([collector.collect(n) for n in (1, 2, 14)], -1).validate()
    time = steps.obs[..., 2].long()
    assert steps.action.equal(time) and steps.legal.long().argmax(-1).equal(time)
    assert steps.next.legal.long().argmax(-1).equal(time + 1)
    assert steps.next.stats.time.equal(time.short() + 1)
    assert steps.next.success.equal(steps.next.truncated) and steps.next.success.any()
    check_env(made(mode, Told), Informed, steps=9)


@pytest.mark.parametrize("mode", [*AutoresetMode, None])
def test_a_field_that_info_lacks(mode):
    class Strict(Result):
        success: Flag

    class Demanding(Informed):
        next: Strict

    with refused("success", "info", "default"):
        Collector(made(mode, Told), ones, Demanding).collect(9)
    with refused("legal", "info"):
        Collector(made(mode), ones, Informed, state=Seen).collect(1)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_episode_statistics_are_fields(mode):
    class Episode(TypedTensorDict):
        r: Annotated[Tensor, torch.float32, ""] = fill(-1)

    class After(type(Step.zeros([]).next)):
        episode: Episode

    class Counted(Step):
        next: After

    envs = wrappers.RecordEpisodeStatistics(
        SyncVectorEnv([partial(Walk, 2), partial(Walk, 3)], autoreset_mode=mode)
    )
    after = Collector(envs, ones, Counted).collect(9).next
    ended = after.terminated | after.truncated
    assert after.episode.r.equal(torch.where(ended, after.obs[:, 0], -1))


class Shows(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, number, dtype=np.float64):
        self.obs = {"x": np.array([0.1]), "pair": (np.array(number), np.array([7], np.uint8))}
        pair = spaces.Box(-(2**62), 2**62, (), np.int64), spaces.Box(0, 9, (1,), np.uint8)
        self.observation_space = spaces.Dict(
            x=spaces.Box(0, 1, (1,), dtype), pair=spaces.Tuple(pair)
        )

    def reset(self, **options):
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, True, False, {}


def narrow(dtype):
    class Narrow(Shows):
        def __init__(self):
            super().__init__(0, np.float32)
            self.observation_space["pair"] = spaces.Tuple(
                [spaces.Box(0, 1, (), dtype), spaces.Box(0, 9, (1,), np.float32)]
            )

    return step_class(Narrow())


@pytest.mark.parametrize("mode", [*AutoresetMode, None])
def test_observations_take_their_fields_dtypes(mode):
    env = Shows(1) if mode is None else SyncVectorEnv([partial(Shows, 1)], autoreset_mode=mode)
    steps = Collector(env, ones, narrow(np.int8)).collect(4).validate()
    for obs in (steps.obs, steps.next.obs):
        assert obs["x"].eq(torch.tensor(0.1)).all() and obs["pair", "0"].dtype is torch.int8
        assert obs["pair", "1"].eq(7).all()


@pytest.mark.parametrize(
    ("number", "dtype"),
    [
        (128, np.int8),
        (-1, np.uint8),
        (2**24 + 1, np.float32),
        (2**53 + 1, np.float64),
        (2, bool),
        (0.5, np.int64),
        (1e39, np.float32),
    ],
)
def test_no_cast_changes_a_whole_number(number, dtype):
    with refused("obs.pair.0", f"values that {np.dtype(dtype).name} holds"):
        Collector(Shows(number), ones, narrow(dtype)).collect(1)


def test_check_env_casts_only_what_has_the_dtype_of_its_space():
    check_env(Shows(1), narrow(np.int8), steps=3)
    with refused("obs.x: expected float32, found float64"):
        check_env(Shows(1, np.float32), narrow(np.int8), steps=3)


@pytest.mark.parametrize("flat", [True, False])
def test_an_error_at_an_episodes_end_lets_no_reset_pass_for_a_step(flat):
    class Flaky(gymnasium.vector.VectorRewardWrapper):
        calls = 0

        def rewards(self, rewards):
            self.calls += 1
            return rewards * 1j if self.calls == 3 else rewards

    envs = Flaky(made(AutoresetMode.NEXT_STEP, vector=AsyncVectorEnv, shared_memory=False))
    collector = Collector(envs, ones, Step, flat=flat)
    with refused("real numbers"):
        collector.collect(5)
    steps = collector.collect(9)
    envs.close()
    assert steps.next.obs.equal(steps.obs + torch.tensor([0, 0, 1]))
