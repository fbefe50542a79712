"""The files' rows, one file after another."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from ...._base.errors import FileFormatError, ValidationError, plural
from ...._base.keys import Path
from ...._contract import build_class
from ...._record import Record
from ...chunks import Chunk, Origin
from ...columns.reading import row_chunks
from ...format import USUAL, Data, Description, Format, ReadOptions, WriteOptions
from ...inference import infer_schema, inferred_class
from ...parts import PART_BYTES, Part, grouped
from ...paths import FilePath, Place
from ...remote import Remote
from ...remote.pinned import Pinned
from ...source import ChunkedFile
from ...spellings import Spellings
from .. import FORMATS, named, reaching, suffixes
from ..datasets.history import read_version
from ..json.format import starts_with_row
from ..text import utf8_blocks
from . import partitions
from .finding import Member, has_tables, members_of


class _File(NamedTuple):
    """One of the files, ready to be read."""

    origin: Origin
    member: Member
    kind: str
    values: partitions.Values
    """The columns that its folders give."""
    inherited: partitions.Values
    """The same of the folders above the place that was named, which count if a class has them."""


class ManyFiles(Format):
    """A folder of tables at any depth, the files that a pattern matches, or a list of files."""

    is_flat = True

    def __init__(self, name: str, kind: str | None = None) -> None:
        """`kind` is the format of the files, if their names need not tell it."""
        super().__init__(name)
        self._kind = kind

    def detect(self, path: FilePath) -> bool:
        """Whether a folder has any table."""
        return has_tables(path)

    def read(self, path: FilePath, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
        """Each file's chunks, but for those without rows."""
        return _chunks(_prepared(self._find(path), cls, options), cls, options)

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """Refused."""
        raise FileFormatError(f"{path}: several files are read as one table, and not written")

    def stored_schema(self, path: FilePath) -> Data | None:
        """The first file's, if each has one."""
        schemas = _stored_schemas(self._find(path))
        return schemas[0] if all(schemas) else None

    def list_keys(self, path: FilePath) -> list[Path]:
        """Those of the first file that has any."""
        for file in self._find(path):
            with _reader(file) as (found, place):
                if keys := found.list_keys(place) if found else []:
                    return [*keys, *[(key,) for key in file.values]]
        return []

    def open(
        self, path: FilePath, cls: Any, *, converting: bool = False, options: ReadOptions = USUAL
    ) -> ChunkedFile:
        """A plain class gives way to the one that saved every file, or else to one that fits."""
        files = self._find(path)
        if options.whole:  # what is fetched for inference is kept
            files = [f._replace(member=f.member._replace(path=_pinned(f))) for f in files]
            _fetch_ahead(files, options)
        if cls._schema is None:
            cls, converting = _class_of(files, path, cls, options), True
        files = _prepared(files, cls, options)
        split = functools.partial(_parts, files, cls, options)
        return ChunkedFile(_chunks(files, cls, options), cls, None, converting, split)

    def split(self, path: FilePath, cls: Any, options: ReadOptions) -> list[Part]:
        """Small files together, and large ones as their format splits them."""
        return _parts(_prepared(self._find(path), cls, options), cls, options)

    def describe(self, path: FilePath) -> Iterator[Description]:
        """The table, and how many files it has."""
        files = self._find(path)
        kinds = " and ".join(sorted({file.kind for file in files}))
        for whole in super().describe(path):
            yield whole._replace(
                facts=whole.facts | {"format": plural(len(files), f"{kinds} file")}
            )

    def _find(self, path: FilePath) -> list[_File]:
        files = []
        for at, member in enumerate(members_of(path, self._kind)):
            if (kind := self._kind or member.kind) is None:
                raise FileFormatError(
                    f"{member.path}: its name says no format. Those that are read: {suffixes()}"
                )
            above = str(member.path.parent).replace("\\", "/").split("/")
            values, inherited = map(partitions.values_in, (member.folders, above))
            files.append(_File(Origin(at, str(member.path)), member, kind, values, inherited))
        return files


def _pinned(file: _File) -> Place:
    return Pinned.of(path) if isinstance(path := file.member.path, Remote) else path


def _fetch_ahead(files: list[_File], options: ReadOptions) -> None:
    """Fetch remote tables at once: all of each, or its footer. Reading meets any failure again."""

    def fetch(file: _File) -> None:
        path, is_columnar = file.member.path, file.kind in ("parquet", "arrow")
        assert isinstance(path, Pinned)
        if is_columnar and options.keys:
            named(file.kind).list_keys(path)
        elif is_columnar or FORMATS[file.kind].is_text:
            path.fetch_copy()

    with ThreadPoolExecutor(8) as pool, contextlib.suppress(OSError, FileFormatError):
        list(pool.map(fetch, [file for file in files if isinstance(file.member.path, Pinned)]))


def _prepared(files: list[_File], cls: Any, options: ReadOptions) -> list[_File]:
    """The files, with their folders' values as a class wants them."""
    spellings = Spellings(cls._schema, options.keys)

    def is_asked_for(key: str) -> bool:
        return spellings.find([key]) is not None or (key,) in (options.keys or ())

    texts = [
        {key: text for key, text in file.inherited.items() if is_asked_for(key)} | file.values
        for file in files
    ]
    values = partitions.typed(texts, spellings)
    return [file._replace(values=own) for file, own in zip(files, values, strict=True)]


def _stored_schemas(files: list[_File]) -> list[Data | None]:
    """Up to the first file that has none."""
    found: list[Data | None] = []
    for file in files:
        found.append(reaching(file.kind, file.member.path).stored_schema(file.member.path))
        if found[-1] is None:
            break
    return found


def _class_of(files: list[_File], path: FilePath, plain: Any, options: ReadOptions) -> Any:
    if not (options.whole or options.keys or any(file.values for file in files)):
        first, *others = _stored_schemas(files)
        if first and all(other == first for other in others):
            return build_class(first)
    chunks = _chunks(_prepared(files, plain, options), plain, options)
    return inferred_class(infer_schema([(path, chunks)]))


@contextlib.contextmanager
def _reader(file: _File) -> Iterator[tuple[Format | None, Any]]:
    """The format, or None if it has no columns; and the path for it. Faults name the file."""
    path: Any = _pinned(file)
    try:
        if file.member.is_dataset and not read_version(path).rows:
            yield None, path
            return
        if not FORMATS[file.kind].is_text:
            yield reaching(file.kind, path), path
            return
        copy = path.fetch_copy().standing_in() if isinstance(path, Pinned) else None
        with copy or contextlib.nullcontext(path) as path:
            yield _text_format(file.kind, path), path
    except ValidationError as error:
        faults = [replace(fault, file=file.origin.name) for fault in error.errors]
        raise ValidationError(faults, error.subject) from None


def _text_format(kind: str, path: Place) -> Format | None:
    """Spark and Ray call their JSON lines .json, and leave empty files."""
    with contextlib.closing(utf8_blocks(path, 1 << 16)) as blocks:
        start = next(filter(None, map(bytes.lstrip, blocks)), b"")
    if kind == "json" and starts_with_row(start):
        return named("jsonl")
    return named(kind) if start else None


def _read(file: _File, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
    with _reader(file) as (found, path):
        if found is not None:
            if len(found.stored_batch(path) or (0,)) != 1:
                raise FileFormatError(f"{path}: it has several batch dimensions, and a table one")
            yield from _placed(file, lambda: found.read(path, cls, options), cls, options)


def _placed(
    file: _File, read: Callable[[], Iterable[Chunk]], cls: Any, options: ReadOptions
) -> Iterator[Chunk]:
    spellings = Spellings(cls._schema, options.keys)
    for chunk in read():
        if not chunk.tree._batch:
            raise FileFormatError(f"{file.origin.name}: it has no rows to join with others")
        yield partitions.with_columns(chunk, file.values, spellings)._replace(origin=file.origin)


def _has_rows(chunk: Chunk) -> bool:
    return math.prod(chunk.tree._batch) > 0


def _chunks(files: list[_File], cls: Any, options: ReadOptions) -> Iterator[Chunk]:
    """Writers guess the types of an empty part, so one counts only if all are empty."""
    empty, has_rows = None, False
    for chunk in itertools.chain.from_iterable(_read(file, cls, options) for file in files):
        if _has_rows(chunk):
            has_rows = True
            yield chunk
        elif empty is None:
            empty = chunk
    if not has_rows:
        yield empty or next(row_chunks([], Spellings(cls._schema)))


def _parts(files: list[_File], cls: Any, options: ReadOptions) -> list[Part]:
    def is_large(file: _File) -> bool:
        is_binary = not FORMATS[file.kind].is_text
        return file.member.is_dataset or (is_binary and (file.member.size or 0) > PART_BYTES)

    def full(read: Callable[..., Iterable[Chunk]], *arguments: Any) -> Callable[[], Any]:
        return lambda: filter(_has_rows, read(*arguments, cls, options))

    if not _has_rows(next(_chunks(files, cls, options))):
        return [Part(functools.partial(_chunks, files, cls, options))]
    parts = []
    for large, run in itertools.groupby(files, is_large):
        if not large:
            groups = grouped(run, lambda file: file.member.size or PART_BYTES)
            parts += [Part(full(_chunks, group)) for group in groups]
            continue
        for file in run:
            own = reaching(file.kind, file.member.path).split(file.member.path, cls, options)
            parts += [part._replace(read=full(_placed, file, part.read)) for part in own]
    return parts
