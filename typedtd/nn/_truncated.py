"""Normal distributions that are cut off at two bounds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.distributions.utils import broadcast_all
from torch.special import log_ndtr, ndtri

_LOG_ROOT = 0.5 * math.log(2 * math.pi)


def _log_density(z: Tensor) -> Tensor:
    return -0.5 * z.square() - _LOG_ROOT


def _finite(bound: Tensor) -> Tensor:
    """Zero for an infinite bound, whose gradient would be NaN even where it is not used."""
    return torch.where(bound.isinf(), 0.0, bound)


def _log_below(z: Tensor) -> Tensor:
    """The logarithm of a standard normal's mass below a bound."""
    return torch.where(z.isinf(), z.clamp(max=0).detach(), log_ndtr(_finite(z)))


def _quantile(log_mass: Tensor) -> Tensor:
    """The inverse of `_log_below`, also where the mass itself is too small to hold."""
    with torch.no_grad():
        far = -2 * (log_mass.clamp(max=-600) + _LOG_ROOT)
        z = torch.where(log_mass > -600, ndtri(log_mass.exp()), -(far - far.log()).sqrt())
    for _ in range(2):  # Newton's steps, which also give the gradient
        z = z.detach()
        below = log_ndtr(z)
        z = z + (log_mass - below) * (below - _log_density(z)).exp()
    return z


class TruncatedStandardNormal(Distribution):
    """A normal of mean 0 and deviation 1, given that it lies between `a` and `b`.

    A bound may be infinite, and both may lie far out in one tail.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"a": constraints.real, "b": constraints.real}
    has_rsample: bool = True
    eps: ClassVar[float] = 1e-6
    """The smallest scale."""

    def __init__(
        self, a: float | Tensor, b: float | Tensor, validate_args: bool | None = None
    ) -> None:
        self._define(0.0, 1.0, a, b, validate_args)

    def _define(self, loc: Any, scale: Any, low: Any, high: Any, validate: bool | None) -> None:
        tensors = broadcast_all(*[_floating(value) for value in (low, high, loc, scale)])
        self._low, self._high = tensors[:2]
        self.loc: Tensor = tensors[2]
        self.scale: Tensor = tensors[3].clamp_min(self.eps)
        self.a: Tensor = self._standardize(self._low)
        self.b: Tensor = self._standardize(self._high)
        super().__init__(self.a.shape, validate_args=validate)
        if self._validate_args and not (self._low < self._high).all():
            raise ValueError("the bound a must be below the bound b everywhere")
        # Masses are precise only in the left tail, so an interval on the right is mirrored.
        self._exact = self.a.dtype if self.a.is_mps else torch.float64
        a, b = self.a.to(self._exact), self.b.to(self._exact)
        self._mirrored = a > -b
        self._left, self._right = (
            torch.where(self._mirrored, -b, a),
            torch.where(self._mirrored, -a, b),
        )
        self._log_top = _log_below(self._right)
        self._share = -(_log_below(self._left) - self._log_top).expm1()
        self._log_mass = self._log_top + self._share.log()

    def _standardize(self, value: Tensor) -> Tensor:
        scaled = (_finite(value) - self.loc) / self.scale
        return torch.where(value.isinf(), value.detach(), scaled)

    def _edge_term(self, power: int) -> Tensor:
        """How `z ** power` times the density at `a` exceeds that at `b`."""
        terms = []
        for bound in (self.a.to(self._exact), self.b.to(self._exact)):
            z = _finite(bound)
            log = torch.where(bound.isinf(), -math.inf, _log_density(z) - self._log_mass)
            terms.append(z**power * log.exp())
        return terms[0] - terms[1]

    def _to_value(self, z: Tensor) -> Tensor:
        """Rounding must not take it past a bound."""
        value: Tensor = (self.loc + self.scale * z).to(self.a.dtype)
        return value.clamp(self._low.to(value.dtype), self._high.to(value.dtype))

    @property
    def support(self) -> constraints.Constraint:
        """The interval."""
        return constraints.interval(self._low, self._high)  # type: ignore[no-untyped-call]

    @property
    def auc(self) -> Tensor:
        """The mass that the whole normal has between the bounds."""
        return self._log_mass.exp().to(self.a.dtype)

    @property
    def mean(self) -> Tensor:
        """The mean."""
        return self._to_value(self._edge_term(0))

    @property
    def mode(self) -> Tensor:
        """The value nearest to the normal's mean."""
        return self._to_value(torch.zeros_like(self.a))

    @property
    def variance(self) -> Tensor:
        """The variance."""
        standard = (1 + self._edge_term(1) - self._edge_term(0).square()).clamp_min(0)
        return (standard * self.scale.square()).to(self.a.dtype)

    def entropy(self) -> Tensor:
        """The entropy."""
        standard = _LOG_ROOT + 0.5 + self._log_mass + 0.5 * self._edge_term(1)
        return (standard + self.scale.log()).to(self.a.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density; minus infinity outside the bounds, if not validated."""
        if self._validate_args:
            self._validate_sample(value)
        z = (value.to(self._exact) - self.loc) / self.scale
        log = (_log_density(z) - self._log_mass - self.scale.log()).to(self.a.dtype)
        return torch.where((value < self._low) | (value > self._high), -math.inf, log)

    def cdf(self, value: Tensor) -> Tensor:
        """The mass below a value."""
        if self._validate_args:
            self._validate_sample(value)
        z = self._standardize(value).to(self._exact)
        above = -(_log_below(torch.where(self._mirrored, -z, z)) - self._log_top).expm1()
        above = (above / self._share).clamp(0, 1)
        return torch.where(self._mirrored, above, 1 - above).to(self.a.dtype)

    def icdf(self, value: Tensor) -> Tensor:
        """The value that has a mass below it."""
        mass, margin = value.to(self._exact), torch.finfo(self._exact).eps
        above = torch.where(self._mirrored, mass, 1 - mass).clamp(margin, 1 - margin)
        z = _quantile(self._log_top + (-above * self._share).log1p())
        return self._to_value(torch.where(self._mirrored, -z, z))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A sample, through which gradients reach all of the arguments."""
        shape = (*sample_shape, *self.batch_shape)
        return self.icdf(torch.rand(shape, dtype=self._exact, device=self.a.device))


def _floating(value: Any) -> Any:
    return value * 1.0 if isinstance(value, Tensor) and not value.is_floating_point() else value


class TruncatedNormal(TruncatedStandardNormal):
    """A normal of mean `loc` and deviation `scale`, given that it lies between `a` and `b`.

    The arguments `a` and `b` are in the units of `loc`. The attributes of those names count
    deviations from `loc`.
    """

    def __init__(
        self,
        loc: float | Tensor,
        scale: float | Tensor,
        a: float | Tensor,
        b: float | Tensor,
        validate_args: bool | None = None,
    ) -> None:
        self._define(loc, scale, a, b, validate_args)
