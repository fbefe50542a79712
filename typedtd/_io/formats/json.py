"""JSON Lines, which streams, and JSON: a list of rows, or an object of columns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from ..._base.errors import FileFormatError, brief, mismatch
from ..._record import Record
from ..._values import json
from ..chunks import CONVERTING, Chunk, whole_chunk
from ..columns.reading import row_chunks
from ..format import Format, ReadOptions, WriteOptions
from ..paths import FilePath
from ..spellings import Spellings
from ..table import CHUNK_BYTES, CHUNK_ROWS, Table, from_rows, loose_rows, slices_of
from .text import TextFormat, text_lines, writing


class JsonLines(TextFormat):
    """One object a line."""

    def read_tables(
        self, path: FilePath, spellings: Spellings, options: ReadOptions
    ) -> Iterator[Table]:
        """Blank lines are skipped."""
        rows = []
        with contextlib.closing(text_lines(path)) as lines:
            for block in _blocks(lines):
                rows = [_parsed(text, path, at) for at, text in block.items()]
                for at, row in zip(block, rows, strict=True):
                    if type(row) is not dict:
                        hint = ". A list of rows belongs in a .json file" * isinstance(row, list)
                        raise FileFormatError(
                            f"{path}: line {at} is {brief(row)}, not an object{hint}"
                        )
                yield Table(from_rows(rows), len(rows), list(block))
        if not rows:
            raise FileFormatError(f"{path}: it is empty")

    def write_rows(self, file: BinaryIO, records: Iterable[Record]) -> None:
        """A nested record is an object."""
        file.writelines(row + b"\n" for row in _spelled(records))


class Json(Format):
    """A list of rows, or an object of columns."""

    is_flat = True

    def read(self, path: FilePath, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
        """The whole text is parsed at once."""
        document, spellings = _parsed("".join(text_lines(path)), path, 1), Spellings(cls._schema)
        if isinstance(document, dict):
            yield whole_chunk(document, spellings, CONVERTING)
        else:
            yield from row_chunks(tables_of(document, path), spellings)

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """A list, with one row a line."""
        with writing(path) as file:
            start = b"[\n"
            for row in _spelled(slices_of(records)):
                file.write(start + row)
                start = b",\n"
            file.write(b"[]\n" if start == b"[\n" else b"\n]\n")


def _parsed(text: str, path: FilePath, line: int) -> Any:
    # The quick parser does not notice a repeated key, but each key takes a colon. The standard
    # library also reads more, such as half a surrogate pair, and says where a fault is.
    if text.count("{") <= 1:
        with contextlib.suppress(ValueError, TypeError):
            data = json.load_row(text)
            if type(data) is dict and len(data) == text.count(":"):
                return data
    try:
        return json.load_unique(text)
    except json.RepeatedKey as error:
        place = "an object" if "\n" in text.strip() else f"line {line}"
        raise FileFormatError(f"{path}: {place} has {error}. Keep one of its values") from None
    except json.JSONDecodeError as error:
        place = f"line {line + text.count(chr(10), 0, min(error.pos, len(text.rstrip())))}"
        hint = ". For one object a line, name it .jsonl" * (
            error.msg == "Extra data" and error.lineno > 1
        )
        raise FileFormatError(f"{path}: {place} is not JSON: {error.msg}{hint}") from None
    except (RecursionError, ValueError):
        raise FileFormatError(
            f"{path}: line {line} nests too deeply, or has too long a number"
        ) from None


def loosely(cell: str) -> Any:
    """What a cell holds as JSON, or its text if it is none."""
    try:
        return json.load_unique(cell)
    except json.RepeatedKey as error:
        raise mismatch("JSON without a repeated key", str(error)) from None
    except (ValueError, RecursionError):
        return cell


def _blocks(lines: Iterable[str]) -> Iterator[dict[int, str]]:
    """The lines that are not blank, by number, a bounded size at a time."""
    block, size = {}, 0
    for at, text in enumerate(lines, 1):
        if not text.isspace():
            block[at] = text
            size += len(text)
            if size > CHUNK_BYTES // 4:
                yield block
                block, size = {}, 0
    if block:
        yield block


def _spelled(records: Iterable[Record]) -> Iterator[bytes]:
    """Each row as JSON."""
    for record in records:
        for row in loose_rows(record):
            yield json.dumps(row).encode()


def tables_of(rows: Any, path: FilePath) -> Iterator[Table]:
    """A list of dicts that is already in memory."""
    if not isinstance(rows, list):
        raise FileFormatError(
            f"{path}: it holds {brief(rows)}, not a list of rows or a dict of fields"
        )
    for at, row in enumerate(rows):
        if not isinstance(row, dict) or not all(isinstance(key, str) for key in row):
            raise FileFormatError(f"{path}: row {at} is {brief(row)}, not an object")
    parts = [rows[start : start + CHUNK_ROWS] for start in range(0, len(rows), CHUNK_ROWS)]
    return (Table(from_rows(part), len(part)) for part in parts)
