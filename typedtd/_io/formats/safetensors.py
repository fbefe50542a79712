"""Record files, and plain safetensors files."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._base.errors import Fault, FileFormatError, brief, dotted, plural
from ..._leaves import Shape
from ..._record import Record
from ..._schema import ValidationOptions
from ..._storage.buffers import zeroed
from ..._storage.packed import block_of, checked_layout, pack
from ..._typed.migrations import needs_migration
from ..chunks import Chunk
from ..format import Data, Description, Format, Progress, ReadOptions, WriteOptions
from ..paths import FilePath
from ..recordfile.opening import read_file, saved_in_place, share_anyway, share_file
from ..recordfile.reader import RecordFile
from ..recordfile.safetensors import MAX_HEADER
from ..recordfile.spool import write_parts
from ..recordfile.validating import validate_file
from ..recordfile.writer import write_record


class Safetensors(Format):
    """A safetensors file, with the record's structure in its header."""

    verifies_later = True

    def detect(self, path: FilePath) -> bool:
        """Whether it starts with a header's length, and then a header."""
        with Path(path).open("rb") as file:
            head = file.read(9)
        return head[8:] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER

    def stored_schema(self, path: FilePath) -> Data | None:
        """The schema in its header."""
        with RecordFile(path) as file:
            return schema_in(file, path)

    def stored_batch(self, path: FilePath) -> Shape | None:
        """That of a record file. A plain one states none."""
        with RecordFile(path) as file:
            return file.batch if file.is_record else None

    def read(self, path: FilePath, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
        """A window of rows at a time."""
        with RecordFile(path) as file:
            yield from chunks_in(file, cls)

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """In bounded memory."""
        write_parts(records, options.batch, path)

    def load(self, path: FilePath, cls: Any, options: ReadOptions) -> Record:
        """In one piece, which is mapped only if that is asked for."""
        record: Record = read_file(cls, path, verify=options.verify, mmap=options.mmap)
        return record

    def share(self, path: FilePath, cls: Any, options: ReadOptions) -> tuple[Record, Any]:
        """One that fails its checksums goes on failing them."""
        return share_file(cls, path, verify=True) if options.verify else share_anyway(cls, path)

    def save(self, path: FilePath, record: Record, options: WriteOptions) -> None:
        """A record that is mapped from this file is written to the disk, and stays mapped."""
        layout, blank = options.layout, options.blank
        record = record._fetch()
        record._check_deeply()
        if saved_in_place(record, path, checked_layout(layout)):
            return
        if layout == "rows" and block_of(record) is None:
            source = record._dense()._aliased(torch.detach)
            record = pack(source, _nothing, copying=False) if blank else pack(source, zeroed)
        block = block_of(record) if layout == "rows" else None
        write_record(record, path, (block.layout, block.buffer) if block else None, blank)

    def validate(self, path: FilePath, cls: Any, progress: Progress) -> tuple[list[Fault], str]:
        """Against the whole file's shapes, unless it has to be migrated."""
        with RecordFile(path) as file:
            file.check_closed()
            if not (cls._schema and needs_migration(cls._schema, file.outline(cls._schema))):
                rows, tensors = math.prod(file.batch), file.tensor_count
                size = plural(rows, "row") if file.batch else plural(tensors, "tensor")
                sums = "checksums match" if file.has_checksums else "no checksums to compare"
                with progress(1 + 1e-9) as bar:
                    return validate_file(cls, file, bar.update), f"{size}, {sums}"
        faults, facts = super().validate(path, cls, progress)
        return faults, f"{facts}, once migrated"

    def describe(self, path: FilePath) -> Iterator[Description]:
        """From its header alone."""
        with RecordFile(path) as file:
            yield description_of(file)


def schema_in(file: RecordFile, path: FilePath) -> Data | None:
    """The schema that an open file was saved with. An error blames `path`."""
    from ..._contract.snapshot import checked

    file.check_header()
    try:
        return file.schema and checked(file.schema)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise FileFormatError(f"{path}: the schema in its header is damaged: {error}") from None


def chunks_in(file: RecordFile, cls: Any) -> Iterator[Chunk]:
    """An open file's windows, once it is verified."""
    file.check_header()
    file.verify()
    for window in file.windows():
        yield Chunk(file.read(cls._schema, window), ValidationOptions())


def description_of(file: RecordFile) -> Description:
    """What an open file's header says."""
    tree = file.outline(None)
    file.check_header()
    facts = {"format": "typedtd record" if file.is_record else "plain safetensors"}
    if file.schema:
        facts["class"] = f"{dotted((str(file.schema.get('name')),))}, version {tree.version}"
    if file.is_record:
        facts["batch size"] = str(list(file.batch))
    if tree.names:
        facts["names"] = brief(list(tree.names))
    facts["size"] = f"{file.size:,} bytes in {plural(file.tensor_count, 'tensor')}"
    facts["checksums"] = "present" if file.has_checksums else "none"
    if file.is_open:
        facts["checksums"] += ", as it has been mapped for writing and not closed"
    if file.notes:
        facts["notes"] = brief(file.notes)
    return Description(file.path, facts, tree)


def _nothing(shape: Shape, dtype: torch.dtype, device: Any) -> Tensor:
    """Rows of zeros that take the memory of one."""
    return torch.zeros(shape[-1], dtype=dtype, device="cpu").expand(shape)
