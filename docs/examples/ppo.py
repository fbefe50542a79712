"""PPO on CartPole-v1, until the last 100 episodes have a mean return of 475."""

import argparse
from collections import deque
from statistics import fmean
from typing import Annotated

import gymnasium
import torch
from annotated_types import Interval
from torch import Tensor, nn

from typedtd import Finite, TypedTensorDict, checked, fill
from typedtd.nn import TensorClassModuleBase
from typedtd.rl import Collector, check_env, gae

Scalar = Annotated[Tensor, torch.float32, "", Finite]
Flag = Annotated[Tensor, torch.bool, ""]


class State(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "4", Finite]


class Decision(TypedTensorDict):
    action: Annotated[Tensor, torch.int64, "", Interval(ge=0, lt=2)]
    logp: Scalar


class Outcome(State):
    reward: Scalar
    terminated: Flag
    truncated: Flag


class Step(State, Decision):
    next: Outcome
    traj_ids: Annotated[Tensor, torch.int64, ""]
    advantage: Scalar = fill(0.0)
    target: Scalar = fill(0.0)


def mlp(outputs: int) -> nn.Module:
    layers = [nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)]
    return nn.Sequential(*layers)


class Agent(TensorClassModuleBase[State, Decision]):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = mlp(2), mlp(1)

    @checked
    def value(self, state: Annotated[State, "batch"]) -> Annotated[Tensor, "batch"]:
        return torch.squeeze(self.critic(state.obs), -1)

    @checked
    def forward(self, state: State) -> Decision:
        logps = torch.log_softmax(self.actor(state.obs), -1)
        action = torch.multinomial(logps.exp(), 1)
        return Decision(action=action.squeeze(-1), logp=logps.gather(-1, action).squeeze(-1))

    @checked
    def loss(self, batch: Step) -> Annotated[Tensor, ""]:
        logps = torch.log_softmax(self.actor(batch.obs), -1)
        ratio = (logps.gather(-1, batch.action[:, None]).squeeze(-1) - batch.logp).exp()
        advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        return 0.5 * (self.value(batch) - batch.target).square().mean() - gain.mean()


def train(iterations: int, seed: int) -> None:
    torch.manual_seed(seed)
    check_env(gymnasium.make("CartPole-v1"), Step)
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3)
    collector = Collector(gymnasium.make_vec("CartPole-v1", 16), agent, Step, seed=seed)
    returns: deque[float] = deque(maxlen=100)
    for iteration in range(1, iterations + 1):
        steps = collector.collect(128)
        estimates = gae(steps, agent.value(steps), agent.value(steps.next), gamma=0.98, lmbda=0.9)
        steps.update(advantage=estimates.advantage, target=estimates.value_target).validate()
        for _ in range(8):
            for batch in steps.minibatches(256, shuffle=True, drop_last=True):
                optimizer.zero_grad()
                torch.autograd.backward(agent.loss(batch))
                optimizer.step()
        returns.extend(collector.episode_returns)
        print(f"iteration {iteration}: mean return {fmean(returns):.1f}", flush=True)
        if len(returns) == 100 and fmean(returns) >= 475:
            print("solved")
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)  # the networks are too small to gain from more
    train(**vars(parser.parse_args()))
