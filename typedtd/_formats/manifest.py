"""A dataset's manifest: the shards that have been committed. docs/storage.md describes it."""

from __future__ import annotations

import itertools
import json
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import FileFormatError, brief
from .atomic import replacing
from .damage import Damage, members
from .paths import FilePath
from .safetensors import MAX_HEADER

MANIFEST = "typedtd-dataset.json"
SHARD_NAME = re.compile(r"(?P<writer>[0-9a-f]{16})-[0-9]{6,}\.safetensors")
_VERSION = 1
_MOST_MEMBERS = 100  # that are looked at; it has three


class Shard(NamedTuple):
    """A record file of consecutive rows."""

    file: str
    rows: int
    bytes: int
    writer: str
    """The name that its writer was given."""

    def path_in(self, folder: Path) -> Path:
        """Its path, once the file is known to be the one that was committed."""
        path = folder / self.file
        if path.is_symlink() or not path.is_file():
            raise FileFormatError(f"{path}: this shard is missing, or is not a regular file")
        if (size := path.stat().st_size) != self.bytes:
            raise FileFormatError(
                f"{path}: it has {size:,} bytes, and {self.bytes:,} were committed"
            )
        return path

    def check_rows(self, path: FilePath, batch: tuple[int, ...]) -> None:
        """Raise unless its file has the batch size that was committed."""
        if batch[:1] != (self.rows,):
            found = f"its batch size is {list(batch)}"
            raise FileFormatError(f"{path}: {found}, and {self.rows} rows were committed")


def is_dataset(path: FilePath) -> bool:
    """Whether a path is a dataset's directory."""
    return Path(path, MANIFEST).is_file()


def _checksum(shards: Any) -> str:
    return f"{zlib.crc32(json.dumps(shards, sort_keys=True).encode()):08x}"


def write_manifest(folder: Path, shards: list[Shard]) -> None:
    """Commit these shards, atomically."""
    listed = [shard._asdict() for shard in shards]
    document = {"typedtd_dataset": _VERSION, "shards": listed, "checksum": _checksum(listed)}
    with replacing(folder / MANIFEST) as file:
        file.write(json.dumps(document, indent=1).encode() + b"\n")


def read_manifest(folder: FilePath) -> list[Shard]:
    """The committed shards, in order."""
    path = Path(folder, MANIFEST)
    if not path.is_file():
        Path(folder).stat()
        raise FileFormatError(
            f"{folder}: it is not a dataset, as it has no {MANIFEST}"
            + ". Read a file with load()" * Path(folder).is_file()
        )
    try:
        if path.stat().st_size > MAX_HEADER:
            raise Damage(f"it is over the limit of {MAX_HEADER:,} bytes")
        data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        found = members(data, "it", "shards", lambda _, entry: _shard(entry))
        return _shards(dict(itertools.islice(found, _MOST_MEMBERS)))
    except Damage as damage:
        raise FileFormatError(f"{path}: {damage}") from None


def _shards(document: dict[str, Any]) -> list[Shard]:
    version = document.get("typedtd_dataset")
    if version != _VERSION or type(version) is not int:
        newer = type(version) is int and version > _VERSION
        raise Damage(
            f"its format version is {brief(version)}, and this typedtd reads version {_VERSION}"
            + "; upgrade typedtd" * newer
        )
    listed = document.get("shards")
    if not isinstance(listed, list):
        raise Damage(f"its shards are {brief(listed)}")
    shards = [_shard(entry) for entry in listed]
    if len({shard.file for shard in shards}) < len(shards):
        raise Damage("it lists a shard twice")
    if document.get("checksum") != _checksum(listed):
        raise Damage("it fails its checksum")
    return shards


def _shard(entry: Any) -> Shard:
    kinds = dict(zip(Shard._fields, (str, int, int, str), strict=True))
    if not isinstance(entry, dict) or {key: type(value) for key, value in entry.items()} != kinds:
        raise Damage(f"the shard {brief(entry)} is damaged")
    shard = Shard(**entry)
    if not SHARD_NAME.fullmatch(shard.file):
        raise Damage(f"{brief(shard.file)} is not the name of a shard in its directory")
    if not (0 < shard.rows < 2**48 and shard.bytes > 0):
        raise Damage(
            f"{shard.file} cannot have {brief(shard.rows)} rows in {brief(shard.bytes)} bytes"
        )
    return shard
