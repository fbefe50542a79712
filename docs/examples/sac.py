"""SAC on Pendulum-v1: TorchRL's loss, on typedtd's modules, collector and replay buffer."""

import argparse
from statistics import fmean
from typing import Annotated, Any

import gymnasium
import torch
from annotated_types import Interval
from torch import Tensor, nn
from torchrl.modules import MLP, TanhNormal  # type: ignore[import-untyped]
from torchrl.objectives import SACLoss, SoftUpdate  # type: ignore[import-untyped]

from typedtd import Finite, TypedTensorDict
from typedtd.interop import to_torchrl, to_torchrl_module
from typedtd.nn import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    set_interaction_type,
)
from typedtd.rl import Collector, ReplayBuffer

ENVS, GAMMA, SOLVED = 16, 0.97, -200


class State(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "3", Finite]


class Outcome(State):
    reward: Annotated[Tensor, torch.float32, "", Finite]
    terminated: Annotated[Tensor, torch.bool, ""]
    truncated: Annotated[Tensor, torch.bool, ""]


class Step(State):
    action: Annotated[Tensor, torch.float32, "1", Interval(ge=-2, le=2)]
    next: Outcome
    traj_ids: Annotated[Tensor, torch.int64, ""]


def network(inputs: int, outputs: int) -> Any:
    return MLP(inputs, outputs, num_cells=[128, 128], activation_class=nn.ReLU)


def make_actor() -> ProbabilisticTensorDictSequential:
    body = nn.Sequential(network(3, 2), NormalParamExtractor())
    return ProbabilisticTensorDictSequential(
        TensorDictModule(body, ["obs"], ["loc", "scale"]),
        ProbabilisticTensorDictModule(
            ["loc", "scale"],
            ["action"],
            distribution_class=TanhNormal,
            distribution_kwargs={"low": -2.0, "high": 2.0},
            default_interaction_type="random",
        ),
        selected_out_keys=["action"],
    )


def evaluate(actor: ProbabilisticTensorDictSequential) -> float:
    """The mean return of 50 episodes, without exploration."""
    collector = Collector(gymnasium.make_vec("Pendulum-v1", 50), actor, Step, seed=1000)
    with set_interaction_type("deterministic"):
        collector.collect(200)
    return fmean(collector.episode_returns)


def train(iterations: int, seed: int) -> None:
    torch.manual_seed(seed)
    actor = make_actor()
    critics = [
        TensorDictModule(network(4, 1), ["obs", "action"], ["state_action_value"]) for _ in range(2)
    ]
    loss = SACLoss(
        to_torchrl_module(actor),
        [to_torchrl_module(critic) for critic in critics],
        target_entropy=-1.0,
        alpha_init=0.2,
    )
    loss.make_value_estimator(gamma=GAMMA)
    targets = SoftUpdate(loss, tau=0.1)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3)

    envs = gymnasium.make_vec("Pendulum-v1", ENVS)
    collector = Collector(envs, actor, Step, flat=False, seed=seed)
    buffer = ReplayBuffer(Step, 100_000, streams=ENVS, n_step=5, gamma=GAMMA)
    for iteration in range(1, iterations + 1):
        buffer.extend(collector.collect(50))
        for _ in range(25):
            batch, info = buffer.sample(256, return_info=True)
            losses = loss(to_torchrl(batch, info, gamma=GAMMA))
            optimizer.zero_grad()
            (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
            optimizer.step()
            targets.step()
        if iteration % 10 == 0 or iteration == iterations:
            score = evaluate(actor)
            print(f"iteration {iteration}: evaluation return {score:.1f}", flush=True)
            if score > SOLVED:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=200, help="at most")
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)  # the networks are too small to gain from more
    train(**vars(parser.parse_args()))
