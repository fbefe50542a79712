"""Mistakes in class bodies, marked as in mistakes.py."""

from typing import Annotated

from models import Outcome, Scalar
from torch import Tensor

from typedtd import TypedTensorDict


class Malformed(TypedTensorDict):
    a: Annotated[Tensor, "3, 4"]  # tensor typedtd-annotation
    b: Annotated[Tensor, "*batch 3"]  # tensor typedtd-annotation
    c: Annotated[Tensor, "~x ~_"] | None = None  # tensor typedtd-annotation
    d: Annotated[Scalar, "3"]  # tensor typedtd-annotation
    e: Annotated[Outcome, "-1"]  # tensor typedtd-annotation


class Hiding(TypedTensorDict):
    values: Tensor  # plugin typedtd-name
    _private: Tensor  # plugin typedtd-name
