"""Finding a dataset's commits, and the shards that each of its versions has.

A commit's file never changes. Summaries and the note of the latest version only save requests, so a
writer that is killed before it has written them does no harm.
"""

from __future__ import annotations

import bisect
import itertools
import operator
import re
from collections.abc import Iterator
from typing import NamedTuple

from ...._base.errors import FileFormatError, brief
from ...creating import contents
from ...damage import Damage, blaming
from ...paths import Place
from .commits import Commit, parse_commit
from .manifest import Shard, checksum_of, entries_of, read_manifest
from .threads import THREADS, mapping

COMMITS = "commits"
LATEST = "latest-version.txt"
SPANS = (1024, 32, 1)
"""How many commits a file may hold. There is a largest, so that no commit costs more than that."""
_COMMIT_NAME = re.compile(r"([0-9]{12})\.json")


class Version(NamedTuple):
    """A dataset, as one commit left it."""

    number: int
    checksum: str
    shards: list[Shard]

    @property
    def rows(self) -> int:
        """How many it has."""
        return sum([shard.rows for shard in self.shards])

    def cut_to(self, rows: int) -> Version:
        """Version 0 of a dataset of format 1, as it was when it had this many rows."""
        ends = list(itertools.accumulate([shard.rows for shard in self.shards]))
        shards = self.shards[: bisect.bisect_right(ends, rows)]
        return Version(0, checksum_of(entries_of(shards)), shards)


def file_of(folder: Place, first: int, count: int = 1) -> Place:
    """Where a commit is, or the summary of several."""
    name = f"{first:012}.json" if count == 1 else f"{first:012}-{first + count - 1:012}.jsonl"
    return folder / COMMITS / name


def latest_number(folder: Place) -> int:
    """The number of the newest version. Its commit was made, but may have been lost since."""
    note = (contents(folder / LATEST) or b"").strip()
    number = int(note) if note.isdigit() and len(note) <= 12 else _highest_listed(folder)
    while contents(file_of(folder, number + 1)) is not None:
        number += 1
    return number


def _highest_listed(folder: Place) -> int:
    try:
        matches = [_COMMIT_NAME.fullmatch(path.name) for path in (folder / COMMITS).iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return 0
    return max([int(match[1]) for match in matches if match], default=0)


def read_commit(folder: Place, number: int) -> Commit:
    """One commit. The manifest stands for that of version 0."""
    if number:
        return next(read_commits(folder, number, number))
    manifest = read_manifest(folder)
    return Commit(0, "", next(iter(manifest.shards), None), manifest.shards, [], manifest.checksum)


def latest_commit(folder: Place) -> Commit:
    """That of the newest version."""
    return read_commit(folder, latest_number(folder))


def read_commits(
    folder: Place, first: int, last: int, spans: tuple[int, ...] = SPANS
) -> Iterator[Commit]:
    """The commits from `first` to `last`, out of as few files as `spans` allows."""
    pieces = _pieces(first, last, spans)
    while some := list(itertools.islice(pieces, 4 * THREADS)):
        paths = [file_of(folder, *piece) for piece in some]
        with mapping(folder, len(paths)) as each:
            found = list(each(contents, paths))
        for (start, count), path, data in zip(some, paths, found, strict=True):
            if data is not None:
                yield from _parse(path, data, start, count)
            elif count > 1:
                yield from read_commits(folder, start, start + count - 1, spans[1:])
            else:
                raise FileFormatError(f"{path}: the commit of version {start} is missing")


def _pieces(first: int, last: int, spans: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    while first <= last:
        count = next(span for span in spans if (first - 1) % span == 0 and first + span <= last + 1)
        yield first, count
        first += count


def _parse(path: Place, data: bytes, first: int, count: int) -> list[Commit]:
    try:
        lines = data.splitlines() if count > 1 else [data]
        if len(lines) != count:
            raise Damage(f"it does not have {count} lines")
        return [parse_commit(line, number) for number, line in enumerate(lines, first)]
    except Damage as damage:
        remedy = ". It only repeats other files, so you can delete it" * (count > 1)
        raise FileFormatError(f"{path}: {damage}{remedy}") from None


def every_shard(folder: Place, last: int) -> Iterator[Shard]:
    """All that were committed up to a version, also those that have been merged since."""
    for commit in itertools.chain([read_commit(folder, 0)], read_commits(folder, 1, last)):
        yield from commit.shards


def as_written(folder: Place, first: int, last: int) -> list[Shard]:
    """The shards that some versions have added, in the order of their rows, and never merged."""
    origin = [] if first else [read_commit(folder, 0)]
    commits = [*origin, *read_commits(folder, max(first, 1), last)]
    return [shard for commit in commits if not commit.starts for shard in commit.shards]


def read_version(
    folder: Place, number: int | None = None, spans: tuple[int, ...] = SPANS
) -> Version:
    """A version of a dataset, by default the newest."""
    origin, latest = read_commit(folder, 0), latest_number(folder)
    if isinstance(number, bool) or not (number is None or hasattr(number, "__index__")):
        raise TypeError(f"a version is an integer, not {brief(number)}")
    number = latest if number is None else operator.index(number)
    if not 0 <= number <= latest:
        raise ValueError(f"{folder}: it has versions 0 to {latest}, and no version {number}")
    return _advanced(folder, Version(0, origin.checksum, origin.shards), number, spans)


def caught_up(folder: Place, known: Version) -> Version | None:
    """The newest version, from what is new alone. None if it does not go on from the known one."""
    if not known.number:  # to which format 1 adds rows
        origin = read_commit(folder, 0)
        if origin.shards[: len(known.shards)] != known.shards:
            return None
        known = Version(0, origin.checksum, origin.shards)
    latest = latest_number(folder)
    if known.number and (
        latest < known.number or read_commit(folder, known.number).checksum != known.checksum
    ):
        return None
    return _advanced(folder, known, latest) if latest > known.number else known


def _advanced(folder: Place, known: Version, last: int, spans: tuple[int, ...] = SPANS) -> Version:
    checksum, shards = known.checksum, [*known.shards]
    for commit in read_commits(folder, known.number + 1, last, spans):
        if commit.parent != checksum:
            path = file_of(folder, commit.version)
            raise FileFormatError(f"{path}: it does not follow version {commit.version - 1}")
        checksum = commit.checksum
        if commit.starts:
            with blaming(file_of(folder, commit.version)):
                shards = _compacted(shards, commit)
        else:
            shards += commit.shards
    return Version(last, checksum, shards)


def _compacted(shards: list[Shard], commit: Commit) -> list[Shard]:
    starts = itertools.accumulate([shard.rows for shard in shards], initial=0)
    positions = {start: at for at, start in enumerate(starts)}
    result: list[Shard] = []
    done = 0
    for start, merged in zip(commit.starts, commit.shards, strict=True):
        if positions.get(start, -1) < done or start + merged.rows not in positions:
            raise Damage(f"{merged.file} does not take the place of whole shards")
        result += [*shards[done : positions[start]], merged]
        done = positions[start + merged.rows]
    return result + shards[done:]
