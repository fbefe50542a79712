"""The kinds of environment that a collector takes, a file for each."""

from __future__ import annotations

from typing import Any

from ...._base.errors import brief
from ..layout import Layout
from .batched import BatchedTensors
from .gymnasium import Single, Vector
from .pettingzoo import ParallelAgents
from .protocol import Environments
from .torchrl import TorchRLEnvironments

_KINDS: list[type[Environments]] = [
    TorchRLEnvironments,
    ParallelAgents,
    BatchedTensors,
    Vector,
    Single,
]
"""The first that takes an environment gets it."""


def environments_of(env: Any, layout: Layout) -> Environments:
    """An environment as the collector sees it."""
    for kind in _KINDS:
        if kind.takes(env):
            return kind(env, layout)
    others = "one of PettingZoo's parallel ones, TorchRL's, or one with num_envs"
    raise TypeError(f"expected a gymnasium environment, {others}, not {brief(env)}")
