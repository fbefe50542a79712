"""Opening a text file in the encoding that it was saved in."""

from __future__ import annotations

import codecs
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from .._base.errors import FileFormatError
from .paths import local

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4:  # UTF-16 without a mark: half of ASCII's bytes are zero
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


@contextlib.contextmanager
def open_text(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or UTF-32, with line ends as they are. Other encodings cannot be told apart."""
    with Path(local(path)).open("rb") as raw:
        encoding = _encoding(raw.read(512))
    try:
        with Path(path).open(encoding=encoding, newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        with Path(path).open(encoding=encoding, errors="replace") as file:
            line = next((at for at, text in enumerate(file, 1) if "\ufffd" in text), 1)
        name, byte = encoding.removesuffix("-sig").upper(), error.object[error.start]
        raise FileFormatError(
            f"{path}: line {line} is not {name} (it has the byte {byte:#04x}). Save it as UTF-8"
        ) from None


def read_text(path: str | os.PathLike[str]) -> str:
    """A whole text file."""
    with open_text(path) as file:
        return file.read()
