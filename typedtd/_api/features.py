"""A record's tensors as the columns of one, as for a network's input."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._base.errors import mismatch
from .._base.keys import NestedKey, from_path, nest
from .._leaves import describe
from .._record import Record
from .._record.state import holds_values


@dataclass(frozen=True)
class PackLayout:
    """Where `pack` has put each tensor."""

    keys: tuple[NestedKey, ...]
    """In the order of their columns."""
    shapes: tuple[torch.Size, ...]
    """After the batch."""
    dim: int
    """The dimension along which they lie."""
    _model: Any = field(repr=False, compare=False)
    """The record on the meta device, for its classes, nesting and other values."""

    def unpack(self, tensor: Tensor) -> Any:
        """A record of views of a packed tensor, which may have another batch size."""
        sizes = [math.prod(shape) for shape in self.shapes]
        if not tensor.ndim or tensor.shape[self.dim] != sum(sizes):
            raise mismatch(f"size {sum(sizes)} at dimension {self.dim}", describe(tensor))
        columns = tensor.movedim(self.dim, -1).split_with_sizes(sizes, -1)
        batch = tuple(tensor.movedim(self.dim, -1).shape[:-1])
        record = self._model._make_like(batch, len(self._model._batch), lambda t, s: t.new_empty(s))
        record._label(None)
        views = [
            column.reshape(batch + shape)
            for column, shape in zip(columns, self.shapes, strict=True)
        ]
        return record._copy_replacing(nest(zip(self.keys, views, strict=True)))


class FeatureMethods(Record):
    """`pack`."""

    __slots__ = ()

    def pack(self, dim: int = -1, *, layout: PackLayout | None = None) -> tuple[Tensor, PackLayout]:
        """Each row's tensors, which have one dtype, flattened and side by side along `dim`.

        An earlier `layout` fixes their order, and refuses other keys and shapes.
        """
        rank = len(self._batch)
        paths = [p for p, e in self._walk() if holds_values(e) and not isinstance(e, Record)]
        tensors = dict(zip(map(from_path, paths), self._batched_tensors(), strict=True))
        if len({tensor.dtype for tensor in tensors.values()}) != 1:
            raise mismatch("tensors of one dtype", "several, or none", "Call to(dtype) first")
        shapes = {key: tensor.shape[rank:] for key, tensor in tensors.items()}
        if layout is None:
            model = self._move_tensors(torch.device("meta"))
            layout = PackLayout(tuple(shapes), tuple(shapes.values()), dim, model)
        elif shapes != dict(zip(layout.keys, layout.shapes, strict=True)):
            raise mismatch(f"the layout's {list(layout.keys)} and shapes", str(shapes))
        packed = torch.cat([tensors[key][..., None].flatten(rank) for key in layout.keys], -1)
        return packed.movedim(-1, layout.dim), layout
