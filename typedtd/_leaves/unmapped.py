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
    def across(leaf: Leaf, rank: int, batch: Shape) -> Entry:
        """A leaf whose record had `rank` dimensions, now that vmap has made those `batch`."""
        inner = leaf.leaf if isinstance(leaf, Unmapped) else leaf
        if inner._extent() is None or rank == len(batch):
            return leaf
        # With more dimensions, nothing tells which was mapped, and rows could come back transposed.
        if inner is leaf and rank == 1 and not batch:
            return Unmapped(leaf)
        if inner is not leaf and rank == 0 and inner._extent() == batch:
            return inner
        raise ValueError(
            f"vmap cannot map over {inner._describe()}, and only carries it through unchanged in "
            "a record of one batch dimension; flatten() the record, or exclude() the field"
        )

    def _describe(self) -> str:
        return f"{self.leaf._describe()}, which vmap cannot map over"

    def _read(self) -> Any:
        raise ValueError(f"this field is {self._describe()}; read it outside, or exclude() it")
