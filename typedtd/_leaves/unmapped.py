"""Fields with rows that a function of a record's tensors, as in `vmap`, cannot take along."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor

from .._compat import is_compiling
from .._compat.tracing import can_read
from .._errors import mismatch
from .base import Entry, Leaf
from .ops import Shape
from .ragged import Ragged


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


class Stranded(Leaf):
    """It kept its rows while `tree_map` or the like changed those of the tensors beside it."""

    __slots__ = ()
    _kind = "stranded"

    @staticmethod
    def unless_in_step(leaf: Leaf, rank: int, batch: Shape) -> Leaf:
        """A leaf whose record had `rank` dimensions, now that a function has made those `batch`."""
        extent = None if isinstance(leaf, Stranded) else leaf._extent()
        is_in_step = extent is None or is_compiling() or extent[:rank] == batch
        if isinstance(leaf, Ragged) and isinstance(leaf.values, Tensor) and is_in_step:
            offsets = leaf.partition.offsets
            is_in_step = not can_read(offsets) or leaf.values.shape[:1] == (int(offsets[-1]),)
        return leaf if is_in_step else Stranded()

    def _describe(self) -> str:
        return "rows that did not follow the tensors"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        hint = "tree_map moves only dense tensors' rows. Index, stack or reshape the record itself"
        raise mismatch("a value for each row", self._describe(), hint)

    _read = _extent = _join = _incoming = _parts = _equals = _refuse
