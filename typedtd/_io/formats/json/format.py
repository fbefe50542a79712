"""The two formats, and the way from a block of rows to a table."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from ...._base.errors import FileFormatError, brief, plural
from ...._base.keys import MAX_DEPTH, Path
from ...._record import Record
from ...._schema import RecordSpec
from ...._values import json
from ...chunks import CONVERTING, Chunk, whole_chunk
from ...columns.reading import row_chunks
from ...format import Format, ReadOptions, WriteOptions
from ...paths import FilePath
from ...spellings import Spellings
from ...table import CHUNK_BYTES, CHUNK_ROWS, LOAD_BYTES, Hint, Table, from_rows, slices_of
from ..text import TextFormat, utf8_blocks, writing
from .blocks import SPACE, RowBlock, line_blocks, list_blocks
from .frames import frame_rows
from .syntax import parsed
from .typed import ArrowParser
from .values import MARK, untagged
from .writing import rows_text

_MOST_GAPS = 1_000_000
_GAPS_FOR_A_VALUE = 100


class JsonLines(TextFormat):
    """One object a line."""

    def read_tables(
        self, path: FilePath, spellings: Spellings, options: ReadOptions
    ) -> Iterator[Table]:
        """Blank lines are skipped."""
        reader = _RowReader(path, spellings)
        texts = utf8_blocks(path, CHUNK_BYTES // 4)  # which stay in the CPU's cache
        if not (first := next(texts, b"")):
            raise FileFormatError(f"{path}: it is empty")
        blocks = line_blocks(itertools.chain([first], texts))
        yield from _merged(map(reader.parse, blocks), LOAD_BYTES if options.whole else CHUNK_BYTES)

    def write_rows(self, file: BinaryIO, records: Iterable[Record]) -> None:
        """No rows are one blank line, as a file of no bytes is more often one that failed."""
        if not sum(file.write(rows_text(record, "", "\n")) for record in records):
            file.write(b"\n")


class Json(Format):
    """A list of rows, an object of columns, or a frame as pandas writes it."""

    is_flat = True

    def read(self, path: FilePath, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
        """The whole text is held at once, unless it is JSON lines by another name."""
        texts = utf8_blocks(path)
        start = b"".join(itertools.islice(texts, 2))
        if starts_with_row(start.strip(SPACE)):
            texts.close()
            yield from JsonLines(self.name).read(path, cls, options)
            return
        text, spellings = b"".join([start, *texts]), Spellings(cls._schema, options.keys)
        del start
        if blocks := list_blocks(text, CHUNK_BYTES):
            reader = _RowReader(path, spellings, has_lines=False)
            yield from row_chunks(map(reader.parse, blocks), spellings)
            return
        if not text.strip(SPACE):
            raise FileFormatError(f"{path}: it is empty")
        document = parsed(text, path)
        rows = frame_rows(document, spellings, path) if isinstance(document, dict) else document
        if rows is None and isinstance(document, dict):
            yield whole_chunk(document, spellings, CONVERTING)
        else:
            yield from row_chunks(tables_of(rows, path, spellings), spellings)

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """A list, with one row a line."""
        with writing(path) as file:
            file.write(b"[")
            is_first = True
            for record in slices_of(records):
                if text := rows_text(record, ",\n", ""):
                    file.write(text[is_first:])
                    is_first = False
            file.write(b"]\n" if is_first else b"\n]\n")


def starts_with_row(text: bytes) -> bool:
    """Whether the first line is a whole object, and has a line end."""
    if text.startswith(b"{") and (end := text.find(b"\n")) > 0:
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(text[:end])
            return True
    return False


def tables_of(rows: Any, path: FilePath, spellings: Spellings) -> Iterator[Table]:
    """A list of dicts that is already in memory."""
    if not isinstance(rows, list):
        raise FileFormatError(
            f"{path}: it holds {brief(rows)}, not a list of rows or a dict of fields"
        )
    for at, row in enumerate(rows):
        if not isinstance(row, dict) or not all(isinstance(key, str) for key in row):
            hint = ". Its columns have no names, as with pandas' orient='values'. Write objects"
            hint *= isinstance(row, list)
            raise FileFormatError(f"{path}: row {at} is {brief(row)}, not an object{hint}")
    reader = _RowReader(path, spellings)
    return (reader.tabulate(rows[at : at + CHUNK_ROWS]) for at in range(0, len(rows), CHUNK_ROWS))


def _merged(tables: Iterable[Table], most: int) -> Iterator[Table]:
    """Tables of the same Arrow types in runs of about `most` bytes: records join more slowly."""

    def form(table: Table) -> object:
        if any(isinstance(cells, list) for cells in table.columns.values()):
            return object()
        return [(name, cells.type) for name, cells in table.columns.items()]

    for _, alike in itertools.groupby(tables, form):
        for first in alike:
            run, size = [first], 0
            while size < most and (table := next(alike, None)):
                run.append(table)
                size += sum(cells.nbytes for cells in table.columns.values())
            yield first if len(run) == 1 else _end_to_end(run)


def _end_to_end(tables: list[Table]) -> Table:
    columns = {
        name: pa.concat_arrays([table.columns.pop(name) for table in tables])
        for name in list(tables[0].columns)
    }
    lines = np.concatenate([np.asarray(table.lines) for table in tables])
    return Table(columns, len(lines), lines.data)


class _RowReader:
    """Makes the tables of one file: through Arrow, or else in Python, which also explains."""

    def __init__(self, path: FilePath, spellings: Spellings, has_lines: bool = True) -> None:
        self._path, self._spellings, self._has_lines = path, spellings, has_lines
        self._arrow = ArrowParser(spellings)
        self._names: set[Path] = set()
        self._values = 0
        self._count = 0

    def parse(self, block: RowBlock) -> Table:
        """The table of a block."""
        lines = block.lines.data if self._has_lines else ()  # makes an int only when asked
        if (columns := self._arrow.columns(block)) is not None:
            self._count += len(block.lines)
            self._values += len(block.lines) * len(columns)
            return Table(columns, len(block.lines), lines)
        around = block.text if self._has_lines else None
        numbered = zip(block.rows(), block.lines.tolist(), strict=True)
        return self.tabulate([self._parse_row(*row, around) for row in numbered], lines)

    def _parse_row(self, text: bytes, line: int, around: bytes | None) -> Any:
        if type(row := parsed(text, self._path, line, around)) is not dict:
            hint = ". A list of rows belongs in a .json file" * isinstance(row, list)
            raise FileFormatError(f"{self._path}: line {line} is {brief(row)}, not an object{hint}")
        try:
            return untagged(row, self._spellings) if MARK in text else row
        except ValueError as error:
            raise FileFormatError(f"{self._path}: on line {line}, {error}") from None

    def tabulate(self, rows: list[dict[str, Any]], lines: Any = ()) -> Table:
        """The table of some dicts, unless nearly all of it would be gaps."""
        self._count += len(rows)
        uneven: dict[Path, Hint] = {name: {} for name in self._tally_keys(rows, ())}
        gaps = self._count * len(self._names) - self._values
        if gaps > max(_MOST_GAPS, _GAPS_FOR_A_VALUE * self._values):
            raise FileFormatError(
                f"{self._path}: its first {plural(self._count, 'row')} have {len(self._names)} "
                f"different keys, so over {_GAPS_FOR_A_VALUE} cells would be empty for each value. "
                "Put the keys that vary in one object, and declare that NonTensor[dict]"
            )
        return Table(from_rows(rows), len(rows), lines, hints=uneven)

    def _tally_keys(self, rows: list[dict[str, Any]], above: Path) -> Iterator[Path]:
        """Count the columns, and give those whose dicts are no record, as their keys differ."""
        inner: dict[str, list[dict[str, Any]]] = {}
        for row in rows:
            for key, value in row.items():
                if type(value) is dict:
                    inner.setdefault(str(key), []).append(value)
        self._values += sum(map(len, rows))
        self._names.update((*above, key) for key in set().union(*rows))
        for key, dicts in inner.items() if len(above) < MAX_DEPTH else ():
            target = self._spellings.find((*above, key))
            is_uneven = any(each.keys() != dicts[0].keys() for each in dicts)
            if is_uneven and self._spellings.schema is None:
                yield (*above, key)
            elif target is None or isinstance(target.field.spec, RecordSpec):
                yield from self._tally_keys(dicts, (*above, key))
