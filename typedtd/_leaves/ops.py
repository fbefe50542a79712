"""Batch operations as values, so that every kind of leaf can follow them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._errors import FIRST_ROWS, Fault, ValidationError, mismatch

Shape: TypeAlias = tuple[int, ...]
Names: TypeAlias = tuple[str | None, ...]


def same_names(names: Names) -> Names:
    """The renaming of an operation that keeps every dimension in place."""
    return names


class Rebatch:
    """An operation on leading dimensions that moves rows and leaves their contents alone.

    `fn` does it to one tensor. Leaves that are not tensors apply it to their rows' positions.
    `rename` does it to a record's dimension names.
    `copies` promises that the result is never a view.
    """

    __slots__ = ("copies", "fn", "memo", "rename")

    def __init__(
        self,
        fn: Callable[[Tensor], Tensor],
        rename: Callable[[Names], Names] = same_names,
        copies: bool = False,
    ) -> None:
        self.fn = fn
        self.rename = rename
        self.copies = copies
        self.memo: dict[Any, Any] = {}  # work that leaves share, such as new ragged offsets


class Join:
    """`stack` or `cat` along a dimension, counted from the left."""

    __slots__ = ("dim", "memo", "stacking")

    def __init__(self, dim: int, *, stacking: bool) -> None:
        self.dim = dim
        self.stacking = stacking
        self.memo: dict[Any, Any] = {}

    def fn(self, tensors: Any) -> Tensor:
        """Join tensors."""
        return torch.stack(tensors, self.dim) if self.stacking else torch.cat(tensors, self.dim)

    def rename(self, names: Names) -> Names:
        """The names of the result."""
        return (*names[: self.dim], None, *names[self.dim :]) if self.stacking else names

    def batch(self, batches: Sequence[Shape]) -> Shape:
        """The batch size of the result. Raises if the parts do not line up."""
        first, dim = batches[0], self.dim
        head, tail = first[:dim], first[dim if self.stacking else dim + 1 :]
        if list(batches) == [first] * len(batches):
            return (*head, len(batches) * (1 if self.stacking else first[dim]), *tail)
        for at, batch in enumerate(batches):
            if batch != first and (
                self.stacking
                or len(batch) != len(first)
                or (batch[:dim], batch[dim + 1 :]) != (head, tail)
            ):
                expected = f"batch size {list(first)} as in record 0"
                raise mismatch(expected, f"{list(batch)} in record {at}")
        return (*head, sum([batch[dim] for batch in batches]), *tail)

    def order(self, batches: Sequence[Shape], device: torch.device | None = None) -> Tensor:
        """Where each row of the result lies when the parts' rows are laid end to end."""
        self.batch(batches)
        counts = [math.prod(batch) for batch in batches]
        blocks = positions((sum(counts),), device).split_with_sizes(counts)
        return self.fn([block.view(batch) for block, batch in zip(blocks, batches, strict=True)])


def positions(batch: Shape, device: torch.device | None = None) -> Tensor:
    """Each row's number, in the shape of the batch."""
    return torch.arange(math.prod(batch), device=device or "cpu").view(batch)


def probe(batch: Shape, device: torch.device | None = None) -> Tensor:
    """A tensor of this shape that takes no memory, to learn what an operation does to a batch."""
    return torch.empty((), dtype=torch.bool, device=device or "cpu").expand(batch)


def broadcasts(shape: Shape, target: Shape) -> bool:
    """Whether `shape` expands to `target`."""
    return len(shape) <= len(target) and all(
        size in (1, wanted) for size, wanted in zip(shape[::-1], target[::-1], strict=False)
    )


def common_start(one: Shape, other: Shape) -> Shape:
    """The leading sizes that two shapes share."""
    length = 0
    while length < min(len(one), len(other)) and one[length] == other[length]:
        length += 1
    return one[:length]


def expansion(batch: Shape, target: Shape) -> Rebatch:
    """The operation that broadcasts one batch size to another."""
    if not broadcasts(batch, target):
        raise mismatch(f"batch size {list(target)}", f"batch size {list(batch)}")
    rank, added = len(batch), (None,) * (len(target) - len(batch))
    return Rebatch(lambda t: t.expand((*target, *t.shape[rank:])), lambda names: added + names)


def bad_rows(mask: Tensor, expected: str, found: str, hint: str = "") -> ValidationError:
    """The error for the rows that a mask over the batch marks."""
    first = mask.nonzero()[:FIRST_ROWS].tolist() if mask.ndim else []
    rows = tuple(row[0] if mask.ndim == 1 else tuple(row) for row in first)
    return ValidationError([Fault((), expected, found, hint, int(mask.sum()), rows)])
