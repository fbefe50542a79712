"""Observations that a replay buffer stores a frame at a time."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from .._base.keys import NestedKey


@dataclass(frozen=True)
class Frames:
    """An observation whose frames a replay buffer is to store only once."""

    key: NestedKey = "obs"
    _: KW_ONLY
    stack: int = 1
    dim: int = 0
