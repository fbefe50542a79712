"""Files, datasets and records as Ray datasets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data
from ray.data import Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata

from .._api.collection import TensorDict
from .._api.selecting import selected, to_paths
from .._base.errors import ValidationError, mismatch
from .._base.keys import NestedKey
from .._contract import build_class, migrations_of
from .._io import formats
from .._io.chunks import shifted
from .._io.format import Format, ReadOptions
from .._io.formats.datasets.format import DatasetDirectory
from .._io.formats.datasets.history import read_version
from .._io.parts import PART_BYTES, Part
from .._io.paths import FileList, FilePath, FilePaths, StorageOptions, place
from .._io.selection import Keys
from .._io.source import Checker, ChunkedFile
from .._io.table import check_flat, slices_of
from .._record import Record
from .._typed.selections import NeedsAllFields
from ._blocks import in_worker, record_class, to_block
from ._parcels import Classes, Parcel


def read(
    path: FilePaths,
    cls: type[Record] = TensorDict,
    *,
    keys: Iterable[NestedKey] | None = None,
    version: int | None = None,
    flatten: bool = False,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Dataset:
    """A Ray dataset of the rows at a path, in their order. Workers read, verify and check them.

    Args:
        path: Whatever `load` takes, if every worker can reach it.
        cls: The class to read them as, with its migrations. By default, the one that saved them.
        keys: The only fields to read.
        version: Of a typedtd dataset. By default, the one that is the newest now.
        flatten: Allow several batch dimensions, which become one.
        storage_options: For the URL's driver. Workers get them too.
        options: For Ray's `read_datasource`, such as `concurrency`.
    """
    at, cls = _absolute(path, storage_options), record_class(cls, "cls")
    found = formats.format_of(at)
    if isinstance(found, DatasetDirectory):
        found = DatasetDirectory(found.name, read_version(at, version))
    elif version is not None:
        raise ValueError(f"{at} is not a dataset, so it has no version")
    if cls._schema is None and not found.is_flat and (stored := found.stored_schema(at)):
        cls = build_class(stored)
    if keys is None:
        source, finish = _open(found, at, cls, None), None
    else:
        source, finish = _open_keys(found, at, cls, to_paths(keys))
    if not flatten and source.batch is not None and len(source.batch) != 1:
        raise _not_flat(source.batch)
    reader = partial(_blocks, source.checker(scan=False), finish, flatten)
    return _in_order(ray.data.read_datasource(TypedtdDatasource(source.split(), reader), **options))


def from_record(record: Record) -> Dataset:
    """A Ray dataset of a copy of a record's rows. It must have one batch dimension."""
    check_flat(record)
    return _in_order(ray.data.from_arrow(list(map(to_block, slices_of([record], PART_BYTES)))))


def _in_order(dataset: Dataset) -> Dataset:
    """By default, Ray gives blocks as they get ready. Whatever is made of this one inherits it."""
    dataset.context.execution_options.preserve_order = True
    return dataset


def _absolute(path: FilePaths, storage_options: StorageOptions) -> Any:
    """A worker has a current folder of its own."""
    if isinstance(path, (list, tuple)):
        return FileList([_absolute(each, storage_options) for each in path])
    return place(path, storage_options).absolute()  # type: ignore[arg-type]


def _open(found: Format, path: FilePath, cls: Any, keys: Keys) -> ChunkedFile:
    """Plain records need no class, so their files are spared the pass that infers one."""
    options = ReadOptions(keys=keys)
    if cls._schema is None and (batch := found.stored_batch(path)) is not None:
        split = partial(found.split, path, cls, options)
        return ChunkedFile(found.read(path, cls, options), cls, batch, False, split)
    return found.open(path, cls, options=options)


def _open_keys(
    found: Format, path: FilePath, cls: Any, paths: list[Any]
) -> tuple[ChunkedFile, Callable[[Any], Any]]:
    """The least that has to be read, and what takes the keys out of each record of that."""
    opened: list[ChunkedFile] = []

    def first_rows(part: Any, keys: Keys) -> Any:
        if keys is not None and cls._schema and any(migrations_of(cls).values()):
            raise NeedsAllFields  # any shard may be of an earlier version
        opened.append(_open(found, path, part, keys))
        return next(opened[-1].records(scan=False), TensorDict())

    selected(cls, paths, first_rows, partial(found.list_keys, path), path)
    return opened[-1], lambda record: selected(cls, paths, lambda *_: record, list, path)


def _not_flat(batch: tuple[int, ...]) -> Exception:
    hint = "Ray has one. Pass flatten=True"
    return mismatch("one batch dimension", f"batch size {list(batch)}", hint)


def _blocks(checker: Checker, finish: Any, flatten: bool, part: Part) -> Iterator[pa.Table]:
    source = ChunkedFile((), checker.cls, None, False)
    try:
        for record in source.merge(checker.check_part(part)):
            if not flatten and len(record._batch) != 1:
                raise _not_flat(record._batch)
            rows = record if len(record._batch) == 1 else record._flatten_batch()
            yield to_block(finish(rows) if finish else rows)
    except ValidationError as error:
        faults = [shifted(fault, part.start) for fault in error.errors]
        raise ValidationError(faults, error.subject) from None


class TypedtdDatasource(Datasource):  # type: ignore[misc]
    """A file's parts, as they were when it was made."""

    def __init__(self, parts: list[Part], reader: Callable[[Part], Any]) -> None:
        super().__init__()
        self._sizes = [(part.rows, part.bytes) for part in parts]
        self._reader = Parcel(reader, classes := Classes((reader, parts[0])))
        self._parts = [Parcel(part, classes) for part in parts]

    def estimate_inmemory_data_size(self) -> int | None:
        """Their stored size."""
        sizes: list[Any] = [size for _, size in self._sizes]
        return None if None in sizes else sum(sizes)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        """One for each part. Ray cuts their blocks smaller if it wants more."""
        tasks = []
        for parcel, (rows, size) in zip(self._parts, self._sizes, strict=True):
            task = partial(_read_part, self._reader, parcel)
            metadata = BlockMetadata(num_rows=rows, size_bytes=size, exec_stats=None)
            tasks.append(ReadTask(task, metadata, per_task_row_limit=per_task_row_limit))
        return tasks


def _read_part(reader: Parcel[Any], part: Parcel[Part]) -> Iterator[pa.Table]:
    with in_worker():
        yield from reader.open()(part.open())
