"""Actor processes fill one replay buffer on a Redis server, while a learner samples it.

Start a server with `redis-server`, and pass its URL.
"""

import argparse
import multiprocessing
import time
import uuid
from typing import Annotated

import gymnasium
import torch
from torch import Tensor

from typedtd import TensorDictStore, TypedTensorDict
from typedtd.rl import Collector, ReplayBuffer

ACTORS, ROUNDS, STEPS = 2, 20, 50


class Outcome(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "4"]
    reward: Annotated[Tensor, torch.float32, ""]
    terminated: Annotated[Tensor, torch.bool, ""]


class Step(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "4"]
    action: Annotated[Tensor, torch.int64, ""]
    next: Outcome


def act(name: str, url: str, seed: int) -> None:
    buffer = ReplayBuffer.from_store(Step.from_store(name, url))
    env = gymnasium.make("CartPole-v1")
    collector = Collector(
        env, lambda _: torch.randint(2, [1]), Step, seed=seed, trajectory_key=None
    )
    for _ in range(ROUNDS):
        buffer.extend(collector.collect(STEPS))


def learn(url: str) -> None:
    """Fit a linear model of how the observation changes."""
    name = f"replay-{uuid.uuid4().hex}"
    store = Step.zeros([]).expand(100_000).to_store(name, url)  # zeros take no room
    buffer = ReplayBuffer.from_store(store)
    spawn = multiprocessing.get_context("spawn")
    actors = [spawn.Process(target=act, args=(name, url, seed)) for seed in range(ACTORS)]
    for actor in actors:
        actor.start()
    model = torch.nn.Linear(5, 4)
    optimizer, updates = torch.optim.Adam(model.parameters(), lr=0.01), 0
    while (running := any(actor.is_alive() for actor in actors)) or updates < 500:
        if running and not len(buffer):
            time.sleep(0.1)
            continue
        batch = buffer.sample(256)
        change = model(torch.cat([batch.obs, batch.action[:, None]], -1))
        loss = torch.nn.functional.mse_loss(change, batch.next.obs - batch.obs)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        updates += 1
    print(f"{buffer.write_count} steps from {ACTORS} actors; loss {loss.item():.5f}")
    TensorDictStore.delete(store)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as redis://localhost:6379")
    torch.set_num_threads(1)
    learn(parser.parse_args().url)
