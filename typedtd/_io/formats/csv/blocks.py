"""A file as blocks of whole rows, which pyarrow parses.

pyarrow takes any quotes, wants rows of one width, and counts no lines. So a block knows where its
quotes are, from which follow the ends of its cells and rows whenever those are needed.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from ...._base.errors import plural
from ...columns.values import single
from ...damage import Damage
from ...paths import FilePath
from ..text import utf8_blocks
from .kernels import Mask, is_blank

MAX_ROW_BYTES = 1 << 28

_CACHED = 1 << 18  # bytes to search at a time, so that the mask stays in the CPU's cache
_LF, _CR, _QUOTE = b'\n\r"'
_QUOTED = rb'"[^"]*(?:""[^"]*)*("?)'


class Grid(NamedTuple):
    """Rows of any widths."""

    cells: pa.Array
    """Those of all rows, in order."""
    starts: NDArray[Any]
    """Each row's first cell."""
    widths: NDArray[Any]
    used: NDArray[Any]
    """Each row's width without the blank cells at its end."""
    first_lines: NDArray[Any]
    """Counted from the top of the block."""
    last_lines: NDArray[Any]
    is_garbled: Mask
    """Whether text follows the end of a quoted cell."""

    def row(self, at: int) -> pa.Array:
        """One row's cells."""
        return self.cells.slice(self.starts[at], self.widths[at])

    def column(self, at: int) -> pa.Array:
        """One cell of each row; an empty one where the row is too short."""
        return self.cells.take(pa.array(self.starts + at, mask=self.widths <= at)).fill_null("")

    def pick(self, rows: Mask | slice) -> Grid:
        """Some of the rows."""
        return Grid(self.cells, *[part[rows] for part in self[1:]])

    def misfits(self, names: Sequence[str]) -> Mask:
        """Which rows are garbled, lack a named column, or have something beyond the last one."""
        named = max([at for at, name in enumerate(names) if name.strip()], default=0) + 1
        return (self.widths < named) | (self.used > len(names)) | self.is_garbled


class Block:
    """Text that starts with a row, and ends with the end of a line."""

    def __init__(self, text: bytes, delimiter: str, above: int = 0, spaced: bool = False) -> None:
        """`above` counts the lines before it. If `spaced`, a cell starts after any spaces."""
        self.delimiter = delimiter
        self.lines_above: Callable[[], int] = lambda: above
        self._edges = b"\r\n" + delimiter.encode()
        self._cell_start = b"(?<![^%s])" % re.escape(self._edges)
        if spaced:
            text = re.sub(self._cell_start + b"(?:(%s)| +(%s)?)" % (_QUOTED, _QUOTED), _bare, text)
        self.text = text if text.endswith((b"\n", b"\r")) else text + b"\n"
        self._bytes = np.frombuffer(self.text, np.uint8)

    @functools.cached_property
    def _quotes(self) -> NDArray[Any]:
        """Where quoting starts and stops, in turn."""
        if b'"' not in self.text:
            return np.empty(0, np.int64)
        parts = range(0, len(self._bytes), _CACHED)
        found = [np.flatnonzero(self._bytes[at : at + _CACHED] == _QUOTE) + at for at in parts]
        quotes = np.concatenate(found)
        if self._is_edge(
            quotes[::2] - 1
        ).all():  # the last byte stands for the one before the first
            return quotes
        # Some are mere characters, as in `5" nails`.
        quoted = re.finditer(self._cell_start + _QUOTED, self.text)
        spans = ((cell.start(), cell.end() - 1)[: 1 + len(cell[1])] for cell in quoted)
        return np.fromiter(itertools.chain.from_iterable(spans), np.int64)

    def _is_edge(self, places: NDArray[Any]) -> Mask:
        found = self._bytes[places]
        return np.asarray(np.logical_or.reduce([found == byte for byte in self._edges + b'"']))

    def _is_unquoted(self, places: NDArray[Any]) -> Mask:
        return np.asarray(self._quotes.searchsorted(places) % 2 == 0)

    def has_unquoted(self, pattern: re.Pattern[bytes]) -> bool:
        """Whether a pattern is found outside quotes."""
        places = np.fromiter((found.start() for found in pattern.finditer(self.text)), np.int64)
        return bool(self._is_unquoted(places).any())

    def _mark_line_ends(self) -> Mask:
        ends: Mask = self._bytes == _LF
        if b"\r" in self.text:
            alone = self._bytes == _CR
            np.greater(alone[:-1], ends[1:], out=alone[:-1])
            ends |= alone
        return ends

    def count_lines(self, stop: int | None = None) -> int:
        """How many lines end in the text, or before a byte of it."""
        return int(np.count_nonzero(self._mark_line_ends()[:stop]))

    def _blame(self, place: int, fault: str) -> Damage:
        line = self.lines_above() + self.count_lines(place) + 1
        return Damage(f"line {line} {fault}; check its quotes")

    def whole_rows(self) -> tuple[Block | None, bytes]:
        """The rows whose quotes have ended, and the text that is left."""
        if len(self._quotes) % 2 == 0:
            return self, b""
        ends = np.flatnonzero(self._mark_line_ends())
        ends = ends[self._is_unquoted(ends)]
        if not len(ends):
            return None, self.text
        return Block(self.text[: ends[-1] + 1], self.delimiter), self.text[ends[-1] + 1 :]

    def _find_strays(self) -> NDArray[Any]:
        """The quotes that close before their cells end."""
        closing = self._quotes[1::2]
        return closing[~self._is_edge(closing + 1)]

    def check_quotes(self) -> None:
        """Refuse quotes that pyarrow would drop, or take the rest of the file into."""
        if len(strays := self._find_strays()):
            raise self._blame(strays[0], "has text after the end of a quoted cell")
        if len(self._quotes) % 2:
            if len(self.text) > MAX_ROW_BYTES:
                raise self._blame(0, f"starts a row of over {MAX_ROW_BYTES >> 20} MiB")
            opening = self._quotes[::2]
            start = opening[self._bytes[opening - 1] != _QUOTE][-1]
            raise self._blame(start, "has a quoted cell that never ends")

    def grid(self, width: int | None = None) -> Grid:
        """The rows that are not blank. In a table of a known width, `"",""` is a row."""
        line_ends = np.flatnonzero(self._mark_line_ends())
        last_lines = np.flatnonzero(self._is_unquoted(line_ends))
        row_ends = line_ends[last_lines]
        gaps = np.flatnonzero(self._bytes == self._edges[-1])
        gaps = gaps[self._is_unquoted(gaps)]
        column = self._bytes.copy()  # each cell on a line of its own
        column[gaps] = column[row_ends] = _LF
        [cells] = _parse(column.tobytes(), self.delimiter, 1, keep_empty=True)
        stops = gaps.searchsorted(row_ends) + np.arange(1, len(row_ends) + 1)
        starts = np.append(0, stops)[:-1]
        filled = np.append(0, np.flatnonzero(~is_blank(cells)) + 1)
        used = (filled[filled.searchsorted(stops, "right") - 1] - starts).clip(0)
        kept = used > 0
        if width:
            has_quotes = np.diff(self._quotes.searchsorted(row_ends), prepend=0) > 0
            kept |= has_quotes & (stops - starts >= width)
        first_lines = np.append(0, last_lines + 1)[:-1]
        is_garbled = np.isin(np.arange(len(row_ends)), row_ends.searchsorted(self._find_strays()))
        return Grid(
            cells, starts, stops - starts, used, first_lines + 1, last_lines + 1, is_garbled
        ).pick(kept)

    def columns(self, names: Sequence[str]) -> list[pa.Array]:
        """The cells under each name, without blank rows. Unnamed ones at the end may be missing."""
        self.check_quotes()
        try:
            columns = _parse(self.text, self.delimiter, len(names))
            if not _has_blank_rows(columns):
                return columns
        except pa.ArrowInvalid:  # for a row of another width
            pass
        grid = self.grid(len(names))
        if (misfits := grid.misfits(names)).any():
            at = misfits.argmax()
            raise Damage(
                f"line {self.lines_above() + grid.last_lines[at]} has "
                f"{plural(grid.widths[at], 'cell')}, and the header has {len(names)}"
            )
        width = grid.widths.max() if len(grid.widths) else len(names)
        return [grid.column(at) for at in range(min(width, len(names)))]


class RowLines(Sequence[int]):
    """The line on which each row of a block ends, worked out when it is asked for."""

    def __init__(self, block: Block, count: int, width: int) -> None:
        self._block, self._count, self._width = block, count, width

    @functools.cached_property
    def _lines(self) -> list[int]:
        grid = self._block.grid(self._width)
        return [*(grid.last_lines + self._block.lines_above()).tolist()]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: Any) -> Any:
        return self._lines[row]


def blocks_of(
    path: FilePath, size: int, delimiter: str, top: Sequence[bytes], spaced: bool
) -> Iterator[Block]:
    """The rows under the `top` lines of a file, in at least one block."""
    above = len(top)

    def cut() -> Iterator[Block]:
        pieces = utf8_blocks(path, size, first=sum(map(len, top)))
        return _cut(_without_lines(pieces, above), size, delimiter, spaced)

    # Only errors need lines. A second reading counts them, and goes no further than it must.
    starts, counted = [above], cut()

    def lines_above(at: int) -> int:
        while len(starts) <= at:
            starts.append(starts[-1] + next(counted).count_lines())
        return starts[at]

    for at, block in enumerate(cut()):
        block.lines_above = functools.partial(lines_above, at)
        yield block


def _cut(pieces: Iterable[bytes], size: int, delimiter: str, spaced: bool) -> Iterator[Block]:
    waiting: list[bytes] = []
    enough, is_first = size // 2, True
    for piece in pieces:
        waiting.append(piece)
        if sum(map(len, waiting)) < enough:
            continue
        block, rest = Block(b"".join(waiting), delimiter, spaced=spaced).whole_rows()
        # Doubling keeps the time linear for a cell of any length.
        waiting, enough = [rest] * bool(rest), max(size // 2, min(2 * len(rest), MAX_ROW_BYTES))
        if block:
            yield block
            is_first = False
        if len(rest) > MAX_ROW_BYTES:
            break
    if waiting or is_first:
        yield Block(b"".join(waiting), delimiter, spaced=spaced)


def _without_lines(pieces: Iterable[bytes], count: int) -> Iterator[bytes]:
    for piece in pieces:
        ends = list(itertools.islice(re.finditer(rb"\r\n?|\n|(?<![\r\n])\Z", piece), count))
        count -= len(ends)
        if not count and (rest := piece[ends[-1].end() :] if ends else piece):
            yield rest


def _bare(cell: re.Match[bytes]) -> bytes:
    return cell[0].lstrip(b" ")


def _parse(text: bytes, delimiter: str, width: int, *, keep_empty: bool = False) -> list[pa.Array]:
    # pyarrow would take U+FEFF in the first cell for a byte-order mark.
    is_marked = text.startswith("\ufeff".encode())
    names = [str(at) for at in range(width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(b"\n" + text if is_marked else text),
        pyarrow.csv.ReadOptions(
            column_names=names, skip_rows=is_marked, block_size=len(text) + 2, use_threads=False
        ),
        pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=not keep_empty),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False
        ),
    )
    return [single(column) for column in table.columns]


def _has_blank_rows(columns: list[pa.Array]) -> bool:
    blank = np.ones(len(columns[0]), np.bool_)
    for column in columns:
        blank &= is_blank(column)
        if not blank.any():
            return False
    return True
