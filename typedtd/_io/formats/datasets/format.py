"""A dataset as one file: all of its shards, in order."""

from __future__ import annotations

import contextlib
import itertools
import shutil
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ...._base.errors import Fault, FileFormatError, plural
from ...._leaves import Shape
from ...._record import Record, cat
from ... import SHARD_BYTES
from ...chunks import Chunk
from ...format import USUAL, Data, Description, Format, Progress, ReadOptions, WriteOptions
from ...parts import Part, Runner, grouped
from ...paths import FilePath, place
from ...raw import check_room
from ...source import ChunkedFile
from ..recordfile.format import chunks_in, description_of, loaded, schema_in
from ..recordfile.reader import RecordFile
from .history import Version, read_version
from .manifest import MANIFEST, Shard, is_dataset
from .threads import mapping
from .writing import Writer


class DatasetDirectory(Format):
    """A directory of record files, and the commits that list them."""

    def __init__(self, name: str, version: Version | None = None) -> None:
        super().__init__(name)
        self._version = version
        """The one to read, if not the newest."""

    def _shards(self, path: FilePath) -> list[Shard]:
        return (self._version or read_version(place(path))).shards

    def _committed(self, path: FilePath) -> list[Shard]:
        if shards := self._shards(path):
            return shards
        raise FileFormatError(f"{path}: no rows have been committed to it")

    def open(
        self, path: FilePath, cls: Any, *, converting: bool = False, options: ReadOptions = USUAL
    ) -> ChunkedFile:
        """One version throughout, whatever is committed meanwhile."""
        fixed = DatasetDirectory(self.name, self._version or read_version(place(path)))
        return Format.open(fixed, path, cls, converting=converting, options=options)

    def detect(self, path: FilePath) -> bool:
        """Whether it has a manifest."""
        return is_dataset(path)

    def stored_schema(self, path: FilePath) -> Data | None:
        """That of its first shard."""
        for file in _opened(path, self._shards(path)):
            return schema_in(file, path)
        return None

    def stored_batch(self, path: FilePath) -> Shape:
        """Its rows lie along the first dimension."""
        shards = self._committed(path)
        return (sum(shard.rows for shard in shards), *next(_opened(path, shards)).batch[1:])

    def read(self, path: FilePath, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
        """Each shard's windows."""
        yield from _chunks(path, self._shards(path), cls, options)

    def split(self, path: FilePath, cls: Any, options: ReadOptions) -> list[Part]:
        """A shard each, or several small ones."""
        parts, start = [], 0
        for group in grouped(self._shards(path), lambda shard: shard.bytes):
            rows, size = sum(s.rows for s in group), sum(s.bytes for s in group)
            parts.append(Part(partial(_chunks, path, group, cls, options), rows, size, start))
            start += rows
        return parts

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """Commit all rows to a new dataset at once."""
        remaining = iter(records)
        first = next(remaining)
        with new_dataset(type(first), path) as writer:
            for record in itertools.chain([first], remaining):
                writer.append(record)

    def load(self, path: FilePath, cls: Any, options: ReadOptions) -> Record:
        """Each shard in one piece, and then all joined."""
        shards = self._committed(path)
        check_room(path, _bytes_wanted(path, shards, options))
        folder = place(path)

        def load_one(shard: Shard) -> Record:
            with shard.open_in(folder) as file:
                file.check_header()
                return loaded(cls, file, options._replace(mmap=False))

        with mapping(folder, len(shards)) as each:
            records: list[Record] = list(each(load_one, shards))
        return records[0] if len(records) == 1 else cat(records)

    def validate(
        self, path: FilePath, cls: Any, progress: Progress, run: Runner | None = None
    ) -> tuple[list[Fault], str]:
        """Also the file of each commit, which a reader skips if a summary repeats it."""
        read_version(place(path), spans=(1,))
        return super().validate(path, cls, progress, run)

    def describe(self, path: FilePath) -> Iterator[Description]:
        """The newest version's totals, and then the first shard."""
        version = read_version(place(path))
        shards, size = version.shards, sum(shard.bytes for shard in version.shards)
        totals = f"{plural(version.rows, 'row')} in {plural(len(shards), 'shard')}, {size:,} bytes"
        facts = {"format": "typedtd dataset", "version": str(version.number), "size": totals}
        yield Description(path, facts)
        yield from map(description_of, _opened(path, shards[:1]))


@contextlib.contextmanager
def new_dataset(cls: Any, path: FilePath) -> Iterator[Writer[Any]]:
    """A writer of a dataset's first version. If the block fails, no dataset is left."""
    folder = place(path)
    writer: Writer[Any] = Writer(cls, folder, "", "rows", SHARD_BYTES)
    try:
        with writer:
            yield writer
    except BaseException:
        with contextlib.suppress(OSError, FileFormatError):
            if not read_version(folder).shards:
                (folder / MANIFEST).unlink()
                if isinstance(folder, Path):
                    shutil.rmtree(folder)
        raise


def _chunks(path: FilePath, shards: list[Shard], cls: Any, options: ReadOptions) -> Iterator[Chunk]:
    for file in _opened(path, shards):
        yield from chunks_in(file, cls, options.keys)


def _bytes_wanted(path: FilePath, shards: list[Shard], options: ReadOptions) -> int:
    """Some keys are taken to have the share of all shards that they have of the first."""
    total = sum([shard.bytes for shard in shards])
    if options.keys is None:
        return total
    with shards[0].open_in(place(path)) as file:
        file.select(options.keys)
        return total * sum([tensor.nbytes for tensor in file.tensors.values()]) // file.size


def _opened(path: FilePath, shards: list[Shard]) -> Iterator[RecordFile]:
    """Each shard's file, open until the next is asked for."""
    for shard in shards:
        with shard.open_in(place(path)) as file:
            file.check_header()
            yield file
