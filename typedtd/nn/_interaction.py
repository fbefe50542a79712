"""How a probabilistic module turns a distribution into a value."""

from __future__ import annotations

import enum
import sys
import threading
from contextlib import ContextDecorator
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import distributions
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self

from .._base.errors import brief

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


@dataclass(eq=False)
class _Opening:
    """One entry into a block, outside compiled code."""

    block: set_interaction_type
    thread: int | None
    """The only one that it is for, if it is local."""


_own: ContextVar[tuple[_Opening, ...]] = ContextVar("interaction_type", default=())
"""Those of this thread or asyncio task. A task starts with those of its maker."""
_open: list[_Opening] = []
"""Those of all threads and tasks."""


def _own_openings() -> list[_Opening]:
    threads = None, threading.get_ident()
    return [each for each in _own.get() if each in _open and each.thread in threads]


class _Eager(ModuleType):
    """Dynamo cannot trace a context variable, but it reads and guards a module's attribute."""

    @property
    def kind(self) -> InteractionType | None:
        """That of the caller's own newest block, or else of the newest that is shared."""
        if not _open:
            return None
        openings = _own_openings() or [each for each in _open.copy() if each.thread is None]
        return openings[-1].block.type if openings else None


class _Compiled(threading.local):
    """The blocks that compiled code has opened."""

    def __init__(self) -> None:
        self.blocks: tuple[set_interaction_type, ...] = ()

    def release(self, block: set_interaction_type) -> bool:
        """Close a block if it is open here."""
        blocks = self.blocks
        for at in reversed(range(len(blocks))):
            if blocks[at] is block:
                self.blocks = blocks[:at] + blocks[at + 1 :]
                return True
        return False


_eager, _compiled = _Eager("interaction_type"), _Compiled()


def interaction_type() -> InteractionType | None:
    """What `set_interaction_type` has set; None leaves it to each module."""
    blocks = _compiled.blocks
    return blocks[-1].type if blocks else _eager.kind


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
        if is_dynamo_compiling() or _compiled.blocks:
            _compiled.blocks = (*_compiled.blocks, self)
            return
        outer = _own_openings()
        is_local = self.thread_local or any([each.thread is not None for each in outer])
        opening = _Opening(self, threading.get_ident() if is_local else None)
        _own.set((*outer, opening))
        _open.append(opening)

    def __exit__(self, *exception: object) -> None:
        if _compiled.release(self):
            return
        # A generator may leave its block in another thread or task than it entered it in.
        if openings := [each for each in (*_open, *_own_openings()) if each.block is self]:
            _open.remove(openings[-1])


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
    return NotImplementedError(f"{name} has no {kind.value}. Choose another interaction type")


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
