"""The collector beside a hand-written loop that fills the same tensors, and beside TorchRL's.

    python test/benchmarks/collector.py [--rounds 15] [--steps 128] [--no-torchrl]

Times are CPU microseconds for one step of all the environments, which are CartPole's. With 4 and 64
they are gymnasium's native vector, the quickest there is, so the collector's own cost shows most.
"""

import argparse
import statistics
import time
import warnings
from typing import Annotated

import gymnasium
import torch
from timing import machine, print_table, ratio
from torch import Tensor, nn

from typedtd import TypedTensorDict, rl

Flag = Annotated[Tensor, torch.bool, ""]


class State(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "4"]


class Outcome(State):
    reward: Annotated[Tensor, torch.float32, ""]
    terminated: Flag
    truncated: Flag


class Step(State):
    action: Annotated[Tensor, torch.int64, ""]
    next: Outcome
    traj_ids: Annotated[Tensor, torch.int64, ""]


def make(count, kind, **options):
    if kind == "single":
        return gymnasium.make("CartPole-v1")
    return gymnasium.make_vec("CartPole-v1", count, "sync" if kind == "sync" else None, options)


def empty(steps, count):
    obs, next_obs = torch.empty(steps, count, 4), torch.empty(steps, count, 4)
    action, ids = torch.empty(2, steps, count, dtype=torch.int64)
    terminated, truncated = torch.empty(2, steps, count, dtype=torch.bool)
    return obs, action, next_obs, torch.empty(steps, count), terminated, truncated, ids


def by_hand_single(env, act, steps):
    now, episode = torch.from_numpy(env.reset(seed=0)[0])[None], 0
    while True:
        obs, action, next_obs, reward, terminated, truncated, ids = filled = empty(steps, 1)
        with torch.no_grad():
            for t in range(steps):
                obs[t], action[t], ids[t] = now, (chosen := act(now)), episode
                seen, reward[t], ended, cut, _ = env.step(chosen.item())
                next_obs[t] = now = torch.from_numpy(seen)[None]
                terminated[t], truncated[t] = ended, cut
                if ended or cut:
                    now, episode = torch.from_numpy(env.reset()[0])[None], episode + 1
        yield filled


def by_hand(envs, act, steps):
    """It leaves the steps that were spent on resets in, which spares it some work."""
    count = envs.num_envs
    now, episodes = torch.from_numpy(envs.reset(seed=0)[0]), torch.arange(count).numpy()
    while True:
        obs, action, next_obs, reward, terminated, truncated, ids = filled = empty(steps, count)
        with torch.no_grad():
            for t in range(steps):
                obs[t], action[t], ids[t] = now, (chosen := act(now)), torch.from_numpy(episodes)
                seen, gain, ended, cut, _ = envs.step(chosen.numpy())
                next_obs[t] = now = torch.from_numpy(seen)
                reward[t] = torch.from_numpy(gain)
                terminated[t], truncated[t] = torch.from_numpy(ended), torch.from_numpy(cut)
                episodes += count * (ended | cut)
        yield filled


def ours(envs, act, steps, flat):
    collector = rl.Collector(envs, lambda s: act(s.obs), Step, state=State, seed=0, flat=flat)
    while True:
        yield collector.collect(steps)


def torchrls(envs, act, steps, count):
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import Collector
    from torchrl.envs import GymWrapper

    env = GymWrapper(envs, categorical_action_encoding=True)
    policy = TensorDictModule(
        lambda obs: act(obs.view(-1, 4)).view(obs.shape[:-1]), ["observation"], ["action"]
    )
    return iter(Collector(env, policy, frames_per_batch=steps * count))


def measured(loops, rounds, steps):
    times = [[] for _ in loops]
    for _ in range(rounds + 1):
        for found, loop in zip(times, loops, strict=True):
            start = time.process_time()
            next(loop)
            found.append((time.process_time() - start) / steps * 1e6)
    return [found[1:] for found in times]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--no-torchrl", action="store_true")
    options = parser.parse_args()
    steps = options.steps
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
    policies = {
        "trivial": lambda obs: (obs[:, 2] > 0).long(),
        "MLP": lambda obs: mlp(obs).argmax(-1),
    }
    rows = []
    for count, kind in [(1, "single"), (4, "sync"), (4, "native"), (64, "native")]:
        for name, act in policies.items():
            hand = (by_hand_single if kind == "single" else by_hand)(make(count, kind), act, steps)
            loops = [hand, *[ours(make(count, kind), act, steps, flat) for flat in (True, False)]]
            plain, *others = measured(loops, options.rounds, steps)
            cells = [
                f"{statistics.median(each):.0f} ({ratio(each, plain):.2f}x)" for each in others
            ]
            peer = "-"
            if not options.no_torchrl and kind != "native":  # it refuses next-step mode
                envs = make(count, kind, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP)
                (found,) = measured([torchrls(envs, act, steps, count)], 3, steps)
                peer = f"{statistics.median(found):.0f}"
            rows.append([f"{count}, {kind}", name, f"{statistics.median(plain):.0f}", *cells, peer])
    print(machine())
    print_table(["Environments", "Policy", "By hand", "Flat", "[envs, time]", "TorchRL"], rows)


if __name__ == "__main__":
    main()
