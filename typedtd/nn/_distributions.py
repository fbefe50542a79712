"""The default distribution, and modules that make a network's output a normal's arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints
from torch.nn import functional

from .._base.errors import brief, mismatch

_Mapping: TypeAlias = Callable[[Tensor], Tensor]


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

    @property
    def deterministic_sample(self) -> Tensor:
        """The value."""
        return self.param

    def update(self, param: Tensor) -> None:
        """Take another value, whose events have as many dimensions."""
        self.param = param
        rank = max(param.ndim - len(self.event_shape), 0)
        super().__init__(param.shape[:rank], param.shape[rank:], validate_args=False)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """The value, expanded."""
        return self.param.expand((*sample_shape, *self.param.shape))

    def log_prob(self, value: Tensor) -> Tensor:
        """Infinity for each event that is the value, and minus infinity for the others."""
        same = torch.isclose(value, self.param, self.rtol, self.atol)
        for _ in self.event_shape:
            same = same.all(-1)
        return torch.where(same, math.inf, -math.inf)


@overload
def inv_softplus(bias: float) -> float: ...
@overload
def inv_softplus(bias: Tensor) -> Tensor: ...
def inv_softplus(bias: float | Tensor) -> float | Tensor:
    """The number whose softplus is `bias`; for a `bias` below 1e-6, that of 1e-6."""
    if isinstance(bias, Tensor):
        positive = bias.clamp_min(1e-6)
        return positive + (-(-positive).expm1()).log()
    return max(bias, 1e-6) + math.log(-math.expm1(-max(bias, 1e-6)))


class biased_softplus(nn.Module):  # noqa: N801
    """A softplus that gives `bias` at zero, and never less than `min_val`."""

    def __init__(self, bias: float, min_val: float = 0.01) -> None:
        super().__init__()
        if not bias > min_val:
            raise ValueError(f"the bias must be above min_val, but {bias} is not above {min_val}")
        self.bias: float = inv_softplus(bias - min_val)
        """What is added to the input."""
        self.min_val: float = min_val

    def forward(self, x: Tensor) -> Tensor:
        """Apply it to each number."""
        return functional.softplus(x + self.bias) + self.min_val


def expln(x: Tensor) -> Tensor:
    """`exp(x)` up to zero, and `1 + log1p(x)` from there."""
    return torch.where(x > 0, 1 + x.clamp(min=0).log1p(), x.clamp(max=0).exp())


class _BiasedSoftplus(biased_softplus):
    """What older pickles call it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "bias": state["shift"], "min_val": state["floor"]})  # type: ignore[no-untyped-call]


def _expln(x: Tensor) -> Tensor:
    """What older pickles call it."""
    return expln(x)


_MAPPINGS: dict[str, _Mapping] = {
    "softplus": nn.Softplus(),
    "exp": torch.exp,
    "relu": torch.relu,
    "expln": expln,
    "none": nn.Identity(),
}


class _UnknownMappingError(ValueError, NotImplementedError):
    """A name stands for no mapping."""


def add_custom_mapping(name: str, mapping: Callable[[Tensor], Tensor]) -> None:
    """Have `mappings`, and every `scale_mapping`, take a name for a function from now on."""
    if not isinstance(name, str) or not callable(mapping):
        raise TypeError(f"expected a name and a function, not {brief(name)} and {brief(mapping)}")
    _MAPPINGS[name] = mapping


def mappings(key: str) -> Callable[[Tensor], Tensor]:
    """The function that a name stands for, which makes a scale of a network's output.

    The names are "softplus", "exp", "relu", "expln", "none", those of `add_custom_mapping`, and
    "biased_softplus", after which "_<bias>" or "_<bias>_<min_val>" may follow.
    """
    if key in _MAPPINGS:
        return _MAPPINGS[key]
    words = str(key).split("_")
    try:
        if words[:2] == ["biased", "softplus"] and len(words) <= 4:
            return biased_softplus(*map(float, words[2:] or ["1"]))
    except ValueError:
        pass
    raise _UnknownMappingError(
        f"scale_mapping is a function, one of {', '.join(_MAPPINGS)}, or biased_softplus_<bias> or "
        f"biased_softplus_<bias>_<min_val> with the bias above that, not {brief(key)}"
    )


def _to_mapping(given: str | _Mapping) -> _Mapping:
    return given if callable(given) else mappings(given)


class NormalParamExtractor(nn.Module):
    """Splits the last dimension of a tensor into a location and a positive scale.

    Args:
        scale_mapping: What makes the second half positive: a function, or a name for `mappings`.
        scale_lb: The smallest scale.
    """

    def __init__(
        self,
        scale_mapping: str | Callable[[Tensor], Tensor] = "biased_softplus_1.0",
        scale_lb: float = 1e-4,
    ) -> None:
        super().__init__()
        self.scale_mapping: Callable[[Tensor], Tensor] = _to_mapping(scale_mapping)
        self.scale_lb: float = scale_lb

    def forward(self, tensor: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """The location, the scale, and any other arguments as they came."""
        if not tensor.ndim or tensor.shape[-1] % 2:
            raise ValueError(f"cannot halve the last dimension of shape {list(tensor.shape)}")
        loc, scale = tensor.chunk(2, -1)
        return (loc, self.scale_mapping(scale).clamp_min(self.scale_lb), *others)


class AddStateIndependentNormalScale(nn.Module):
    """Gives its input as a location, and beside it a scale that does not depend on the input.

    Args:
        scale_shape: The last dimensions of the input, over which the scale varies.
        scale_mapping: What makes `state_independent_scale` positive: a function, or a name for
            `mappings`.
        scale_lb: The smallest scale.
        device: Where to make that tensor.
        make_param: Make it a parameter, and not a buffer.
        init_value: What it starts with, before the mapping.
    """

    def __init__(
        self,
        scale_shape: int | Sequence[int] | None = None,
        *,
        scale_mapping: str | Callable[[Tensor], Tensor] = "exp",
        scale_lb: float = 1e-4,
        device: torch.device | str | None = None,
        make_param: bool = True,
        init_value: float = 0.0,
    ) -> None:
        super().__init__()
        shape = [scale_shape] if isinstance(scale_shape, int) else scale_shape or ()
        self.scale_shape: torch.Size = torch.Size(shape)
        self.scale_mapping: Callable[[Tensor], Tensor] = _to_mapping(scale_mapping)
        self.scale_lb: float = scale_lb
        self.init_value: float = init_value
        start = torch.full(self.scale_shape, float(init_value), device=device)
        self.state_independent_scale: Tensor = (
            nn.Parameter(start) if make_param else nn.Buffer(start)
        )

    def reset_parameters(self) -> None:
        """Go back to `init_value`."""
        nn.init.constant_(self.state_independent_scale, self.init_value)

    def forward(self, loc: Tensor, *others: Any) -> tuple[Any, ...]:
        """The location, a scale of its shape, and any other arguments as they came."""
        if loc.shape[max(loc.ndim - len(self.scale_shape), 0) :] != self.scale_shape:
            raise mismatch(f"a shape that ends in {list(self.scale_shape)}", str(list(loc.shape)))
        scale = self.scale_mapping(self.state_independent_scale.expand_as(loc))
        return (loc, scale.clamp_min(self.scale_lb), *others)
