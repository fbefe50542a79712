"""Finds the rows in JSON text, a bounded block at a time, without parsing them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .syntax import brackets

SPACE = b" \t\r\n"


class RowBlock(NamedTuple):
    """The texts of consecutive rows, with only line breaks between them."""

    text: bytes
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    lines: NDArray[np.int64]
    """The line of the file on which each row starts."""

    @classmethod
    def of(cls, rows: Sequence[bytes], lines: Any) -> RowBlock:
        """A block of these rows."""
        sizes = np.fromiter(map(len, rows), np.int64, len(rows))
        stops = np.cumsum(sizes + 1) - 1
        return cls(b"\n".join(rows), stops - sizes, stops, lines)

    def rows(self, step: int = 1) -> list[bytes]:
        """The text of each row, or of one in every `step`."""
        edges = zip(self.starts[::step].tolist(), self.stops[::step].tolist(), strict=True)
        return [self.text[start:stop] for start, stop in edges]

    def has_braces(self) -> bool:
        """Whether each row is in braces, so that no object spans two.

        It also keeps a first row of `null` from pyarrow 21, which that would crash.
        """
        codes = np.frombuffer(self.text, np.uint8)
        opens, closes = codes[self.starts] == ord("{"), codes[self.stops - 1] == ord("}")
        return bool(opens.all() and closes.all())


def line_blocks(texts: Iterable[bytes]) -> Iterator[RowBlock]:
    """The lines that are not blank, in texts of whole lines."""
    line = 1
    for given in texts:
        text = given.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in given else given
        breaks = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
        starts, stops = np.append(0, breaks + 1), np.append(breaks, len(text))
        filled = np.flatnonzero(stops > starts)
        block = RowBlock(text, starts[filled], stops[filled], filled + line)
        if not block.has_braces():
            rows = [row.strip() for row in block.rows()]
            block = RowBlock.of([*filter(None, rows)], block.lines[[*map(bool, rows)]])
        line += len(breaks)
        if len(block.lines):
            yield block


def list_blocks(text: bytes, size: int) -> Iterator[RowBlock] | None:
    """The items of a document; None unless it looks like a list of nothing but objects."""
    if not text[:4096].lstrip(SPACE).startswith(b"["):
        return None
    places, depths = brackets(text)
    before = np.append(0, depths[:-1])
    starts, stops = places[(before == 1) & (depths == 2)], places[(before == 2) & (depths == 1)] + 1
    if not 0 < len(starts) == len(stops):
        return None
    gaps = {text[a:b] for a, b in zip(stops[:-1].tolist(), starts[1:].tolist(), strict=True)}
    ends = text[: starts[0]].strip(SPACE), text[stops[-1] :].strip(SPACE)
    if ends != (b"[", b"]") or any(gap.strip(SPACE) != b"," for gap in gaps):
        return None
    lines = np.searchsorted(np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")), starts) + 1
    if not RowBlock(text, starts, stops, lines).has_braces():
        return None
    edges = [0, *(np.flatnonzero(np.diff(starts // size)) + 1).tolist(), len(starts)]
    parts = (
        RowBlock(text, starts[a:b], stops[a:b], lines[a:b]) for a, b in itertools.pairwise(edges)
    )
    return (RowBlock.of(part.rows(), part.lines) for part in parts)
