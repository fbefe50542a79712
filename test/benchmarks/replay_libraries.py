"""The same replay buffer in each library, for `replay.py`.

Each class takes a job, a capacity and the steps of `make_steps`. `fill` adds all those steps, `add`
one of `rows`, and `sample` gives tensors: obs, action, reward, next obs and terminated.
"""

from typing import Annotated, ClassVar

import cpprb
import gymnasium
import numpy as np
import tensordict
import tianshou.data
import torch
import torchrl.data
from stable_baselines3.common import buffers as sb3
from tianshou.algorithm import Algorithm
from torch import Tensor
from torchrl.envs import MultiStepTransform

from typedtd import TypedTensorDict, rl

BATCH, EPISODE, STEPS = 256, 200, 1000
N_STEP, GAMMA, STACK = 3, 0.99, 4
Flag = Annotated[Tensor, torch.bool, ""]


class Outcome(TypedTensorDict):
    obs: Tensor
    reward: Annotated[Tensor, torch.float32, ""]
    terminated: Flag
    truncated: Flag


class Step(TypedTensorDict):
    obs: Tensor
    action: Annotated[Tensor, torch.float32, "6"]
    next: Outcome


def make_steps(job):
    """Whole episodes. An action holds its step's number, so a sample can be checked."""
    shape = (STEPS // EPISODE, EPISODE + 1)
    if job == "frames":
        frames = torch.randint(256, (*shape, 84, 84), dtype=torch.uint8)
        states = frames[:, (torch.arange(EPISODE + 1)[:, None] + torch.arange(1 - STACK, 1)).relu()]
    else:
        states = torch.rand(*shape, 17)
    number = torch.arange(STEPS)
    outcome = Outcome(
        obs=states[:, 1:].flatten(0, 1),
        reward=torch.rand(STEPS),
        terminated=number % EPISODE == EPISODE - 1,
        truncated=number < 0,
    )
    action = number[:, None].float().repeat(1, 6)
    return Step(obs=states[:, :-1].flatten(0, 1), action=action, next=outcome)


def columns(steps):
    return steps.obs, steps.action, steps.next.reward, steps.next.obs, steps.next.terminated


def arrays(steps):
    return [column.numpy() for column in columns(steps)]


class Ours:
    name = "typedtd"

    def __init__(self, job, capacity, steps):
        options = {"n_step": N_STEP, "gamma": GAMMA} if job == "n-step" else {}
        if job == "frames":
            options["frames"] = rl.Frames("obs", stack=STACK)
        self.buffer, self.steps = rl.ReplayBuffer(Step, capacity, **options), steps
        self.rows = list(steps[:EPISODE])
        self.job, self.add = job, self.buffer.add

    def fill(self):
        self.buffer.extend(self.steps)

    def sample(self):
        if self.job == "n-step":
            return columns(self.buffer.sample(BATCH, return_info=True)[0])
        return columns(self.buffer.sample(BATCH))


class TorchRL:
    """It sums n steps as it adds them. A slice of single frames is a stack."""

    name = "TorchRL"

    def __init__(self, job, capacity, steps):
        obs, action, reward, following, ended = columns(steps)
        self.job, options = job, {}
        if job == "n-step":
            options["transform"] = MultiStepTransform(N_STEP, GAMMA)
        if job == "frames":
            obs, following = obs[:, -1], following[:, -1]
            options["sampler"] = torchrl.data.SliceSampler(slice_len=STACK, cache_values=True)
        flags = dict.fromkeys(["done", "terminated"], ended[:, None])
        outcome = {"obs": following, "reward": reward[:, None], **flags}
        self.steps = tensordict.TensorDict({"obs": obs, "action": action, "next": outcome}, [STEPS])
        storage = torchrl.data.LazyTensorStorage(capacity)
        self.buffer = torchrl.data.ReplayBuffer(storage=storage, **options)
        self.rows = list(self.steps[:EPISODE])
        self.add = self.buffer.add

    def fill(self):
        self.buffer.extend(self.steps.copy())

    def sample(self):
        if self.job == "frames":
            slices = self.buffer.sample(BATCH * STACK).view(BATCH, STACK)
            obs, following, last = slices["obs"], slices["next", "obs"], slices[:, -1]
            return (
                obs,
                last["action"],
                last["next", "reward"],
                following,
                last["next", "terminated"],
            )
        batch = self.buffer.sample(BATCH)
        after = batch["next"]
        return batch["obs"], batch["action"], after["reward"], after["obs"], after["terminated"]


class StableBaselines:
    """It keeps whole stacks, and can share `next_obs` with the following step."""

    name = "Stable-Baselines3"

    def __init__(self, job, capacity, steps):
        self.arrays = obs, action, reward, following, ended = arrays(steps)
        spaces = [gymnasium.spaces.Box(0, 255, a.shape[1:], a.dtype) for a in (obs, action)]
        cls, options = sb3.ReplayBuffer, {}
        if job == "n-step":
            cls, options = sb3.NStepReplayBuffer, {"n_steps": N_STEP, "gamma": GAMMA}
        if job == "frames":
            options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
        self.job, self.buffer = job, cls(capacity, *spaces, device="cpu", **options)
        ordered = obs, following, action, reward, ended
        self.rows = [(*[a[at : at + 1] for a in ordered], [{}]) for at in range(EPISODE)]

    def fill(self):
        """It has no call for many steps of one environment."""
        b, (obs, action, reward, following, ended) = self.buffer, self.arrays
        at = slice(b.pos, b.pos + STEPS), 0
        b.observations[at], b.actions[at], b.rewards[at], b.dones[at] = obs, action, reward, ended
        if not b.optimize_memory_usage:
            b.next_observations[at], b.timeouts[at] = following, 0
        b.pos = (b.pos + STEPS) % b.buffer_size
        b.full = not b.pos

    def add(self, row):
        self.buffer.add(*row)

    def sample(self):
        b = self.buffer.sample(BATCH)
        return b.observations, b.actions, b.rewards, b.next_observations, b.dones


class Tianshou:
    """Its algorithms sum n steps. With stacks, it loses each episode's last observation."""

    name = "Tianshou"
    sources: ClassVar = {}  # made once, so that they do not count as a buffer's memory

    def __init__(self, job, capacity, steps):
        stacking = {"stack_num": STACK, "ignore_obs_next": True, "save_only_last_obs": True}
        options = stacking if job == "frames" else {}
        self.job, self.buffer = job, tianshou.data.ReplayBuffer(capacity, **options)
        if job not in self.sources:
            rows = [
                tianshou.data.Batch(obs=o, act=a, rew=r, obs_next=n, terminated=t, truncated=False)
                for o, a, r, n, t in zip(*arrays(steps), strict=True)
            ]
            self.sources[job] = (
                rows[:EPISODE],
                (source := tianshou.data.ReplayBuffer(STEPS, **options)),
            )
            for row in rows:
                source.add(row)
        (self.rows, self.steps), self.add = self.sources[job], self.buffer.add

    def fill(self):
        self.buffer.update(self.steps)

    def sample(self):
        batch, index = self.buffer.sample(BATCH)
        if self.job == "n-step":

            def target(buffer, last):
                batch.obs_next, batch.terminated = buffer.obs_next[last], buffer.terminated[last]
                return torch.zeros(BATCH)

            batch.rew = Algorithm.compute_nstep_return(
                batch, self.buffer, index, target, GAMMA, N_STEP
            ).returns
        found = batch.obs, batch.act, batch.rew, batch.obs_next, batch.terminated
        return [*map(torch.as_tensor, found)]


class Cpprb:
    """It sums n steps as it adds them. Its stacks have their frames last."""

    name = "cpprb"

    def __init__(self, job, capacity, steps):
        keys, options = ["obs", "act", "rew", "next_obs", "done"], {}
        data = dict(zip(keys, arrays(steps), strict=True))
        if job == "frames":
            data |= {key: np.moveaxis(data[key], 1, -1) for key in ("obs", "next_obs")}
            options = {"next_of": "obs", "stack_compress": "obs"}
        if job == "n-step":
            options["Nstep"] = {"size": N_STEP, "gamma": GAMMA, "rew": "rew", "next": "next_obs"}
        fields = {key: {"shape": a.shape[1:] or 1, "dtype": a.dtype} for key, a in data.items()}
        fields["done"] = {}
        if job == "frames":
            del fields["next_obs"]
        self.job, self.buffer = job, cpprb.ReplayBuffer(capacity, fields, **options)
        starts = range(0, STEPS, EPISODE)
        self.episodes = [{key: a[at : at + EPISODE] for key, a in data.items()} for at in starts]
        self.rows = [{key: a[at] for key, a in data.items()} for at in range(EPISODE)]

    def fill(self):
        for episode in self.episodes:
            self.buffer.add(**episode | {"rew": episode["rew"].copy()})  # it sums them in place
            self.buffer.on_episode_end()

    def add(self, row):
        self.buffer.add(**row)
        if row["done"]:
            self.buffer.on_episode_end()

    def sample(self):
        batch = {key: torch.from_numpy(a) for key, a in self.buffer.sample(BATCH).items()}
        if self.job == "frames":
            batch |= {key: batch[key].movedim(-1, 1) for key in ("obs", "next_obs")}
        return [batch[key] for key in ("obs", "act", "rew", "next_obs", "done")]


class ByHand:
    """It checks nothing, knows no time limits, and loses each episode's last frame."""

    name = "Tensors by hand"

    def __init__(self, job, capacity, steps):
        self.job, self.capacity, self.at, self.steps = job, capacity, 0, [*columns(steps)]
        if job == "frames":
            self.steps[0], self.steps[3] = steps.obs[:, -1], torch.arange(STEPS) % EPISODE
        self.stored = [each.new_empty(capacity, *each.shape[1:]) for each in self.steps]
        self.rows = [[each[at] for each in self.steps] for at in range(EPISODE)]

    def fill(self):
        for stored, each in zip(self.stored, self.steps, strict=True):
            stored[self.at : self.at + STEPS] = each
        self.at = (self.at + STEPS) % self.capacity

    def add(self, row):
        for stored, each in zip(self.stored, row, strict=True):
            stored[self.at] = each
        self.at = (self.at + 1) % self.capacity

    def sample(self):
        obs, action, reward, following, ended = self.stored
        index = torch.randint(self.capacity, (BATCH,))
        if self.job == "frames":
            ages = following[index, None]
            places = (index[:, None] + torch.arange(1 - STACK, 2).maximum(-ages)) % self.capacity
            frames = obs.index_select(0, places.view(-1)).unflatten(0, places.shape)
            return frames[:, :-1], action[index], reward[index], frames[:, 1:], ended[index]
        if self.job == "n-step":
            places = (index[:, None] + torch.arange(N_STEP)) % self.capacity
            is_live = (flags := ended[places]).cumsum(1) == flags
            total = (reward[places] * is_live) @ GAMMA ** torch.arange(N_STEP)
            last = (index + is_live.sum(1) - 1) % self.capacity
            return obs[index], action[index], total, following[last], ended[last]
        return [stored.index_select(0, index) for stored in self.stored]


LIBRARIES = [Ours, TorchRL, StableBaselines, Tianshou, Cpprb, ByHand]
