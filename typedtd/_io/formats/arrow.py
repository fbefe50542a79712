"""Parquet and Arrow IPC."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import pyarrow as pa
import pyarrow.parquet as pq

from ..._base.errors import FileFormatError, ValidationError, gather, mismatch
from ..._base.keys import Path as KeyPath
from ..._record import Record
from ..atomic import replacing
from ..batches import Batches
from ..chunks import Chunk
from ..columns.projecting import wanted_columns
from ..columns.settling import batches_of
from ..columns.values import joined
from ..damage import Damage, blaming
from ..format import USUAL, Data, Format, ReadOptions, WriteOptions
from ..parts import Part, grouped
from ..paths import FilePath, place, resolve
from ..remote import is_from_store
from ..remote.file import RemoteFile, Span
from ..remote.pinned import Pinned
from ..source import ChunkedFile
from ..spellings import Spellings
from ..table import CHUNK_BYTES, CHUNK_ROWS, LOAD_BYTES

_Columns = list[KeyPath] | None
"""Those to read. None stands for all."""

_SAMPLE_ROWS = 16
_MANY = 1 << 18
"""Beside reading so many rows, a sample takes no time."""


class Arrow(Format):
    """Arrow IPC: a file, or on reading a stream too."""

    is_flat = True

    def stored_schema(self, path: FilePath) -> Data | None:
        """The schema in its metadata."""
        with blaming(path):
            return self._find_batches(path, USUAL).stored_schema()

    def list_keys(self, path: FilePath) -> list[KeyPath]:
        """From its schema."""
        with _opened(_source(path)) as file:
            return list(_names_in(self._read_schema(file, None)))

    def read(self, path: FilePath, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
        """The rows, a batch at a time."""
        with blaming(path):
            yield from self._find_batches(path, options, cls).chunks(
                cls._schema, whole=options.whole
            )

    def open(
        self, path: FilePath, cls: Any, *, converting: bool = False, options: ReadOptions = USUAL
    ) -> ChunkedFile:
        """Without a class, the file's values are looked at first: it may have been edited."""
        if cls._schema is None:
            with blaming(path):
                cls, converting = self._find_batches(path, options).find_class(), True
        return super().open(path, cls, converting=converting, options=options)

    def load(self, path: FilePath, cls: Any, options: ReadOptions) -> Record:
        """Without a class too, the file is read once."""
        if cls._schema is not None:
            return super().load(path, cls, options)
        with blaming(path):
            return self._find_batches(path, options._replace(whole=True)).load()

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """A bounded slice of rows at a time."""
        folder = found.parent if isinstance(found := place(path), Path) else None
        with replacing(path) as file, contextlib.ExitStack() as stack:
            writer = None
            for batch in batches_of(records, folder):
                try:
                    writer = writer or stack.enter_context(self._create(file, batch.schema))
                    writer.write_batch(batch)
                except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                    raise self._blame_columns(batch, error) from None

    def _blame_columns(self, batch: pa.RecordBatch, error: Exception) -> ValidationError:
        """pyarrow's error names no column, so each is tried alone."""

        def attempt(name: str, column: pa.RecordBatch) -> None:
            try:
                with self._create(pa.MockOutputStream(), column.schema) as writer:
                    writer.write_batch(column)
            except pa.ArrowException as why:
                expected, found = f"a column that {self.name} can hold", column.field(0).type
                raise mismatch(expected, str(found), f"Why: {why}") from None

        try:
            gather([(n, batch.select([n])) for n in batch.schema.names], attempt, "the table")
        except ValidationError as faults:
            return faults
        return mismatch(f"columns that {self.name} can hold", str(error))

    def _find_batches(self, path: FilePath, options: ReadOptions, cls: Any = None) -> Batches:
        def read() -> Iterator[pa.RecordBatch]:
            with _opened(source, is_all_read=columns is None) as file:
                size = LOAD_BYTES if options.whole else CHUNK_BYTES
                yield from self._read_batches(file, size, options, columns)
            if isinstance(source, Pinned) and columns is not None:
                source.check_unchanged()

        def count() -> int:
            with _opened(source) as file:
                return self._count_rows(file)

        with _opened(source := _source(path)) as file:
            schema = self._read_schema(file, None)
            columns = wanted_columns(schema, Spellings(cls and cls._schema, options.keys))
            if columns is not None:
                schema = self._read_schema(file, columns)
            return Batches(schema, read, count, path, options.keys)

    def _read_schema(self, file: Any, columns: _Columns) -> pa.Schema:
        return _stream(file, columns).schema

    def _count_rows(self, file: Any) -> int:
        return sum(batch.num_rows for batch in _stream(file))

    def _read_batches(
        self, file: Any, size: int, options: ReadOptions, columns: _Columns
    ) -> Iterator[Any]:
        """Batches of about a size. They are copies, as what the reader gives is read-only."""
        waiting: list[pa.RecordBatch] = []
        held = 0
        for batch in map(_checked, _stream(file, columns)):
            step = _rows_in(size, batch.num_rows, batch.nbytes)
            for start in range(0, batch.num_rows, step):
                part = batch.slice(start, step)
                if waiting and held + part.nbytes > size:
                    yield joined(waiting, pa.concat_batches)
                    waiting, held = [], 0
                waiting.append(part)
                held += part.nbytes
        if waiting:
            yield joined(waiting, pa.concat_batches)

    def _create(self, file: BinaryIO, schema: pa.Schema) -> Any:
        return pa.ipc.new_file(file, schema)


class Parquet(Arrow):
    """Parquet, with a checksum on each page."""

    def split(self, path: FilePath, cls: Any, options: ReadOptions) -> list[Part]:
        """Some row groups each."""

        def read(runs: list[_Run]) -> Iterator[pa.RecordBatch]:
            with _opened(_source(path)) as file:
                yield from _read_runs(_Reader(file, options, columns), runs)

        parts, start = [], 0
        with blaming(path):
            batches = self._find_batches(path, options, cls)
            with _opened(_source(path)) as file:
                spellings = Spellings(cls._schema, options.keys)
                columns = wanted_columns(pq.read_schema(file), spellings)
                runs = _runs(_Reader(file, options, columns), CHUNK_BYTES, options)
            for group in grouped(runs, lambda run: run.rows and run.bytes):
                chunks = batches.part(cls._schema, start, partial(read, group))
                rows, size = sum(run.rows for run in group), sum(run.bytes for run in group)
                parts.append(Part(partial(_blamed, path, chunks), rows, size, start))
                start += rows
        return parts

    def _read_schema(self, file: Any, columns: _Columns) -> pa.Schema:
        if columns is None:
            return pq.read_schema(file)
        reader = pq.ParquetFile(file)
        cut = reader.read_row_groups([], _dotted(columns), use_threads=False).schema
        return cut.with_metadata(reader.schema_arrow.metadata or {})

    def _count_rows(self, file: Any) -> int:
        return int(pq.read_metadata(file).num_rows)

    def _read_batches(
        self, file: Any, size: int, options: ReadOptions, columns: _Columns
    ) -> Iterator[Any]:
        reader = _Reader(file, options, columns)
        return _read_runs(reader, _runs(reader, size, options))

    def _create(self, file: BinaryIO, schema: pa.Schema) -> Any:
        return pq.ParquetWriter(file, schema, write_page_checksum=True)


def _source(path: FilePath) -> str | Pinned:
    return found if isinstance(found := resolve(path), str) else Pinned.of(found)


class _Ranged(pa.PythonFile):  # type: ignore[misc]
    """A remote file, as pyarrow reads it by ranges."""

    source: Pinned

    @classmethod
    def of(cls, source: Pinned) -> _Ranged:
        file = cls(source.open(), "r")
        file.source = source
        return file


@contextlib.contextmanager
def _opened(path: str | Pinned, *, is_all_read: bool = False) -> Iterator[Any]:
    """A remote file is read by ranges, unless all of it is needed."""
    try:
        if isinstance(path, Pinned) and not (is_all_read or path.copy):
            yield _Ranged.of(path)
        else:  # mapped pages would stay resident
            with pa.OSFile(path if isinstance(path, str) else str(path.fetch_copy().path)) as file:
                yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, FileNotFoundError) or is_from_store(error):
            raise
        raise FileFormatError(f"{path}: pyarrow cannot read it: {error}") from None


def _names_in(fields: Iterable[pa.Field]) -> Iterator[KeyPath]:
    for field in fields:
        yield (field.name,)
        if pa.types.is_struct(field.type):
            yield from [(field.name, *inner) for inner in _names_in(field.type)]


def _dotted(columns: _Columns) -> list[str] | None:
    return None if columns is None else [".".join(path) for path in columns]


def _blamed(path: FilePath, read: Callable[[], Iterable[Chunk]]) -> Iterator[Chunk]:
    with blaming(path):
        yield from read()


def _checked(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Its offsets and its UTF-8 are trusted from here on."""
    batch.validate(full=True)
    return batch


def _stream(file: Any, columns: _Columns = None) -> pa.RecordBatchReader:
    """The columns that have these paths. A struct is read whole."""
    options = None
    if columns is not None:
        names, tops = _stream(file).schema.names, {path[0] for path in columns}
        wanted = [at for at, name in enumerate(names) if name in tops]
        options = pa.ipc.IpcReadOptions(included_fields=wanted or [0])  # none would mean all
    if file.read_at(6, 0) != b"ARROW1":
        file.seek(0)
        return pa.ipc.open_stream(file, options=options)
    reader = pa.ipc.open_file(file, options=options)
    batches = map(reader.get_batch, range(reader.num_record_batches))
    return pa.RecordBatchReader.from_batches(reader.schema, batches)


def _rows_in(size: int, rows: int, total: int) -> int:
    """How many rows make a size, if so many make a total."""
    return max(1, size * rows // max(total, rows, 1))


def _row_size(reader: _Reader, *, is_sampled: bool) -> int:
    """The bytes that a row takes at least, as the footer's sizes say little of values that repeat.

    Its counts of values would, but pyarrow ends the process when asked for those of a damaged one.
    """
    sample = next(reader.batches(_SAMPLE_ROWS), None) if is_sampled else None
    fixed = sum(map(_fixed_size, reader.file.schema_arrow.types))
    return max(fixed, int(sample.nbytes // sample.num_rows) if sample else 0)


def _fixed_size(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size) * _fixed_size(kind.value_type)
    return 1


class _Run(NamedTuple):
    """Row groups that are read together."""

    groups: list[int]
    rows: int
    bytes: int
    step: int
    """How many rows at a time."""


class _Reader:
    """Some columns of a Parquet file."""

    def __init__(self, file: Any, options: ReadOptions, columns: _Columns) -> None:
        # A buffer never passes its column's end. Arrow's threads would need Python's lock to fetch.
        self._columns, self._source = _dotted(columns), getattr(file, "source", None)
        self._open = partial(
            pq.ParquetFile,
            buffer_size=1 << (23 if self._source else 16),
            pre_buffer=False,
            page_checksum_verification=options.verify,
        )
        self.file = self._open(file)

    def announce(self, groups: list[int]) -> None:
        """Have a remote file's column chunks fetched many at once.

        pyarrow ends the process when asked where a damaged one lies. So it is set to read each
        from a file that only notes the request.
        """
        if self._source is None or self._source.status().size is None:
            return
        spans: list[Span] = []

        def note(asked: Sequence[Span] | None) -> NoReturn:
            spans.extend(asked or ())
            raise EOFError

        blank = pa.PythonFile(RemoteFile("", self._source.status().size, note), "r")
        reader = self._open(blank, metadata=self.file.metadata)
        leaves = [leaf.path for leaf in reader.schema]
        if self._columns is not None:
            wanted = tuple([f"{name}." for name in self._columns])
            leaves = [leaf for leaf in leaves if f"{leaf}.".startswith(wanted)]
        for group in groups:
            for column in leaves:
                with contextlib.suppress(EOFError, OSError, pa.ArrowException):
                    reader.read_row_group(group, [column], use_threads=False)
        self._source.expect(spans)

    def batches(self, rows: int, groups: list[int] | None = None) -> Iterator[pa.RecordBatch]:
        """So many rows at a time."""
        return self.file.iter_batches(rows, groups, self._columns, not self._source)  # type: ignore[no-any-return]


def _runs(reader: _Reader, size: int, options: ReadOptions) -> list[_Run]:
    """All row groups, to be read in batches of about a size."""
    footer = reader.file.metadata
    least = _row_size(reader, is_sampled=not options.whole or footer.num_rows > _MANY)
    runs: list[_Run] = []
    groups: list[int] = []
    rows = held = 0

    def end_run() -> None:
        step = min(max(rows, 1), _rows_in(size, rows, held))
        runs.append(_Run(groups, rows, held, step if options.whole else min(step, CHUNK_ROWS)))

    for at in range(footer.num_row_groups):
        group = footer.row_group(at)
        total = max(group.total_byte_size, least * group.num_rows)
        if groups and held + total > size:
            end_run()
            groups, rows, held = [], 0, 0
        groups.append(at)
        rows, held = rows + group.num_rows, held + total
    if groups:
        end_run()
    if footer.num_rows:  # some writers leave the total 0
        _check_count(footer.num_rows, sum(run.rows for run in runs))
    return runs


def _read_runs(reader: _Reader, runs: list[_Run]) -> Iterator[pa.RecordBatch]:
    reader.announce([group for run in runs for group in run.groups])
    for run in runs:
        read = 0
        for batch in reader.batches(run.step, run.groups):
            read += batch.num_rows
            yield _checked(batch)
        _check_count(run.rows, read)  # pyarrow skips a page whose header it does not know


def _check_count(counted: int, found: int) -> None:
    if counted != found:
        raise Damage(f"it is damaged: its footer counts {counted:,} rows, not {found:,}")
