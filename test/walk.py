"""An environment in a module of its own, so that workers can import it."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    """It shows its length, episode and time. Odd episodes are truncated; even ones terminate."""

    observation_space = spaces.Box(0, 100, (3,), np.float32)
    action_space = spaces.Discrete(100)

    def __init__(self, length):
        self.obs = np.array([length, 0, 0], np.float32)

    def reset(self, *, seed=None, options=None):
        self.obs[1:] = self.obs[1] + 1, 0
        return self.obs.copy(), {}

    def step(self, action):
        self.obs[2] += 1
        length, episode, time = self.obs.tolist()
        odd = episode % 2 == 1
        return (
            self.obs.copy(),
            float(action),
            time == length and not odd,
            time == length and odd,
            {},
        )
