"""Cutting a record into several, and joining them."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar, overload

import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from .._base.errors import brief, mismatch, plural
from .._base.keys import NestedKey, to_path
from .._leaves import Index, Leaf, describe
from .._leaves.ops import narrowing, probe
from .._leaves.sequences import check_budget, fill_in_turn, fill_padded_in_turn
from .._record import Device, Record, cat, stack
from .._record.forms import Form
from .._record.joins import lazy_stack, maybe_dense_stack
from .._storage.temporaries import guarded
from .sequences import as_count

_Record = TypeVar("_Record", bound=Record)
_Result = TypeVar("_Result", bound=Record | Tensor | list[Any])
_Costs: TypeAlias = NestedKey | list[NestedKey] | Tensor


class PieceMethods(Record):
    """The pieces are views, unless rows have to be reordered."""

    __slots__ = ()

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """The records at each position along a dimension."""
        return guarded(self, self._unbind_batch(self._dim(dim)))

    def to_lazystack(self, dim: int = 0) -> Self:
        """A lazy stack of the views that `unbind` gives."""
        dim = self._dim(dim)
        if self._batch[dim]:
            members = list(self._unbind_batch(dim))
            record = Record._classes.lazy._from_members(members, dim, self._names)
        elif len(self._data) or self._schema is not None:
            raise ValueError("a lazy stack needs at least one member to hold this record's keys")
        else:
            inner = self._batch[:dim] + self._batch[dim + 1 :]
            record = Record._classes.lazy._without_members(inner, dim, self._derived_traits())
        record._data.can_grow = True
        return record  # type: ignore[no-any-return]

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        """Pieces of one size, of which the last may be smaller, or of the sizes given."""
        dim = self._dim(dim)
        length = self._length(dim)
        if type(split_size) is int and split_size > 0 and type(length) is int and length > 0:
            whole, rest = divmod(length, split_size)
            return guarded(self, self._cut([split_size] * whole + [rest] * (rest > 0), dim))
        if isinstance(split_size, float):
            raise TypeError(f"split takes numbers of rows, not the fraction {split_size}")
        if type(split_size) is int and (split_size < 0 or (split_size == 0 and length)):
            raise mismatch("a positive split size", str(split_size))
        size: Any = list(split_size) if isinstance(split_size, Sequence) else int(split_size)
        return guarded(self, self._cut([len(part) for part in probe((length,)).split(size)], dim))  # type: ignore[no-untyped-call]

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """At most `chunks` pieces, of the sizes that `torch.chunk` gives. See also `shard`."""
        _check_count(chunks)
        dim = self._dim(dim)
        return guarded(
            self, self._cut([len(part) for part in probe((self._length(dim),)).chunk(chunks)], dim)
        )

    def tensor_split(
        self, indices_or_sections: int | Sequence[int] | Tensor, dim: int = 0
    ) -> tuple[Self, ...]:
        """So many pieces of nearly equal size, or the pieces between these positions."""
        dim = self._dim(dim)
        if isinstance(indices_or_sections, int):
            _check_count(indices_or_sections)
        models = probe((self._length(dim),)).tensor_split(indices_or_sections)
        if not isinstance(indices_or_sections, int) and getattr(indices_or_sections, "ndim", True):
            edges = [0, *map(int, indices_or_sections)]
            starts = [slice(edge, None).indices(self._batch[dim])[0] for edge in edges]
            return tuple(
                [
                    self._rebatch(narrowing(dim, start, len(model)))
                    for start, model in zip(starts, models, strict=True)
                ]
            )
        return self._cut([len(model) for model in models], dim)

    def _take_along(self, rows: Tensor, dim: int = 0) -> Self:
        batch = (*self._batch[:dim], *rows.shape, *self._batch[dim + 1 :])
        return self._rebatch(Index((slice(None),) * dim + (rows,), self._batch).rebatch(), batch)

    def minibatches(
        self,
        size: int | None = None,
        *,
        max_tokens: int | None = None,
        by: _Costs | None = None,
        count_padding: bool = False,
        shuffle: bool = False,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        dim: int = 0,
    ) -> Iterator[Self]:
        """Every row once, some at a time. Shuffled ones are copied as they are needed.

        Args:
            size: The number of rows in each; with `max_tokens`, the most.
            max_tokens: Give each as many rows as fit in this many tokens. A row that has more by
                itself is an error.
            by: What counts tokens: a ragged field, a field or tensor of counts, or a mask. The
                fields in a list are added up.
            count_padding: Count every row as the longest in its minibatch, as padding will make it.
            shuffle: Take the rows in a random order.
            drop_last: Leave out a last minibatch of fewer than `size` rows.
            generator: The source of the random order.
            dim: The batch dimension to cut.
        """
        dim = self._dim(dim)
        length = self._length(dim)
        if size is not None and size < 1:
            raise ValueError(f"a minibatch has at least one row, not {size}")
        if max_tokens is not None and by is not None:
            if drop_last:
                raise ValueError("drop_last cannot go with max_tokens, which fixes no size")
            max_tokens = as_count(max_tokens, "max_tokens", 1)
            counts = self._count_tokens(by, dim)
            check_budget(counts, max_tokens, "max_tokens")
        elif size is None or max_tokens is not None or by is not None or count_padding:
            raise TypeError("minibatches takes a size, or max_tokens= together with by=")
        device = getattr(generator, "device", "cpu")
        order = torch.randperm(length, generator=generator, device=device) if shuffle else None
        edges: Iterable[int]
        if max_tokens is not None:
            fill = fill_padded_in_turn if count_padding else fill_in_turn
            edges = fill(counts if order is None else counts[order.cpu()], max_tokens, size)
        elif size is not None:
            end = length - length % size if drop_last else length
            edges = itertools.chain(range(0, end, size), [end])
        runs = itertools.pairwise(edges)
        if order is None:
            return (self._rebatch(narrowing(dim, start, stop - start)) for start, stop in runs)
        return (self._take_along(order[start:stop], dim) for start, stop in runs)

    def _count_tokens(self, by: _Costs, dim: int) -> Tensor:
        counts = self._weigh_by(by, dim) if isinstance(by, Tensor) or by else None
        if counts is None or counts.dtype is not torch.int64 or (counts < 0).any():
            raise mismatch("a ragged field, a mask, or whole numbers from 0 up", f"by={brief(by)}")
        return counts

    def shard(self, n: int, *, pad: bool = False, balance: _Costs | None = None) -> Shards[Self]:
        """Exactly `n` parts along the first dimension, whose row counts differ by one at most.

        Args:
            n: How many.
            pad: Repeat rows from the start until all parts have equally many.
            balance: Deal the rows so that the parts' totals are close: of the lengths of this
                ragged field, of this field's values, or of a tensor with a cost for each row.
                The fields in a list are added up.
        """
        length = self._length(self._dim(0))
        if n < 1:
            raise ValueError(f"there is at least one shard, not {n}")
        slots = torch.arange(length + -length % n * pad, device="cpu")
        if balance is None:
            groups = list(slots.tensor_split(n))
        else:
            groups = _balanced(self._weigh_by(balance)[slots % max(length, 1)].tolist(), n)
        if balance is None and len(slots) == length:
            return Shards(self._cut([len(group) for group in groups], 0), groups, length)
        return Shards(
            [self._take_along(group % max(length, 1)) for group in groups], groups, length
        )

    def _weigh_by(self, balance: _Costs, dim: int = 0) -> Tensor:
        if isinstance(balance, list) and balance:
            return functools.reduce(torch.add, [self._weigh_by(key, dim) for key in balance])
        entry = balance if isinstance(balance, Tensor) else self._find(to_path(balance))
        costs = entry._weigh_rows() if isinstance(entry, Leaf) else entry
        lead = self._batch[: dim + 1]
        if not isinstance(costs, Tensor) or costs.is_nested or costs.shape[: dim + 1] != lead:
            raise mismatch("a ragged field, or a cost for each row", describe(entry))
        return costs.movedim(dim, 0)[..., None].flatten(1).sum(1).cpu()

    @classmethod
    def stack(
        cls, input: Iterable[_Record], dim: int = 0, *, out: _Record | None = None
    ) -> _Record:
        """The same as `typedtd.stack`."""
        return stack(input, dim, out=out)

    @classmethod
    def cat(cls, input: Iterable[_Record], dim: int = 0, *, out: _Record | None = None) -> _Record:
        """The same as `typedtd.cat`."""
        return cat(input, dim, out=out)

    @overload
    @classmethod
    def lazy_stack(
        cls,
        input: Iterable[_Record],
        dim: int = 0,
        *,
        out: _Record | None = None,
        device: Device | None = None,
        stack_dim_name: str | None = None,
        strict_shape: bool = False,
    ) -> _Record: ...
    @overload
    @classmethod
    def lazy_stack(cls, input: Iterable[Tensor], dim: int = 0, **form: Unpack[Form]) -> Any: ...
    @classmethod
    def lazy_stack(cls, input: Iterable[Any], dim: int = 0, **options: Any) -> Any:
        """The same as `typedtd.lazy_stack`."""
        return lazy_stack(input, dim, **options)

    @classmethod
    def maybe_dense_stack(
        cls,
        input: Iterable[_Record],
        dim: int = 0,
        out: _Record | None = None,
        strict: bool = False,
    ) -> _Record:
        """The same as `typedtd.maybe_dense_stack`."""
        return maybe_dense_stack(input, dim, out=out, strict=strict)


def _check_count(pieces: int) -> None:
    if pieces < 1:
        raise mismatch("at least one piece", str(pieces))


def _balanced(costs: list[float], n: int) -> list[Tensor]:
    """Deal the costliest row that is left to the lightest part that has room."""
    least, larger = divmod(len(costs), n)
    groups: list[list[int]] = [[] for _ in range(n)]
    loads = [(0.0, part) for part in range(n)]
    for row in sorted(range(len(costs)), key=lambda row: -costs[row]):
        load, part = heapq.heappop(loads)
        while len(groups[part]) >= least + (larger > 0):
            load, part = heapq.heappop(loads)
        larger -= len(groups[part]) == least
        groups[part].append(row)
        heapq.heappush(loads, (load + costs[row], part))
    return [torch.tensor(sorted(group), dtype=torch.int64, device="cpu") for group in groups]


class Shards(Sequence[_Record]):
    """What `shard` gives: a sequence of the parts, which remembers where their rows came from."""

    def __init__(self, parts: Sequence[_Record], slots: list[Tensor], rows: int) -> None:
        self._parts, self._slots, self._rows = tuple(parts), slots, rows

    def __len__(self) -> int:
        return len(self._parts)

    @overload
    def __getitem__(self, index: int) -> _Record: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[_Record, ...]: ...
    def __getitem__(self, index: int | slice) -> _Record | tuple[_Record, ...]:
        return self._parts[index]

    def __repr__(self) -> str:
        return f"Shards({[len(slots) for slots in self._slots]} of {plural(self._rows, 'row')})"

    @property
    def masks(self) -> tuple[Tensor, ...]:
        """For each part, which of its rows are not padding."""
        return tuple([slots < self._rows for slots in self._slots])

    @overload
    def unshard(self, results: None = None) -> _Record: ...
    @overload
    def unshard(self, results: Sequence[_Result]) -> _Result: ...
    def unshard(self, results: Sequence[Any] | None = None) -> Any:
        """The parts, or a record, tensor or list made from each, in the first order, unpadded."""
        parts: list[Any] = list(self._parts if results is None else results)
        expected = [len(slots) for slots in self._slots]
        found = [part.size(0) if isinstance(part, Tensor) else len(part) for part in parts]
        if found != expected:
            raise mismatch(f"results of {expected} rows", f"{found}")
        order = torch.cat(self._slots).argsort()[: self._rows]
        if isinstance(parts[0], list):
            items = list(itertools.chain(*parts))
            return [items[at] for at in order.tolist()]
        if isinstance(parts[0], Tensor) and parts[0].is_nested:  # whose rows torch cannot pick
            filled = [part for part in parts if part.size(0)] or parts
            records = [Record._classes.plain({"results": part}, [part.size(0)]) for part in filled]
            return cat(records)[order]["results"]
        return (torch.cat(parts) if isinstance(parts[0], Tensor) else cat(parts))[order]
