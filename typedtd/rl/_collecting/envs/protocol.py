"""What the collector asks of each kind of environment."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from ...._base.keys import Path
from ..layout import Layout
from ..values import Array, Values


class Transition(NamedTuple):
    """What one step of each environment gave. The collector keeps these arrays, so they are copies.

    The marks have one boolean for each environment. If they are tensors, no step reads them.
    """

    outcome: Values
    """What goes under "next": what the action led to, even where the episode has ended."""
    reward: Array
    """What `episode_returns` sums."""
    ended: Array
    start: Values
    """What to act on now."""
    is_new: Array
    """True where that is the first state of an episode."""
    is_real: Array | None = None
    """False where the environment spent the step on a reset, and ignored the action."""
    is_whole: Array | None = None
    """False where the outcome lacks an observation that a value would be estimated from."""


class Environments(ABC):
    """A batch of environments of one kind, which go on with a new episode when one ends.

    The collector casts what they give to the dtypes of the steps' class, and checks it.
    """

    count: int
    spends_steps: bool = False
    """Whether some transitions are not real."""
    hides_ends: bool = False
    """Whether some are likely not to be whole."""

    def __init__(self, env: Any, layout: Layout) -> None:
        self.env, self.layout = env, layout
        self.observations: list[Path] = [(layout.obs_key,)]
        """The fields of the state that the class must declare."""
        self.actions: list[Path] = [("action",)]
        """The fields that the policy must give."""

    @staticmethod
    @abstractmethod
    def takes(env: Any) -> bool:
        """Whether an environment is of this kind. It imports nothing."""

    @abstractmethod
    def reset(self, seed: int | None) -> Values:
        """Start an episode everywhere, and give the state."""

    @abstractmethod
    def step(self, decision: Values, state: Values) -> Transition:
        """Act, and write to neither argument.

        Args:
            decision: All that the policy gave, by stored key, with what it carries under "next".
            state: What the policy was given.
        """

    def is_spare(self, path: Path) -> bool:
        """Whether an entry of a state or an outcome is left out of a class that lacks its field."""
        return False

    def is_from_info(self, path: Path) -> bool:
        """Whether an entry of the state came from `info`, so that the policy may give its own."""
        return False

    def random_policy(self, seed: int) -> Callable[[Any], Any]:
        """A policy that acts at random."""
        raise TypeError(f"check_env cannot draw actions for {type(self.env).__name__}")
