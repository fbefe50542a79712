"""One commit, and the line of JSON that holds it. See docs/reference/dataset-format.md."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from ...._base.errors import brief
from ...._values import json
from ...damage import Damage, member_of, members
from .manifest import FINGERPRINT, MOST_MEMBERS, Shard, checksum_of, parse_shard


class Commit(NamedTuple):
    """What makes a version out of the one before."""

    version: int
    parent: str
    """The checksum of the commit before, so that a checksum stands for a whole history."""
    first: Shard | None
    """The dataset's first shard, which shows a writer what its rows must be like."""
    shards: list[Shard]
    starts: list[int]
    """Of a compaction: the row at which each shard takes the place of others. Else empty."""
    checksum: str = ""

    def followed_by(self, shards: list[Shard], starts: list[int]) -> Commit:
        """The next commit."""
        first = shards[0] if self.first is None or starts[:1] == [0] else self.first
        commit = Commit(self.version + 1, self.checksum, first, shards, starts)
        return commit._replace(checksum=checksum_of(commit._document()))

    def line(self) -> bytes:
        """What its file holds."""
        return json.compact({**self._document(), "checksum": self.checksum}).encode() + b"\n"

    def _document(self) -> dict[str, Any]:
        listed = [shard._asdict() for shard in self.shards]
        for entry, start in zip(listed, self.starts, strict=False):
            entry["start"] = start
        first = self.first and self.first._asdict()
        return {"version": self.version, "parent": self.parent, "first": first, "shards": listed}


def parse_commit(line: bytes, version: int) -> Commit:
    """The commit that a line holds, which must be sound and make this version."""
    found = members(line, "it", "shards", lambda _, entry: _shard(entry))
    document = dict(itertools.islice(found, MOST_MEMBERS))
    listed = member_of(document, "shards", list)
    first, shards = _shard(document.get("first")), list(map(_shard, listed))
    checksum = document.pop("checksum", None)
    if checksum != checksum_of(document):
        raise Damage("it fails its checksum")
    if member_of(document, "version", int) != version:
        raise Damage(f"it has version {document['version']} in the place of version {version}")
    starts = [member_of(entry, "start", int) for entry in listed if "start" in entry]
    if not shards or len(starts) not in (0, len(shards)):
        raise Damage(f"its shards are {brief(listed)}")
    return Commit(version, member_of(document, "parent", str), first, shards, starts, checksum)


def _shard(entry: Any) -> Shard:
    fingerprint = member_of(entry, "fingerprint", str)
    if not FINGERPRINT.fullmatch(fingerprint):
        raise Damage(f"the shard {brief(entry)} is damaged")
    rest = {name: value for name, value in entry.items() if name not in ("fingerprint", "start")}
    return parse_shard(rest)._replace(fingerprint=fingerprint)
