"""The text in a file: UTF-8, or UTF-16 after its byte-order mark."""

from __future__ import annotations

import functools
import importlib.util
import io
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO, Literal, Protocol

import webencodings

from .errors import FileFormatError

_BLOCK = 1 << 16
_WIDE = "It may be UTF-32, or UTF-16 without a byte-order mark. Save it as UTF-8"
_LEGACY = "It may be in a legacy code page, such as Windows-1252. Save it as UTF-8"
_NOT_TEXT = {
    b"\x1f\x8b": "It is compressed with gzip. Unpack it, or end its name in .gz",
    b"\x28\xb5\x2f\xfd": "It is compressed with zstd. Unpack it, or end its name in .zst",
    b"\xfd7zXZ": "It is compressed with xz. Unpack it",
    b"BZh91AY": "It is compressed with bzip2. Unpack it",
    b"PK\x03\x04": "It is a ZIP archive, or a workbook. Unpack it, or save it as text",
    b"PAR1\x15": "It is a Parquet file. Name it .parquet",
}


class Readable(Protocol):
    """A `Path`, or a file at a URL."""

    @property
    def suffix(self) -> str:
        """The name's last dot, and what follows."""

    def is_file(self) -> bool:
        """Whether it exists, and is no folder."""

    def open(self, mode: Literal["rb"], /) -> Any:
        """The file, to read and to seek in."""

    def __fspath__(self) -> str: ...


def read_text(path: Readable) -> str:
    """A whole text file."""
    return "".join(decoded(lambda: path.open("rb"), path))


def read_source(path: Path) -> str:
    """A file of Python, decoded as Python does it."""
    return importlib.util.decode_source(path.read_bytes())


def encoding_of(start: bytes) -> str:
    """The encoding of a file that starts so."""
    return str(webencodings.decode(start, webencodings.UTF8)[1].codec_info.name)


def check_start(utf8: bytes, path: object) -> None:
    """Refuse a zero byte in the first line: it is valid UTF-8, so no decoder complains."""
    if re.match(rb"[^\r\n\0]*\0", utf8):
        raise FileFormatError(f"{path}: line 1 has a zero byte. {_kind_of(utf8) or _WIDE}")


def _kind_of(start: bytes) -> str | None:
    """What a file that is not text is, by its first bytes."""
    return next((kind for magic, kind in _NOT_TEXT.items() if start.startswith(magic)), None)


def decoded(opener: Callable[[], AbstractContextManager[BinaryIO]], path: object) -> Generator[str]:
    """A file's lines, with their ends as they are."""
    try:
        with opener() as file:
            lines = _lines(file, "strict")
            if first := next(lines, ""):
                check_start(first.encode(), path)
                yield first
            yield from lines
    except UnicodeDecodeError as error:
        with opener() as file:
            numbered = enumerate(_lines(file, "replace"), 1)
            line = next((at for at, text in numbered if "\ufffd" in text), 1)
        name, byte = error.encoding.upper(), error.object[error.start]
        with opener() as file:
            hint = _kind_of(file.read(8)) or (_WIDE if b"\0" in error.object else _LEGACY)
        raise FileFormatError(
            f"{path}: line {line} is not {name} (it has the byte {byte:#04x}). "
            + (hint if name == "UTF-8" else "Save it as UTF-8")
        ) from None


def _lines(file: BinaryIO, errors: str) -> Iterator[str]:
    blocks = iter(functools.partial(file.read, _BLOCK), b"")
    return _split(webencodings.iter_decode(blocks, webencodings.UTF8, errors=errors)[0])


def _split(pieces: Iterable[str]) -> Iterator[str]:
    """Lines end in LF, CRLF or CR, whereas `str.splitlines` knows eight more ends."""
    waiting: list[str] = []
    for piece in pieces:
        waiting.append(piece)
        if "\n" in piece or "\r" in piece:
            *lines, last = io.StringIO("".join(waiting), newline="")
            waiting = [last]  # which may go on, if only from CR to LF
            yield from lines
    yield from io.StringIO("".join(waiting), newline="")
