"""The checksums of a directory that we wrote. They lie in one file at its top."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...._base.errors import brief
from ...._values import json
from ...damage import Damage, blaming, member_of, parse_json
from .names import COMMITTED, LEDGER, MAX_META, META, OWN_VERSION, is_one_name

_BLOCK = 1 << 22


class Sum(NamedTuple):
    """The CRC-32 of the start of a file."""

    nbytes: int
    crc: int | None
    """None for a file of zeros that has not been closed yet."""


def sum_of(parts: Iterable[bytes | memoryview], before: Sum | None = None) -> Sum:
    """That of some bytes, which may follow others."""
    nbytes, crc = before or (0, 0)
    for part in parts:
        nbytes, crc = nbytes + len(part), crc if crc is None else zlib.crc32(part, crc)
    return Sum(nbytes, crc)


def file_blocks(path: Path, nbytes: int) -> Iterator[bytes]:
    """So many of a file's bytes, or as many as it has."""
    with path.open("rb") as file:
        while block := file.read(min(nbytes, _BLOCK)):
            nbytes -= len(block)
            yield block


def top_of(directory: Path) -> Path:
    """The directory whose ledger covers a record's: the nearest that has one, or else its own."""
    for folder in (directory, *directory.parents):
        if os.path.lexists(folder / LEDGER) or os.path.lexists(folder / COMMITTED):
            return folder
        if not os.path.lexists(folder / META):
            break
    return directory


def check_version(version: Any) -> None:
    """Refuse the additions of a later release."""
    if version != OWN_VERSION:
        raise Damage(f"its typedtd format is {brief(version)}, and this one reads {OWN_VERSION}")


def read_ledger(top: Path) -> dict[Path, Sum] | None:
    """The checksums, by the paths under `top`. None if there is no ledger."""
    if not os.path.lexists(path := top / LEDGER):
        return None
    with blaming(path):
        if path.is_symlink() or not path.is_file() or path.stat().st_size > MAX_META:
            raise Damage("it is not a list of checksums")
        document = parse_json(path.read_bytes(), "it")
        check_version(member_of(document, "format", int))
        files = member_of(document, "files", dict)
        if document.get("crc") != _crc_of(files) or not all(map(_is_entry, files.items())):
            raise Damage("it fails its checksum; remove it to open the directory unverified")
    return {Path(name): Sum(*entry) for name, entry in files.items()}


def ledger_text(sums: dict[Path, Sum]) -> bytes:
    """What `read_ledger` reads."""
    files = {path.as_posix(): list(entry) for path, entry in sums.items()}
    return json.dumps({"format": OWN_VERSION, "files": files, "crc": _crc_of(files)}).encode()


def _crc_of(files: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(files).encode())


def _is_entry(item: tuple[str, Any]) -> bool:
    name, entry = item
    kinds = list(map(type, entry)) if isinstance(entry, list) else None
    return kinds in ([int, int], [int, type(None)]) and all(map(is_one_name, name.split("/")))
