"""A dataset as one file: all of its shards, in order."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...._base.errors import FileFormatError, plural
from ...._leaves import Shape
from ...._record import Record, cat
from ... import SHARD_BYTES
from ...chunks import Chunk
from ...format import Data, Description, Format, ReadOptions, WriteOptions
from ...paths import FilePath
from ...raw import check_room
from ..recordfile.format import chunks_in, description_of, schema_in
from ..recordfile.opening import prepare, whole
from ..recordfile.reader import RecordFile
from .manifest import Shard, is_dataset, read_manifest
from .writing import Writer


class DatasetDirectory(Format):
    """A directory of record files, and a manifest."""

    def detect(self, path: FilePath) -> bool:
        """Whether it has a manifest."""
        return is_dataset(path)

    def stored_schema(self, path: FilePath) -> Data | None:
        """That of its first shard."""
        for file in _opened(path, read_manifest(path)):
            return schema_in(file, path)
        return None

    def stored_batch(self, path: FilePath) -> Shape:
        """Its rows lie along the first dimension."""
        shards = _committed(path)
        return (sum(shard.rows for shard in shards), *next(_opened(path, shards)).batch[1:])

    def read(self, path: FilePath, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
        """Each shard's windows."""
        for file in _opened(path, read_manifest(path)):
            yield from chunks_in(file, cls)

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """Commit all rows to a new dataset at once."""
        remaining = iter(records)
        first = next(remaining)
        writer = Writer(type(first), path, "", "rows", SHARD_BYTES)
        try:
            with writer:
                for record in itertools.chain([first], remaining):
                    writer.append(record)
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)
            raise

    def load(self, path: FilePath, cls: Any, options: ReadOptions) -> Record:
        """Each shard in one piece, and then all joined."""
        shards = _committed(path)
        check_room(path, sum([shard.bytes for shard in shards]))
        records: list[Record] = []
        for file in _opened(path, shards):
            prepare(file, verify=options.verify, mmap=False)
            records.append(whole(cls, file))
        return records[0] if len(records) == 1 else cat(records)

    def describe(self, path: FilePath) -> Iterator[Description]:
        """The manifest's totals, and then the first shard."""
        shards = read_manifest(path)
        rows, size = sum(shard.rows for shard in shards), sum(shard.bytes for shard in shards)
        totals = f"{plural(rows, 'row')} in {plural(len(shards), 'shard')}, {size:,} bytes"
        yield Description(path, {"format": "typedtd dataset", "size": totals})
        yield from map(description_of, _opened(path, shards[:1]))


def _committed(path: FilePath) -> list[Shard]:
    if shards := read_manifest(path):
        return shards
    raise FileFormatError(f"{path}: no rows have been committed to it")


def _opened(path: FilePath, shards: list[Shard]) -> Iterator[RecordFile]:
    """Each shard's file, open until the next is asked for."""
    for shard in shards:
        with shard.open_in(Path(path)) as file:
            file.check_header()
            yield file
