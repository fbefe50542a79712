"""How a probabilistic module turns a distribution into a value."""

from __future__ import annotations

import enum
import sys
from collections.abc import Sequence
from contextlib import ContextDecorator
from typing import Any

import torch
from torch import distributions
from typing_extensions import Self

from .._base.errors import brief
from ._settings import Setting

if sys.version_info >= (3, 11):
    from enum import StrEnum
else:

    class StrEnum(str, enum.Enum):
        """An enum whose members print as their values."""

        __str__ = str.__str__


class InteractionType(StrEnum):
    """Which value of a distribution to take. A name, in any letter case, gives its member."""

    MODE = "mode"
    """Its `mode`."""
    MEDIAN = "median"
    """Its `median`."""
    MEAN = "mean"
    """Its `mean`."""
    RANDOM = "random"
    """`rsample()` if the distribution has it, else `sample()`."""
    DETERMINISTIC = "deterministic"
    """Its `deterministic_sample` if it has one; else a finite mean, or if discrete the mode."""

    @classmethod
    def from_str(cls, type_str: str) -> InteractionType:
        """The member of this name, in any letter case."""
        return to_interaction(type_str)

    @classmethod
    def _missing_(cls, value: object) -> InteractionType:
        return to_interaction(value)


_BY_NAME = {kind.value: kind for kind in InteractionType}


def to_interaction(value: object) -> InteractionType:
    """A user's member or name as a member."""
    if isinstance(value, InteractionType):
        return value
    if isinstance(value, str) and value.lower() in _BY_NAME:
        return _BY_NAME[value.lower()]
    raise ValueError(f"an interaction type is one of {', '.join(_BY_NAME)}, not {brief(value)}")


_setting = Setting("interaction_type", "type", None)


def interaction_type() -> InteractionType | None:
    """What `set_interaction_type` has set; None leaves it to each module."""
    kind: InteractionType | None = _setting.read()
    return kind


class set_interaction_type(ContextDecorator):  # noqa: N801
    """Within a `with` block or a decorated function, overrides every module's default.

    A thread or an asyncio task follows its own block. One that has none follows the newest.

    Args:
        type: A member, its name in any letter case, or None for the modules' own defaults.
        thread_local: Leave other threads and tasks as they are.
    """

    def __init__(
        self,
        type: InteractionType | str | None = InteractionType.DETERMINISTIC,
        *,
        thread_local: bool = False,
    ) -> None:
        self.type: InteractionType | None = None if type is None else to_interaction(type)
        self.thread_local: bool = thread_local

    def clone(self) -> Self:
        """Another of the same setting."""
        return type(self)(self.type, thread_local=self.thread_local)

    def __enter__(self) -> None:
        _setting.enter(self)

    def __exit__(self, *exception: object) -> None:
        _setting.leave(self)


_MEANLESS: tuple[Any, ...] = (
    distributions.Categorical,
    distributions.Cauchy,
    distributions.HalfCauchy,
)
"""torch gives NaN or infinity as their mean."""
_HEAVY_TAILED = (
    distributions.FisherSnedecor,
    distributions.HalfCauchy,
    distributions.InverseGamma,
    distributions.Pareto,
)
"""These may have no finite mean."""


def draw(dist: Any, shape: tuple[int, ...]) -> Any:
    """A random sample, through which gradients flow if they can."""
    return dist.rsample(torch.Size(shape)) if dist.has_rsample else dist.sample(torch.Size(shape))


def draw_and_score(dist: Any, shape: Sequence[int], reparameterized: bool) -> tuple[Any, Any]:
    """A sample and its log-probability, which some distributions know better as they draw."""
    size, name = torch.Size(shape), "rsample" if reparameterized else "sample"
    if hasattr(dist, f"{name}_and_log_prob"):
        sample, score = getattr(dist, f"{name}_and_log_prob")(size)
        return sample, score
    sample = getattr(dist, name)(size)
    return sample, dist.log_prob(sample)


def statistic(dist: Any, kind: InteractionType, estimates: int = 1000) -> Any:
    """The value of a distribution for a type that is not RANDOM."""
    if kind is InteractionType.DETERMINISTIC:
        if type(dist) is distributions.Normal:
            return dist.loc
        if type(dist) is distributions.Categorical:
            return dist.mode
        if hasattr(dist, "deterministic_sample"):
            return dist.deterministic_sample
        if isinstance(dist, distributions.Independent):
            return statistic(dist.base_dist, kind, estimates)
        if type(dist) is distributions.TransformedDistribution:
            value = statistic(dist.base_dist, kind, estimates)
            for transform in dist.transforms:
                value = transform(value)
            return value
        if isinstance(dist, distributions.Multinomial):
            return _apportioned(dist.mean, dist.total_count)
        if isinstance(dist, (distributions.Cauchy, distributions.StudentT)):
            return dist.loc
        if isinstance(dist, distributions.LKJCholesky):  # a mean of samples is no Cholesky factor
            raise _lacks(dist, kind)
        if isinstance(dist, _HEAVY_TAILED):
            mean = dist.mean
            return torch.where(mean.isfinite(), mean, dist.mode.nan_to_num(0.0))
        kind = InteractionType.MODE if _is_discrete(dist) else InteractionType.MEAN
    if kind is InteractionType.MEAN:
        if type(dist) is distributions.Independent:
            return statistic(dist.base_dist, kind, estimates)
        for cls in _MEANLESS:
            if isinstance(dist, cls) and type(dist).mean is cls.mean:
                raise _lacks(dist, kind)
    try:
        if kind is InteractionType.MEAN:
            return dist.mean
        return dist.mode if kind is InteractionType.MODE else dist.median
    except (AttributeError, NotImplementedError):
        if kind is InteractionType.MEAN:
            return draw(dist, (estimates,)).mean(0)
        raise _lacks(dist, kind) from None


def _lacks(dist: Any, kind: InteractionType) -> NotImplementedError:
    name = type(dist).__name__
    what = "deterministic value" if kind is InteractionType.DETERMINISTIC else kind.value
    return NotImplementedError(f"{name} has no {what}. Choose another interaction type")


def _apportioned(mean: torch.Tensor, total: int) -> torch.Tensor:
    """Whole counts that add up to a total. The largest remainders are rounded up."""
    whole = mean.detach().floor()
    ranks = (whole - mean).argsort(dim=-1, stable=True).argsort(-1)
    return whole + (ranks < total - whole.sum(-1, keepdim=True))


def _is_discrete(dist: Any) -> bool:
    try:
        return bool(dist.support.is_discrete)
    except (AttributeError, NotImplementedError):
        return False
