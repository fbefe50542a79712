"""The classes that the other cases use."""

import enum
from dataclasses import dataclass
from typing import Annotated, ClassVar, Generic, Literal, TypeVar

import torch
from annotated_types import Ge
from torch import Tensor
from typing_extensions import Self, TypedDict

from typedtd import (
    Finite,
    Floating,
    MetaData,
    NonTensor,
    TensorDict,
    TypedTensorDict,
    Unbatched,
    field,
    fill,
    validator,
)

T = TypeVar("T")
Scalar = Annotated[Tensor, torch.float32, ""]
DISCOUNT = 0.99


class Phase(enum.Enum):
    TRAIN = "train"
    TEST = "test"


@dataclass
class EnvInfo:
    name: str
    seed: int = 0


class Limits(TypedDict):
    steps: int


class Outcome(TypedTensorDict):
    reward: Annotated[Scalar, Finite]
    done: Annotated[Tensor, torch.bool, ""]


class Step(TypedTensorDict):
    limit: ClassVar[int] = 500
    obs: Annotated[Tensor, torch.float32, "4"]
    action: Annotated[Tensor, torch.long, "", Ge(0)]
    next: Outcome
    env: MetaData[EnvInfo]
    note: NonTensor[str] = field(default="")
    hidden: Annotated[Tensor, Floating, "8"] = fill(0.0)
    logp: Annotated[Tensor, Floating, ""] | None = None

    @validator
    def is_short(self) -> bool:
        return len(self.batch_size) < self.limit

    def halved(self) -> Self:
        return self.replace(obs=self["obs"] / 2)


class Scored(Step):
    value: Scalar


class Tokens(TypedTensorDict):
    ids: Annotated[Tensor, torch.int64, "seq"]
    mask: Annotated[Tensor, torch.bool, "seq"]


class Text(TypedTensorDict):
    ids: Annotated[Tensor, torch.int64, "~seq"]
    logp: Annotated[Tensor, Floating, "~seq"] | None = None


class Image(TypedTensorDict):
    pixels: Annotated[Tensor, torch.uint8, "3 h w"]
    values_: Annotated[Tensor, "... 2"] = field(key="values", default=fill(0))
    centre: Annotated[Tensor, Unbatched, "3"] = fill(0.5)


class Config(TypedTensorDict, frozen=True):
    weight: Scalar
    rate: float = 0.1
    phase: MetaData[Phase] = field(default=Phase.TRAIN)
    mode: MetaData[Literal["fast", "slow"]] = field(default="fast")
    limits: MetaData[Limits | None] = field(default=None)
    stop: MetaData[set[str]] = field(default_factory=set[str])


class Box(TypedTensorDict, Generic[T]):
    item: MetaData[T]
    extras: TensorDict | None = None


class Counter:
    def __init__(self, start: int) -> None:
        self.count = start


def make_outcome(size: int = 2) -> Outcome:
    return Outcome.zeros([size])


def make_step(size: int = 2) -> Step:
    return Step.zeros([size], env=EnvInfo("CartPole-v1"))
