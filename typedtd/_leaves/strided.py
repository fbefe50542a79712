"""torch's strided nested tensors, whose rows may differ in every dimension."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.dtypes import dtype_name
from .._base.errors import mismatch
from .._base.statements import write_to_read
from .._base.torch import shares_memory
from .._base.torch.nested import nested_view
from .base import Entry, Leaf, Partitions
from .dense import NUMBERS, as_leaf, describe, disagreement, where
from .index import Index
from .nodes import Node
from .ops import Join, Rebatch, Reduction, Shape, expansion
from .padding import Plan
from .partition import Partition
from .ragged import Ragged, is_strided_nested
from .rows import renest, unnest
from .steps import Step


class Strided(Leaf):
    """Each row's elements as a vector, in a `Ragged` that does all the work, and each row's shape.

    Like a jagged tensor, a nested one is made only for reading. The shapes never change.
    """

    __slots__ = ("flat", "shapes")
    _kind = "strided"
    _numeric = _has_rows = True

    def __init__(self, flat: Ragged, shapes: Tensor) -> None:
        self.flat = flat
        self.shapes = shapes
        """On the CPU. It has the batch size, and then an item for each dimension of a row."""

    @classmethod
    def of(cls, nested: Tensor) -> Strided:
        """A leaf that shares a nested tensor's memory, if its rows lie end to end there."""
        rows = nested.unbind()
        if not rows or not rows[0].ndim:
            raise mismatch("a nested tensor of rows with dimensions", describe(nested))
        shapes = torch.tensor([row.shape for row in rows], device="cpu")
        elements = nested.values() if nested.is_contiguous() else None
        if elements is None or len(elements) != int(shapes.prod(-1).sum()):
            return cls._from_rows(rows, (len(rows),))
        return cls(Ragged(elements, Partition.of(shapes.prod(-1).to(nested.device)), 0), shapes)

    @classmethod
    def _from_rows(cls, rows: Sequence[Any], batch: Shape) -> Strided:
        for row in rows:
            if not (isinstance(row, Tensor) and not row.is_nested and row.ndim == rows[0].ndim > 0):
                raise mismatch("a dense tensor of the same rank for each row", describe(row))
        shapes = torch.tensor([row.shape for row in rows], device="cpu").view(*batch, -1)
        vectors = renest([row.reshape(-1) for row in rows], batch)
        return cls(Ragged.of(vectors, batch, lambda rank: 0), shapes)

    @property
    def _sizes(self) -> Shape:
        return self.flat.partition.batch

    def _row_shapes(self) -> Tensor:
        return self.shapes.reshape(-1, self.shapes.shape[-1])

    def _varying(self) -> list[int]:
        """The dimensions in which rows differ."""
        shapes = self._row_shapes()
        return (shapes != shapes[:1]).any(0).nonzero().view(-1).tolist()

    def rows(self) -> list[Tensor]:
        """Each row as a dense view, in order."""
        pairs = zip(self.flat.rows(), self._row_shapes().tolist(), strict=True)
        return [vector.view(shape) for vector, shape in pairs]

    def _tensor(self) -> Tensor:
        """The rows as a nested tensor of batch rank 1, or a single row as a dense one."""
        if not self._sizes:
            return self.flat.values.view(self.shapes.tolist())
        starts = self.flat.partition.offsets[:-1].cpu()
        with warnings.catch_warnings():  # torch has told whoever made the first one
            warnings.filterwarnings("ignore", "The PyTorch API of nested tensors is in prototype")
            if not math.prod(self._sizes):
                values = self.flat.values
                return torch.nested.nested_tensor([], dtype=values.dtype, device=values.device)
            values = self.flat.values.clone() if self._is_partial() else self.flat.values
            return nested_view(values, self._row_shapes(), starts)

    def _is_partial(self) -> bool:
        """Whether the rows share their storage with others, so that they read as a copy."""
        values = self.flat.values
        return bool(self._sizes) and values.untyped_storage().nbytes() != values.nbytes

    def _as_ragged(self) -> Ragged:
        """A copy in the form that files and padding know."""
        axis, *others = self._varying() or [0]
        if others:
            hint = "Flatten the rows, or pad them with torch.nested.to_padded_tensor"
            raise mismatch("rows that differ in one dimension", self._describe(), hint)
        if not math.prod(self._sizes):
            return Ragged(self.flat.values, self.flat.partition, 0)
        return Ragged.of(self._as_tensors(), self._sizes, lambda rank: axis)

    def _describe(self) -> str:
        shapes, varying, values = self._row_shapes(), self._varying(), self.flat.values
        row = shapes[0].tolist() if len(shapes) else ["~"] * shapes.shape[1]
        sizes = [*self._sizes, *["~" if at in varying else size for at, size in enumerate(row)]]
        return f"nested {dtype_name(values.dtype)} [{', '.join(map(str, sizes))}]{where(values)}"

    def _read(self) -> Tensor:
        self.flat.check_readable()
        if self._is_partial() and write_to_read() is not None:
            hint = "Write with set_() or a method of the record, or make the tensor jagged"
            raise mismatch("a write that reaches a record", "one to a copy of nested rows", hint)
        return self._tensor()

    def _export(self) -> Any:
        return self._tensor() if len(self._sizes) <= 1 else self._as_tensors()

    def _as_tensors(self) -> Any:
        return renest(self.rows(), self._sizes)

    def _extent(self) -> Shape:
        return self._sizes

    def _payload(self) -> Tensor:
        return self.flat.values

    def _memory(self) -> list[Tensor]:
        return self.flat._memory()

    def _with_payload(self, tensor: Any) -> Entry:
        return Strided(self.flat._with_payload(tensor), self.shapes)

    def _is_alike(self, other: Any) -> bool:
        return isinstance(other, Strided) and torch.equal(self.shapes, other.shapes)

    def _rebatch(self, op: Rebatch) -> Strided:
        return Strided(self.flat._rebatch(op), op.fn(self.shapes))

    def _join(self, parts: Sequence[Any], op: Join, batches: Sequence[Shape]) -> Entry:
        for at, part in enumerate(parts):
            if not (isinstance(part, Strided) and part.shapes.shape[-1] == self.shapes.shape[-1]):
                raise disagreement(self, part, at)
        flat = self.flat._join([part.flat for part in parts], op, batches)
        return Strided(flat, op.fn([part.shapes for part in parts]))

    def _map(self, fn: Callable[[Tensor], Tensor]) -> Entry:
        return Strided(self.flat._map(fn), self.shapes)

    def _copy_shallowly(self) -> Entry:
        return Strided(self.flat._copy_shallowly(), self.shapes)

    def _reduce(self, op: Reduction, batch: Shape) -> Entry:
        reduced = self.flat._reduce(op, batch)
        return reduced[(..., *[None] * (self.shapes.shape[-1] - 1) * op.keepdim)]

    def _line_up_entry(self, other: Any, batch: Shape) -> Any:
        if not self._is_alike(other):
            raise mismatch(f"rows of the same shapes as in {self._describe()}", describe(other))
        return other.flat.values

    def _spread(self, per_row: Tensor) -> Tensor:
        return self.flat._spread(per_row)

    def _apply(self, fn: Callable[..., Any], others: Sequence[Any]) -> Entry:
        theirs = [o._tensor() if isinstance(o, Strided) else as_leaf(o)._read() for o in others]
        result, batch = fn(self._tensor(), *theirs), self._sizes
        if is_strided_nested(result) and result.size(0) == math.prod(batch) > 0:
            return Strided.of(result)._rebatch(Rebatch(lambda t: t.view(*batch, *t.shape[1:])))
        if isinstance(result, Tensor) and not batch and result.ndim == len(self.shapes):
            return Strided._from_rows([result], ())
        return result

    def _pad_rows(self, plan: Plan) -> tuple[Entry, Partitions]:
        return self._as_ragged()._pad_rows(plan)

    def _weigh_rows(self) -> Tensor:
        return self.flat._weigh_rows()

    def _take_incoming(self, index: Index, value: Any, strict: bool) -> Entry:
        shapes, batch = index.take(self.shapes), index.over(self._sizes).shape
        if not isinstance(value, NUMBERS) and 0 not in batch:
            if is_strided_nested(value):
                value = Strided.of(value)
            elif not isinstance(value, Strided):
                value = Strided._from_rows(unnest(value, batch), batch)
            value = value._rebatch(expansion(value._sizes, batch))
            if not torch.equal(value.shapes, shapes):
                hint = "Assign the whole entry, or make it jagged, whose rows can change length"
                raise mismatch("rows of the same shapes", describe(value), hint)
        rows = value.flat if isinstance(value, Strided) else value
        return Strided(self.flat._take_incoming(index, rows, strict), shapes)

    def _put(self, index: Index, incoming: Entry) -> list[Step] | Leaf:
        return self.flat._put(index, incoming.flat)

    def _is_read_as(self, value: Any) -> bool:
        if not self._sizes:
            return as_leaf(self._tensor())._is_read_as(value)
        if not (is_strided_nested(value) and value.is_contiguous() and value.size(0)):
            return False
        ours, theirs = self.rows()[0], value.unbind()[0]
        is_at_start = shares_memory(ours, theirs) and ours.data_ptr() == theirs.data_ptr()
        return is_at_start and self._is_alike(Strided.of(value))

    def _check_writable(self) -> None:
        self.flat._check_writable()

    def _make_blank(self, batch: Shape, rank: int) -> Entry:
        hint = "Make it jagged, whose rows can be empty"
        raise mismatch("an entry that can have blank rows", self._describe(), hint)

    def _to_node(self) -> Node:
        return self._as_ragged()._to_node()

    def _parts(self) -> dict[str, Any]:
        return {**self.flat._parts(), "shapes": self.shapes.clone()}

    @classmethod
    def _from_parts(cls, parts: dict[str, Any]) -> Entry:
        return cls(Ragged._from_parts(parts), parts["shapes"].cpu())
