"""The batch size, and the operations that change it. Each is a function of one tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor
from typing_extensions import Self

from .._errors import brief
from .._leaves import Names, Rebatch, Shape
from .._leaves.ops import probe
from .core import SIZES, Core, to_names, traits_of


class Shapes(Core):
    """These methods give views where torch does, and are never re-checked."""

    __slots__ = ()

    @property
    def shape(self) -> torch.Size:
        """The batch size."""
        return torch.Size(self._batch)

    @property
    def ndim(self) -> int:
        """The number of batch dimensions."""
        return len(self._batch)

    @property
    def batch_dims(self) -> int:
        """The number of batch dimensions."""
        return len(self._batch)

    def dim(self) -> int:
        """The number of batch dimensions."""
        return len(self._batch)

    @overload
    def size(self, dim: None = None) -> torch.Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> torch.Size | int:
        """The batch size, or the size of one batch dimension."""
        return torch.Size(self._batch) if dim is None else self._batch[self._dim(dim)]

    def numel(self) -> int:
        """The number of rows."""
        return math.prod(self._batch)

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """The same rows in another batch size. One size may be -1. Names are dropped."""
        rank, rows = len(self._batch), math.prod(self._batch)
        sizes: Any = shape if shape and type(shape[0]) is int else _sizes(shape)
        count = math.prod(sizes)
        if type(count) is not int or -1 in sizes or count != rows:
            sizes = _resolved(_sizes(sizes), self._batch)
        vectors = (*sizes, -1)

        def reshaped(tensor: Tensor) -> Tensor:
            if tensor.ndim == rank + 1 and rows:  # slicing a shape takes half as long as reshaping
                return tensor.reshape(*vectors)
            return tensor.reshape((*sizes, *tensor.shape[rank:]))

        def rename(names: Names) -> Names:
            return names if sizes == self._batch else (None,) * len(sizes) + names[rank:]

        return self._rebatch(Rebatch(reshaped, rename), sizes)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """Merge batch dimensions, by default all of them."""
        if not self._batch:
            return self._rebatch(Rebatch(lambda tensor: tensor[None], lambda names: (None, *names)))
        start, end = self._dim(start_dim), self._dim(end_dim)

        def rename(names: Names) -> Names:
            return names if start == end else (*names[:start], None, *names[end + 1 :])

        return self._rebatch(Rebatch(lambda tensor: tensor.flatten(start, end), rename))

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """The records at each position along a dimension."""
        dim = self._dim(dim)

        def rename(names: Names) -> Names:
            return names[:dim] + names[dim + 1 :]

        def at(position: int) -> Rebatch:
            return Rebatch(lambda tensor: tensor.select(dim, position), rename)

        return self._pieces(lambda tensor: tensor.unbind(dim), [*map(at, range(self._batch[dim]))])

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        """Pieces of one size, of which the last may be smaller, or of the sizes given."""
        dim = self._dim(dim)
        size: Any = list(split_size) if isinstance(split_size, Sequence) else int(split_size)
        return self._cut(torch.split(probe(self._batch), size, dim), dim)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """At most `chunks` pieces, of the sizes that `torch.chunk` gives."""
        dim = self._dim(dim)
        return self._cut(probe(self._batch).chunk(chunks, dim), dim)

    def _cut(self, models: Sequence[Tensor], dim: int) -> tuple[Self, ...]:
        """Consecutive pieces along `dim`, as long as each of `models`."""
        sizes = [model.shape[dim] for model in models]

        def at(start: int, size: int) -> Rebatch:
            return Rebatch(lambda tensor: tensor.narrow(dim, start, size))

        ops, start = [], 0
        for size in sizes:
            ops.append(at(start, size))
            start += size
        return self._pieces(lambda tensor: tensor.split_with_sizes(sizes, dim), ops)

    def _rename(self, names: Sequence[str | None] | None) -> None:
        """Set the dimension names here and in nested records."""
        checked = to_names(names, self._batch) or (None,) * len(self._batch)
        for child in self._children():
            own = child._names or (None,) * len(child._batch)
            extra = [None if name in checked else name for name in own[len(checked) :]]
            child._rename([*checked, *extra])
        traits = traits_of(checked, None)
        self._change_traits(names=traits and traits.names)


def _sizes(shape: tuple[Any, ...]) -> Shape:
    """Sizes given one by one, or as one sequence."""
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
    return tuple([s if isinstance(s, SIZES) else operator.index(s) for s in sizes])


def _resolved(sizes: Shape, batch: Shape) -> Shape:
    """Replace -1 here: torch cannot for a field with no elements."""
    rows, known = math.prod(batch), math.prod([size for size in sizes if size != -1])
    resolved = tuple([rows // known if size == -1 and known else size for size in sizes])
    if math.prod(resolved) != rows or sizes.count(-1) > 1 or any([size < 0 for size in resolved]):
        raise RuntimeError(f"cannot reshape batch size {list(batch)} to {brief(list(sizes))}")
    return resolved
