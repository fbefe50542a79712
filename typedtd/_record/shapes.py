"""The batch size, and the operations that change it and keep the rows in order."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import brief
from .._leaves import Names, Rebatch, Shape, expansion
from .._storage.temporaries import guarded
from .record import SIZES, Record

if TYPE_CHECKING:
    from .._api.collection import TensorCollection


class Shapes(Record):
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

    def ndimension(self) -> int:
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
        return self._count()

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """The same rows in another batch size. One size may be -1. Names are dropped."""
        return guarded(self, self._reshaped(shape))

    def view(
        self, *shape: int | Sequence[int] | torch.dtype, size: Sequence[int] | None = None
    ) -> Self:
        """Like `reshape`, but it raises rather than copy. Given a dtype, it reinterprets bits."""
        if shape and isinstance(dtype := shape[0], torch.dtype):
            record = self._aliased(lambda tensor: tensor.view(dtype))
            record._check_deeply()
            return record
        return guarded(
            self, self._reshaped(shape if size is None else (*shape, size), viewing=True)
        )

    def _reshaped(self, shape: tuple[Any, ...], viewing: bool = False) -> Self:
        sizes: Any = shape if shape and type(shape[0]) is int else to_sizes(shape)
        count = math.prod(sizes)
        if type(count) is not int or -1 in sizes or count != math.prod(self._batch):
            sizes = _resolved(to_sizes(sizes), self._batch)
        return self._rebatch(reshaping(self._batch, sizes, viewing), sizes)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """Merge batch dimensions, by default all of them."""
        return guarded(self, self._flattened(start_dim, end_dim))

    def _flattened(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        if not self._batch:
            return self._unsqueezed(0)
        start, end = self._dim(start_dim), self._dim(end_dim)

        def rename(names: Names) -> Names:
            return names if start == end else (*names[:start], None, *names[end + 1 :])

        return self._rebatch(Rebatch(lambda tensor: tensor.flatten(start, end), rename))

    def unflatten(self, dim: int, unflattened_size: Sequence[int]) -> Self:
        """Split a batch dimension into several, of which the last keeps its name."""
        dim = self._dim(dim)
        sizes = _resolved(to_sizes((unflattened_size,)), self._batch[dim : dim + 1])

        def rename(names: Names) -> Names:
            return names[:dim] + (None,) * (len(sizes) - 1) + names[dim:]

        return guarded(
            self, self._rebatch(Rebatch(lambda tensor: torch.unflatten(tensor, dim, sizes), rename))
        )

    def squeeze(self, dim: int | Sequence[int] | None = None) -> Self:
        """Drop the batch dimensions of size 1: all of them, or those among `dim`."""
        batch = self._batch
        given = range(len(batch)) if dim is None else map(self._dim, to_sizes((dim,)))
        dims = tuple([at for at in given if batch[at] == 1])

        def rest(items: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple([item for at, item in enumerate(items) if at not in dims])

        return guarded(
            self, self._rebatch(Rebatch(lambda tensor: tensor.squeeze(dims), rest), rest(batch))
        )

    def unsqueeze(self, dim: int) -> Self:
        """Insert a batch dimension of size 1."""
        return guarded(self, self._unsqueezed(self._dim(dim, 1)))

    def _unsqueezed(self, dim: int) -> Self:
        fn = (lambda tensor: tensor.unsqueeze(dim)) if dim else operator.itemgetter(None)
        op = Rebatch(fn, lambda names: (*names[:dim], None, *names[dim:]))
        return self._rebatch(op, (*self._batch[:dim], 1, *self._batch[dim:]))

    def atleast_1d(self) -> Self:
        """The record with a batch dimension of size 1 if it has none."""
        return self._at_least(1)

    def atleast_2d(self) -> Self:
        """The record with dimensions of size 1 in front, until it has two."""
        return self._at_least(2)

    def atleast_3d(self) -> Self:
        """The record with dimensions of size 1 in front, until it has three."""
        return self._at_least(3)

    def _at_least(self, rank: int) -> Self:
        return self if len(self._batch) >= rank else self._unsqueezed(0)._at_least(rank)

    def expand(self, *shape: int | Sequence[int]) -> Self:
        """A view that repeats the rows to a larger batch size. -1 keeps a dimension's size."""
        return self._expanded(to_sizes(shape))

    def expand_as(self, other: TensorCollection | Tensor) -> Self:
        """`expand` to another record's batch size, or to a tensor's shape."""
        return self._expanded(other._batch if isinstance(other, Record) else tuple(other.shape))

    def broadcast_to(self, shape: Sequence[int]) -> Self:
        """The same as `expand`."""
        return self._expanded(to_sizes((shape,)))

    def _expanded(self, sizes: Shape) -> Self:
        if -1 in sizes:
            sizes = kept_sizes(sizes, self._batch)
        return self._rebatch(expansion(self._batch, sizes), sizes)


def reshaping(batch: Shape, sizes: Shape, viewing: bool) -> Rebatch:
    """The operation that gives the rows of a batch other sizes."""
    rank, vectors = len(batch), (*sizes, -1)
    of_vectors = -1 if 0 in batch else rank + 1

    def reshaped(tensor: Tensor) -> Tensor:
        if tensor.ndim == of_vectors:  # slicing a shape takes half as long as reshaping
            return tensor.view(*vectors) if viewing else tensor.reshape(*vectors)
        whole = (*sizes, *tensor.shape[rank:])
        return tensor.view(whole) if viewing else tensor.reshape(whole)

    def rename(names: Names) -> Names:
        return names if sizes == batch else (None,) * len(sizes) + names[rank:]

    return Rebatch(reshaped, rename)


def kept_sizes(sizes: Shape, batch: Shape) -> Shape:
    """The argument of `expand`, with the batch's own size for each -1."""
    if len(sizes) < len(batch):
        return sizes
    own = (-1,) * (len(sizes) - len(batch)) + batch
    return tuple([old if new == -1 else new for old, new in zip(own, sizes, strict=True)])


def to_sizes(shape: tuple[Any, ...]) -> Shape:
    """Integers that are given one by one, or as one sequence."""
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list, range)) else shape
    for size in sizes:
        if type(size) is not int:
            return tuple([s if isinstance(s, SIZES) else operator.index(s) for s in sizes])
    return tuple(sizes)


def _resolved(sizes: Shape, batch: Shape) -> Shape:
    """Replace -1 here: torch cannot for a field with no elements."""
    rows, known = math.prod(batch), math.prod([size for size in sizes if size != -1])
    resolved = tuple([rows // known if size == -1 and known else size for size in sizes])
    if math.prod(resolved) != rows or sizes.count(-1) > 1 or any([size < 0 for size in resolved]):
        raise RuntimeError(f"cannot reshape batch size {list(batch)} to {brief(list(sizes))}")
    return resolved
