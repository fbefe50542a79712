"""Record files, and plain safetensors files, as a `Format`."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._base.errors import Fault, FileFormatError, ValidationError, brief, dotted, plural
from ...._base.keys import Path
from ...._leaves import Shape, Tree
from ...._record import Record, batch_of
from ...._schema import ValidationOptions, audit
from ...._storage.buffers import zeroed
from ...._storage.packed import block_of, checked_layout, pack
from ...._typed.migrations import needs_migration
from ...chunks import Chunk, merge_fault
from ...doubts import doubt
from ...format import Data, Description, Format, Progress, ReadOptions, WriteOptions
from ...maps import identity_of
from ...parts import Part, Runner
from ...paths import FilePath, place
from ...raw import stamp_of
from .local import LocalFile
from .opening import prepare, saved_in_place, share_anyway, share_file, whole
from .reader import RecordFile
from .safetensors import MAX_HEADER
from .stretches import stretches
from .unpacker import RowWindow
from .writer import write_parts, write_record

_UNSCANNED = ValidationOptions(scanning=False)


class Safetensors(Format):
    """A safetensors file, with the record's structure in its header."""

    verifies_later = True

    def detect(self, path: FilePath) -> bool:
        """Whether it starts with a header's length, and then a header."""
        with place(path).open("rb") as file:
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
            yield from chunks_in(file, cls, options.keys)

    def split(self, path: FilePath, cls: Any, options: ReadOptions) -> list[Part]:
        """Some windows each. A local file is verified here, as that takes all of it."""
        with RecordFile(path) as file:
            _verify(file, options.keys)
            return [stretch.part(cls) for stretch in stretches(path, file, options.keys)]

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """In bounded memory."""
        write_parts(records, options.batch, path)

    def load(self, path: FilePath, cls: Any, options: ReadOptions) -> Record:
        """In one piece, which is mapped only if that is asked for, and it is local."""
        with RecordFile(path, outlined=False) as file:
            mmap = options.mmap and file.blocks is None
            record = loaded(cls, file, options._replace(mmap=mmap))
            if mmap and file.has_checksums:
                doubt(record._tensors(), _MappedFile(file.local, is_verified=options.verify))
        return record

    def share(self, path: FilePath, cls: Any, options: ReadOptions) -> tuple[Record, Any]:
        """One that fails its checksums goes on failing them."""
        return share_file(cls, path, verify=True) if options.verify else share_anyway(cls, path)

    def save(self, path: FilePath, record: Record, options: WriteOptions) -> None:
        """A record that is mapped from this file is written to the disk, and stays mapped."""
        layout, blank = options.layout, options.blank
        record = record._fetch_local()
        record._check_deeply()
        if saved_in_place(record, path, checked_layout(layout)):
            return
        if layout == "rows" and block_of(record) is None:
            source = record._make_dense()._map_aliasing(torch.detach)
            record = pack(source, _nothing, copying=False) if blank else pack(source, zeroed)
        block = block_of(record) if layout == "rows" else None
        write_record(record, path, (block.layout, block.buffer) if block else None, blank)

    def validate(
        self, path: FilePath, cls: Any, progress: Progress, run: Runner | None = None
    ) -> tuple[list[Fault], str]:
        """Against the whole file's shapes, unless it has to be migrated."""
        with RecordFile(path) as file:
            file.check_closed()
            if not (cls._schema and needs_migration(cls._schema, file.outline(cls._schema))):
                rows, tensors = math.prod(file.batch), file.tensor_count
                size = plural(rows, "row") if file.batch else plural(tensors, "tensor")
                sums = "checksums match" if file.has_checksums else "no checksums to compare"
                with progress(1 + 1e-9) as bar:
                    jobs = None if run is None else partial(_run_stretches, run, path, file)
                    return validate_file(cls, file, bar.update, jobs), f"{size}, {sums}"
        faults, facts = super().validate(path, cls, progress, run)
        return faults, f"{facts}, once migrated"

    def describe(self, path: FilePath) -> Iterator[Description]:
        """From its header alone."""
        with RecordFile(path) as file:
            yield description_of(file)


def loaded(cls: Any, file: RecordFile, options: ReadOptions) -> Record:
    """An open file as a record, without the entries that are not asked for."""
    keys = (options.subpath,) if options.subpath else options.keys
    if keys is not None:
        file.select(keys)
    prepare(file, verify=options.verify, mmap=options.mmap)
    record: Record = whole(cls, file)
    # Packed rows hold the other fields too.
    is_spread = keys is not None and file.buffer is not None and not options.mmap
    return record._make_contiguous() if is_spread else record


def schema_in(file: RecordFile, path: FilePath) -> Data | None:
    """The schema that an open file was saved with. An error blames `path`."""
    from ...._contract.snapshot import checked

    file.check_header()
    try:
        return file.schema and checked(file.schema)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise FileFormatError(f"{path}: the schema in its header is damaged: {error}") from None


def _verify(file: RecordFile, keys: Sequence[Path] | None) -> None:
    file.check_header()
    if keys is not None:
        file.select(keys)
    file.verify()


def chunks_in(file: RecordFile, cls: Any, keys: Sequence[Path] | None = None) -> Iterator[Chunk]:
    """An open file's windows, once it is verified."""
    _verify(file, keys)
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


class _MappedFile:
    """Tells whether a mapped file still holds what its checksums said when it was loaded."""

    def __init__(self, file: LocalFile, *, is_verified: bool) -> None:
        self._path, self._is_verified = os.path.abspath(file.path), is_verified  # noqa: PTH100
        self._identity, self._stamp = file.identity, stamp_of(file.status)

    def __call__(self) -> None:
        if identity_of(self._path) != self._identity:
            if not self._is_verified:
                raise FileFormatError(f"{self._path}: it has gone, and was never verified")
        elif stamp_of(os.stat(self._path)) != self._stamp:  # noqa: PTH116
            raise FileFormatError(f"{self._path}: it has been changed since it was mapped")
        elif not self._is_verified:
            with RecordFile(self._path) as file:
                file.verify()
            self._is_verified = True


def validate_file(
    cls: type[Record],
    file: RecordFile,
    advance: Callable[[float], object] = float,
    run: Callable[[Any], Iterable[Any]] | None = None,
) -> list[Fault]:
    """Every way in which a file does not fit a class, found one window of rows at a time.

    Raises FileFormatError if the file is damaged. `advance` hears each fraction of the work done.
    `run` has the windows read and checked elsewhere.
    """
    share = 0.5 if file.has_checksums and file.blocks is None else 1.0
    if file.has_checksums:
        file.verify(lambda nbytes: advance(share * nbytes / file.size))
    outline = file.outline(cls._schema)
    batch, structural = outline._batch, []
    try:
        batch = batch_of(cls, outline)
        cls._adopt(outline, batch, _UNSCANNED)
    except ValidationError as error:
        structural = error.errors
    blamed = {fault.path for fault in structural}
    found: dict[tuple[Any, ...], Fault] = {}
    check = partial(_check_windows, cls, None if file.is_record else batch)
    if run is None:
        checked = check((window, file.read(cls._schema, window)) for window in file.windows())
    else:
        checked = run(lambda stretch: check(stretch.trees(cls)))
    for window, faults in checked:
        for fault in faults:
            # A field's structure is reported once, with the whole file's shapes.
            if fault.count is not None or not structural:
                merge_fault(found, _located(fault, window, file.batch))
            elif not any(fault.path[: len(path)] == path for path in blamed):
                merge_fault(found, fault)
        advance(share * math.prod(window.batch) / max(math.prod(file.batch), 1))
    return structural + list(found.values())


def _run_stretches(run: Runner, path: FilePath, file: RecordFile, job: Any) -> Iterable[Any]:
    return run([partial(job, stretch) for stretch in stretches(path, file)])


def _check_windows(
    cls: type[Record], batch: Shape | None, trees: Iterable[tuple[RowWindow, Tree]]
) -> Iterable[tuple[RowWindow, list[Fault]]]:
    for window, tree in trees:
        yield window, _window_faults(cls, tree, window.batch if batch is None else batch)


def _window_faults(cls: type[Record], tree: Tree, batch: Shape) -> list[Fault]:
    try:
        record = cls._adopt(tree, batch, _UNSCANNED)
    except ValidationError:
        return audit(cls._schema, tree, batch)
    return audit(cls._schema, record)


def _located(fault: Fault, window: RowWindow, batch: Shape) -> Fault:
    """A fault with its rows counted from the start of the file."""
    if not (window.start and fault.rows):
        return fault
    corner = [int(at) for at in np.unravel_index(window.start, batch)]

    def moved(row: Any) -> Any:
        if isinstance(row, int):
            return row + corner[0]
        return (*[at + by for at, by in zip(row, corner, strict=False)], *row[len(corner) :])

    return dataclasses.replace(fault, rows=tuple(map(moved, fault.rows)))
