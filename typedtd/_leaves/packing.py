"""Where the elements of ragged rows lie once they are packed into sequences."""

from __future__ import annotations

import torch
from torch import Tensor

from .._base.errors import mismatch
from .._base.torch.backports import indexed
from .dense import describe, from_number
from .partition import Choice, Partition
from .ragged import Ragged
from .sequences import check_budget, fill_in_turn, gathered, spans

_MOST = torch.iinfo(torch.int32).max


class Packing:
    """Rows in their order, end to end, in a grid of `[sequences, length]` places.

    A segment is a row, or the padding that ends a sequence.
    """

    def __init__(self, partition: Partition, max_length: int | None) -> None:
        offsets = self.offsets = partition.offsets.long()
        """The rows' own."""
        lengths, count, device = offsets.diff(), int(offsets[-1]), offsets.device
        edges = [0, len(lengths)]
        if max_length is not None:
            check_budget(lengths, max_length, "max_length")
            edges = fill_in_turn(lengths, max_length)
        sequences, length = self.shape = len(edges) - 1, max_length or count
        if (size := sequences * length) > _MOST:
            hint = "Pack minibatches one at a time"
            raise mismatch(f"at most {_MOST} places, which int32 can number", str(size), hint)

        # Each row moves on by the padding of the sequences before its own.
        firsts = torch.tensor(edges, device=device)
        shifts = torch.arange(sequences + 1, device=device) * length - offsets[firsts]
        starts = offsets[:-1] + shifts[:-1].repeat_interleave(firsts.diff())
        padding_starts = (offsets[firsts[1:]] + shifts[:-1])[shifts.diff() > 0]
        self.bounds = torch.cat([starts, padding_starts, offsets.new_full((1,), size)]).sort()[0]
        """Where each segment starts in the flattened grid, and where the last one ends."""
        self.places = None if size == count else spans(starts, lengths, count)
        """Each element's place in the flattened grid; None without padding."""

    def number_places(self) -> Tensor:
        """Each place's position in its segment."""
        size = self.shape[0] * self.shape[1]
        starts = self.bounds[:-1].repeat_interleave(self.bounds.diff(), output_size=size)
        return (torch.arange(size, device=starts.device) - starts).view(self.shape)

    def pack(self, elements: Tensor, padding: complex) -> Tensor:
        """A copy of some elements, in the grid."""
        rest, size = elements.shape[1:], self.shape[0] * self.shape[1]
        fill = from_number(padding, elements.dtype, elements.device)
        if self.places is None:
            return elements.clone(memory_format=torch.contiguous_format).view(*self.shape, *rest)
        sources = self.places.new_full((size,), len(elements))
        sources[self.places] = torch.arange(len(elements), device=sources.device)
        padded = torch.cat([elements, fill.expand(1, *rest)])
        return indexed(padded, sources.to(elements.device)).reshape(*self.shape, *rest)

    def choose(self, mask: Tensor | None) -> Choice:
        """The rows, or what a mask over the grid leaves of them, and their places."""
        places, offsets = self.places, self.offsets
        if places is None:
            places = torch.arange(self.shape[0] * self.shape[1], device=offsets.device)
        batch = (len(offsets) - 1,)
        if mask is None:
            return Choice(Partition(offsets, batch), places)
        if not (_is_dense(mask) and mask.dtype is torch.bool and mask.shape == self.shape):
            raise mismatch(f"a boolean mask of shape {list(self.shape)}", describe(mask))
        kept = mask.reshape(-1).to(places.device)[places]
        before = Partition.of(kept).offsets
        return Choice(Partition(before[offsets], batch), places[kept])

    def unpack(self, grid: Tensor, choice: Choice, axis: int = 0) -> Ragged:
        """A copy of the rows that `choose` gave, out of a tensor that starts with the grid."""
        if not _is_dense(grid) or grid.shape[:2] != self.shape:
            raise mismatch(f"a shape that starts with {list(self.shape)}", describe(grid))
        places: Tensor = choice.elements  # type: ignore[assignment]
        return gathered(grid.flatten(0, 1), choice._replace(elements=places.to(grid.device)), axis)


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_nested
