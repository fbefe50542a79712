"""The checksums of a tensor's blocks, which let a part of it be verified without the rest."""

from __future__ import annotations

import struct
import zlib
from typing import Any, Final

WHOLE: Final = 1 << 62
"""The size of a block before version 3, when each tensor was one."""

DIGITS: Final = 8
"""Of one checksum."""

SMALL_FILE: Final = 1 << 16
"""Bytes that take no longer to fetch than a part of them."""

_SMALLEST = 1 << 14


def block_size(nbytes: int) -> int:
    """For a file of so much data: the least at which all checksums take no more than one block.

    Reading a row takes the header and a block, so both grow only as the root of the file's size.
    """
    size = _SMALLEST
    while size * size < DIGITS * nbytes:
        size *= 2
    return size


def gain_from_blocks(sizes: list[int]) -> bool:
    """Whether a part of tensors of these sizes is any quicker to fetch than all of them."""
    return (total := sum(sizes)) > SMALL_FILE and max(sizes) > block_size(total)


def digits_for(nbytes: int, block: int) -> int:
    """The length of a tensor's checksums. One without bytes has a checksum too."""
    return DIGITS * max(1, -(-nbytes // block))


class Sums:
    """The CRC-32 of each block of some bytes, which come in pieces of any size."""

    def __init__(self, block: int) -> None:
        self._block, self._room, self._sums = block, block, [0]

    def add(self, piece: Any) -> None:
        """Take the next bytes."""
        block, room = self._block, self._room
        if len(piece) <= room:
            self._sums[-1], self._room = zlib.crc32(piece, self._sums[-1]), room - len(piece)
            return
        view = memoryview(piece)
        self._sums[-1] = zlib.crc32(view[:room], self._sums[-1])
        self._sums += [zlib.crc32(view[at : at + block]) for at in range(room, len(view), block)]
        self._room = (room - len(view)) % block

    def text(self) -> str:
        """All of them in hex, end to end, as the header has them."""
        return struct.pack(f">{len(self._sums)}I", *self._sums).hex()
