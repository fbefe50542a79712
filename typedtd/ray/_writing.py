"""Workers write a dataset's shards, and the driver commits them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ray.data import Dataset, Datasink
from ray.data.block import BlockAccessor

from .._io import SHARD_BYTES
from .._io.formats.datasets.cutting import write_shards
from .._io.formats.datasets.manifest import Shard
from .._io.formats.datasets.writing import Writer
from .._io.paths import FilePath, StorageOptions, place
from .._record import Record
from .._storage.packed import Layout
from ._blocks import from_block, in_driver, in_worker, record_class
from ._parcels import Parcel


def write(
    dataset: Dataset,
    path: FilePath,
    cls: type[Record],
    *,
    name: str = "",
    layout: Layout = "rows",
    shard_bytes: int = SHARD_BYTES,
    storage_options: StorageOptions = None,
    **options: Any,
) -> int:
    """Run a Ray dataset, and add its rows to a typedtd dataset in one commit. Gives that version.

    A job that fails adds nothing, and a task that Ray runs again adds its rows once.

    Args:
        dataset: Any Ray dataset whose columns fit.
        path: A folder or a URL that every worker can write to. It is made if it is not there.
        cls: The class of the rows.
        name: As in `writer`.
        layout: As in `writer`.
        shard_bytes: As in `writer`. A task that has fewer rows writes a smaller shard.
        storage_options: For the URL's driver. Workers get them too.
        options: For Ray's `write_datasink`, such as `concurrency`.
    """
    cls, folder = record_class(cls, "cls"), place(path, storage_options).absolute()
    with Writer(cls, folder, name, layout, shard_bytes) as writer, in_driver():
        sink = TypedtdDatasink(Parcel((cls, folder, writer._delegate())))
        dataset.write_datasink(sink, **options)
        for _, shards in sorted(sink.written):
            writer._take(shards)
    return writer.version


class TypedtdDatasink(Datasink[tuple[int, list[Shard]]]):  # type: ignore[misc]
    """Ray keeps the result of one run of each task, so no other run's shards are committed."""

    def __init__(self, destination: Parcel[Any]) -> None:
        self._destination = destination
        self.written: list[tuple[int, list[Shard]]] = []

    def write(self, blocks: Iterable[Any], ctx: Any) -> tuple[int, list[Shard]]:
        """The task's place among the others, and its shards."""
        cls, folder, order = self._destination.open()
        tables = (BlockAccessor.for_block(block).to_arrow() for block in blocks)
        records = (from_block(cls, table) for table in tables if table.num_rows)
        with in_worker():
            return ctx.task_idx, write_shards(cls, folder, order, records)

    def on_write_complete(self, write_result: Any) -> None:
        """Keep what the tasks have given."""
        self.written = write_result.write_returns
