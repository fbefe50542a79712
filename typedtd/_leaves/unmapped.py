"""A field with rows that `vmap` cannot map over, on its way through a mapped function."""

from __future__ import annotations

from typing import Any

from .base import Entry, Leaf
from .ops import Shape


class Unmapped(Leaf):
    """It cannot be read, and is itself again when the record has its batch size back."""

    __slots__ = ("leaf",)

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf

    @staticmethod
    def unless_fitting(leaf: Leaf, rank: int, batch: Shape) -> Entry:
        """A leaf whose record had `rank` dimensions, now that vmap has made those `batch`."""
        if isinstance(leaf, Unmapped):
            return leaf.leaf if leaf.leaf._extent() == batch else leaf
        return leaf if leaf._extent() is None or rank == len(batch) else Unmapped(leaf)

    def _describe(self) -> str:
        return f"{self.leaf._describe()}, which vmap cannot map over"

    def _read(self) -> Any:
        raise ValueError(f"this field is {self._describe()}; read it outside, or exclude() it")
