"""A tensordict directory as a `Format`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ...._record import Record
from ...chunks import Chunk, record_chunk
from ...format import Description, Format, ReadOptions, WriteOptions, joined
from ...maps import check_mapped
from ...paths import FilePath
from . import reader, writer
from .files import META
from .reader import as_class


class TensorDictDirectory(Format):
    """A directory for each record, and a file for each tensor."""

    def detect(self, path: FilePath) -> bool:
        """Whether it has tensordict's description of itself."""
        return Path(path, META).exists()

    def read(self, path: FilePath, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
        """One chunk, which is mapped, as it may be larger than memory."""
        yield record_chunk(
            self.load(path, cls, ReadOptions(mmap=True))._densify_deeply(torch.strided)
        )

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """All rows at once."""
        writer.write(joined(records, options.batch), path)

    def load(self, path: FilePath, cls: Any, options: ReadOptions) -> Record:
        """A lazy stack stays one."""
        plain = reader.read(path, mmap=options.mmap, allow_pickle=options.allow_pickle)
        record: Record = as_class(cls, plain, os.fspath(path))
        return record

    def share(self, path: FilePath, cls: Any, options: ReadOptions) -> tuple[Record, None]:
        """It has no checksums, so nothing needs closing."""
        plain = reader.read(path, writable=True, allow_pickle=options.allow_pickle)
        record = as_class(cls, plain, os.fspath(path))
        check_mapped(record, path)
        return record, None

    def save(self, path: FilePath, record: Record, options: WriteOptions) -> None:
        """A lazy stack is written as one."""
        writer.write(record, path)

    def describe(self, path: FilePath) -> Iterator[Description]:
        """From its maps, without reading them."""
        record = self.load(path, Record._classes.plain, ReadOptions(mmap=True))
        yield Description(path, {"format": "tensordict directory"}, record)
