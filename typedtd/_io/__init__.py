"""Records to and from files."""

SHARD_BYTES = 1 << 26
"""About how much a writer puts in one shard of a dataset, unless it is told."""
