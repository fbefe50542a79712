"""What the child processes of the RL tests run."""

import torch

from typedtd import TensorDict
from typedtd.rl import ReplayBuffer


class Draws:
    """A dataset whose every item is a draw from each of some buffers and modules."""

    def __init__(self, sources):
        self.sources = sources

    def __len__(self):
        return 2

    def __getitem__(self, index):
        normal = TensorDict(loc=torch.zeros(8), scale=torch.ones(8))
        drawn = [
            s.sample(8) if isinstance(s, ReplayBuffer) else s(normal.copy()) for s in self.sources
        ]
        return [tuple(each["x"].view(-1).tolist()) for each in drawn]


def serve(pipe, objects):
    for at, name, args in iter(pipe.recv, None):
        pipe.send(getattr(objects[at], name)(*args))


def always_one(state):
    return torch.ones(len(state), dtype=torch.int64)
