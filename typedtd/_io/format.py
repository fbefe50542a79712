"""What a file format has to do, and what it gets for that."""

from __future__ import annotations

import abc
import functools
import pathlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import torch

from .._base.errors import Fault, ValidationError, plural
from .._leaves import Branch, Shape
from .._record import Record, cat
from .._storage.packed import checked_layout
from .atomic import replacing
from .chunks import Chunk
from .origins import passed_on
from .parts import Part, Runner
from .paths import FilePath
from .selection import Keys
from .spellings import Spellings
from .table import Table, slices_of

if TYPE_CHECKING:
    from .source import ChunkedFile

Data = dict[str, Any]
Progress = Callable[..., Any]
"""Opens a bar that has `update`: of fractions of a given total, or else of a count of rows."""


class ReadOptions(NamedTuple):
    """As in `load`."""

    verify: bool = True
    mmap: bool = False
    allow_pickle: bool = False
    whole: bool = False
    """Whether every row will be kept, so that large chunks cost nothing and save a copy."""
    robust_key: bool = True
    subpath: tuple[str, ...] = ()
    """The keys of the one nested record to read, for a format that `has_parts`."""
    outline: bool = False
    """Whether such a format gives meta tensors, and reads no data."""
    classes: Callable[[str, str], Iterable[Any]] | None = None
    """For such a format: the classes to try for a record, by the stored module and name."""
    keys: Keys = None
    """The only entries that are wanted. A format may give more, and skips a key that it lacks."""


USUAL = ReadOptions()


class WriteOptions(NamedTuple):
    """As in `save`."""

    layout: Any = "fields"
    batch: Shape | None = None
    """What the records make up together, if that is known."""
    blank: bool = False
    """Whether every tensor is all zeros, which need not be written."""
    robust_key: bool = True
    compression: str | int | None = None
    portable: bool = False
    """Whether to refuse a value that tensordict would not get back as it is."""
    mappable: bool = False
    """Whether to refuse a tensor that could not then be mapped for writing."""


class Description(NamedTuple):
    """What `typedtd inspect` shows of one file."""

    path: FilePath
    facts: dict[str, str]
    fields: Branch | None = None


class Format(abc.ABC):
    """A way to store records. `read` and `write` are enough for `save`, `load` and every command.

    The other methods work through those two. A format overrides the ones that it can do better.
    """

    is_flat = False
    """Whether it has just one batch dimension."""
    verifies_later = False
    """Whether a map that was loaded unverified is verified before it is saved."""
    has_parts = False
    """Whether it can read a nested record, or the shapes, without the rest."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abc.abstractmethod
    def read(self, path: FilePath, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
        """The file, arranged as a class wants it: at least one chunk, unless it has no fields."""

    @abc.abstractmethod
    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """Write one or more records of consecutive rows. The old file survives any failure."""

    # What a header tells

    def detect(self, path: FilePath) -> bool:
        """Whether the contents are of this format. One that has suffixes is told by those."""
        return False

    def stored_schema(self, path: FilePath) -> Data | None:
        """The schema that the file was saved with."""
        return None

    def stored_batch(self, path: FilePath) -> Shape | None:
        """The batch size of the whole file."""
        return None

    def needs_file(self, options: ReadOptions, name: pathlib.Path) -> bool:
        """For a directory at a URL, whether a reading may look into one of its files."""
        return True

    def list_keys(self, path: FilePath) -> list[tuple[str, ...]]:
        """The paths of the entries, for an error to offer."""
        return [
            key
            for each in self.describe(path)
            if each.fields is not None
            for key in paths_in(each.fields)
        ]

    # Whole files

    def infer_schema(self, path: FilePath, options: ReadOptions = USUAL) -> Data:
        """A schema that fits the file's values."""
        from .inference import infer_schema

        chunks = self.read(
            path, Record._classes.plain, ReadOptions(options.verify, keys=options.keys)
        )
        return infer_schema([(path, chunks)])

    def open(
        self, path: FilePath, cls: Any, *, converting: bool = False, options: ReadOptions = USUAL
    ) -> ChunkedFile:
        """The file as records of a class. A plain class gives way to the file's own schema."""
        from .._contract import build_class
        from .inference import inferred_class
        from .source import ChunkedFile

        if cls._schema is None:
            if stored := self.stored_schema(path):
                cls = build_class(stored)
            else:
                cls = inferred_class(self.infer_schema(path, options))
            converting = True
        batch = self.stored_batch(path)
        split = functools.partial(self.split, path, cls, options)
        return ChunkedFile(self.read(path, cls, options), cls, batch, converting, split)

    def split(self, path: FilePath, cls: Any, options: ReadOptions) -> list[Part]:
        """The chunks of `read`, in parts that other processes can read at the same time."""
        return [Part(functools.partial(self.read, path, cls, options))]

    def load(self, path: FilePath, cls: Any, options: ReadOptions) -> Record:
        """The file as one record, whose writes never reach it."""
        try:
            record = self.open(path, cls, options=options._replace(whole=True)).join()
        except ValidationError as error:
            raise ValidationError(error.errors, f"{path} as {cls.__name__}") from None
        return record if cls._schema else record._copy(plain=True)

    def share(self, path: FilePath, cls: Any, options: ReadOptions) -> tuple[Record, Any] | None:
        """A record whose writes reach the file, and any map to close. None if there is no such."""
        return None

    def save(self, path: FilePath, record: Record, options: WriteOptions) -> None:
        """Write one record, of any storage and on any device."""
        if checked_layout(options.layout) == "rows":
            raise ValueError(f"a {self.name} file has no packed rows; name it .safetensors")
        record._check_deeply()
        dense = record._densify_deeply(torch.strided)
        if not self.is_flat:  # rows are moved a slice at a time
            dense = dense._map_aliasing(lambda tensor: tensor.detach().cpu())
        self.write(path, [passed_on(record, dense)], options._replace(batch=record._batch))

    def validate(
        self, path: FilePath, cls: Any, progress: Progress, run: Runner | None = None
    ) -> tuple[list[Fault], str]:
        """Every way in which the file does not fit a class, and what was checked."""
        source = self.open(path, cls)
        try:
            with progress() as bar:
                for _ in source.records(scan=True, keep=False, advance=bar.update, run=run):
                    pass
        except ValidationError as error:
            return error.errors, ""
        return [], plural(source.rows, "row")

    def describe(self, path: FilePath) -> Iterator[Description]:
        """The file, and any others that it is made of."""
        source = self.open(path, Record._classes.plain)
        records = source.records(scan=False)
        first = next(records)
        is_whole = not sum(1 for _ in records)
        facts = {"format": self.name, "size": plural(source.rows, "row")}
        if not is_whole:
            facts["shapes"] = f"of the first {plural(first._batch[0], 'row')}"
        yield Description(path, facts, first)


class TableFormat(Format):
    """A format of rows and columns, which is read and written a bounded part at a time."""

    is_flat = True

    @abc.abstractmethod
    def read_tables(
        self, path: FilePath, spellings: Spellings, options: ReadOptions
    ) -> Iterator[Table]:
        """The columns of consecutive rows. `spellings` tells which names stand for fields."""

    @abc.abstractmethod
    def write_rows(self, file: BinaryIO, records: Iterable[Record]) -> None:
        """Write records of one batch dimension. `columns.writing` gives their columns."""

    def list_keys(self, path: FilePath) -> list[tuple[str, ...]]:
        """Those of the first rows."""
        return list(paths_in(next(self.read(path, Record._classes.plain, USUAL)).tree))

    def read(self, path: FilePath, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
        """A chunk for each table."""
        from .columns.reading import row_chunks

        spellings = Spellings(cls._schema, options.keys)
        return row_chunks(self.read_tables(path, spellings, options), spellings)

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """Write a bounded slice of rows at a time."""
        with replacing(path) as file:
            self.write_rows(file, slices_of(records))


def paths_in(branch: Branch) -> Iterator[tuple[str, ...]]:
    """Those of its entries, at any depth."""
    for key, entry in branch._data.items():
        yield (key,)
        yield from [(key, *path) for path in paths_in(entry)] if isinstance(entry, Branch) else ()


def joined(records: Iterable[Record], batch: Shape | None) -> Record:
    """Consecutive rows as one record, for a format that is written whole."""
    parts = list(records)
    if len(parts) == 1:
        return parts[0]
    record = cat([part._flatten_batch() for part in parts])
    return record if batch is None else record._reshape_batch((batch,))
