"""Double DQN on Atari frames, with a replay buffer that stores each frame once. Needs ale-py."""

import argparse
import copy
from collections import deque
from statistics import fmean
from typing import Annotated

import torch
from ale_py.vector_env import AtariVectorEnv
from annotated_types import Interval
from torch import Tensor, nn

from typedtd import Finite, TypedTensorDict, checked, example
from typedtd.rl import Collector, Frames, ReplayBuffer

ENVS, ACTIONS, FRAME_BYTES = 4, 6, 84 * 84

Flag = Annotated[Tensor, torch.bool, ""]


class State(TypedTensorDict):
    obs: Annotated[Tensor, torch.uint8, "4 84 84"]


class Outcome(State):
    reward: Annotated[Tensor, torch.float32, "", Finite]
    terminated: Flag
    truncated: Flag


class Step(State):
    action: Annotated[Tensor, torch.int64, "", Interval(ge=0, lt=ACTIONS)]
    next: Outcome
    traj_ids: Annotated[Tensor, torch.int64, ""]


@example("q", "frozen")  # for `typedtd dryrun`
def network() -> nn.Module:
    layers = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
    seeing = [part for layer in layers for part in (layer, nn.ReLU())]
    deciding = [nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, ACTIONS)]
    return nn.Sequential(*seeing, nn.Flatten(), *deciding)


@checked
def loss(
    q: nn.Module,
    frozen: nn.Module,
    batch: Annotated[Step, "n"],
    discount: Annotated[Tensor, torch.float32, "n", Interval(ge=0, le=1)],
) -> Annotated[Tensor, ""]:
    with torch.no_grad():
        seen = batch.next.obs / 255
        after: Tensor = frozen(seen).gather(-1, q(seen).argmax(-1, keepdim=True)).squeeze(-1)
        target = batch.next.reward + discount * after * ~batch.next.terminated
    values = torch.gather(q(batch.obs / 255), -1, batch.action[:, None]).squeeze(-1)
    return nn.functional.huber_loss(values, target)


def train(steps: int, capacity: int, warmup: int, seed: int) -> None:
    torch.manual_seed(seed)
    q = network()
    frozen, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), lr=1e-4)
    epsilon = 1.0

    @checked
    def policy(state: Annotated[State, "envs"]) -> Annotated[Tensor, torch.int64, "envs"]:
        exploring = torch.rand(len(state)) < epsilon
        actions = torch.randint(ACTIONS, [len(state)])
        if exploring.all():
            return actions
        return torch.where(exploring, actions, q(state.obs / 255).argmax(-1))

    envs = AtariVectorEnv("pong", ENVS)  # grey 84 x 84 frames, in stacks of four
    collector = Collector(envs, policy, Step, state=State, flat=False, seed=seed)
    buffer = ReplayBuffer(
        Step, capacity, streams=ENVS, n_step=3, gamma=0.99, frames=Frames("obs", stack=4)
    )
    returns: deque[float] = deque(maxlen=20)
    for done in range(ENVS, steps + 1, ENVS):
        buffer.extend(collector.collect(1))
        returns.extend(collector.episode_returns)
        if done > warmup:
            batch, info = buffer.sample(32, return_info=True)
            optimizer.zero_grad()
            torch.autograd.backward(loss(q, frozen, batch, info.discount))
            optimizer.step()
            epsilon = max(0.01, 1 - (done - warmup) / 100_000)
        if done % 2000 == 0:
            frozen.load_state_dict(q.state_dict())
        if done % 2000 == 0 and returns:
            print(f"step {done}: mean return {fmean(returns):.1f}, {buffer}", flush=True)
    each = buffer.nbytes / capacity
    print(f"memory: {buffer.nbytes / 1e6:,.1f} MB, or {each / FRAME_BYTES:.2f} frames a step")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="learning takes a million")
    parser.add_argument("--capacity", type=int, default=100_000)
    parser.add_argument("--warmup", type=int, default=8000)
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
