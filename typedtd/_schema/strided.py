"""Fields with several ragged dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._base.errors import mismatch
from .._base.shapes import align, is_ragged, rank_of
from .._leaves import Entry, Shape, describe
from .._leaves.partition import Partition
from .._leaves.ragged import is_strided_nested
from .._leaves.shapes import RowShape, Shapes
from .._leaves.strided import Strided
from .spec import Scope
from .tensors import RaggedSpec, bracketed


class StridedSpec(RaggedSpec):
    """A tensor whose rows differ in the lengths of several axes."""

    def admit(self, value: Any, scope: Scope) -> Entry:
        leaf = self._to_leaf(value, scope)
        rank = len(leaf.shapes.form)
        if leaf.shapes.batch != scope.batch or align(self.shape, range(rank)) is None:
            raise mismatch(f"shape {bracketed((*scope.batch, *self.shape))}", describe(leaf))
        leaf = leaf.ragged_in(axes := self.axes(rank))
        self._check(leaf._payload().dtype, (*scope.batch, *leaf.shapes.form), scope.batch, scope)
        for name, axis in zip(self.ragged_names, axes, strict=True):
            scope.share(name, leaf.shapes.along(axis))
        return leaf

    def _to_leaf(self, value: Any, scope: Scope) -> Strided:
        """Without rows, only the class can tell the sizes that the value does not."""
        if not (0 in scope.batch and is_strided_nested(value) and not value.size(0)):
            leaf = Strided.of(self._or_empty(value, scope), scope.batch)
            shapes, value = leaf.shapes, leaf._payload()
            if (
                len(shapes.sizes)
                or shapes.batch != scope.batch
                or len(shapes.axes) <= len(self.ragged_names)
            ):
                return leaf
        empty = self._make_empty(scope)
        return empty._with_payload(empty._payload().to(value.device, value.dtype))  # type: ignore[no-any-return]

    def assemble(self, lengths: Sequence[Partition], rest: Shape, factory: Any) -> Entry:
        axes, fixed = self.axes(rank := len(rest) + len(lengths)), list(rest[::-1])
        shapes = Shapes.crossing(
            tuple([None if at in axes else fixed.pop() for at in range(rank)]), lengths
        )
        count = int(shapes.sizes[:, : axes[-1] + 1].prod(1).sum())
        return Strided.around(factory((count, *_trailing(shapes.form))).reshape(-1), shapes)

    def _items(self, entry: Entry) -> tuple[Tensor, Tensor]:
        trailing = _trailing(entry.shapes.form)
        values, width = entry._payload(), math.prod(trailing) or 1
        return values.view(len(values) // width, *trailing), entry.shapes.offsets // width

    def _restore_empty(self, rows: list[Tensor], given: list[Any], scope: Scope) -> list[Tensor]:
        """Lists end at their first empty one. The class and the other fields tell the rest."""
        model = next((row for row in rows if row.numel()), None)
        rank = rank_of(self.shape) or max(len(self.shape) - 1, *[row.ndim for row in rows])
        dims = list(self.shape)
        if "..." in dims:
            dims[dims.index("...") : dims.index("...") + 1] = ["_"] * (rank - len(dims) + 1)
        lengths = {
            name: scope.dims[name].offsets.diff().tolist()
            for name in self.ragged_names
            if name in scope.dims
        }

        def size(row: int, at: int) -> int:
            if is_ragged(dim := dims[at]):
                return lengths[dim][row] if dim in lengths else 0
            if isinstance(dim, int):
                return dim
            return scope.dims.get(dim, 0) if model is None or model.ndim <= at else model.shape[at]

        def restored(at: int, row: Tensor) -> Tensor:
            if row.numel() or not isinstance(given[at], (list, tuple)):
                return row
            lost = [size(at, dim) for dim in range(row.ndim, rank)]
            return (row if model is None else model).new_empty((*row.shape, *lost))

        return [restored(at, row) for at, row in enumerate(rows)]


def _trailing(form: RowShape) -> Shape:
    """The sizes after the last ragged dimension."""
    return form[len(form) - form[::-1].index(None) :]  # type: ignore[return-value]
