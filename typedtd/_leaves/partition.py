"""How the elements of ragged fields divide into rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.dtypes import SIGNED
from .._base.torch import assert_in_graph, can_read, is_compiling, shares_memory
from .ops import Rebatch, Shape, Transfer, bad_rows, positions


class Spans:
    """Elements that lie in a few long stretches, for which an index would outweigh the values."""

    __slots__ = ("starts", "stops")

    def __init__(self, starts: Tensor, stops: Tensor) -> None:
        self.starts, self.stops = starts, stops

    @classmethod
    def of(cls, starts: Tensor, stops: Tensor) -> Spans:
        """With those that adjoin made one."""
        is_first = starts != stops.roll(1)
        is_first[:1] = True
        return cls(starts[is_first], stops[is_first.roll(-1)])

    def __len__(self) -> int:
        return int((self.stops - self.starts).sum())

    def slices(self) -> list[slice]:
        """One for each stretch."""
        return list(map(slice, self.starts.tolist(), self.stops.tolist()))

    def index(self) -> Tensor:
        """The number of each element."""
        offsets = Partition.of(self.stops - self.starts).offsets
        return spans(self.starts, offsets, int(offsets[-1]))


def spans(starts: Tensor, offsets: Tensor, count: int) -> Tensor:
    """`count` numbers in rows at these offsets, which go up by one from each row's start."""
    # A running sum of steps is several times as quick as repeat_interleave.
    firsts = offsets[:-1]
    shifts = starts - firsts
    steps = shifts.new_ones(count + 1)
    steps.index_add_(0, firsts, shifts.diff(prepend=steps[:1]))
    return steps.cumsum_(0)[:count]


def taken(values: Tensor, elements: Tensor | slice | Spans) -> Tensor:
    """Some elements: a view for a slice, and otherwise a copy."""
    if isinstance(elements, slice):
        return values[elements]
    if isinstance(elements, Tensor):
        if values.dtype in SIGNED:  # which the kernels lack
            return taken(values.view(SIGNED[values.dtype]), elements).view(values.dtype)
        elements = elements.to(values.device)
        return values.index_select(0, elements) if values.is_contiguous() else values[elements]
    if values.requires_grad:  # each stretch would get a gradient of the size of all
        return taken(values, elements.index())
    edges = torch.stack([elements.starts, elements.stops], 1).view(-1).tolist()
    return torch.cat(values.tensor_split(edges)[1::2])


class Choice(NamedTuple):
    """Some rows of a partition, and the elements that they hold."""

    partition: Partition
    elements: Tensor | slice | Spans
    is_view: bool = False
    """Whether a dense tensor would have given a view."""


class Partition:
    """Row `i`, counting through the batch in order, has elements `offsets[i]:offsets[i + 1]`.

    It never changes. Fields share one, as jagged tensors whose offsets are the same object combine
    without a look at them, and so in compiled code too.
    """

    __slots__ = ("_positions", "_twins", "batch", "longest", "offsets")

    def __init__(self, offsets: Tensor, batch: Shape, longest: int | None = None) -> None:
        self.offsets = offsets
        self.batch = batch
        self.longest = longest
        """The greatest length, if it is known."""
        self._positions: Tensor | None = None
        self._twins: dict[torch.device, Partition] = {}

    @classmethod
    def of(cls, lengths: Tensor) -> Partition:
        """The partition whose rows, and batch size, are those of `lengths`."""
        offsets = torch.nn.functional.pad(lengths.reshape(-1).cumsum(0), (1, 0))
        return cls(offsets, tuple(lengths.shape))

    @classmethod
    def chain(cls, parts: Sequence[Partition]) -> Partition:
        """The rows of all parts, end to end."""
        return cls.of(torch.cat([part.offsets.diff() for part in parts]))

    def key(self) -> tuple[Any, ...]:
        """Equal for partitions that share their offsets."""
        return id(self.offsets), self.batch

    def reshaped(self, batch: Shape) -> Partition:
        """The same rows in another batch size."""
        return Partition(self.offsets, batch, self.longest)

    def row_shape(self, values: Tensor, axis: int) -> tuple[int | None, ...]:
        """The shape of the rows that some elements divide into, with None for a ragged axis."""
        rest = tuple(values.shape[1:])
        return (*rest[:axis], None, *rest[axis:])

    def lengths(self) -> Tensor:
        """The length of each row, in the shape of the batch."""
        return self.offsets.diff().view(self.batch)

    def split(self, values: Tensor, axis: int) -> list[Tensor]:
        """Each row of some elements as a view, with the ragged axis moved to `axis`."""
        rows = values.split_with_sizes(self.offsets.diff().tolist())
        return [row.movedim(0, axis) for row in rows]

    def measure(self) -> None:
        """Find `longest` while that can be done, for the code that cannot read offsets."""
        if self.longest is None and can_read(self.offsets):
            lengths = self.offsets.diff()
            self.longest = int(lengths.max()) if len(lengths) else 0

    def width(self, length: int | None = None) -> int:
        """The length that rows are padded to: one that none of them exceeds, or the longest."""
        if length is not None and is_compiling():
            is_short = (self.lengths() <= length).all()
            assert_in_graph(is_short, "a row is longer than the length to pad to")
            return length
        lengths = self.lengths()
        longest = int(lengths.max()) if lengths.numel() else 0
        if length is not None and longest > length:
            raise bad_rows(lengths > length, f"a length of at most {length}", "a greater one")
        return longest if length is None else length

    def mask(self, length: int | None = None, left: bool = False) -> Tensor:
        """Which places hold an element, when every row is padded to a length or to the longest."""
        length, lengths = self.width(length), self.offsets.diff()
        # Each row is a window on one pattern, and copying is quicker than comparing.
        places = torch.arange(2 * length, device=lengths.device)
        pattern = places >= length if left else places < length
        windows = pattern.unfold(0, length, 1)
        return windows[lengths if left else length - lengths].view(*self.batch, length)

    def pad(self, values: Tensor, fill: Tensor, length: int | None, left: bool) -> Tensor:
        """Some elements in the places that `mask` marks, and `fill` in the others."""
        if (dtype := values.dtype) in SIGNED:  # which the kernel lacks
            signed = SIGNED[dtype]
            return self.pad(values.view(signed), fill.view(signed), length, left).view(dtype)
        offsets, width, rest = self.offsets.long(), self.width(length), values.shape[1:]
        edges = torch.arange(len(offsets), device=offsets.device) * width
        starts = edges[1:] - offsets.diff() if left else edges[:-1]
        grid = fill.expand((len(offsets) - 1) * width, *rest).clone()
        grid[spans(starts, offsets, len(values))] = values
        return grid.view(*self.batch, width, *rest)

    def places(self, length: int | None = None, left: bool = False) -> Tensor:
        """In the shape of `mask`, each element's number, and -1 for padding."""
        mask = self.mask(length, left)
        starts = self.offsets[1:] - mask.shape[-1] if left else self.offsets[:-1]
        starts = starts.view(*self.batch, 1)
        return (starts + torch.arange(mask.shape[-1], device=mask.device)).masked_fill(~mask, -1)

    def positions(self) -> Tensor:
        """Each row's number. Kept, so that reading a few rows does not cost a pass over all."""
        if self._positions is None:
            self._positions = positions(self.batch, self.offsets.device)
        return self._positions

    def differs(self, other: Partition) -> Tensor | None:
        """The rows whose lengths differ in a partition of the same batch, if there are any."""
        if other.offsets is self.offsets or self.offsets.is_meta or other.offsets.is_meta:
            return None
        unequal = self.lengths() != other.lengths().to(self.offsets.device)
        return unequal if unequal.any() else None

    def on(self, device: torch.device) -> Partition:
        """This partition on a device; the same object for every field that asks."""
        if self.offsets.device == device:
            return self
        if device not in self._twins:
            self._twins[device] = self._copied(Transfer(lambda tensor: tensor.to(device)))
        return self._twins[device]

    def transferred(self, op: Transfer) -> Partition:
        """This partition, copied as the values are; the same object for every field that asks."""
        if self.key() not in op.memo:
            op.memo[self.key()] = self, self._copied(op)  # self pins the id
        return op.memo[self.key()][1]  # type: ignore[no-any-return]

    def _copied(self, copy: Transfer) -> Partition:
        return Partition(copy(self.offsets), self.batch, self.longest)

    def follow(self, op: Rebatch) -> Choice:
        """The rows that a batch operation leaves."""
        if self.key() not in op.memo:
            picked = op.fn(self.positions())
            is_view = shares_memory(picked, self.positions())
            run = is_view and picked.is_contiguous() and picked.numel() > 0
            choice = self._run(picked) if run else self.choose(picked)
            op.memo[self.key()] = self, choice._replace(is_view=is_view)  # self pins the id
        return op.memo[self.key()][1]  # type: ignore[no-any-return]

    def choose(self, picked: Tensor) -> Choice:
        """The rows with these numbers, in this shape."""
        rows = picked.reshape(-1)
        starts = taken(self.offsets, rows).long()
        lengths = taken(self.offsets[1:], rows) - starts
        chosen = Partition.of(lengths.view(picked.shape))
        return Choice(chosen, spans(starts, chosen.offsets, int(chosen.offsets[-1])))

    def _run(self, picked: Tensor) -> Choice:
        """Consecutive rows, whose elements are consecutive too."""
        batch, count = tuple(picked.shape), picked.numel()
        if count == len(self.offsets) - 1:
            return Choice(Partition(self.offsets, batch, self.longest), slice(None))
        first = int(picked.storage_offset())
        offsets = self.offsets[first : first + count + 1]
        start, stop = int(offsets[0]), int(offsets[-1])
        return Choice(Partition(offsets - start, batch), slice(start, stop))
