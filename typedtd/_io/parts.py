"""A file in parts that can be read apart, and who runs them."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from .chunks import Chunk

_T = TypeVar("_T")

PART_BYTES = 1 << 24
"""About how much of a file is worth sending another process to."""

Job = Callable[[], Iterable[Any]]
Runner = Callable[[Sequence[Job]], Generator[Any, None, None]]
"""Runs jobs, anywhere. It gives what they yield, and raises what they raise, in their order.

Once it has ended or been closed, none of them is running.
"""


class Part(NamedTuple):
    """Consecutive chunks of a file, cut just as they are when all of it is read."""

    read: Callable[[], Iterable[Chunk]]
    """It holds nothing open, so cloudpickle can send it to another machine."""
    rows: int | None = None
    bytes: int | None = None
    start: int = 0
    """The number that a fault in its first row is reported with."""


def grouped(pieces: Iterable[_T], size: Callable[[_T], float]) -> Iterator[list[_T]]:
    """Consecutive pieces of a file, in groups of about `PART_BYTES`."""
    group: list[_T] = []
    held = 0.0
    for piece in pieces:
        if held >= PART_BYTES and size(piece):
            yield group
            group, held = [], 0
        group.append(piece)
        held += size(piece)
    yield group
