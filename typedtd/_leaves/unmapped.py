"""Fields with rows that a function of a record's tensors, as in `vmap`, cannot take along."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor

from .._base.errors import mismatch
from .._base.torch import can_read, is_compiling
from .base import Entry, Leaf
from .ops import Shape
from .ragged import Ragged
from .strided import Strided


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
            return inner if is_compiling() else inner._map(Tensor.clone)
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

    def _describe(self) -> str:
        return "rows that did not follow the tensors"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        hint = "Index, join or reshape the record itself, and not its tensors with tree_map"
        raise mismatch("a value for each row", self._describe(), hint)

    _read = _extent = _join = _take_incoming = _parts = _equals = _refuse


def is_in_step(leaf: Leaf, rank: int, batch: Shape) -> bool:
    """Whether a leaf still has the rows of a record that had `rank` dimensions, and has `batch`."""
    if is_compiling():
        return True
    leaf = leaf.flat if isinstance(leaf, Strided) else leaf
    if isinstance(leaf, Ragged) and isinstance(leaf.values, Tensor):
        offsets = leaf.partition.offsets
        if can_read(offsets) and leaf.values.shape[:1] != (int(offsets[-1]),):
            return False
    return (leaf._extent() or ())[:rank] == batch
