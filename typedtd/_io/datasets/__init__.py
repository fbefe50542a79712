"""Datasets larger than memory: a directory of record files, and a manifest."""

SHARD_BYTES = 1 << 26
"""About how much a writer puts in one shard, unless it is told."""
