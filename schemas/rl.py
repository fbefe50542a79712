"""One step of a reinforcement-learning rollout."""

from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Ge
from torch import Tensor

from typedtd import Finite, Floating, MetaData, NonTensor, TypedTensorDict, field, validator

Observation = Annotated[Tensor, torch.float32, "features", Finite]
Flag = Annotated[Tensor, torch.bool, ""]


@dataclass(frozen=True)
class EnvInfo:
    """The environment that a batch of steps came from."""

    name: str
    actions: int
    seed: int | None = None


class Outcome(TypedTensorDict):
    """What the environment answered to an action."""

    obs: Observation
    reward: Annotated[Tensor, torch.float32, "", Finite]
    terminated: Flag
    truncated: Flag


class Step(TypedTensorDict):
    """An observation, the discrete action that was taken, and its outcome."""

    obs: Observation
    action: Annotated[Tensor, torch.int64, "", Ge(0)]
    next: Outcome
    env: MetaData[EnvInfo]
    note: NonTensor[str] = field(default="")
    logp: Annotated[Tensor, Floating, ""] | None = None

    @validator
    def action_exists(self) -> Tensor:
        """An action is below the environment's number of actions."""
        return self.action < self.env.actions
