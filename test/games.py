"""Steps whose observations are stacks of frames."""

import random
from collections import deque

import torch
from support import listed

from typedtd import TensorDict, stack


class Game:
    """Random frames, stacked as gymnasium or Stable-Baselines3 would."""

    def __init__(self, seed, lengths=(1, 9), shape=(3, 5), stack=4, dim=0, padding="reset"):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.lengths, self.shape, self.size, self.dim = lengths, shape, stack, dim
        self.padding, self.id = padding, 1000 * seed
        self.reset()

    def draw(self):
        return torch.randint(256, self.shape, dtype=torch.uint8, generator=self.generator)

    def reset(self):
        first = self.draw()
        pad = {"reset": first, "zero": first * 0, "custom": first * 0 + 7}[self.padding]
        self.frames = deque([pad] * self.size, self.size)
        self.frames.append(first)
        self.left, self.id = self.random.randint(*self.lengths), self.id + 1

    def step(self):
        obs, self.left = torch.stack([*self.frames], self.dim), self.left - 1
        self.frames.append(self.draw())
        end = None if self.left else self.random.choice(["terminated", "truncated"])
        after = {flag: flag == end for flag in ("terminated", "truncated")}
        after |= {"obs": torch.stack([*self.frames], self.dim), "reward": self.random.random()}
        step = TensorDict(obs=obs, traj_ids=self.id, next=after)
        if end:
            self.reset()
        return step

    def run(self, count):
        return stack([self.step() for _ in range(count)])


def assert_same(ours, theirs):
    assert type(ours) is type(theirs) and ours.batch_size == theirs.batch_size
    assert listed(ours.to_dict()) == listed(theirs.to_dict())
