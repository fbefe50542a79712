"""Switching a mapped file's checksums off and on again, in its header, without moving a byte."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping

from .._errors import FileFormatError
from .header import CHECKSUMS_KEY, OPEN
from .maps import Map
from .safetensors import Stored

_START = f'"{CHECKSUMS_KEY}":"{{\\"record\\":\\"'.encode()


def _position(mapped: Map) -> int:
    """That of the header's own checksum. Quotes in users' text are escaped once more."""
    at = mapped.memory.find(_START, 8, 8 + int.from_bytes(mapped.memory[:8], "little"))
    if at < 0:
        raise FileFormatError(f"{mapped.path}: another program wrote its header; load and save it")
    return at + len(_START)


def _write(mapped: Map, at: int, text: str) -> None:
    mapped.memory[at : at + len(text)] = text.encode()
    mapped.memory.flush(0, at + len(text))


def unseal(mapped: Map) -> None:
    """Have the file say that it has no checksums, before anything in it changes."""
    _write(mapped, _position(mapped), OPEN)


def resume(mapped: Map) -> None:
    """Make ready for more writes to a map that `seal` has ended."""
    if mapped.is_released:
        mapped.hold()
        unseal(mapped)


def seal(mapped: Map, document: str, tensors: Mapping[str, Stored], names: list[str]) -> None:
    """Write the checksums, unless the file is mapped elsewhere. The header's own comes last."""
    if not mapped.release():
        return
    try:
        with memoryview(mapped.memory) as data:
            sums = {n: f"{zlib.crc32(data[tensors[n].start : tensors[n].stop]):08x}" for n in names}
        text = json.dumps({"record": OPEN, "tensors": sums}, separators=(",", ":"))
        at = _position(mapped)
        _write(mapped, at, OPEN + json.dumps(text).partition(OPEN)[2])
        _write(mapped, at, f"{zlib.crc32(document.encode(errors='replace')):08x}")
    finally:
        mapped.unlock()
