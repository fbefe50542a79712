"""Which row is the header, and what the delimiter is.

The plain reading takes the first row and the delimiter of the suffix, and wins whenever it fits.
Another is taken only if that fails or the header itself shows it, and just one fits.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...._base.errors import brief
from ...._schema import MetaSpec, RowsSpec
from ...damage import Damage
from ...paths import FilePath
from ...spellings import Spellings, Target
from ..text import utf8_blocks
from .authorship import Authorship
from .blocks import Block, Grid
from .cells import NUMBER
from .kernels import edited, is_blank, matches
from .marks import DELIMITERS, WORDS, seems_marked, unmarked, without_inner_marks

_SAMPLE = 50
"""How many lines at the top of a file are looked at, besides blank ones."""
_KINDS = (rf"{NUMBER}|{WORDS}", r"\[.*\]|\{.*\}", r"\d{4}-\d\d-\d\d([T ]\d.*)?")
_YEAR = r"\s*(19|20)\d\d\s*"


class Header(NamedTuple):
    """How to read a file."""

    names: list[str]
    """Empty for a column that has none."""
    delimiter: str
    top: list[bytes]
    """The file's lines, down to the one on which it ends."""
    is_spaced: bool
    """Whether a space follows each delimiter, as in `a, b, c`."""
    authorship: Authorship


def label(name: str, at: int) -> str:
    """What a column is called."""
    return name or f"column {at + 1}"


def find_header(path: FilePath, delimiter: str, spellings: Spellings) -> Header:
    """The header of a file whose suffix stands for a delimiter."""
    lines = _top_lines(path)
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0].decode()) if lines else None
    if declared and not re.fullmatch(r"[\t !#-~]", declared[1]):
        raise Damage(f"line 1 names the delimiter {declared[1]!r}. Save it with commas or tabs")
    delimiters = declared[1] if declared else delimiter + DELIMITERS.replace(delimiter, "")
    text = b"".join([b"\n", *lines[1:]] if declared else lines)
    block = Block(text, delimiters[0], spaced=True)
    if not len((grid := block.grid()).starts):
        block.check_quotes()
        raise Damage("it is empty, without even a header")
    tops = [_Reading(lines, delimiters[0], grid, 0)]
    if spellings.schema is not None and _names_all(tops[0], spellings):
        return tops[0].header()
    grids = {each: Block(text, each, spaced=True).grid() for each in delimiters[1:]}
    tops += [_Reading(lines, each, grid, 0) for each, grid in grids.items() if len(grid.starts)]
    reading = _by_names(tops, spellings)
    if reading is None:
        reading = _by_shape(tops)
        if reading.is_data:
            found = "numbers" if matches(reading.cells, NUMBER).any() else "values"
            raise Damage(f"line {reading.line} has {found}, not the names of columns. Add a header")
    if tops[0].delimiter == "," != reading.delimiter and reading.width == 1:
        _check_one_column(reading)
    return reading.header()


def _top_lines(path: FilePath) -> list[bytes]:
    lines: list[bytes] = []
    filled = 0
    with contextlib.closing(utf8_blocks(path, 1 << 16)) as blocks:
        for line in (line for block in blocks for line in block.splitlines(keepends=True)):
            lines.append(line)
            filled += bool(line.strip(b" \r\n" + DELIMITERS.encode()))
            if filled == _SAMPLE:
                break
    return lines


class _Reading:
    """The top of a file, with one delimiter and one row as the header."""

    def __init__(self, lines: list[bytes], delimiter: str, grid: Grid, at: int) -> None:
        self._lines, self.delimiter, self._grid, self.at = lines, delimiter, grid, at
        self.cells, self.width = grid.row(at), int(grid.widths[at])
        self.line = int(grid.first_lines[at])
        self.below = grid.pick(slice(at + 1, None))

    def later(self) -> list[_Reading]:
        """Those that take a later row for the header."""
        rows = range(self.at + 1, len(self._grid.starts))
        return [_Reading(self._lines, self.delimiter, self._grid, at) for at in rows]

    def earlier(self) -> list[_Reading]:
        """Those that take an earlier row for the header."""
        return [_Reading(self._lines, self.delimiter, self._grid, at) for at in range(self.at)]

    @functools.cached_property
    def names(self) -> list[str]:
        return [name.strip() for name in self.cells.to_pylist()]

    @functools.cached_property
    def fit(self) -> float:
        """The share of the rows below that are as wide as the header."""
        misfits = self.below.misfits(self.names)
        if self._grid.is_garbled[self.at]:
            return 0
        return 1 - float(misfits.mean()) if len(misfits) else 1

    @property
    def filled(self) -> int:
        """How many cells are not blank."""
        return sum(map(bool, self.names))

    @property
    def is_set_apart(self) -> bool:
        """Whether more blank lines are above the row than under it."""
        gaps = self._grid.first_lines[1:] - self._grid.last_lines[:-1]
        return 0 < self.at < len(gaps) and bool(gaps[self.at - 1] > gaps[self.at])

    def is_remark_on(self, table: _Reading) -> bool:
        """Whether the row is a comment, or a sentence that its commas have split."""
        return self.names[0].startswith("#") or (self.is_spaced and not table.is_spaced)

    def is_title(self, width: int) -> bool:
        """Whether the row fills no more than half of a table. An index needs no name."""
        return 2 * (self.filled + (not self.names[0])) <= width

    @functools.cached_property
    def _kinds(self) -> tuple[np.ndarray, np.ndarray]:
        """Which of `_KINDS` each name is, and which most cells under it are; 0 for none."""
        text = pc.utf8_trim_whitespace(self._grid.cells)
        kinds = np.select([matches(text, kind) for kind in _KINDS], range(1, len(_KINDS) + 1))
        kinds[is_blank(text)] = -1
        starts = self.below.starts[self.below.widths >= self.width]
        table = kinds[starts[:, None] + np.arange(self.width)]
        counts = [(table == kind).sum(0) for kind in range(len(_KINDS) + 1)]
        return kinds[self._grid.starts[self.at] :][: self.width], np.argmax(counts, 0)

    @property
    def has_values(self) -> bool:
        """Whether some cell is a number or the like."""
        return bool((self._kinds[0] > 0).any())

    @property
    def heads_values(self) -> bool:
        """Whether a word stands over a column of numbers or the like, as no row of data would."""
        name, column = self._kinds
        return bool(((name == 0) & (column > 0)).any())

    @property
    def is_data(self) -> bool:
        """Whether the row is like those below. Years, and pandas' 0, 1, 2, may be names."""
        filled = pa.array(filter(None, self.names), pa.string())
        numbers = filled.filter(matches(filled, NUMBER))
        is_counting = numbers.to_pylist() == [str(at) for at in range(len(numbers))]
        if len(numbers) == len(filled):
            return not (is_counting and len(numbers) > 1)
        name, column = self._kinds
        alike = (name > 0) & (name == column)
        if self.heads_values or not alike.any() or (is_counting and len(numbers) > 2):
            return False
        under = self.below.column(int(alike.argmax()))
        are_years = matches(self.cells.filter(alike), _YEAR).all()
        return not are_years or bool(matches(under, _YEAR).any())

    @property
    def _text(self) -> bytes:
        return b"".join(self._lines[self.line - 1 : self._grid.last_lines[self.at]])

    @functools.cached_property
    def _spaced_cells(self) -> pa.Array:
        """The cells with the spaces before them."""
        return Block(self._text, self.delimiter).grid().cells if b" " in self._text else self.cells

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter."""
        rest = self._spaced_cells[1:]
        return len(rest) > 0 and bool(matches(rest, "(?s) .*").all())

    def header(self) -> Header:
        """The header that this reading has."""
        text, spaced = self._text, self.is_spaced
        Block(text, self.delimiter, self.line - 1, spaced).check_quotes()
        cells = self.cells if spaced else self._spaced_cells
        authorship = Authorship(text, self.delimiter)
        is_present = authorship.is_signed(text) or (authorship.is_likely and b'"' in text)
        marked = seems_marked(cells, names=True, early=not is_present)
        marked &= is_present or authorship.is_likely
        cells = unmarked(edited(cells, ~marked, pc.utf8_trim_whitespace), marked)
        names = (without_inner_marks(cells, self.delimiter) if is_present else cells).to_pylist()
        for name, count in Counter(map(label, names, itertools.count())).items():
            if count > 1:
                raise Damage(f"line {self.line} has the column {brief(name)} {count} times")
        top = self._lines[: self._grid.last_lines[self.at]]
        return Header(names, self.delimiter, top, spaced, authorship)


def _by_names(tops: list[_Reading], spellings: Spellings) -> _Reading | None:
    """The reading whose header names the most fields; None if none names any."""
    if spellings.schema is None:
        return None
    readings = [reading for top in tops for reading in (top, *top.later())]
    # With the wrong delimiter any line is one cell, and `,a` would pass for the name `a`.
    divided = {reading.line for reading in readings if reading.width > 1}
    readings = [each for each in readings if each.width > 1 or each.line not in divided]
    known = [
        sum(bool(field_of(name, spellings)) for name in each.names if name) for each in readings
    ]
    if not (most := max(known)):
        return None
    best = [each for each, count in zip(readings, known, strict=True) if count == most]
    header = min(best, key=lambda each: (each.line, -each.fit))
    if row := _row_above(header, tops[0]):
        raise Damage(
            f"line {header.line} has the names of fields, but line {row.line} above it looks like "
            f"a part of the table: {brief(row.names)}. Correct the header if that is it, or else "
            f"remove what is above line {header.line}"
        )
    return header


def _row_above(header: _Reading, plain: _Reading) -> _Reading | None:
    """The first row above a header that cannot be passed over as a title."""
    rows = [row for row in header.earlier() if not row.is_remark_on(header)]
    if header.width == 1:  # where only words over a column of numbers cannot be its rows
        return next((row for row in rows if row.has_values or not header.heads_values), None)
    is_table = header.fit == 1 and len(header.below.starts) > 0
    if rows and not is_table and plain.fit == 1 and plain.filled > 1:
        return plain
    fewest = min(row.filled for row in (header, *header.later()))
    full = (row for row in rows if row.width >= header.filled and row.filled >= fewest)
    return next((row for row in full if not row.is_title(header.filled)), None)


def _check_one_column(reading: _Reading) -> None:
    """Refuse decimal commas that may as well follow the numbers of rows, or precede labels."""
    cells = reading.below.column(0)
    if not matches(cells, r"-?\d+,(0|[1-9]\d*)").all():
        return
    pairs = [cell.split(",") for cell in cells.to_pylist()]
    counts = [[str(at + start) for at in range(max(len(pairs), 3))] for start in (0, 1)]
    if [left for left, _ in pairs] in counts or {right for _, right in pairs} == {"0", "1"}:
        raise Damage(
            f"line {reading.below.last_lines[0]} has {brief(cells[0].as_py())}, which may be one "
            "number or two cells, and the header has one name. Add the name that it lacks, or "
            "for decimal commas a first line sep=;"
        )


def field_of(name: str, spellings: Spellings) -> Target | None:
    """The field that a column is, or is an element of."""
    return spellings.find([name]) or (spellings.element([name]) or [None])[0]


def _names_all(plain: _Reading, spellings: Spellings) -> bool:
    """Whether the plain reading has the required fields and no others, in rows that fit."""
    targets = [field_of(name, spellings) for name in plain.names]
    found = [target for target in targets if target]
    fields = spellings.schema.fields if spellings.schema else {}
    required = {key for key, field in fields.items() if field.required}
    if plain.fit < 1 or len(found) < len(targets) or required - {each.path[0] for each in found}:
        return False
    # A title that names a field fits too, but then its column is text.
    spec, name = found[0].field.spec, str(plain.cells[0])
    is_text = isinstance(spec, (MetaSpec, RowsSpec)) and spec.type.accepts(name)
    return plain.width > 1 or (is_text and name.strip(DELIMITERS) == name)


def _by_shape(tops: list[_Reading]) -> _Reading:
    """The reading that the rows' widths leave. Where none fits, one whose errors tell why."""
    plain, *others = tops
    shown = [each for each in others if each.width > 1 and each.line == plain.line]
    if plain.width > 1 and plain.fit > 0.5 and not plain.is_title(plain.width):
        rivals = [each for each in shown if each.fit == 1]
        if plain.fit == 1 and not _has_only_decimal_commas(plain):
            return plain
        wider = [each for each in rivals if each.width > plain.width]
        return _only(wider or [plain] * (plain.fit == 1) + rivals or [plain])
    # A name may have a semicolon, which shows nothing unless some row has one too.
    shown = [each for each in shown if each.fit == 1 or (each.below.widths > 1).any()]
    starts = [plain, *shown] if plain.fit == 1 else tops
    tables = [table for top in starts if (table := _table_under(top))]
    if tables:
        first = min((table.line, -table.fit) for table in tables)
        return _only([table for table in tables if (table.line, -table.fit) == first])
    if plain.width == 1 and not shown and plain.fit < 1:  # one column, with decimal commas
        value = rf"\s*(|{NUMBER}|{WORDS})\s*"
        shown = [each for each in others if matches(each.below.column(0), value).all()]
    return shown[0] if shown and plain.width == 1 else plain


def _has_only_decimal_commas(reading: _Reading) -> bool:
    """Whether each delimiter under the header is a comma between digits."""
    if reading.delimiter != "," or not len(reading.below.starts):
        return False
    cells, commas = (
        reading.below.cells,
        reading.below.starts[:, None] + np.arange(reading.width - 1),
    )
    joined = matches(cells, r"(?s).*\d")[:-1] & matches(cells, r"(?s)\d.*")[1:]
    return bool((reading.below.widths == reading.width).all() and joined[commas].all())


def _table_under(top: _Reading) -> _Reading | None:
    """The table of several columns that starts at a row, or under titles from there on."""
    above: list[_Reading] = []
    for reading in (top, *top.later()):
        if reading.width > 1 and reading.fit > 0.5 and not reading.is_title(reading.width):
            is_sure = not above or reading.heads_values
            return reading if is_sure or _are_titles(above, reading) else None
        above.append(reading)
    return None


def _are_titles(rows: list[_Reading], table: _Reading) -> bool:
    """Whether rows are titles, over a table whose header nothing tells from its text."""
    top = rows[0]
    # One column of sentences with commas looks the same as a title over two columns.
    is_prose = top.width == 1 and table.line == top.line + 1 and table.is_spaced
    if is_prose or table.is_data or not len(table.below.starts):
        return False
    if not all(row.is_title(table.width) for row in rows):
        return False
    if table.is_set_apart:
        return True
    if top.fit == 1 and top.filled == 1 and top.width > 2:
        raise Damage(
            f"line {top.line} may be a title, or a header that names only one column. "
            "Load the file with a class, remove the title, or name the other columns"
        )
    return top.fit < 1 and all(row.filled == 1 or row.is_remark_on(table) for row in rows)


def _only(readings: list[_Reading]) -> _Reading:
    first, *others = readings
    if others:
        raise Damage(
            f"line {first.line} and the rows under it may be split at {first.delimiter!r} or at "
            f"{others[0].delimiter!r}. Load it with a class, or add a first line such as "
            f"sep={others[0].delimiter}"
        )
    return first
