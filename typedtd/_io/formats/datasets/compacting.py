"""Merging a dataset's small shards, as a new version with the same rows in the same order."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from ...._base.errors import FileFormatError
from ...paths import Place
from ..recordfile.joining import Stored, write_joined
from .commits import Commit
from .committing import Committer
from .drafts import publish
from .history import Version, caught_up, every_shard, latest_commit, read_commits, read_version
from .manifest import Shard
from .threads import mapping


class _Overtaken(Exception):  # noqa: N818
    """Another compaction has been committed first."""


def compact(folder: Place, shard_bytes: int) -> tuple[Version, Version]:
    """Merge neighbours into shards of up to this size. Gives the versions before and after."""
    if shard_bytes <= 0:
        raise ValueError(f"shard_bytes must be positive, and is {shard_bytes}")
    while True:
        before = read_version(folder)
        if not (runs := list(_runs(before.shards, shard_bytes))):
            return before, before
        with contextlib.suppress(_Overtaken):
            return before, _merge(folder, before, runs)


def prune(folder: Place, version: Version) -> list[Shard]:
    """Remove the shards that had been merged by a version, and give those that were still there."""
    unused = {path.name for path in folder.iterdir()} - {shard.file for shard in version.shards}
    merged = [shard for shard in every_shard(folder, version.number) if shard.file in unused]
    with mapping(folder, len(merged)) as each:
        list(each(lambda shard: (folder / shard.file).unlink(missing_ok=True), merged))
    return merged


def _runs(shards: list[Shard], shard_bytes: int) -> Iterator[tuple[int, list[Shard]]]:
    """Neighbours that fit into one shard, with the number of their first row."""
    run: list[Shard] = []
    start = size = 0
    for shard in [*shards, None]:
        if shard is None or size + shard.bytes > shard_bytes:
            if len(run) > 1:
                yield start, run
            start, size, run = start + sum([each.rows for each in run]), 0, []
        if shard is not None:
            run.append(shard)
            size += shard.bytes


def _merge(folder: Place, before: Version, runs: list[tuple[int, list[Shard]]]) -> Version:
    checked = before.number

    def check(head: Commit) -> None:
        nonlocal checked
        if any(commit.starts for commit in read_commits(folder, checked + 1, head.version)):
            raise _Overtaken
        checked = head.version

    committer = Committer(folder, check)
    shards: list[Shard] = []
    starts: list[int] = []
    try:
        for start, parts in _joinable(folder, runs):
            draft = committer.drafts / f"{committer.id}-{len(shards):06}.safetensors"
            write_joined(parts, draft)
            shards.append(publish(draft, folder, ""))
            starts.append(start)
        if not shards:
            return before
        committer.commit(shards, starts)
    except FileFormatError:
        check(latest_commit(folder))  # another may have removed what it merged
        raise
    finally:
        committer.end(is_tidy=False)
    return caught_up(folder, before) or read_version(folder)


def _joinable(
    folder: Place, runs: list[tuple[int, list[Shard]]]
) -> Iterator[tuple[int, list[Stored]]]:
    """The runs' contents, cut wherever the layout or the class's version changes."""

    def read(shard: Shard) -> Stored:
        with shard.open_in(folder) as file:
            return Stored.of(file)

    for start, run in runs:
        with mapping(folder, len(run)) as each:
            found = list(each(read, run))
        for _, group in itertools.groupby(found, Stored.form):
            if len(parts := list(group)) > 1:
                yield start, parts
            start += sum([part.tree["batch"][0] for part in parts])
