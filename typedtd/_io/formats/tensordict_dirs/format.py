"""A tensordict directory, and an archive of one, as formats."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...._base.errors import FileFormatError
from ...._record import Record
from ...chunks import Chunk, record_chunk
from ...doubts import doubt
from ...format import Description, Format, ReadOptions, WriteOptions, joined
from ...maps import check_mapped
from ...paths import FilePath, place
from ...remote import Remote
from ...remote.folders import PENDING
from . import writer, zips
from .files import DirectoryFiles, Files
from .names import COMMITTED, META
from .reader import Reader
from .remote import is_needed
from .saving import blocks_of, put_save


class TensorDictDirectory(Format):
    """A directory for each record, and a file for each tensor."""

    verifies_later = True
    has_parts = True
    _files: type[Files] = DirectoryFiles
    _title = "tensordict directory"

    def detect(self, path: FilePath) -> bool:
        """Whether it has tensordict's description of itself."""
        marks = (META, PENDING) if isinstance(folder := place(path), Remote) else (META, COMMITTED)
        return any((folder / mark).exists() for mark in marks)

    def needs_file(self, options: ReadOptions, name: Path) -> bool:
        """Not the tensors of other keys."""
        return is_needed(options, name)

    def read(self, path: FilePath, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
        """One chunk, which is mapped, as it may be larger than memory."""
        record = self.load(path, cls, ReadOptions(options.verify, True, keys=options.keys))
        yield record_chunk(record._densify_deeply(torch.strided))

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """All rows at once."""
        self.save(path, joined(records, options.batch), options)

    def load(self, path: FilePath, cls: Any, options: ReadOptions) -> Record:
        """A lazy stack stays one."""
        reader = Reader(self._files(Path(path), options))
        record = reader.read(cls)
        if options.mmap and not options.verify and reader.files.has_checksums:
            absolute = os.path.abspath(path)  # noqa: PTH100
            doubt(record._tensors(), partial(self._verify, absolute, options))
        return record

    def _verify(self, path: FilePath, options: ReadOptions) -> None:
        try:
            self.load(path, Record._classes.plain, options._replace(verify=True))
        except FileNotFoundError:
            raise FileFormatError(f"{path}: it has gone, and was never verified") from None

    def share(self, path: FilePath, cls: Any, options: ReadOptions) -> tuple[Record, Any]:
        """Without `verify`, what it holds is accepted."""
        # A tensor that is made in inference mode does not count its writes.
        with torch.inference_mode(False):
            reader = Reader(self._files(Path(path), options, writable=True))
            record = reader.read(cls)
        check_mapped(record, path)
        return record, reader.files.closer(reader.start)

    def save(self, path: FilePath, record: Record, options: WriteOptions) -> None:
        """A lazy stack is written as one."""
        if options.layout != "fields":
            raise ValueError(f"a {self._title} has no packed rows; name a file .safetensors")
        self._write(path, record, options)

    def _write(self, path: FilePath, record: Record, options: WriteOptions) -> None:
        put_save(writer.files_of(record, options), path, blank=options.blank)

    def describe(self, path: FilePath) -> Iterator[Description]:
        """From its maps, without reading them."""
        record = self.load(path, Record._classes.plain, ReadOptions(verify=False, mmap=True))
        yield Description(path, {"format": self._title}, record)


class TensorDictArchive(TensorDictDirectory):
    """The same files in one zip file, whose checksums are the zip format's."""

    _files = zips.ArchiveFiles
    _title = "tensordict archive"

    def detect(self, path: FilePath) -> bool:
        """Whether it is a zip file with such a description."""
        return zips.is_archive(path)

    def _write(self, path: FilePath, record: Record, options: WriteOptions) -> None:
        members = {name: blocks_of(part) for name, part in writer.files_of(record, options).items()}
        zips.write_archive(path, members, options.compression)
