"""JSON Lines, which streams, and JSON: a list of rows, or an object of columns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from ..._base.errors import FileFormatError, brief, mismatch
from ..._values import json
from ..paths import FilePath
from ..table import CHUNK_BYTES, CHUNK_ROWS, Table, from_rows
from ..text import open_text, read_text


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


def read_lines(path: FilePath) -> Iterator[Table]:
    """One object a line."""
    with open_text(path) as file:
        done, empty = 0, True
        while block := file.readlines(CHUNK_BYTES // 4):
            numbers = [at for at, text in enumerate(block, done + 1) if not text.isspace()]
            rows = [_parsed(block[at - done - 1], path, at) for at in numbers]
            done += len(block)
            for at, row in zip(numbers, rows, strict=True):
                if type(row) is not dict:
                    hint = ". A list of rows belongs in a .json file" * isinstance(row, list)
                    raise FileFormatError(f"{path}: line {at} is {brief(row)}, not an object{hint}")
            if rows:
                yield Table(from_rows(rows), len(rows), numbers)
                empty = False
        if empty:
            raise FileFormatError(f"{path}: it is empty")


def read_document(path: FilePath) -> Iterator[Table] | dict[str, Any]:
    """Tables for a list of rows; the object itself for columns."""
    text = read_text(path)
    document = _parsed(text, path, 1)
    return document if isinstance(document, dict) else tables_of(document, path)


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


def write(file: BinaryIO, rows: Iterable[dict[str, Any]], *, as_list: bool) -> None:
    """One row a line, in a list or not."""
    separator = b"[\n" if as_list else b""
    for row in rows:
        file.write(separator + json.dumps(row).encode() + (b"" if as_list else b"\n"))
        separator = b",\n" if as_list else b""
    if as_list:
        file.write(b"[]\n" if separator == b"[\n" else b"\n]\n")
