"""Text files for pyarrow to read and write. A name that ends in .gz or .zst is compressed."""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import itertools
import os
import struct
import zlib
from collections.abc import Generator, Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from ..._base import text
from ..._base.errors import FileFormatError
from ..._record import Record
from ..atomic import replacing
from ..format import TableFormat, WriteOptions
from ..paths import FilePath, codec_of
from ..table import slices_of

_SEAL = struct.Struct("<12sQI")
"""Arrow's zstd frames have no checksum. So ours end with their length and CRC-32 in this form."""
_SEAL_START = struct.pack("<II4s", 0x184D2A5D, _SEAL.size - 8, b"tdtd")
"""That of a frame which every zstd reader skips."""


class TextFormat(TableFormat):
    """A format of rows that may be compressed."""

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """Write a bounded slice of rows at a time."""
        with writing(path) as file:
            self.write_rows(file, slices_of(records))


def utf8_blocks(path: FilePath, size: int = 1 << 20, first: int = 0) -> Generator[bytes]:
    """A file as valid UTF-8 without a mark, in blocks of whole lines and of about `size` bytes.

    `first` is another size for the first block, which spares cutting a header off a large one.
    """
    sizes = itertools.chain([first or size], itertools.repeat(size))
    try:
        with opened(path) as file:
            encoding = text.encoding_of(file.read(4))
        with opened(path) as file:
            utf8 = pa.transcoding_input_stream(file, encoding, "utf-8")
            for at, block in enumerate(
                _whole_lines(itertools.takewhile(len, map(utf8.read, sizes)))
            ):
                if not block.isascii():
                    _check_utf8(block)
                if at == 0:
                    text.check_start(block, path)
                if lines := block if at else block.removeprefix(codecs.BOM_UTF8):
                    yield lines
    except (UnicodeError, pa.ArrowInvalid):
        for _ in text_lines(path):  # which says where, and why
            pass
        raise


def _check_utf8(block: bytes) -> None:
    buffers = [None, pa.array([0, len(block)], pa.int64()).buffers()[1], pa.py_buffer(block)]
    pa.Array.from_buffers(pa.large_string(), 1, buffers).validate(full=True)


def text_lines(path: FilePath) -> Generator[str]:
    """A file's lines, with their ends as they are."""
    return text.decoded(functools.partial(opened, path), path)


@contextlib.contextmanager
def writing(path: FilePath) -> Iterator[BinaryIO]:
    """As `replacing`, and compressed if the name says so."""
    with replacing(path) as file:
        with pa.output_stream(_Borrowed(file), compression=codec_of(path)) as stream:
            yield stream
        if codec_of(path) == "zstd":
            length = file.tell()
            file.write(_SEAL.pack(_SEAL_START, length, _checksum(file, length)))


def _checksum(file: BinaryIO, length: int) -> int:
    file.seek(0)
    checksum = 0
    for start in range(0, length, 1 << 20):
        checksum = zlib.crc32(file.read(min(1 << 20, length - start)), checksum)
    return checksum


def _check_seal(file: BinaryIO) -> None:
    """Archives of others, and several of ours that were joined, have no seal that covers them."""
    length = max(file.seek(0, os.SEEK_END) - _SEAL.size, 0)
    file.seek(length)
    start, covered, checksum = _SEAL.unpack(file.read().ljust(_SEAL.size))
    if (start, covered) == (_SEAL_START, length) and checksum != _checksum(file, length):
        raise OSError("its checksum is wrong")


@contextlib.contextmanager
def opened(path: FilePath) -> Iterator[Any]:
    """A file's bytes, decompressed if its name says so."""
    codec = codec_of(path)
    with (
        open(path, "rb") as file,  # noqa: PTH123 (its errors are Python's usual ones)
        pa.input_stream(pa.OSFile(os.fsencode(path)), compression=codec) as stream,
    ):
        try:
            yield stream
            if codec == "zstd" and not stream.read(1):  # all has been read
                _check_seal(file)
        except OSError as error:
            if codec is None or error.errno:
                raise
            raise FileFormatError(
                f"{path}: it is cut short, damaged, or not compressed with {codec} ({error})"
            ) from None


def _whole_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    waiting: list[bytes | memoryview] = []
    for piece in pieces:
        # A CR at the very end may be half of a CRLF.
        if end := piece.rfind(b"\n") + 1 or piece.rfind(b"\r", 0, -1) + 1:
            is_whole = end == len(piece) and not any(waiting)
            yield piece if is_whole else b"".join([*waiting, memoryview(piece)[:end]])
            waiting.clear()
        waiting.append(piece[end:])
    yield b"".join(waiting)


class _Borrowed(io.RawIOBase):
    """A file to write that stays open: pyarrow closes what it is given."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self._file.write(data)
