from functools import partial
from typing import Annotated

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from support import refused
from torch import Tensor
from walk import Walk

from schemas import rl
from typedtd import MetaData, TensorDict, TypedTensorDict, cat, field
from typedtd.nn import TensorClassModuleBase, TensorDictModule
from typedtd.rl import (
    Collector,
    Primer,
    check_env,
    gae,
    n_step_transitions,
    split_trajectories,
    step_class,
    step_mdp,
)

Count = Annotated[Tensor, torch.int64, ""]


class Memory(TypedTensorDict):
    age: Count


class State(Memory):
    obs: Annotated[Tensor, torch.float32, "3"]


class Outcome(State):
    reward: Annotated[Tensor, torch.float32, ""]
    terminated: Annotated[Tensor, torch.bool, ""]
    done: Annotated[Tensor, torch.bool, ""]


class Step(State):
    action: Count
    next: Outcome
    traj_ids: Count
    env: MetaData[str]


def counting(state):
    assert type(state) is State and not torch.is_grad_enabled()
    return {"action": state.age + 10, ("next", "age"): state.age + 1}


def collector_of(env, policy=counting):
    return Collector(env, policy, Step, state=State, primer=Primer(Memory), metadata={"env": "w"})


def walks(mode, vector=SyncVectorEnv, **options):
    return vector([partial(Walk, n) for n in (1, 3, 4)], autoreset_mode=mode, **options)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_every_mode_gives_the_true_steps(mode, vector):
    envs = walks(mode, vector, copy=False)
    collector, parts, returns = collector_of(envs), [], []
    for count in (1, 4, 7):
        parts.append(collector.collect(count))
        returns += collector.episode_returns
        assert parts[-1].obs[:, 0].diff().ge(0).all()
    envs.close()
    steps = cat(parts).validate()
    for length in (1, 3, 4):
        own = steps.masked_select(steps.obs[:, 0] == length)
        spent = 12 // (length + 1) if mode is AutoresetMode.NEXT_STEP else 0
        n = torch.arange(12 - spent)
        episode, time = n // length + 1, n % length
        assert own.obs[:, 1:].long().equal(torch.stack([episode, time], 1))
        assert own.next.obs[:, 1:].long().equal(torch.stack([episode, time + 1], 1))
        assert own.age.equal(time) and own.next.reward.equal(time + 10.0)
        assert own.next.done.equal(time == length - 1)
        assert own.next.terminated.equal(own.next.done & (episode % 2 == 0))
        assert own.traj_ids.diff().ne(0).equal(own.next.done[:-1])
    assert len(steps.traj_ids.unique()) == len(steps.obs[:, :2].unique(dim=0))
    assert set(returns) == {10, 33, 46} and len(returns) == steps.next.done.sum()


def test_collectors_can_keep_their_ids_apart():
    collector = Collector(Walk(2), lambda _: torch.ones(1).long(), TensorDict, first_id=1 << 32)
    assert (collector.collect(np.int64(3))["traj_ids"] - (1 << 32)).tolist() == [0, 0, 1]


def test_a_native_vector_environment():
    envs = gymnasium.make_vec("CartPole-v1", 4)
    collector = Collector(envs, lambda state: torch.ones(4).long(), step_class(envs), seed=0)
    steps = collector.collect(40).validate()
    assert steps.next.reward.eq(1).all() and len(collector.episode_returns) > 8
    for episode in split_trajectories(steps, as_nested=True):
        assert episode["obs"][0].abs().max() <= 0.05
        assert episode["obs"][1:].equal(episode["next", "obs"][:-1])


class Nested(gymnasium.Env):
    observation_space = spaces.Dict(
        a=spaces.Tuple([spaces.Discrete(9), spaces.MultiBinary(2)]), b=spaces.Box(0, 9, ())
    )
    action_space = spaces.Tuple([spaces.Discrete(9), spaces.Dict(x=spaces.Discrete(9))])

    def reset(self, *, seed=None, options=None):
        return {"a": (0, np.zeros(2, np.int8)), "b": np.float32(0)}, {}

    def step(self, action):
        assert action in self.action_space
        obs = {"a": (int(action[0]), np.ones(2, np.int8)), "b": np.float32(action[1]["x"])}
        return obs, 0, True, False, {}


@pytest.mark.parametrize("mode", [*AutoresetMode, None])
def test_nested_spaces(mode):
    env = Nested() if mode is None else SyncVectorEnv([Nested], autoreset_mode=mode)
    action = {"0": torch.tensor([3]), "1": {"x": torch.tensor([5])}}
    steps = Collector(env, lambda state: {"action": action}, step_class(env)).collect(4).validate()
    assert steps["obs", "a", "0"].eq(0).all() and steps["next", "obs", "a", "0"].eq(3).all()
    assert steps["next", "obs", "b"].eq(5).all()
    check_env(env, steps=5)


@pytest.mark.parametrize(
    ("decision", "phrases"),
    [
        (torch.zeros(3), ["what the policy gave", "action: expected int64, found float32"]),
        ({"acton": torch.zeros(3).long()}, ["Did you mean 'action'", "expected the action"]),
    ],
)
def test_a_wrong_decision_reaches_no_environment(decision, phrases):
    collector = collector_of(walks(AutoresetMode.SAME_STEP))
    collector.collect(1)
    collector.policy = lambda state: decision
    with refused(*phrases):
        collector.collect(1)
    collector.policy = counting
    assert collector.collect(1).obs[:, 1:].tolist() == [[2, 0], [1, 1], [1, 1]]


class Slips(Walk):
    def step(self, action):
        obs, *rest = super().step(action)
        return obs.astype(np.float64) if obs.tolist() == [9, 1, 3] else obs, *rest


def test_a_wrong_dtype_from_an_environment_loses_no_step():
    collector = collector_of(Slips(9))
    with refused("next.obs: expected float32, found float64"):
        collector.collect(5)
    steps = collector.collect(1)
    assert steps.obs[:, 1:].tolist() == [[1, 0], [1, 1], [2, 0]]
    assert (steps.traj_ids - steps.traj_ids[0]).tolist() == [0, 0, 1]


def test_a_class_that_cannot_hold_the_steps():
    env = gymnasium.make("CartPole-v1")
    with refused("traj_ids", "trajectory_key=None"):
        Collector(env, counting, rl.Step)
    with refused("a gymnasium environment", error=TypeError):
        Collector("CartPole-v1", counting, TensorDict)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "FrozenLake-v1"])
def test_real_environments_obey_their_spaces(name):
    check_env(gymnasium.make(name), steps=50)
    with refused("obs: expected"):
        check_env(gymnasium.make(name), step_class(Walk(1)), steps=2)


def test_check_env_finds_each_breach():
    class Wild(Walk):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs * 200, np.nan, *rest

    class Numeric(Walk):
        def step(self, action):
            return *super().step(action)[:2], 0, False, {}

    check_env(gymnasium.make("CartPole-v1"), rl.Step)
    with refused("next.obs: expected values <= 100", "next.reward: expected finite"):
        check_env(Wild(3), steps=9)
    with refused("next.obs", "float64"):
        check_env(Slips(9), steps=9)
    with refused("terminated: expected bool [1], found int64"):
        check_env(Numeric(3))


def test_a_policy_may_write_to_its_state_and_reuse_its_results():
    action = torch.zeros(1).long()

    def policy(state):
        state.obs.zero_()
        return {"action": action.add_(1), ("next", "age"): state.age.add_(1)}

    steps = collector_of(Walk(9), policy).collect(3)
    assert steps.age.tolist() == steps.obs[:, 2].tolist() == [0, 1, 2]
    assert steps.action.tolist() == steps.next.age.tolist() == [1, 2, 3]
    assert steps.next.obs[:, 2].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("more", "phrase"),
    [
        ({"age": torch.tensor([7])}, "give it under ('next', 'age')"),
        ({("next", "age"): torch.ones(1)}, "next.age: expected int64"),
    ],
)
def test_a_wrongly_carried_state_ends_no_episode(more, phrase):
    collector = collector_of(Walk(9))
    collector.collect(1)
    collector.policy = lambda state: counting(state) | more
    with refused("what the policy gave", phrase):
        collector.collect(1)
    collector.policy = counting
    assert collector.collect(1).obs.tolist() == [[9, 1, 1]]


def test_a_module_with_keys_is_a_policy():
    keys = ["action", ("next", "age"), "logits"]
    policy = TensorDictModule(lambda age: (age + 5, age + 1, age), ["age"], keys)
    collector = collector_of(Walk(2), policy)
    with refused("logits: expected a field of Step", "select_out_keys"):
        collector.collect(1)
    collector.policy = policy.select_out_keys(*keys[:2])
    assert collector.collect(3).action.tolist() == [5, 6, 5]


def test_a_typed_module_is_a_policy():
    class Choice(TypedTensorDict):
        action: Count
        next: Memory

    class Policy(TensorClassModuleBase[State, Choice]):
        def forward(self, state):
            return Choice(action=state.age + 5, next={"age": state.age + 1}, batch_size=[1])

    assert collector_of(Walk(2), Policy()).collect(3).action.tolist() == [5, 6, 5]


def test_fields_with_other_stored_keys():
    class Inner(TypedTensorDict):
        age: Count = field(key="t")

    class Result(Inner):
        obs: Tensor = field(key="observation")
        reward: Annotated[Tensor, torch.float64, ""] = field(key="r")
        done: Tensor = field(key="d")

    class Stored(Inner):
        obs: Tensor = field(key="observation")
        action: Count = field(key="a")
        next: Result = field(key="after")
        traj_ids: Count = field(key="id")

    def policy(state):
        return {"action": state["t"] + 5, ("next", "age"): state["t"] + 1}

    steps = Collector(Walk(2), policy, Stored, primer=Primer(Inner)).collect(3)
    assert steps.next.reward.tolist() == [5, 6, 5]
    assert steps.next.done.tolist() == [False, True, False]
    assert set(step_mdp(steps, exclude_done=True).keys()) == {"t", "observation", "id"}
    check_env(Walk(2), Stored, steps=3)


def test_columns_and_unset_fields():
    class Result(TypedTensorDict):
        obs: Tensor
        reward: Annotated[Tensor, torch.float32, "1"]
        done: Annotated[Tensor, torch.bool, "1"]

    class Columns(TypedTensorDict):
        obs: Tensor
        action: Count
        next: Result
        traj_ids: Count
        logp: Tensor | None = None

    decision = {"action": torch.tensor([4]), "logp": None}
    steps = Collector(Walk(2), lambda state: decision, Columns).collect(2)
    assert steps.next.reward.tolist() == [[4], [4]] and steps.logp is None
    assert steps.next.done.tolist() == [[False], [True]]
    check_env(Walk(2), Columns, steps=3)
    plain = Collector(Walk(2), lambda state: decision, TensorDict, metadata={"run": 3})
    assert plain.collect(2)["run"] == 3


def test_infos_as_a_list():
    envs = gymnasium.wrappers.vector.DictInfoToList(walks(AutoresetMode.SAME_STEP))
    steps = collector_of(envs).collect(5)
    assert steps.next.obs[:, 2].equal(steps.obs[:, 2] + 1)


def test_check_env_explains_results_of_another_form():
    class OldStep(Walk):
        def step(self, action):
            return *super().step(action)[:3], {}

    class OldReset(Walk):
        def reset(self, **options):
            return super().reset()[0]

    class Imaginary(Walk):
        def step(self, action):
            return self.obs, 1j, False, False, {}

    with refused("step: expected (obs, reward, terminated, truncated, info), found 4 values"):
        check_env(OldStep(2))
    with refused("reset: expected (obs, info)"):
        check_env(OldReset(2))
    with refused("reward: expected real numbers"):
        check_env(Imaginary(2))
    with refused("a class that declares", error=TypeError):
        check_env(Walk(2), TensorDict)


class Scored(Walk):
    def __init__(self, length, reward):
        super().__init__(length)
        self.reward = reward

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.array(self.reward), *rest


@pytest.mark.parametrize(("reward", "total"), [([1, 2, 3], [2, 4, 6]), ([1], 2), (1, 2)])
def test_returns_have_the_shape_of_a_reward(reward, total):
    collector = Collector(Scored(2, reward), lambda _: torch.ones(1).long(), TensorDict)
    collector.collect(3)
    assert collector.episode_returns == [total]
    collector.collect(3)
    assert collector.episode_returns == [total, total]


@pytest.mark.parametrize("mode", [*AutoresetMode, None])
def test_torchs_default_device_does_not_matter(mode):
    results = []
    for device in ("cpu", "meta"):
        with torch.device(device):
            collector = collector_of(Walk(2) if mode is None else walks(mode))
            steps = collector.collect(7)
            merged, discount = n_step_transitions(steps, 2)
            tensors = [
                *gae(steps, steps.next.reward, steps.next.reward),
                split_trajectories(steps)["obs"],
                merged.next.obs,
                discount,
            ]
            results.append([collector.episode_returns, *[each.tolist() for each in tensors]])
            check_env(Nested(), steps=3)
    assert results[0] == results[1]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8, torch.float32])
@pytest.mark.parametrize("first_id", [None, 0])
def test_ids_take_their_fields_dtype(dtype, first_id):
    class Narrow(step_class(Walk(2))):
        run: Annotated[Tensor, dtype, ""]

    class Counted(step_class(Walk(2))):
        collector: type("Ids", (TypedTensorDict,), {"__annotations__": Narrow.__annotations__})

    for cls, key in [(Narrow, "run"), (Counted, ("collector", "run"))]:
        options = {"trajectory_key": key, "first_id": first_id}
        policy = dict.fromkeys(["action", "traj_ids"], torch.ones(1).long())
        ids = Collector(Walk(2), lambda _, p=policy: p, cls, **options).collect(5)[key]
        assert ids.dtype is dtype and (ids - ids[0]).tolist() == [0, 0, 1, 1, 2]


def test_ids_do_not_wrap_round():
    class Narrow(TypedTensorDict):
        obs: Tensor
        action: Count
        next: TensorDict
        traj_ids: Annotated[Tensor, torch.uint8, ""]

    collector = Collector(Walk(2), lambda _: torch.ones(1).long(), Narrow, first_id=255)
    with refused("an id that uint8 holds", "int64"):
        collector.collect(3)
