"""Small buffers that are kept with their views, as making a view costs as much as a small copy."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

MOST_BYTES = 1 << 20
_MOST_KEPT = 8


class Spare(NamedTuple):
    """A buffer, and its fields in the order of their keys."""

    buffer: Tensor
    views: list[Tensor]
    forms: list[Any]
    """The dtype and shape of each view."""


class Spares:
    """A spare that has been taken is its taker's alone, whatever other threads do."""

    __slots__ = ("_kept",)

    def __init__(self) -> None:
        self._kept: dict[Hashable, Spare] = {}

    def take(self, key: Hashable, is_cpu: bool) -> Spare | None:
        """The one that was last left under a key, if any."""
        return self._kept.pop(key, None) if is_cpu else None

    def leave(self, key: Hashable, spare: Spare) -> None:
        """Keep one for its next user; but not on an accelerator, whose work may be under way."""
        if spare.buffer.is_cpu and spare.buffer.nbytes <= MOST_BYTES:
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            self._kept[key] = spare
