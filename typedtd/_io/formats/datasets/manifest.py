"""The file that marks a dataset, and lists its version 0. See docs/reference/dataset-format.md."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...._base.errors import FileFormatError, brief
from ...._values import json
from ...creating import contents
from ...damage import Damage, blaming, members
from ...paths import FilePath, Place, place
from ..recordfile.reader import RecordFile
from ..recordfile.safetensors import MAX_HEADER

MANIFEST = "typedtd-dataset.json"
SHARD_NAME = re.compile(r"(?P<writer>[0-9a-f]{16})-[0-9]{6,}\.safetensors")
FORMAT = 2
MOST_MEMBERS = 100  # that are looked at, in a document that has a few
_UNKNOWN = "-" * 8
FINGERPRINT = re.compile(rf"[0-9a-f]{{8}}|{_UNKNOWN}")
_LISTED = {"file": str, "rows": int, "bytes": int, "writer": str}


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
        self._check_size(path, path.stat().st_size)
        return path

    @contextlib.contextmanager
    def open_in(self, folder: Place) -> Iterator[RecordFile]:
        """Its file, which has the rows that were committed. Verifying it compares the rest."""
        path = self.path_in(folder) if isinstance(folder, Path) else folder / self.file
        try:
            file = RecordFile(path)
        except FileNotFoundError:
            raise FileFormatError(f"{path}: this shard is missing") from None
        with file:
            self._check_size(path, file.size)
            if file.batch[:1] != (self.rows,):
                found = f"its batch size is {list(file.batch)}"
                raise FileFormatError(f"{file.path}: {found}, and {self.rows} rows were committed")
            file.committed = self.fingerprint.strip("-")
            yield file

    def _check_size(self, path: Place, size: int) -> None:
        if size != self.bytes:
            raise FileFormatError(
                f"{path}: it has {size:,} bytes, and {self.bytes:,} were committed"
            )


class Manifest(NamedTuple):
    """In format 1 it lists all shards. In format 2 it never changes, and commits add to it."""

    format: int
    shards: list[Shard]
    checksum: str


def is_dataset(path: FilePath) -> bool:
    """Whether a path is a dataset's directory."""
    return (place(path) / MANIFEST).is_file()


def checksum_of(data: Any) -> str:
    """Of JSON data, however it was laid out."""
    return f"{zlib.crc32(json.dumps(data, sort_keys=True).encode()):08x}"


def entries_of(shards: list[Shard]) -> list[dict[str, Any]]:
    """The manifest's `shards`."""
    return [{name: getattr(shard, name) for name in _LISTED} for shard in shards]


def manifest_text(shards: list[Shard]) -> bytes:
    """The manifest of a dataset whose version 0 has these shards."""
    listed = entries_of(shards)
    document = {"typedtd_dataset": FORMAT, "shards": listed, "checksum": checksum_of(listed)}
    document["fingerprints"] = "".join([shard.fingerprint for shard in shards])
    return json.dumps(document, indent=1).encode() + b"\n"


def read_manifest(folder: Place) -> Manifest:
    """What the manifest says. A folder without one is refused."""
    path = folder / MANIFEST
    with blaming(path):
        if isinstance(path, Path) and path.is_file() and path.stat().st_size > MAX_HEADER:
            raise Damage(f"it is over the limit of {MAX_HEADER:,} bytes")
        if (data := contents(path)) is not None:
            data = data.removeprefix(b"\xef\xbb\xbf")
            found = members(data, "it", "shards", lambda _, entry: parse_shard(entry))
            return _manifest(dict(itertools.islice(found, MOST_MEMBERS)))
    if not folder.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(folder))
    raise FileFormatError(
        f"{folder}: it is not a dataset, as it has no {MANIFEST}"
        + ". Read a file with load()" * folder.is_file()
    )


def _manifest(document: dict[str, Any]) -> Manifest:
    version = document.get("typedtd_dataset")
    if version not in (1, FORMAT) or type(version) is not int:
        newer = type(version) is int and version > FORMAT
        raise Damage(
            f"its format version is {brief(version)}, and this typedtd reads up to {FORMAT}"
            + "; upgrade typedtd" * newer
        )
    listed = document.get("shards")
    if not isinstance(listed, list):
        raise Damage(f"its shards are {brief(listed)}")
    shards = [parse_shard(entry) for entry in listed]
    if len({shard.file for shard in shards}) < len(shards):
        raise Damage("it lists a shard twice")
    if document.get("checksum") != checksum_of(listed):
        raise Damage("it fails its checksum")
    text = document.get("fingerprints", _UNKNOWN * len(shards))
    fits = isinstance(text, str) and len(text) == 8 * len(shards)
    if not fits or len(found := FINGERPRINT.findall(text)) != len(shards):
        raise Damage("its fingerprints are damaged")
    shards = [shard._replace(fingerprint=own) for shard, own in zip(shards, found, strict=True)]
    return Manifest(version, shards, document["checksum"])


def parse_shard(entry: Any) -> Shard:
    """An entry of a list of shards, without its fingerprint."""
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
