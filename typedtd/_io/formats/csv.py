"""CSV and TSV, as spreadsheets and people save them."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from ..._base.errors import FileFormatError, brief, gather, mismatch, plural
from ..._base.keys import Path
from ..._record import Record
from ..._typed.loose import Spelled
from ..._values import json
from ..damage import Damage, blaming
from ..format import ReadOptions
from ..paths import FilePath
from ..spellings import Spellings
from ..table import CHUNK_BYTES, CHUNK_ROWS, Table, columns_of, loose_cells
from .cells import CellReader, guarded, is_number, unguarded
from .text import TextFormat, text_lines

_SAMPLE = 50
_DELIMITERS = ",;\t|"


class Csv(TextFormat):
    """Text with a header. Its delimiter, and what its cells mean, are found on reading."""

    delimiter = ","

    def read_tables(
        self, path: FilePath, spellings: Spellings, options: ReadOptions
    ) -> Iterator[Table]:
        """The rows under the header."""
        return _read(path, spellings)

    def write_rows(self, file: BinaryIO, records: Iterable[Record]) -> None:
        """A list or a dict goes in one cell, as JSON."""
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text, delimiter=self.delimiter)
        for at, record in enumerate(records):
            columns = _loose_columns(record)
            if at == 0:
                writer.writerow(map(guarded, columns))
            for row in zip(*[map(_cell, column) for column in columns.values()], strict=True):
                if len(row) > 1 and not any(row):
                    hint = "It would read as a blank line. Use another format"
                    raise mismatch("a value in each row", "a row that is all None", hint)
                writer.writerow(row)
        text.flush()
        text.detach()


class Tsv(Csv):
    """The same, written with tabs."""

    delimiter = "\t"


def _read(path: FilePath, spellings: Spellings) -> Iterator[Table]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))
    with contextlib.closing(text_lines(path)) as file:
        header = _find_header(list(itertools.islice(file, _SAMPLE)), spellings)
    if header is None:
        raise FileFormatError(f"{path}: it is empty, without even a header")
    if header.is_numeric and not header.known(spellings):
        raise FileFormatError(
            f"{path}: line {header.start + 1} has numbers, not the names of columns. Add a header"
        )

    def all_columns() -> Iterator[list[str]]:
        with contextlib.suppress(FileFormatError):  # which reading will come to
            for table in _undecoded(path, header):
                yield from table.columns.values()

    cells = CellReader(header.delimiter, all_columns)
    for table in _undecoded(path, header):
        for column in table.columns.values():
            cells.learn(column)
        table.decode = cells.decode
        yield table


class _TopRow(NamedTuple):
    """A row near the top of a file, as one delimiter splits it."""

    delimiter: str
    start: int
    """The number of lines above it."""
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def is_numeric(self) -> bool:
        """Whether it is all numbers, other than those that pandas gives to unnamed columns."""
        filled = self.filled
        counting = len(filled) > 1 and filled == [str(at) for at in range(len(filled))]
        return all(map(is_number, filled)) and not counting

    def known(self, spellings: Spellings) -> int:
        """How many of its cells name a field."""
        names = [[unguarded(cell)] for cell in self.filled]
        return sum(bool(spellings.find(name) or spellings.element(name)) for name in names)


def _find_header(sample: list[str], spellings: Spellings) -> _TopRow | None:
    """The row that names the most fields, or else looks most like a header."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', sample[0]) if sample else None
    delimiters = declared[1] if declared else _DELIMITERS
    readings = [_split(sample, delimiter, skip=bool(declared)) for delimiter in delimiters]
    divisible = {row.start for rows in readings for row in rows if len(row.cells) > 1}
    candidates = []
    for rows in filter(None, readings):
        alike, width = max((n, width) for width, n in Counter(len(r.cells) for r in rows).items())
        likely = _likely_header(rows, width)
        for row in rows:
            # With the wrong delimiter any line is one cell, and `,a` would pass for the name `a`.
            if len(row.cells) > 1 or row.start not in divisible:
                rank = (row.known(spellings), row is likely, width > 1, alike, width, -row.start)
                candidates.append((rank, row))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _split(sample: list[str], delimiter: str, *, skip: bool) -> list[_TopRow]:
    """The rows that are not blank; with `skip`, after the first line."""
    reader, rows, start = csv.reader(sample, delimiter=delimiter), [], 0
    try:
        for cells in reader:
            rows.append(_TopRow(delimiter, start, cells))
            start = reader.line_num
    except csv.Error:
        return []
    return [row for row in rows[skip:] if row.filled]


def _likely_header(rows: list[_TopRow], width: int) -> _TopRow | None:
    """The first row that is as wide as most and well filled, unless it looks like data."""
    only_titles = True
    for row in rows:
        unnamed_index = not row.cells[0].strip()
        well_filled = 2 * (len(row.filled) + unnamed_index) > width
        if well_filled and len(row.cells) == width:
            if row is rows[0] or not any(map(is_number, row.filled)):
                return row
            return row if only_titles and not row.is_numeric else None
        only_titles &= not well_filled
    return None


def _undecoded(path: FilePath, header: _TopRow) -> Iterator[Table]:
    """Tables of the cells' text."""
    delimiter, skipped, names = header
    spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])  # `a, b, c`
    with contextlib.closing(text_lines(path)) as file, blaming(path):
        lines = itertools.islice(file, skipped, None)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
        try:
            yield from _tables(reader, skipped)
        except csv.Error as error:
            line = skipped + reader.line_num
            raise FileFormatError(f"{path}: line {line}: {error}; check its quotes") from None


def _tables(reader: Any, skipped: int) -> Iterator[Table]:
    header = [unguarded(name).strip() for name in next(reader)]
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise Damage(f"line {skipped + 1} has the column {brief(name)} {count} times")
    width, rows, lines, size, first = len(header), [], [], 0, True
    named = max(at for at, name in enumerate(header) if name or not at) + 1
    for row in reader:
        text = "".join(row)
        quoted_blank = width == 1 and row == [""]  # a blank line has no cell at all
        if quoted_blank or text.strip():
            if len(row) != width and (len(row) < named or "".join(row[width:]).strip()):
                raise Damage(
                    f"line {skipped + reader.line_num} has {plural(len(row), 'cell')}, "
                    f"and the header has {width}"
                )
            rows.append(row if len(row) == width else (row + [""] * width)[:width])
            lines.append(skipped + reader.line_num)
            size += len(text)
        if len(rows) == CHUNK_ROWS or size > CHUNK_BYTES:
            yield _table(header, rows, lines)
            rows, lines, size, first = [], [], 0, False
    if rows or first:
        yield _table(header, rows, lines)


def _table(header: list[str], rows: list[list[str]], lines: list[int]) -> Table:
    columns: dict[Path, list[Any]] = {}
    for at, name in enumerate(header):
        column = [row[at] for row in rows]
        if name or "".join(column).strip():
            columns[(name or f"column {at + 1}",)] = column
    return Table(columns, len(rows), lines, is_text=True)


def _loose_columns(record: Record) -> dict[str, list[Any]]:
    return gather(columns_of(record).items(), lambda _, node: loose_cells(node, record._batch[0]))


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value if isinstance(value, Spelled) else guarded(value)
    return "" if value is None else json.dumps(value)
