"""Observations that a replay buffer stores a frame at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ..._base.errors import brief
from ..._base.keys import NestedKey, Path, to_path
from ..._leaves import describe
from ..._record import Record
from .._steps.episodes import NEXT, counted, misfit


@dataclass(frozen=True)
class Frames:
    """An observation whose frames a replay buffer is to store only once.

    Steps go in and come out whole, with the observation at `key` and the next one under "next".

    Args:
        key: A tensor, or a record, which stands for all the dense tensors in it.
        stack: How many frames an observation has, with the newest last.
        dim: The dimension of an observation along which they are stacked, or concatenated.
    """

    key: NestedKey = "obs"
    _: KW_ONLY
    stack: int = 1
    dim: int = 0

    def __post_init__(self) -> None:
        if to_path(self.key)[0] == NEXT:
            raise ValueError(f"give the observation's own key, not {self.key!r}")
        object.__setattr__(self, "stack", counted("stack", self.stack))
        if type(self.dim) is not int:
            raise TypeError(f"dim is the number of a dimension, not {brief(self.dim)}")


def listed_frames(frames: Any) -> tuple[Frames, ...]:
    """A user's argument."""
    listed = tuple(frames) if isinstance(frames, (list, tuple)) else (frames,)
    if not all([isinstance(each, Frames) for each in listed]):
        raise TypeError(f"expected Frames('obs', stack=4) or a list of such, not {brief(frames)}")
    return listed


def frames_by_path(frames: Sequence[Frames], model: Any) -> dict[Path, Frames]:
    """One for each tensor of a record of rows that some `Frames` stand for, with `dim` from 0."""
    found: dict[Path, Frames] = {}
    for each in frames:
        entry = model._find(path) if model._has(path := to_path(each.key)) else None
        inner = entry._walk(path) if isinstance(entry, Record) else [(path, entry)]
        tensors = {path: obs for path, obs in inner if isinstance(obs, Tensor)}
        if not tensors:
            seen = "nothing" if entry is None else describe(entry)
            raise misfit(model, path, "a dense observation", seen, "Give Frames the key of one")
        for path, obs in tensors.items():
            if path in found:
                raise ValueError(f"two Frames stand for {'.'.join(path)}")
            found[path] = Frames(path, stack=each.stack, dim=_checked_dim(each, model, path, obs))
    return found


def _checked_dim(frames: Frames, model: Any, path: Path, obs: Tensor) -> int:
    after = model._find((NEXT, *path)) if model._has((NEXT, *path)) else None
    if not (isinstance(after, Tensor) and (after.dtype, after.shape) == (obs.dtype, obs.shape)):
        found = "nothing" if after is None else describe(after)
        raise misfit(model, (NEXT, *path), f"the next observation, {describe(obs)}", found)
    shape, (stack, dim) = obs.shape[1:], (frames.stack, frames.dim)
    if 0 in shape or (stack > 1 and (not -len(shape) <= dim < len(shape) or shape[dim] % stack)):
        expected = f"{stack} frames along dimension {dim}"
        raise misfit(model, path, expected, f"an observation of shape {list(shape)}")
    return dim % len(shape) if stack > 1 else 0
