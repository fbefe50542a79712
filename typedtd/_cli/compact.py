"""The command `compact`."""

from __future__ import annotations

import argparse

from .._base.errors import plural
from .._io.formats.datasets import compacting
from .._io.paths import place
from .outcome import CannotRun, Exit


def compact(arguments: argparse.Namespace) -> Exit:
    """Merge the dataset's small shards."""
    if arguments.shard_bytes <= 0:
        raise CannotRun("--shard-bytes must be positive")
    folder = place(arguments.path)
    before, after = compacting.compact(folder, arguments.shard_bytes)
    shards = plural(len(after.shards), "shard")
    if after is before:
        print(f"{folder}: nothing to merge; version {after.number} has {shards}")
    else:
        print(f"{folder}: version {after.number} has {shards} in place of {len(before.shards):,}")
    if arguments.prune:
        removed = compacting.prune(folder, after)
        size = sum([shard.bytes for shard in removed])
        print(f"{folder}: removed {plural(len(removed), 'merged shard')}, {size:,} bytes")
    return Exit.OK
