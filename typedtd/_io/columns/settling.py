"""One Arrow schema for all parts of a record, though values decide some of its types."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from ..._base.errors import mismatch
from ..._record import Record
from ..._values import ANY
from ..origins import remembered_types
from ..table import slices_of
from . import notes
from .inheriting import with_metadata_of
from .marking import marked
from .native import fixed_type, is_markable, restored, to_text
from .notes import SPARSE, TAGGED
from .numbers import in_lists, is_list
from .values import recast
from .writing import Written, written

_SLICE_BYTES = 1 << 24


def to_table(record: Record) -> pa.Table:
    """A record of one batch dimension, which shares its memory where it can."""
    like = remembered_types(record)
    return pa.Table.from_batches([batch_of_columns(record, written(record, like), like)])


def batches_of(records: Iterable[Record], folder: Any) -> Iterator[pa.RecordBatch]:
    """The rows in batches of a bounded size and one schema.

    If later rows may change a type, all wait in a temporary file in `folder` until that is known.
    """
    parts = (
        (record, written(part, remembered_types(record)))
        for record in records
        for part in slices_of([record], _SLICE_BYTES)
    )
    start = list(itertools.islice(parts, 2))
    record, first = start[0]
    names = [column.field.name for column in first]
    columns: Iterable[list[Written]] = (columns for _, columns in itertools.chain(start, parts))
    if len(start) > 1 and any(column.is_open for column in first):
        columns = _settled(columns, names, folder)
    schema = None
    for part in columns:
        named = {column.field.name: column for column in part}
        batch = batch_of_columns(record, [named[name] for name in names], remembered_types(record))
        schema = schema or batch.schema
        yield pa.record_batch(batch.columns, schema=schema)


def _settled(
    columns: Iterable[list[Written]], names: list[str], folder: Any
) -> Iterator[list[Written]]:
    with tempfile.TemporaryFile(dir=folder) as spool:
        types, sizes = {name: _ColumnType() for name in names}, []
        for part in columns:
            for column in part:
                types[column.field.name].widen(column)
            sizes.append(spool.write(_serialized(part)))
        spool.seek(0)
        for size in sizes:
            batch = pa.ipc.open_stream(spool.read(size)).read_next_batch()
            yield [
                Written(each.field(), each.adapt(batch.field(name), batch[name]), each.declared)
                for name, each in types.items()
            ]


def batch_of_columns(
    record: Record, columns: list[Written], like: pa.Schema | None
) -> pa.RecordBatch:
    """A record's columns, with their marks and its notes."""
    if 0 not in record._batch and not columns:
        raise mismatch("a field, as a table without columns has no rows", "none")
    arrays = [marked(c.array, notes.encoding_of(c.field), c.declared) for c in columns]
    fields = [c.field.with_type(array.type) for c, array in zip(columns, arrays, strict=True)]
    schema = pa.schema(fields, notes.file_metadata(record, fields))
    schema = schema if like is None else with_metadata_of(like, schema)
    return pa.record_batch(arrays, schema=schema)


def _serialized(columns: list[Written]) -> Any:
    sink, schema = pa.BufferOutputStream(), pa.schema([column.field for column in columns])
    with pa.ipc.new_stream(sink, schema) as stream:
        stream.write_batch(pa.record_batch([column.array for column in columns], schema=schema))
    return sink.getvalue()


class _ColumnType:
    """The type that holds all parts of a column so far."""

    def __init__(self) -> None:
        self._field: Any = None
        self._kind: pa.DataType | None = pa.null()
        """None once only JSON text will do."""
        self.declared = ANY
        self._sizes: tuple[int, ...] = ()
        self._lacks_keys = self._has_null_members = False
        self._categories: pa.Array | None = None
        """No rows, and the dictionaries of all parts: an Arrow file has one for each column."""

    def widen(self, column: Written) -> None:
        """Take in one more part."""
        field, array, self.declared, _, self._sizes = column
        encoding, known = notes.encoding_of(field), self._field or field
        self._field = known.with_nullable(known.nullable or field.nullable)
        if array.null_count == len(array):  # its type is a guess
            return
        self._lacks_keys |= encoding == SPARSE
        self._has_null_members |= encoding != SPARSE and _has_null_members(array)
        if self._kind is not None:
            self._kind = None if encoding == TAGGED else self._merge(self._kind, array.type)
        if self._kind is None and not self._sizes:
            self._kind = fixed_type(self.declared)
        if self._lacks_keys and (self._has_null_members or not is_markable(self._kind, SPARSE)):
            self._kind = None
        if array.type == self._kind and pa.types.is_dictionary(array.type):
            self._categories = self._unify(array)[:0]

    def field(self) -> pa.Field:
        """The column in the file."""
        encoding = TAGGED if self._kind is None else SPARSE * self._lacks_keys
        metadata = notes.field_metadata(notes.hint_of(self._field), encoding)
        text = in_lists(pa.array([], pa.string()), (0, *self._sizes)).type
        kind = text if self._kind is None else self._kind
        kind = self._field.type if kind == pa.null() else kind
        return pa.field(self._field.name, kind, self._field.nullable, metadata)

    def adapt(self, field: pa.Field, array: pa.Array) -> pa.Array:
        """A part in the type of all."""
        if array.null_count == len(array):
            return self._unify(pa.nulls(len(array), self.field().type))
        if self._kind is not None:
            return self._unify(recast(array, self._kind))
        encoding = notes.encoding_of(field)
        if encoding == TAGGED:
            return array
        shape = (len(array), *self._sizes)
        for _ in self._sizes:
            array = array.flatten()
        return in_lists(to_text(restored(array, encoding, self.declared), self.declared), shape)

    def _unify(self, array: pa.Array) -> pa.Array:
        if self._categories is None or self._categories.type != array.type:
            return array
        return pa.chunked_array([self._categories, array]).unify_dictionaries().chunk(1)

    def _merge(self, one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
        if one == other or pa.null() in (one, other):
            return other if one == pa.null() else one
        if is_list(one) and is_list(other):
            inner = self._merge(one.value_type, other.value_type)
            return None if inner is None else pa.list_(inner)
        if pa.types.is_struct(one) and pa.types.is_struct(other):
            ours, theirs = ({member.name: member.type for member in kind} for kind in (one, other))
            self._lacks_keys |= ours.keys() != theirs.keys()
            members = {
                name: self._merge(ours.get(name, pa.null()), theirs.get(name, pa.null()))
                for name in ours | theirs
            }
            return None if any(kind is None for kind in members.values()) else pa.struct(members)
        if not any(test(one) and test(other) for test in _WIDENING):
            return None
        try:
            schemas = [pa.schema({"": kind}) for kind in (one, other)]
            return pa.unify_schemas(schemas, promote_options="permissive")[0].type
        except pa.ArrowException:  # two time zones, or too many digits
            return None


_WIDENING = (
    pa.types.is_signed_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_timestamp,
    pa.types.is_duration,
)


def _has_null_members(array: pa.Array) -> bool:
    if is_list(array.type):
        return _has_null_members(array.flatten())
    return pa.types.is_struct(array.type) and any(
        member.null_count > array.null_count or _has_null_members(member)
        for member in array.flatten()
    )
