"""Our modules and records in TorchRL, against TorchRL alone with the same seeds and weights."""

import copy
import csv
import pickle
from typing import Annotated

import pytest
import tensordict
import tensordict.nn as theirs
import torch
from support import refused
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.testing import assert_close
from torchrl import objectives
from torchrl.collectors import Collector
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import ExplorationType, GymEnv, ModelBasedEnvBase, set_exploration_type
from torchrl.modules import MLP, CEMPlanner, MPPIPlanner, QValueModule, TanhNormal
from torchrl.objectives.value import TDLambdaEstimator
from torchrl.record import CSVLogger
from torchrl.trainers import LogScalar, Trainer

import typedtd.nn as ours
from typedtd import TypedTensorDict, rl
from typedtd.interop import from_torchrl, to_torchrl, to_torchrl_module

Scalar = Annotated[Tensor, torch.float32, ""]
Flag = Annotated[Tensor, torch.bool, ""]
Action = Annotated[Tensor, torch.float32, "1"]


class State(TypedTensorDict):
    observation: Annotated[Tensor, torch.float32, "3"]


class Outcome(State):
    reward: Scalar
    terminated: Flag
    truncated: Flag


class Move(State):
    action: Action


class Step(Move):
    action_log_prob: Scalar
    next: Outcome


class Worth(TypedTensorDict):
    state_action_value: Annotated[Tensor, torch.float32, "1"]


class Critic(ours.TensorClassModuleBase[Move, Worth]):
    def __init__(self):
        super().__init__()
        self.net = MLP(4, 1, num_cells=[8])

    def forward(self, move):
        value = self.net(move.observation, move.action)
        return Worth(state_action_value=value, batch_size=move.batch_size)


def taken(library, module):
    return to_torchrl_module(module) if library is ours else module


def mapping(library, reads, writes, inputs, outputs):
    net = MLP(inputs, outputs, num_cells=[8])
    return taken(library, library.TensorDictModule(net, reads, [writes]))


def actor_of(library):
    net = nn.Sequential(MLP(3, 2, num_cells=[8]), library.NormalParamExtractor())
    head = library.ProbabilisticTensorDictModule(
        ["loc", "scale"], ["action"], distribution_class=TanhNormal, return_log_prob=True
    )
    body = library.TensorDictModule(net, ["observation"], ["loc", "scale"])
    return taken(library, library.ProbabilisticTensorDictSequential(body, head))


def value_of(library):
    return mapping(library, ["observation"], "state_value", 3, 1)


def critic_of(library):
    if library is ours:
        return to_torchrl_module(Critic())
    return mapping(theirs, ["observation", "action"], "state_action_value", 4, 1)


def both(run):
    results = []
    for library in (ours, theirs):
        torch.manual_seed(0)
        results.append(run(library))
    return results


def pendulum():
    env = GymEnv("Pendulum-v1", max_episode_steps=7)
    env.set_seed(0)
    return env


def same(found, wanted):
    assert_close(found.to_dict(), wanted.to_dict())


@pytest.mark.parametrize("kind", [ExplorationType.RANDOM, ExplorationType.DETERMINISTIC])
def test_rollouts_follow_its_exploration_type(kind):
    with set_exploration_type(kind):
        found, wanted = both(lambda library: pendulum().rollout(5, actor_of(library)))
    same(found, wanted)
    assert found["action"].allclose(found["loc"].tanh()) == (kind is not ExplorationType.RANDOM)
    assert ours.interaction_type() is None


def test_its_collector():
    def collect(library):
        collector = Collector(pendulum(), actor_of(library), frames_per_batch=10, total_frames=10)
        (batch,) = collector
        collector.shutdown()
        return batch

    same(*both(collect))


@pytest.fixture(scope="module")
def rollout():
    torch.manual_seed(1)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        steps = pendulum().rollout(16, actor_of(theirs), break_when_any_done=False)
    steps["next", "terminated"][2] = steps["next", "done"][2] = True
    return steps.exclude("loc", "scale")


def dqn(library):
    values = mapping(library, ["observation"], "action_value", 3, 2)
    actor = theirs.TensorDictSequential(values, QValueModule("categorical"))
    return objectives.DQNLoss(actor, action_space="categorical", double_dqn=True)


LOSSES = {
    "PPO": lambda lib: objectives.ClipPPOLoss(actor_of(lib), value_of(lib)),
    "A2C": lambda lib: objectives.A2CLoss(actor_of(lib), value_of(lib)),
    "SAC": lambda lib: objectives.SACLoss(actor_of(lib), critic_of(lib), target_entropy=-1),
    "SAC of two": lambda lib: objectives.SACLoss(
        actor_of(lib), [critic_of(lib), critic_of(lib)], target_entropy=-1
    ),
    "TD3": lambda lib: objectives.TD3Loss(
        mapping(lib, ["observation"], "action", 3, 1), critic_of(lib), bounds=(-2, 2)
    ),
    "DQN": dqn,
}


def total(losses):
    return sum([value for key, value in losses.items() if key.startswith("loss")])


@pytest.mark.parametrize("name", LOSSES)
def test_losses_gradients_and_targets(name, rollout):
    def train(library):
        loss, results = LOSSES[name](library), []
        updater = None if name in ("PPO", "A2C") else objectives.SoftUpdate(loss, tau=0.5)
        optimizer = torch.optim.SGD(loss.parameters(), lr=0.01)
        for _ in range(2):
            batch = to_torchrl(from_torchrl(rollout, Step)) if library is ours else rollout.copy()
            if name == "DQN":
                batch["action"] = (batch["action"][:, 0] > 0).long()
            optimizer.zero_grad()
            total(losses := loss(batch)).backward()
            results += [losses.to_dict(), [p.grad.clone() for p in loss.parameters()]]
            optimizer.step()
            if updater:
                updater.step()
        return results

    assert_close(*both(train))


def test_gradients_reach_the_module_itself(rollout):
    actor = actor_of(ours)
    total(objectives.ClipPPOLoss(actor, value_of(ours))(rollout.copy())).backward()
    assert all([p.grad.any() for p in actor.module.parameters()])


def test_weights_and_padding_reach_a_loss(rollout):
    steps = from_torchrl(rollout, Step)
    steps.action = (steps.action > 0).float()
    loss = dqn(ours)
    objectives.SoftUpdate(loss, tau=0.5)

    def run(*arguments):
        td = to_torchrl(*arguments)
        td["action"] = td["action"][..., 0].long()
        return loss(td)["loss"], td["td_error"][..., 0]

    assert_close(run(rl.split_trajectories(steps))[0], run(steps)[0])
    buffer = rl.ReplayBuffer(Step, 16, sampler=rl.PrioritizedSampler())
    buffer.extend(steps)
    buffer.update_priority(torch.arange(16), torch.arange(1.0, 17))
    batch, info = buffer.sample(32, return_info=True)
    found, errors = run(batch, info)
    assert_close(found, (info.weight * errors).sum() / info.weight.sum())
    assert not found.isclose(errors.mean())


def test_a_buffers_discounts_reach_a_loss(rollout):
    buffer = rl.ReplayBuffer(Step, 16, n_step=3, gamma=0.5)
    buffer.extend(from_torchrl(rollout, Step))
    batch, info = buffer.sample(32, return_info=True)
    assert set(info.discount.tolist()) == {0.5, 0.25, 0.125}
    td, loss = to_torchrl(batch, info, gamma=0.5), dqn(ours)
    td["action"] = torch.zeros(32, dtype=torch.int64)
    loss.make_value_estimator(gamma=0.5)
    objectives.SoftUpdate(loss, tau=0.5)
    net = loss.value_network[0].module.module
    after = info.discount * net(batch.next.observation).amax(1) * ~batch.next.terminated
    errors = net(batch.observation)[:, 0] - batch.next.reward - after
    assert_close(loss(td)["loss"], errors.square().mean())


def test_a_composite_distribution():
    def run(library):
        net = MLP(3, 4, num_cells=[8])
        body = library.TensorDictModule(
            lambda x: net(x).chunk(2, -1), ["observation"], ["first", "second"]
        )
        heads = [
            library.ProbabilisticTensorDictModule(
                {"logits": key}, [name], distribution_class=Categorical, return_log_prob=True
            )
            for key, name in [("first", "a"), ("second", "b")]
        ]
        actor = taken(library, library.ProbabilisticTensorDictSequential(body, *heads))
        td = tensordict.TensorDict(observation=torch.rand(5, 3), batch_size=[5])
        td = actor(td).detach().update({key: torch.rand(5, 1) for key in rl.Advantages._fields})
        return total(objectives.ClipPPOLoss(actor, value_of(library))(td))

    assert_close(*both(run))


class World(ModelBasedEnvBase):
    def __init__(self, model):
        super().__init__(model)
        self.observation_spec = Composite(observation=Unbounded((3,)))
        self.state_spec = self.observation_spec.clone()
        self.action_spec, self.reward_spec = Bounded(-1, 1, (1,)), Unbounded((1,))

    def _reset(self, tensordict=None):
        return self.observation_spec.rand(() if tensordict is None else tensordict.shape)


@pytest.mark.parametrize("planner", [CEMPlanner, MPPIPlanner])
def test_planners_on_a_model_based_environment(planner):
    def plan(library):
        net = MLP(4, 4, num_cells=[8])
        model = library.TensorDictModule(
            lambda *inputs: net(*inputs).split([3, 1], -1),
            ["observation", "action"],
            ["observation", "reward"],
        )
        env = World(taken(library, model))
        options = {"planning_horizon": 3, "optim_steps": 2, "num_candidates": 8, "top_k": 3}
        if planner is MPPIPlanner:
            estimator = TDLambdaEstimator(gamma=0.9, lmbda=0.9, value_network=value_of(library))
            options |= {"advantage_module": estimator, "temperature": 1.0}
        return env.rollout(2, planner(env, **options))

    found, wanted = both(plan)
    same(found, wanted)
    assert from_torchrl(found, Move).validate().action.any()


def test_a_trainer_with_a_logger(tmp_path):
    def train(library):
        actor, logger = actor_of(library), CSVLogger(library.__name__, tmp_path)
        loss = objectives.ClipPPOLoss(actor, value_of(library))
        trainer = Trainer(
            collector=Collector(pendulum(), actor, frames_per_batch=8, total_frames=24),
            total_frames=24,
            frame_skip=1,
            optim_steps_per_batch=1,
            loss_module=loss,
            optimizer=torch.optim.SGD(loss.parameters(), lr=0.01),
            logger=logger,
            log_interval=0,
            progress_bar=False,
        )
        if library is ours:
            trainer.register_op("batch_process", lambda td: to_torchrl(from_torchrl(td, Step)))
        LogScalar(("next", "reward"), "reward").register(trainer)
        trainer.train()
        lines = (tmp_path / library.__name__ / "scalars" / "reward.csv").read_text().splitlines()
        return [float(value) for _, value in csv.reader(lines)], list(actor.parameters())

    found, wanted = both(train)
    assert len(found[0]) == 3
    assert_close(found, wanted)


def test_copies_and_refusals(rollout):
    actor = actor_of(ours)
    for other in (copy.deepcopy(actor), pickle.loads(pickle.dumps(actor))):
        same(other(rollout.copy()), actor(rollout.copy()))
        assert not set(other.parameters()) & set(actor.parameters())
    assert b"interop._" not in pickle.dumps(actor)
    with refused("observation", "float32"):
        critic_of(ours)(rollout.double())
    with refused("Wrap it in a TensorDictModule", error=TypeError):
        to_torchrl_module(nn.Linear(1, 1))
    with refused("Call its .module", error=TypeError):
        actor(from_torchrl(rollout))
