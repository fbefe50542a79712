"""CSV and TSV, as spreadsheets and people save them."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from .._errors import FileFormatError, brief, plural
from .._formats import FilePath
from .._formats.text import open_text
from .._keys import Path
from .._typed.loose import Spelled
from .cells import Cells, guarded, unguarded
from .tables import CHUNK_BYTES, CHUNK_ROWS, Layout, Table

_SAMPLE = 50
_DELIMITERS = ",;\t|"


def read(path: FilePath, layout: Layout) -> Iterator[Table]:
    """The rows under the header."""
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))
    with open_text(path) as file:
        sample = list(itertools.islice(file, _SAMPLE))
        delimiter, skipped = _find_header(sample, layout)
        header = "".join(sample[skipped : skipped + 1])
        spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0  # `a, b, c`
        lines = itertools.chain(sample[skipped:], file)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
        try:
            yield from _tables(reader, skipped, Cells(delimiter))
        except csv.Error as error:
            raise FileFormatError(
                f"{path}: line {skipped + reader.line_num}: {error}; check its quotes"
            ) from None
        except _Malformed as error:
            raise FileFormatError(f"{path}: {error}") from None


class _Malformed(Exception):  # noqa: N818
    """Becomes a FileFormatError once the file's name is known."""


def _find_header(sample: list[str], layout: Layout) -> tuple[str, int]:
    """The delimiter, and the number of lines above the header, such as a title."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', sample[0]) if sample else None
    candidates = []
    for delimiter in declared[1] if declared else _DELIMITERS:
        reader, rows, start = csv.reader(sample, delimiter=delimiter), [], 0
        try:
            for cells in reader:
                names = [unguarded(cell).strip() for cell in cells]
                if any(names) and not (declared and start == 0):
                    rows.append((start, len(cells), [name for name in names if name]))
                start = reader.line_num
        except csv.Error:
            continue
        width, alike = max(
            Counter(width for _, width, _ in rows).items(), key=lambda i: i[::-1], default=(1, 0)
        )
        for start, size, names in rows:
            known = sum(bool(layout.find([name]) or layout.element([name])) for name in names)
            # With no field's name to go by: the first row that is as wide as most, and well filled.
            plausible = size == width and 2 * len(names) > width
            candidates.append(
                ((known, plausible, width > 1, alike, width, -start), delimiter, start)
            )
    _, delimiter, start = max(candidates, key=lambda item: item[0], default=((), ",", len(sample)))
    return delimiter, start


def _tables(reader: Any, skipped: int, cells: Cells) -> Iterator[Table]:
    header = [unguarded(name).strip() for name in next(reader, [])]
    if not header:
        raise _Malformed("it is empty, without even a header")
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise _Malformed(f"line {skipped + 1} has the column {brief(name)} {count} times")
    width, rows, lines, size, first = len(header), [], [], 0, True
    named = max(at for at, name in enumerate(header) if name) + 1
    for row in reader:
        text = "".join(row)
        if text and not text.isspace():
            if len(row) != width and (len(row) < named or "".join(row[width:]).strip()):
                raise _Malformed(
                    f"line {skipped + reader.line_num} has {plural(len(row), 'cell')}, "
                    f"and the header has {width}"
                )
            rows.append(row if len(row) == width else (row + [""] * width)[:width])
            lines.append(skipped + reader.line_num)
            size += len(text)
        if len(rows) == CHUNK_ROWS or size > CHUNK_BYTES:
            yield _table(header, rows, lines, cells)
            rows, lines, size, first = [], [], 0, False
    if rows or first:
        yield _table(header, rows, lines, cells)


def _table(header: list[str], rows: list[list[str]], lines: list[int], cells: Cells) -> Table:
    columns: dict[Path, list[Any]] = {}
    for at, name in enumerate(header):
        column = [row[at] for row in rows]
        if name or "".join(column).strip():
            columns[(name or f"column {at + 1}",)] = column
            cells.learn(column)
    return Table(columns, len(rows), lines, cells.decode)


def write(file: BinaryIO, tables: Iterable[dict[str, list[Any]]], delimiter: str) -> None:
    """Columns of JSON data. A list or a dict goes in one cell, as JSON."""
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(text, delimiter=delimiter)
    for at, columns in enumerate(tables):
        if at == 0:
            writer.writerow(map(guarded, columns))
        writer.writerows(zip(*[map(_cell, column) for column in columns.values()], strict=True))
    text.detach()


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value if isinstance(value, Spelled) else guarded(value)
    return "" if value is None else json.dumps(value)
