"""A dataset's list of committed shards. docs/reference/dataset-format.md describes it."""

from __future__ import annotations

import contextlib
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...._base.errors import FileFormatError, brief
from ...._values import json
from ...atomic import replacing
from ...damage import Damage, members
from ...paths import FilePath
from ..recordfile.reader import RecordFile
from ..recordfile.safetensors import MAX_HEADER

MANIFEST = "typedtd-dataset.json"
SHARD_NAME = re.compile(r"(?P<writer>[0-9a-f]{16})-[0-9]{6,}\.safetensors")
_VERSION = 1
_MOST_MEMBERS = 100  # that are looked at; it has four
_UNKNOWN = "-" * 8
_FINGERPRINT = re.compile(rf"[0-9a-f]{{8}}|{_UNKNOWN}")
_LISTED = {"file": str, "rows": int, "bytes": int, "writer": str}
"""The members of an entry of `shards`, where version 0.1 refuses any other."""


class Shard(NamedTuple):
    """A record file of consecutive rows."""

    file: str
    rows: int
    bytes: int
    writer: str
    """The name that its writer was given."""
    fingerprint: str = _UNKNOWN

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

    @contextlib.contextmanager
    def open_in(self, folder: Path) -> Iterator[RecordFile]:
        """Its file, which has the rows that were committed. Verifying it compares the rest."""
        with RecordFile(self.path_in(folder)) as file:
            if file.batch[:1] != (self.rows,):
                found = f"its batch size is {list(file.batch)}"
                raise FileFormatError(f"{file.path}: {found}, and {self.rows} rows were committed")
            file.committed = self.fingerprint.strip("-")
            yield file


def is_dataset(path: FilePath) -> bool:
    """Whether a path is a dataset's directory."""
    return Path(path, MANIFEST).is_file()


def _checksum(shards: Any) -> str:
    return f"{zlib.crc32(json.dumps(shards, sort_keys=True).encode()):08x}"


def write_manifest(folder: Path, shards: list[Shard]) -> None:
    """Commit these shards, atomically."""
    listed = [{name: getattr(shard, name) for name in _LISTED} for shard in shards]
    document = {"typedtd_dataset": _VERSION, "shards": listed, "checksum": _checksum(listed)}
    document["fingerprints"] = "".join([shard.fingerprint for shard in shards])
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
    text = document.get("fingerprints", _UNKNOWN * len(shards))
    fits = isinstance(text, str) and len(text) == 8 * len(shards)
    if not fits or len(found := _FINGERPRINT.findall(text)) != len(shards):
        raise Damage("its fingerprints are damaged")
    return [shard._replace(fingerprint=own) for shard, own in zip(shards, found, strict=True)]


def _shard(entry: Any) -> Shard:
    if not isinstance(entry, dict) or {key: type(item) for key, item in entry.items()} != _LISTED:
        raise Damage(f"the shard {brief(entry)} is damaged")
    shard = Shard(**entry)
    if not SHARD_NAME.fullmatch(shard.file):
        raise Damage(f"{brief(shard.file)} is not the name of a shard in its directory")
    if not (0 < shard.rows < 2**48 and shard.bytes > 0):
        raise Damage(
            f"{shard.file} cannot have {brief(shard.rows)} rows in {brief(shard.bytes)} bytes"
        )
    return shard
