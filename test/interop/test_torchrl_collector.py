"""TorchRL's environments and actors in our collector, against its own."""

import multiprocessing
from typing import Annotated

import gymnasium
import pytest
import torch
from annotated_types import Interval
from support import refused
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torch.testing import assert_close
from torchrl import envs, modules
from torchrl.data import Unbounded

import typedtd.nn as ours
from typedtd import TensorDict, TypedTensorDict, rl
from typedtd.interop import from_torchrl, to_torchrl, to_torchrl_module

Scalar = Annotated[Tensor, torch.float32, ""]
Count = Annotated[Tensor, torch.int64, ""]
Flag = Annotated[Tensor, torch.bool, ""]


class State(TypedTensorDict):
    observation: Annotated[Tensor, torch.float32, "8"]
    step_count: Count
    episode_reward: Scalar
    memory: Annotated[Tensor, torch.float32, "2"]


class Outcome(State):
    reward: Scalar
    terminated: Flag
    truncated: Flag


class Step(State):
    action: Annotated[Tensor, torch.int64, "2"]
    next: Outcome
    traj_ids: Count | None = None


def cart():
    return envs.GymEnv("CartPole-v1")


def transformed(env):
    transforms = [
        envs.ObservationNorm(loc=0.5, scale=2.0, in_keys=["observation"]),
        envs.CatFrames(2, dim=-1, in_keys=["observation"]),
        envs.StepCounter(11),
        envs.RewardSum(),
        envs.InitTracker(),
        envs.TensorDictPrimer(memory=Unbounded((2,)), default_value=1.0, expand_specs=True),
    ]
    return envs.TransformedEnv(env, envs.Compose(*transforms))


KINDS = {
    "single": lambda: transformed(cart()),
    "serial": lambda: transformed(envs.SerialEnv(3, cart)),
    "nested": lambda: envs.SerialEnv(1, lambda: envs.SerialEnv(2, lambda: transformed(cart()))),
    "parallel": lambda: transformed(envs.ParallelEnv(2, cart, mp_start_method="fork")),
}


def rollout(env, actor, steps):
    env.set_seed(0)
    torch.manual_seed(0)
    with torch.no_grad(), envs.set_exploration_type(envs.ExplorationType.RANDOM):
        return env.rollout(steps, actor, break_when_any_done=False).reshape(-1, steps)


def collected(env, actor, cls, steps):
    torch.manual_seed(0)
    collector = rl.Collector(env, actor, cls, flat=False, seed=0)
    return torch.cat([collector.collect(5), collector.collect(steps - 5)], 1), collector


@pytest.mark.parametrize("kind", KINDS)
def test_transforms_and_partial_resets(kind):
    env, net = KINDS[kind](), nn.Linear(8, 2)
    net.bias.data[0] = 9  # so that the poles fall, at different times
    actor = TensorDictSequential(
        modules.QValueActor(net, spec=env.action_spec),
        modules.EGreedyModule(env.action_spec, eps_init=0.5),
        TensorDictModule(lambda memory: memory * 2, ["memory"], [("next", "memory")]),
    )
    try:
        wanted = from_torchrl(rollout(env, actor, 40), Step)
        found, collector = collected(env, actor, Step, 40)
    finally:
        env.close()
    assert_close(found.exclude("traj_ids").to_dict(), wanted.to_dict())
    assert found.memory[..., 0].equal(2.0**found.step_count)
    ends = found.next.terminated | found.next.truncated
    assert found.next.truncated.any() and (kind == "single" or (ends != ends[:1]).any())
    assert (found.traj_ids.diff() != 0).equal(ends[:, :-1])
    returns = found.next.episode_reward[:, 5:][ends[:, 5:]]
    assert sorted(collector.episode_returns) == sorted(returns.tolist())


class Seen(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "3"]


class Swung(Seen):
    reward: Scalar
    truncated: Flag


class Swing(Seen):
    action: Annotated[Tensor, torch.float32, "1"]
    next: Swung
    traj_ids: Count


def pendulums():
    env = envs.SerialEnv(2, lambda: envs.GymEnv("Pendulum-v1", max_episode_steps=4))
    primer = envs.TensorDictPrimer(recurrent_state=Unbounded((1, 3)), expand_specs=True)
    return envs.TransformedEnv(env, envs.Compose(envs.InitTracker(), primer))


def test_our_modules_act_in_its_environments():
    net = nn.Linear(3, 1)
    actor = to_torchrl_module(ours.TensorDictModule(net, ["observation"], ["action"]))
    wanted = rollout(pendulums(), actor, 9)
    found, _ = collected(pendulums(), ours.TensorDictModule(net, ["obs"], ["action"]), Swing, 9)
    assert_close((found.next.obs, found.action), (wanted["next", "observation"], wanted["action"]))
    with refused("action: expected shape [2, 1], as in the spec"):
        rl.Collector(pendulums(), lambda _: torch.zeros(2, 3), TensorDict).collect(1)
    with refused("check_env_specs", error=TypeError):
        rl.check_env(pendulums())


def test_checking_its_environments():
    class Narrow(Swing):
        obs: Annotated[Tensor, torch.float32, "3", Interval(ge=0, le=1e-3)]

    rl.check_env(envs.GymEnv("Pendulum-v1"), Swing, steps=3)
    with refused("obs: expected"):
        rl.check_env(pendulums(), Narrow, steps=6)


def stateful(kind, key):
    torch.manual_seed(1)
    head = TensorDictModule(nn.Linear(3, 1), [key], ["action"])
    if kind == "noise":
        noise = modules.OrnsteinUhlenbeckProcessModule(pendulums().action_spec, safe=False)
        return TensorDictSequential(head, noise)
    memory = modules.GRUModule(3, 3, in_key=key, out_key="embedded")
    return TensorDictSequential(memory, TensorDictModule(head.module, ["embedded"], ["action"]))


@pytest.mark.parametrize("kind", ["noise", "memory"])
def test_actors_keep_their_state_in_any_environment(kind):
    wanted = rollout(pendulums(), stateful(kind, "observation"), 9)
    found, _ = collected(pendulums(), stateful(kind, "observation"), Swing, 9)
    assert_close(found.action, wanted["action"])

    def make(seed):
        env = gymnasium.make("Pendulum-v1", max_episode_steps=4)
        env.reset(seed=seed)
        return env

    seeds = [0, envs.GymEnv("Pendulum-v1").set_seed(0)]
    plain = gymnasium.vector.SyncVectorEnv(
        [lambda seed=seed: make(seed) for seed in seeds], autoreset_mode="SameStep"
    )
    collector = rl.Collector(plain, stateful(kind, "obs"), Swing, flat=False)
    torch.manual_seed(0)
    assert_close(collector.collect(9).action, wanted["action"])


def test_a_recurrent_module_replays_flat_steps():
    memory = modules.GRUModule(3, 3, in_key="obs", out_key="embedded")
    head = TensorDictModule(nn.Linear(3, 1), ["embedded"], ["action"])
    swings = gymnasium.make_vec("Pendulum-v1", 2, max_episode_steps=4)
    collector = rl.Collector(swings, TensorDictSequential(memory, head), TensorDict, seed=0)
    for steps in (collector.collect(2), collector.collect(5)):
        with modules.set_recurrent_mode(True), torch.no_grad():
            batch = memory(to_torchrl(steps))
        assert_close(batch["embedded"], steps["embedded"])
        assert from_torchrl(batch)["is_init"].equal(steps["is_init"][:, 0])


def test_actors_explore_unless_either_library_says_no():
    actor = modules.ProbabilisticActor(
        TensorDictModule(lambda obs: (obs[:, :1] * 0, obs[:, :1] ** 0), ["obs"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=modules.TanhNormal,
    )
    collector = rl.Collector(gymnasium.make("Pendulum-v1"), actor, Swing)
    assert collector.collect(3).action.all()
    with envs.set_exploration_type(envs.ExplorationType.DETERMINISTIC):
        assert not collector.collect(3).action.any()
    with ours.set_interaction_type("deterministic"):
        assert not collector.collect(3).action.any()


def test_a_random_policy_and_a_plain_record():
    env = cart()
    steps = rl.Collector(env, modules.RandomPolicy(env.action_spec), TensorDict).collect(3)
    assert steps["action"].sum() == 3 and steps["next", "observation"].shape == (3, 4)


def test_other_tests_do_not_get_its_start_method():
    assert multiprocessing.get_start_method(allow_none=True) is None
