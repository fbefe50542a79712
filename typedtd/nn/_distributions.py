"""Small parts for building distributions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints
from torch.nn import functional

from .._base.errors import brief


class Delta(Distribution):
    """All of the probability at one value, whose last dimension is the event by default.

    Its `log_prob` is infinite within `atol` and `rtol` of that value, and minus that elsewhere.
    """

    has_rsample: bool = True

    def __init__(
        self,
        param: Tensor,
        atol: float = 1e-6,
        rtol: float = 1e-6,
        batch_shape: Sequence[int] | None = None,
        event_shape: Sequence[int] | None = None,
    ) -> None:
        self.param: Tensor = param
        self.atol: float = atol
        self.rtol: float = rtol
        if batch_shape is not None:
            rank = len(batch_shape)
        else:
            rank = max(param.ndim - (1 if event_shape is None else len(event_shape)), 0)
        super().__init__(param.shape[:rank], param.shape[rank:], validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        """None."""
        return {}

    @property
    def mean(self) -> Tensor:
        """The value."""
        return self.param

    @property
    def mode(self) -> Tensor:
        """The value."""
        return self.param

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """The value, expanded."""
        return self.param.expand((*sample_shape, *self.param.shape))

    def log_prob(self, value: Tensor) -> Tensor:
        """Infinity for each event that is the value, and minus infinity for the others."""
        same = torch.isclose(value, self.param, self.rtol, self.atol)
        for _ in self.event_shape:
            same = same.all(-1)
        return torch.where(same, math.inf, -math.inf)


class _BiasedSoftplus(nn.Module):
    """A softplus that gives `bias` at zero, and never less than `floor`."""

    def __init__(self, bias: float = 1.0, floor: float = 0.01) -> None:
        super().__init__()
        self.shift, self.floor = math.log(math.expm1(bias - floor)), floor

    def forward(self, x: Tensor) -> Tensor:
        return functional.softplus(x + self.shift) + self.floor


def _expln(x: Tensor) -> Tensor:
    return x.clamp(max=0).exp() + x.relu().log1p()


_MAPPINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softplus": nn.Softplus(),
    "exp": torch.exp,
    "relu": torch.relu,
    "expln": _expln,
    "none": nn.Identity(),
}


def _mapping(name: str) -> Callable[[Tensor], Tensor]:
    if name in _MAPPINGS:
        return _MAPPINGS[name]
    words = str(name).split("_")
    try:
        if words[:2] == ["biased", "softplus"] and len(words) <= 4:
            return _BiasedSoftplus(*map(float, words[2:]))
    except ValueError:
        pass
    raise ValueError(
        f"scale_mapping is a function, one of {', '.join(_MAPPINGS)}, or biased_softplus_<bias> or "
        f"biased_softplus_<bias>_<floor> with the bias above the floor, not {brief(name)}"
    )


class NormalParamExtractor(nn.Module):
    """Splits the last dimension of a tensor into a location and a positive scale.

    Args:
        scale_mapping: What makes the second half positive: a function, "softplus", "exp", "relu",
            "expln", "none", or "biased_softplus_<bias>", which maps zero to that bias.
        scale_lb: The smallest scale.
    """

    def __init__(
        self,
        scale_mapping: str | Callable[[Tensor], Tensor] = "biased_softplus_1.0",
        scale_lb: float = 1e-4,
    ) -> None:
        super().__init__()
        self.scale_mapping: Callable[[Tensor], Tensor] = (
            scale_mapping if callable(scale_mapping) else _mapping(scale_mapping)
        )
        self.scale_lb: float = scale_lb

    def forward(self, tensor: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """The location, the scale, and any other arguments as they came."""
        if not tensor.ndim or tensor.shape[-1] % 2:
            raise ValueError(f"cannot halve the last dimension of shape {list(tensor.shape)}")
        loc, scale = tensor.chunk(2, -1)
        return (loc, self.scale_mapping(scale).clamp_min(self.scale_lb), *others)
