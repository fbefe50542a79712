"""Double DQN on CartPole-v1, with three-step transitions in a prioritised replay buffer."""

import argparse
import copy
from collections import deque
from statistics import fmean
from typing import Annotated

import gymnasium
import torch
from annotated_types import Interval
from torch import Tensor, nn

from typedtd import Finite, TypedTensorDict, checked, example
from typedtd.rl import Collector, PrioritizedSampler, ReplayBuffer

Scalar = Annotated[Tensor, torch.float32, "", Finite]


class State(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "4", Finite]


class Outcome(State):
    reward: Scalar
    terminated: Annotated[Tensor, torch.bool, ""]


class Step(State):
    action: Annotated[Tensor, torch.int64, "", Interval(ge=0, lt=2)]
    next: Outcome
    traj_ids: Annotated[Tensor, torch.int64, ""]


@example("q", "frozen")  # for `typedtd dryrun`
def network() -> nn.Module:
    hidden = [nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(128, 2))


@checked
def errors(
    q: nn.Module,
    frozen: nn.Module,
    batch: Annotated[Step, "n"],
    discount: Annotated[Tensor, torch.float32, "n", Interval(ge=0, le=1)],
) -> Annotated[Tensor, "n"]:
    with torch.no_grad():
        best = q(batch.next.obs).argmax(-1, keepdim=True)
        after: Tensor = frozen(batch.next.obs).gather(-1, best).squeeze(-1)
        target = batch.next.reward + discount * after * ~batch.next.terminated
    return torch.gather(q(batch.obs), -1, batch.action[:, None]).squeeze(-1) - target


def train(iterations: int, seed: int) -> None:
    torch.manual_seed(seed)
    q = network()
    frozen, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), lr=1e-3)
    epsilon = 1.0

    @checked
    def policy(state: Annotated[State, "envs"]) -> Annotated[Tensor, torch.int64, "envs"]:
        exploring = torch.rand(len(state)) < epsilon
        return torch.where(exploring, torch.randint(2, [len(state)]), q(state.obs).argmax(-1))

    envs = gymnasium.make_vec("CartPole-v1", 8)
    collector = Collector(envs, policy, Step, state=State, flat=False, seed=seed)
    buffer = ReplayBuffer(
        Step, 100_000, streams=8, n_step=3, gamma=0.99, sampler=PrioritizedSampler()
    )
    returns: deque[float] = deque(maxlen=20)
    for iteration in range(1, iterations + 1):
        buffer.extend(collector.collect(32))
        for _ in range(32):
            batch, info = buffer.sample(128, return_info=True)
            error = errors(q, frozen, batch, info.discount)
            loss = nn.functional.huber_loss(error, torch.zeros_like(error), reduction="none")
            optimizer.zero_grad()
            torch.autograd.backward((info.weight * loss).mean())
            optimizer.step()
            buffer.update_priority(info.index, error.abs())
        frozen.load_state_dict(q.state_dict())
        epsilon = max(0.02, 1 - iteration / 40)
        returns.extend(collector.episode_returns)
        if iteration % 10 == 0:
            print(f"iteration {iteration}: mean return {fmean(returns):.1f}, {buffer}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)  # the network is too small to gain from more
    train(**vars(parser.parse_args()))
