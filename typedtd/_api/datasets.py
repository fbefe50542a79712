"""Datasets larger than memory: a directory of record files, and a manifest."""

from __future__ import annotations

from typing import TYPE_CHECKING

from typing_extensions import Self

from .._io.datasets import SHARD_BYTES
from .._io.paths import FilePath
from .._storage.packed import Layout
from .files import Files

if TYPE_CHECKING:
    from .._io.datasets.reading import Dataset
    from .._io.datasets.writing import Writer


class Datasets(Files):
    """A dataset's rows lie along the first batch dimension."""

    __slots__ = ()

    @classmethod
    def writer(
        cls,
        path: FilePath,
        *,
        name: str = "",
        layout: Layout = "rows",
        shard_bytes: int = SHARD_BYTES,
    ) -> Writer[Self]:
        """Add rows to a dataset, which is made if it is not there. Closing it commits them.

        Args:
            path: The directory. Several processes may write to it at once.
            name: Tells this writer from the others, so that it can resume from its `committed`.
            layout: Of the shards. "rows" is quicker to sample from.
            shard_bytes: About how much is held in memory, and put in one file.
        """
        from .._io.datasets.writing import Writer

        return Writer(cls, path, name, layout, shard_bytes)

    @classmethod
    def open(
        cls, path: FilePath, *, packed: bool = False, mmap: bool = False, verify: bool = True
    ) -> Dataset[Self]:
        """The rows that have been committed to a dataset, as a torch `Dataset`.

        Args:
            path: The directory.
            packed: Leave batches as packed rows, which is quicker than ordinary tensors.
            mmap: Map the shards, which must then stay as they are while the dataset lives.
            verify: Compare each shard with its checksums before its first rows are used.
        """
        from .._io.datasets.reading import Dataset

        return Dataset(cls, path, packed=packed, mmap=mmap, verify=verify)
