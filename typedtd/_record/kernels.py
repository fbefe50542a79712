"""The in-place and fused forms of torch's pointwise functions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.torch import foreach

UNARY = """
    abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 neg
    reciprocal round sigmoid sign sin sinh sqrt tan tanh trunc
""".split()  # noqa: SIM905
OTHERS = "add addcdiv addcmul clamp clamp_max clamp_min div lerp mul pow sub".split()  # noqa: SIM905


class Forms(NamedTuple):
    """What else does the work of a function. The fused ones take lists of tensors."""

    in_place: Callable[..., Any]
    fused: Callable[..., Any] | None
    fused_in_place: Callable[..., Any] | None


def _forms(name: str) -> Forms:
    return Forms(getattr(Tensor, f"{name}_"), foreach(name), foreach(f"{name}_"))


FORMS: dict[Any, Forms] = {
    **{getattr(torch, name): _forms(name) for name in UNARY + OTHERS},
    operator.add: _forms("add"),
    operator.sub: _forms("sub"),
    operator.mul: _forms("mul"),
    operator.truediv: _forms("div"),
    operator.pow: _forms("pow"),
    operator.mod: _forms("remainder"),
    operator.floordiv: _forms("floor_divide"),
}
