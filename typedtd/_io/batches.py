"""Arrow batches, from a file or from memory, as records."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa

from .._base.errors import brief
from .._base.keys import Path
from .._contract.build import build_class, build_type
from .._contract.snapshot import checked
from .._leaves import Branch, MetaData, Tree, from_node
from .._leaves.nodes import REPEATED
from .._record import Record
from .._schema import MetaSpec, RecordSpec, Schema
from .._values import ANY, json, value_type
from .chunks import CONVERTING, Chunk
from .columns import notes
from .columns.frames import FrameNotes
from .columns.native import from_array
from .columns.reading import row_chunks
from .columns.values import is_repeated
from .damage import Damage
from .inference import infer_schema, inferred_class
from .origins import remember_types
from .selection import Keys
from .source import ChunkedFile
from .spellings import Spellings
from .table import Cells, Hint, Table

Data = dict[str, Any]


class Batches:
    """Rows of one Arrow schema, which can be read more than once."""

    def __init__(
        self,
        schema: pa.Schema,
        read: Callable[[], Iterable[pa.RecordBatch]],
        rows: Callable[[], int],
        name: Any,
        keys: Keys = None,
    ) -> None:
        _check_names(schema)
        self._schema, self._read, self._rows, self._name = schema, read, rows, name
        self._note = notes.file_note(schema)
        self._keys, self._start = keys, 0
        self._plain: Any = None
        self._hints: dict[Path, Hint] = {
            (field.name,): hint for field in schema if (hint := notes.hint_of(field))
        }

    def stored_schema(self) -> Data | None:
        """The schema that the rows were saved with, unless another tool has changed the columns."""
        if "schema" not in self._note or set(self._note.get("columns", ())) != {
            *self._schema.names
        }:
            return None
        try:
            return checked(self._note["schema"])
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise Damage(f"the schema in its metadata is damaged: {error}") from None

    def is_current(self, schema: Schema | None) -> bool:
        """Whether no class in the rows has another version than it has in a schema."""
        if schema is None:
            return True
        spellings = Spellings(schema)
        for name, version in self._note.get("versions", {}).items():
            target = spellings.find([name]) if name else None
            spec = target and target.field.spec
            own = spec.cls._schema if isinstance(spec, RecordSpec) else None if name else schema
            if own is not None and own.version != version:
                return False
        return True

    def chunks(self, schema: Schema | None, *, whole: bool = False) -> Iterator[Chunk]:
        """The rows as a schema wants them. Those of another version come as they were saved."""
        if self.is_current(schema):
            spellings = Spellings(schema, self._keys)
            return row_chunks(self._tables(spellings), spellings)
        records = [self.load()] if whole else self._open_plainly().records(scan=False)
        return (Chunk(self._as_saved(record, ()), CONVERTING) for record in records)

    def part(
        self, schema: Schema | None, start: int, read: Callable[[], Iterable[pa.RecordBatch]]
    ) -> Callable[[], Iterator[Chunk]]:
        """What gives the chunks of some of the batches, whose first row is `start`."""
        if not self.is_current(schema):
            self._plain_class()  # which all rows decide
        part = copy.copy(self)
        part._start, part._read = start, read
        return functools.partial(part.chunks, schema)

    def find_class(self) -> Any:
        """The class that saved the rows, if they still fit its fields; or else one that fits."""
        inferred, stored = self._infer(), self.stored_schema()
        if stored and _fits(inferred, stored):
            cls = build_class(stored)
        elif versions := self._note.get("versions"):  # which a migration will need
            cls = build_class(_with_versions(inferred, versions, ()))
        else:
            cls = inferred_class(inferred)
        remember_types(cls, self._schema)
        return cls

    def load(self) -> Record:
        """The rows as one plain record. They are read once."""
        kept = list(self._read())
        again = Batches(self._schema, lambda: kept, self._rows, self._name, self._keys)
        record: Record = again._open_plainly().join()._copy(plain=True)
        for path, entry in record._walk():
            kind = self._hints.get((".".join(path),), {}).get("kind")
            if kind == REPEATED and isinstance(entry, MetaData):  # which no class can declare
                owner: Any = functools.reduce(
                    lambda above, key: above._data[key], path[:-1], record
                )
                owner._data[path[-1]] = from_node(entry._to_node()._replace(kind=kind))
        remember_types(record, self._schema)
        return record

    def _infer(self) -> Data:
        return infer_schema([(self._name, self.chunks(None))])

    def _plain_class(self) -> Any:
        if self._plain is None:
            self._plain = inferred_class(self._infer())
            remember_types(self._plain, self._schema)
        return self._plain

    def _open_plainly(self) -> ChunkedFile:
        cls = self._plain_class()
        spellings = Spellings(cls._schema, self._keys)
        return ChunkedFile(row_chunks(self._tables(spellings), spellings), cls, None, True)

    def _as_saved(self, record: Branch, path: Path) -> Tree:
        entries = {
            key: self._as_saved(entry, (*path, key)) if isinstance(entry, Branch) else entry
            for key, entry in record._data.items()
        }
        return Tree(entries, record._batch, version=self._note["versions"].get(".".join(path), 0))

    def _tables(self, spellings: Spellings) -> Iterator[Table]:
        frame, start = FrameNotes(self._schema, spellings, self._rows), self._start

        def table(arrays: list[pa.Array], count: int) -> Table:
            named = {
                field.name: self._decode(field, array, spellings)
                for field, array in zip(self._schema, arrays, strict=True)
            }
            columns: dict[Path, Cells] = {
                (name,): cells for name, cells in frame.apply(named, start, count).items()
            }
            return Table(columns, count, has_dtypes=True, hints=self._hints)

        for batch in self._read():
            if batch.num_rows:
                yield table(batch.columns, batch.num_rows)
                start += batch.num_rows
        if not start:
            yield table([pa.nulls(0, kind) for kind in self._schema.types], 0)

    def _decode(self, field: pa.Field, array: pa.Array, spellings: Spellings) -> Cells:
        if not (encoding := notes.encoding_of(field)):
            return array
        target = spellings.find([field.name])
        spec = target and target.field.spec
        declared = getattr(spec, "type", ANY)
        try:
            if isinstance(spec, MetaSpec) and is_repeated(array):
                return from_array(array[:1], encoding, declared)
            return from_array(array, encoding, declared)
        except json.RepeatedKey as error:
            raise Damage(f"a cell of the column {brief(field.name)} has {error}") from None


def _check_names(fields: Any) -> None:
    """Refuse two columns, or two members of a struct, that have one name."""
    for name, count in Counter(field.name for field in fields).items():
        if count > 1:
            raise Damage(f"two of its columns have one name, {brief(name)}")
    for field in fields:
        _check_names([field.type.field(at) for at in range(field.type.num_fields)])


def _with_versions(schema: Data, versions: dict[str, int], path: Path) -> Data:
    fields = [
        field | {"schema": _with_versions(field["schema"], versions, (*path, _key_of(field)))}
        if "schema" in field
        else field
        for field in schema["fields"]
    ]
    return schema | {"fields": fields, "version": versions.get(".".join(path), 1)}


def _key_of(field: Data) -> str:
    return str(field.get("key", field["name"]))


def _fits(inferred: Data, stored: Data) -> bool:
    """Whether the fields that values show are among those stored, and of their kinds and types."""
    saved = {_key_of(field): field for field in stored["fields"]}
    for field in inferred["fields"]:
        own = saved.get(_key_of(field), {})
        if own.get("kind") != field["kind"]:
            return False
        if "default" in field and not value_type(build_type(own["type"])).accepts(None):
            return False
        if own.get("dtype", "").islower() and own["dtype"] != field.get("dtype"):
            return False
        if "schema" in own and not _fits(field["schema"], own["schema"]):
            return False
    return True
