"""The batch size, and the operations that reshape, reorder or repeat rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, overload

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import DimensionError, mismatch
from .._leaves import Names, Rebatch, describe
from .._leaves.ops import broadcasts, narrowing
from .._record import BatchSize, Record, to_batch
from .._record.arguments import to_sizes
from .._record.rebatching import resolved_sizes
from .._storage.temporaries import guarded


class ShapeMethods(Record):
    """These methods give views where torch does, and are never re-checked.

    In a `with` statement, what the block does to the result is written back to this record.
    With `inplace`, a plain record takes the result's batch size and entries, and is returned.
    """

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

    def reshape(
        self,
        *sizes: int | Sequence[int],
        shape: Sequence[int] | None = None,
        size: Sequence[int] | None = None,
        inplace: bool = False,
    ) -> Self:
        """The same rows in another batch size. One size may be -1. Names are dropped."""
        if shape is not None or size is not None:
            sizes += tuple([given for given in (shape, size) if given is not None])
        record = self._reshape_batch(sizes)
        return self._deliver(record, True) if inplace else guarded(self, record)

    def view(
        self,
        *shape: int | Sequence[int] | torch.dtype,
        size: Sequence[int] | None = None,
        batch_size: BatchSize | None = None,
    ) -> Self:
        """Like `reshape`, but it raises rather than copy.

        Given a dtype it reinterprets bits, and a plain result may have another `batch_size`.
        """
        if shape and isinstance(dtype := shape[0], torch.dtype):
            record = self._map_aliasing(lambda tensor: tensor.view(dtype))
            if batch_size is not None:
                record._check_resizable(to_batch(batch_size))
                record = record._resize_batch(to_batch(batch_size))
            record._check_deeply()
            return record
        if batch_size is not None:
            raise TypeError("view takes `batch_size` with a dtype; give a shape by itself")
        record = self._reshape_batch(shape if size is None else (*shape, size), viewing=True)
        return guarded(self, self._invertible(record, _reshaped_back))

    def flatten(self, start_dim: int = 0, end_dim: int = -1, *, inplace: bool = False) -> Self:
        """Merge batch dimensions, by default all of them."""
        record = self._invertible(self._flatten_batch(start_dim, end_dim), _reshaped_back)
        return self._deliver(record, True) if inplace else guarded(self, record)

    def unflatten(
        self, dim: int, unflattened_size: Sequence[int], *, inplace: bool = False
    ) -> Self:
        """Split a batch dimension into several, of which the last keeps its name."""
        dim = self._dim(dim)
        sizes = resolved_sizes(to_sizes((unflattened_size,)), self._batch[dim : dim + 1])

        def rename(names: Names) -> Names:
            return names[:dim] + (None,) * (len(sizes) - 1) + names[dim:]

        record = self._rebatch(Rebatch(lambda tensor: torch.unflatten(tensor, dim, sizes), rename))
        record = self._invertible(record, _reshaped_back)
        return self._deliver(record, True) if inplace else guarded(self, record)

    def squeeze(self, dim: int | Sequence[int] | None = None) -> Self:
        """Drop the batch dimensions of size 1: all of them, or those among `dim`."""
        batch = self._batch
        given = range(len(batch)) if dim is None else map(self._dim, to_sizes((dim,)))
        dims = tuple([at for at in given if batch[at] == 1])

        def rest(items: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple([item for at, item in enumerate(items) if at not in dims])

        record = self._rebatch(Rebatch(lambda tensor: tensor.squeeze(dims), rest), rest(batch))
        return guarded(self, self._invertible(record, _reshaped_back))

    def unsqueeze(self, dim: int) -> Self:
        """Insert a batch dimension of size 1."""
        record = self._unsqueeze_batch(self._dim(dim, 1))
        return guarded(self, self._invertible(record, _reshaped_back))

    def atleast_1d(self) -> Self:
        """The record with a batch dimension of size 1 if it has none."""
        return self._raise_rank(1)

    def atleast_2d(self) -> Self:
        """The record with dimensions of size 1 in front, until it has two."""
        return self._raise_rank(2)

    def atleast_3d(self) -> Self:
        """The record with dimensions of size 1 in front, until it has three."""
        return self._raise_rank(3)

    def _raise_rank(self, rank: int) -> Self:
        record = self
        while len(record._batch) < rank:
            record = record._unsqueeze_batch(0)
        return self._invertible(record, _reshaped_back)

    def expand(self, *shape: int | Sequence[int], size: Sequence[int] | None = None) -> Self:
        """A view that repeats the rows to a larger batch size. -1 keeps a dimension's size."""
        return self._expand_batch(to_sizes(shape if size is None else (*shape, size)))

    def expand_as(self, other: Record | Tensor) -> Self:
        """`expand` to a tensor's shape, or to another record's batch size.

        A plain record's tensors also take the shapes of that record's, where they broadcast.
        """
        if not isinstance(other, Record):
            return self._expand_batch(tuple(other.shape))
        record = self._expand_batch(other._batch)
        _expand_features(record, other)
        return record

    def broadcast_to(self, shape: Sequence[int]) -> Self:
        """The same as `expand`."""
        return self._expand_batch(to_sizes((shape,)))


def _reshaped_back(result: Record, origin: Record) -> Record:
    return result._reshape_batch((origin._batch,))


def _permuted_back(order: Sequence[int], result: Record, origin: Record) -> Record:
    return result._permute_batch([order.index(dim) for dim in range(len(order))])


def _expand_features(record: Record, model: Record) -> None:
    """Of a new record."""
    if record._schema is None and type(record._data) is dict and type(model._data) is dict:
        for key, entry in record._data.items():
            theirs = model._data.get(key)
            if isinstance(entry, Record) and isinstance(theirs, Record):
                _expand_features(entry, theirs)
            elif isinstance(entry, Tensor) and isinstance(theirs, Tensor):
                fits = entry.ndim == theirs.ndim and broadcasts(entry.shape, theirs.shape)
                record._data[key] = entry.expand_as(theirs) if fits else entry


class ReorderMethods(Record):
    """Each does to the batch dimensions what the tensor method of its name does."""

    __slots__ = ()

    def _dims(self, dims: int | Sequence[int]) -> tuple[int, ...]:
        found = tuple([self._dim(dim) for dim in to_sizes((dims,))])
        if len(set(found)) < len(found):
            raise DimensionError(f"a dimension is repeated in {dims}")
        return found

    def permute(self, *dims_list: int | Sequence[int], dims: Sequence[int] | None = None) -> Self:
        """A view with the batch dimensions in another order."""
        rank = len(self._batch)
        order = to_sizes(dims_list if dims is None else (*dims_list, dims))
        if sorted(order) != [*range(rank)]:
            order = self._dims(order)
        if len(order) != rank:
            batch = list(self._batch)
            raise DimensionError(f"{list(order)} is no order of the dimensions of {batch}")
        return guarded(self, self._reorder(order))

    def _reorder(self, order: Sequence[int]) -> Self:
        return self._invertible(self._permute_batch(order), partial(_permuted_back, order))

    def transpose(self, dim0: int, dim1: int) -> Self:
        """A view with two batch dimensions swapped."""
        return guarded(self, self._swap_dims(dim0, dim1))

    def swapaxes(self, axis0: int, axis1: int) -> Self:
        """The same as `transpose`."""
        return self._swap_dims(axis0, axis1)

    def swapdims(self, axis0: int, axis1: int) -> Self:
        """The same as `transpose`."""
        return self._swap_dims(axis0, axis1)

    def _swap_dims(self, one: int, other: int) -> Self:
        order, one, other = list(range(len(self._batch))), self._dim(one), self._dim(other)
        order[one], order[other] = other, one
        return self._reorder(order)

    def movedim(self, source: int | Sequence[int], destination: int | Sequence[int]) -> Self:
        """A view with batch dimensions moved to other places."""
        sources, places = self._dims(source), self._dims(destination)
        if len(sources) != len(places):
            raise DimensionError(f"cannot move the dimensions {source} to {destination}")
        order = [dim for dim in range(len(self._batch)) if dim not in sources]
        for place, dim in sorted(zip(places, sources, strict=True)):
            order.insert(place, dim)
        return guarded(self, self._reorder(order))

    def moveaxis(self, source: int | Sequence[int], destination: int | Sequence[int]) -> Self:
        """The same as `movedim`."""
        return ReorderMethods.movedim(self, source, destination)

    def flip(self, dims: int | Sequence[int]) -> Self:
        """A copy with the rows reversed along some dimensions."""
        return self._flip_batch(dims)

    def fliplr(self) -> Self:
        """`flip(1)`."""
        return self._flip_batch(1)

    def flipud(self) -> Self:
        """`flip(0)`."""
        return self._flip_batch(0)

    def _flip_batch(self, dims: int | Sequence[int]) -> Self:
        along = self._dims(dims)
        op = Rebatch(lambda tensor: tensor.flip(along), copies=True)
        return self._invertible(self._rebatch(op, self._batch), lambda r, _: r._rebatch(op))

    def rot90(self, k: int = 1, dims: Sequence[int] = (0, 1)) -> Self:
        """A copy turned by `k` quarter turns in the plane of two batch dimensions."""
        one, other = self._dims(dims)
        flipped = self._flip_batch([(), (other,), (one, other), (one,)][k % 4])
        record = flipped._swap_dims(one, other) if k % 2 else flipped
        return self._invertible(record, lambda result, _: ReorderMethods.rot90(result, -k, dims))

    def roll(
        self,
        shifts: int | Sequence[int],
        dims: int | Sequence[int] | None = None,
        *,
        inplace: bool = False,
    ) -> Self:
        """A copy with the rows shifted round; without `dims`, through the whole batch."""
        batch = self._batch
        along = None if dims is None else [self._dim(dim) for dim in to_sizes((dims,))]

        def rolled(tensor: Tensor) -> Tensor:
            if along is not None:
                return tensor.roll(shifts, along)
            return tensor[None].flatten(0, len(batch)).roll(shifts, 0).view(tensor.shape)

        def back(result: Any, origin: Record) -> Record:
            return ReorderMethods.roll(result, [-shift for shift in to_sizes((shifts,))], dims)  # type: ignore[no-any-return]

        record = self._rebatch(Rebatch(rolled, copies=True), batch)
        return self._deliver(self._invertible(record, back), inplace)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """A view of `length` consecutive positions along a dimension."""
        return guarded(self, self._rebatch(narrowing(self._dim(dim), start, length)))

    def repeat(self, *repeats: int | Sequence[int], inplace: bool = False) -> Self:
        """A copy with the whole batch repeated so many times along each dimension."""
        counts = to_sizes(repeats)
        if len(counts) < len(self._batch):
            raise DimensionError(f"batch size {list(self._batch)} needs a count for each dimension")
        return self._deliver(self._repeat_batch(counts), inplace)

    def tile(self, dims: int | Sequence[int]) -> Self:
        """Like `repeat`, with 1 for the first dimensions if there are too few counts."""
        counts = to_sizes((dims,))
        return self._repeat_batch((1,) * (len(self._batch) - len(counts)) + counts)

    def repeat_interleave(
        self,
        repeats: int | Tensor,
        dim: int | None = None,
        *,
        output_size: int | None = None,
        inplace: bool = False,
    ) -> Self:
        """A copy with each row repeated in its place; without `dim`, of the flattened batch."""
        record = self._flatten_batch() if dim is None else self
        along = record._dim(dim or 0)

        def repeated(tensor: Tensor) -> Tensor:
            counts = repeats.to(tensor.device) if isinstance(repeats, Tensor) else repeats
            return tensor.repeat_interleave(counts, along, output_size=output_size)

        return self._deliver(record._rebatch(Rebatch(repeated, copies=True)), inplace)

    def gather(
        self, dim: int, index: Tensor, out: Record | None = None, *, inplace: bool = False
    ) -> Self:
        """The rows that `index` names along a dimension. It may leave out the dimensions after."""
        dim = self._dim(dim)
        if not dim < index.ndim <= len(self._batch):
            expected = f"an index of {dim + 1} to {len(self._batch)} dimensions"
            raise mismatch(expected, describe(index))

        def gathered(tensor: Tensor) -> Tensor:
            row = tensor.shape[index.ndim :]
            spread = index.to(tensor.device)[(..., *[None] * len(row))]
            return tensor.gather(dim, spread.expand(index.shape + row))

        return self._deliver(self._rebatch(Rebatch(gathered, copies=True)), inplace, out)
