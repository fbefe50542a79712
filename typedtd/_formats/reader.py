"""Reading a record file, or any safetensors file: whole, or a window of rows at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import orjson
import torch
from torch import Tensor
from typing_extensions import Self

from .._dtypes import BY_NAME, dtype_name
from .._errors import FileFormatError, brief, dotted
from .._keys import MAX_DEPTH, Path
from .._leaves import Entry, MetaData, Ragged, Repeated, Rows, Shape, Tree, UnbatchedLeaf
from .._leaves.layout import UNITS, Column, Group
from .._leaves.partition import Partition
from .._leaves.rows import HollowRows
from .._schema import RecordSpec, Schema, Spec
from .._values import ANY, ValueType
from .header import CHECKSUMS_KEY, OPEN, RECORD_KEY, VERSION, VERSION_KEY
from .maps import Map
from .safetensors import Damage, FilePath, Stored, TensorFile, disguise, parse_json, parse_shape
from .seal import seal, unseal

_SMALL = 1 << 20  # bytes that are quicker to copy than to map
_WINDOW_BYTES = 1 << 24
_WINDOW_ROWS = 1 << 16  # per-row objects take far more memory than their stored bytes


class Window(NamedTuple):
    """Consecutive rows of a batch, counted through all of its dimensions."""

    start: int
    batch: Shape
    """Of the same rank as the whole."""


class RecordFile:
    """An open file whose header has been checked. Reading it runs no code that it names."""

    def __init__(self, path: FilePath, *, outlined: bool = True) -> None:
        """Without `outlined`, its tree is checked only by reading all of it, which must follow."""
        self._file = file = TensorFile(path)
        self.path, self.size = file.path, file.size
        self.is_record = any(key.startswith("typedtd.") for key in file.metadata)
        """False for a plain safetensors file."""
        self.notes = {} if self.is_record else file.metadata
        self.schema: dict[str, Any] | None = None
        """The schema that the file was saved with, as data."""
        self.batch: Shape = ()
        self.buffer: Tensor | None = None
        """The packed rows that the last reading's dense fields are views of."""
        self._tensors = file.tensors
        self.tensor_count = len(file.tensors)
        self._shared_bytes: dict[str, int] = {}
        self._root: Any = None
        self._checksums: Any = None
        self._owners: dict[str, Path] = {}
        try:
            if self.is_record:
                with self._explaining():
                    self._read_document()
                if outlined:
                    self.outline(None)
        except BaseException:
            file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Damage as damage:
            raise self._file.error(str(damage)) from None

    def _read_document(self) -> None:
        metadata = self._file.metadata
        version = metadata.get(VERSION_KEY, "")
        if version != str(VERSION):
            newer = version.isdecimal() and version.strip("0")
            raise Damage(
                f"its format version is {brief(version)}, and this typedtd reads version {VERSION}"
                + ("; upgrade typedtd" if newer else "")
            )
        document = parse_json(_member(metadata, RECORD_KEY, str), "its record header")
        self._checksums = parse_json(_member(metadata, CHECKSUMS_KEY, str), "its checksum list")
        if not isinstance(self._checksums, (dict, type(None))):
            raise Damage(f"its header is damaged: its checksums are {brief(self._checksums)}")
        self.schema = _member(document, "schema", (dict, type(None)))
        self._root = _member(document, "tree", dict)
        self.batch = parse_shape(self._root.get("batch"), "the batch size")
        declared = _member(document, "tensors", dict)
        for name in declared.keys() ^ self._tensors.keys():
            flaw = "missing" if name in declared else "not part of the record"
            raise Damage(f"the tensor {brief(name)} is {flaw}")
        self._tensors = {
            name: _undisguised(name, self._tensors[name], declared[name]) for name in declared
        }

    @property
    def has_checksums(self) -> bool:
        """Whether `verify` has anything to compare with."""
        return self._checksums is not None and self._checksums.get("record") != OPEN

    def share(self) -> tuple[Map, Callable[[], None]]:
        """Have writes to what is read from now on reach the file. Gives what ends that, too."""
        mapped = self._file.share()
        if self._checksums is None:
            return mapped, mapped.memory.flush
        with self._explaining():
            names = list(_member(self._checksums, "tensors", dict))
            if set(names) != self._tensors.keys():
                raise Damage("its checksums are not those of its tensors")
        document = self._file.metadata[RECORD_KEY]
        return mapped, functools.partial(seal, mapped, document, self._tensors, names)

    def unseal(self, mapped: Map) -> None:
        """Have the file say that it has no checksums."""
        if self._checksums is not None:
            unseal(mapped)

    def verify(self, advance: Callable[[int], object] = int) -> None:
        """Compare the header and every tensor with their checksums."""
        with self._explaining():
            document = self._file.metadata[RECORD_KEY].encode(errors="replace")
            if _member(self._checksums, "record", str) != f"{zlib.crc32(document):08x}":
                raise Damage("its header fails its checksum")
            sums = _member(self._checksums, "tensors", dict)
            damaged = [
                dotted(self._owners.get(name, (name,)))
                for name, stored in sorted(self._tensors.items(), key=lambda item: item[1].start)
                if sums.get(name) != f"{self._file.checksum(stored, advance):08x}"
            ]
            if damaged:
                raise Damage(f"the data of {', '.join(dict.fromkeys(damaged))} fails its checksum")

    def read(self, schema: Schema | None, window: Window | None = None, lazy: bool = False) -> Tree:
        """The entries, with values decoded by the types that `schema` declares.

        With `lazy`, nothing is copied, and a per-row value is decoded each time that it is used.
        """
        self._file.allow(0 if lazy else _SMALL if window is None else 4 * _WINDOW_BYTES)
        unpacker = _Unpacker(self, window, lazy=lazy)
        tree = self._tree(unpacker, schema)
        self.buffer = next(iter(unpacker.buffers.values()), None)
        return tree

    def outline(self, schema: Schema | None) -> Tree:
        """The entries with their dtypes and shapes, and none of their rows."""
        return self._tree(_Unpacker(self, None, hollow=True), schema)

    def _tree(self, unpacker: _Unpacker, schema: Schema | None) -> Tree:
        with self._explaining():
            if self.is_record:
                tree = unpacker.record(self._root, (), schema, ())
                for name in self._tensors.keys() - self._owners.keys():
                    raise Damage(f"the tensor {brief(name)} is not part of the record")
                return tree
            return unpacker.dotted({name: name for name in self._tensors}, schema, 1)

    def windows(self) -> Iterator[Window]:
        """Windows that cover the batch in order, each of a bounded size if a row is."""
        batch, rows = self.batch, math.prod(self.batch)
        batched_bytes = max(1, self.size - sum(self._shared_bytes.values()))
        most = max(1, min(_WINDOW_ROWS, rows * _WINDOW_BYTES // batched_bytes))
        if rows <= most or self.size < rows:  # the latter: next to no data, however many rows
            yield Window(0, batch)
            return
        dim = next(dim for dim in range(len(batch)) if math.prod(batch[dim + 1 :]) <= most)
        size, inner = batch[dim], math.prod(batch[dim + 1 :])
        step = most // inner
        for outer, at in itertools.product(range(math.prod(batch[:dim])), range(0, size, step)):
            shape = (*[1] * dim, min(step, size - at), *batch[dim + 1 :])
            yield Window((outer * size + at) * inner, shape)


def _member(node: Any, name: str, kind: Any) -> Any:
    value = node.get(name) if isinstance(node, dict) else None
    if not isinstance(value, kind) or isinstance(value, bool):
        raise Damage(f"its header is damaged: {name!r} is {brief(value)}")
    return value


def _strings(node: Any, name: str, kind: Any = str) -> tuple[Any, ...]:
    items = _member(node, name, (list, type(None))) or ()
    if not all(isinstance(item, kind) for item in items):
        raise Damage(f"its header is damaged: {name!r} is {brief(items)}")
    return tuple(items)


def _undisguised(name: str, stored: Stored, declared: Any) -> Stored:
    valid = isinstance(declared, list) and len(declared) == 2 and isinstance(declared[0], str)
    if not valid or declared[0] not in BY_NAME or declared[0].startswith("q"):
        raise Damage(f"the dtype and shape of {brief(name)} are {brief(declared)}")
    dtype, shape = BY_NAME[declared[0]], parse_shape(declared[1], f"the shape of {brief(name)}")
    if disguise(dtype, shape) != stored[:2]:
        raise Damage(
            f"{brief(name)} was saved as {declared[0]} {list(shape)}, and the header now says "
            f"{dtype_name(stored.dtype)} {list(stored.shape)}"
        )
    return stored._replace(dtype=dtype, shape=shape)


class _Unpacker:
    """One reading of a file's tree."""

    def __init__(
        self, source: RecordFile, window: Window | None, *, hollow: bool = False, lazy: bool = False
    ) -> None:
        self._source = source
        self._window = window or Window(0, source.batch)
        self._hollow, self._lazy = hollow, lazy
        self.buffers: dict[str, Tensor] = {}
        self._partitions: dict[tuple[str, Shape], tuple[Partition, int, int]] = {}

    def record(self, node: Any, path: Path, schema: Schema | None, parent: Shape) -> Tree:
        if len(path) >= MAX_DEPTH:
            raise Damage(f"its records nest more than {MAX_DEPTH} levels deep")
        batch = self._batch(node, path, parent)
        names = _strings(node, "names", (str, type(None))) or None
        ragged = parse_shape(node["ragged"], "a ragged batch") if "ragged" in node else None
        if names and len(names) != len(batch) + (0 if ragged is None else 1 + len(ragged)):
            raise Damage(f"it has {len(names)} names for the batch size {list(batch)}")
        entries = {}
        for key, child in _member(node, "entries", dict).items():
            kind, spec = _member(child, "kind", str), _spec_of(schema, key)
            if kind == "record":
                entries[key] = self.record(child, (*path, key), _nested_schema(spec), batch)
            elif kind in _UNPACKERS:
                declared = getattr(spec, "type", ANY)
                entries[key] = _UNPACKERS[kind](self, child, (*path, key), batch, declared)
            else:
                raise Damage(f"{dotted((*path, key))} is of the unknown kind {brief(kind)}")
        return Tree(
            entries,
            self._cut(batch)[0],
            names,
            riders=_strings(node, "riders"),
            unset=_strings(node, "unset"),
            version=_member(node, "version", (int, type(None))) or 0,
            ragged=ragged,
        )

    def dotted(self, names: dict[str, str], schema: Schema | None, depth: int) -> Tree:
        """A plain file's tensors, by what is left of their names, with dots as nesting."""
        entries: dict[str, Any] = {}
        for rest, name in names.items():
            head, dot, tail = rest.partition(".")
            # A name stays whole if a field or another tensor has a claim on its first part.
            if not dot or head in names or depth >= MAX_DEPTH or _spec_of(schema, rest):
                stored = self._source._tensors[name]
                entries[rest] = self._tensor(stored, stored.shape)
            else:
                entries.setdefault(head, {})[tail] = name
        for key, entry in entries.items():
            if isinstance(entry, dict):
                entries[key] = self.dotted(entry, _nested_schema(_spec_of(schema, key)), depth + 1)
        return Tree(entries, None)

    def _batch(self, node: Any, path: Path, parent: Shape) -> Shape:
        return _starting(
            parse_shape(node.get("batch"), f"the batch size of {dotted(path)}"), parent, path
        )

    def _cut(self, shape: Shape) -> tuple[Shape, int]:
        """The window's part of a shape that starts with the batch, and its first element."""
        row = shape[len(self._source.batch) :]
        return (*self._window.batch, *row), self._window.start * math.prod(row)

    def _stored(self, node: Any, member: str, path: Path) -> Stored:
        name = _member(node, member, str)
        if name not in self._source._tensors:
            raise Damage(f"the tensor {brief(name)} of {dotted(path)} is missing")
        self._source._owners.setdefault(name, path)
        return self._source._tensors[name]

    def _tensor(self, stored: Stored, shape: Shape, first: int = 0) -> Tensor:
        if self._hollow:
            return torch.empty(shape, dtype=stored.dtype, device="meta")
        return self._source._file.read(stored, shape, first)

    def _divided(self, node: Any, path: Path, parent: Shape) -> tuple[Partition, Tensor]:
        """The window's part of values that offsets divide into rows."""
        batch = self._batch(node, path, parent)
        values, offsets = self._stored(node, "values", path), self._stored(node, "offsets", path)
        rows = math.prod(batch)
        if not values.shape or offsets[:2] != (torch.int64, (rows + 1,)):
            raise Damage(f"the offsets of {dotted(path)} do not fit the batch size {list(batch)}")
        shape, first = self._cut(batch)
        count, total = math.prod(shape), values.shape[0]
        if (node["offsets"], batch) not in self._partitions:
            edges = self._tensor(offsets, (count + 1,), first)
            start, stop = (0, total) if self._hollow else edges[[0, -1]].tolist()
            if not self._hollow and (start < 0 or (edges[1:] < edges[:-1]).any()):
                raise Damage(f"the offsets of {dotted(path)} are out of order")
            partition = Partition(edges - start if start else edges, shape)
            self._partitions[node["offsets"], batch] = partition, start, stop
        partition, start, stop = self._partitions[node["offsets"], batch]
        if stop > total or (first == 0 and start) or (first + count == rows and stop != total):
            raise Damage(f"the offsets of {dotted(path)} do not cover its {total} values")
        rest = values.shape[1:]
        return partition, self._tensor(values, (stop - start, *rest), start * math.prod(rest))

    def dense(self, node: Any, path: Path, batch: Shape, declared: ValueType) -> Entry:
        stored = self._stored(node, "tensor", path)
        return self._tensor(stored, *self._cut(_starting(stored.shape, batch, path)))

    def packed(self, node: Any, path: Path, batch: Shape, declared: ValueType) -> Entry:
        stored, whole = self._stored(node, "tensor", ("packed rows",)), self._source.batch
        shape = _starting(
            parse_shape(node.get("shape"), "the shape of a packed field"), batch, path
        )
        name, offset = _member(node, "dtype", str), _member(node, "offset", int)
        if name not in BY_NAME or name.startswith("q") or stored.dtype not in UNITS.values():
            raise Damage(
                f"{dotted(path)} cannot be {brief(name)} in {dtype_name(stored.dtype)} rows"
            )
        column = Column(BY_NAME[name], shape[len(whole) :])
        size, itemsize = math.prod(column.shape), column.dtype.itemsize
        width = stored.shape[-1] * stored.dtype.itemsize if stored.shape else 0
        aligned = stored.shape[:-1] == whole and offset % itemsize == width % itemsize == 0
        if not (aligned and size and 0 <= offset <= width - size * itemsize):
            raise Damage(f"{dotted(path)} does not lie within its packed rows")
        if self._hollow:
            return torch.empty(self._cut(shape)[0], dtype=column.dtype, device="meta")
        if node["tensor"] not in self.buffers:
            self.buffers[node["tensor"]] = self._tensor(stored, *self._cut(stored.shape))
        buffer = self.buffers[node["tensor"]]
        if buffer.data_ptr() % itemsize:
            raise Damage(f"the packed rows of {dotted(path)} are not aligned")
        return Group(column, offset, 1).of(buffer.view(column.dtype))[0]

    def unbatched(self, node: Any, path: Path, batch: Shape, declared: ValueType) -> Entry:
        stored = self._stored(node, "tensor", path)
        self._source._shared_bytes[node["tensor"]] = stored.stop - stored.start
        return UnbatchedLeaf(self._tensor(stored, stored.shape))

    def ragged(self, node: Any, path: Path, batch: Shape, declared: ValueType) -> Entry:
        partition, values = self._divided(node, path, batch)
        axis = _member(node, "axis", int)
        if not 0 <= axis < values.ndim:
            raise Damage(f"{dotted(path)} has no axis {brief(axis)}")
        return Ragged(values, partition, axis)

    def rows(self, node: Any, path: Path, batch: Shape, declared: ValueType) -> Entry:
        partition, data = self._divided(node, path, batch)
        if data.dtype is not torch.uint8 or data.ndim != 1:
            raise Damage(f"the rows of {dotted(path)} are not stored as bytes")
        if self._hollow:
            return HollowRows(partition.batch, _member(node, "type", str))
        text = data.numpy().data
        if self._lazy:
            lines: Any = _Lines(text, partition.offsets.numpy(), declared, self._source.path, path)
            return Rows._of(lines, partition.batch, declared)
        with _decoding(path):
            edges = itertools.pairwise(partition.offsets.tolist())
            values = [declared.restore(orjson.loads(text[start:stop])) for start, stop in edges]
        return Rows._of(values, partition.batch)

    def value(self, node: Any, path: Path, batch: Shape, declared: ValueType) -> Entry:
        if "value" not in node:
            raise Damage(f"the value of {dotted(path)} is missing")
        with _decoding(path):
            value = declared.restore(node["value"])
        return Repeated(value) if node["kind"] == "repeated" else MetaData(value)


class _Lines:
    """Stands for the list of a per-row field's values, and decodes one when it is asked for."""

    def __init__(
        self, text: memoryview, edges: Any, declared: ValueType, file: str, path: Path
    ) -> None:
        self._text, self._edges, self._declared = text, edges, declared
        self._where = f"{file}: {dotted(path)}"

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, row: int) -> Any:
        start, stop = self._edges[row], self._edges[row + 1]
        try:
            value = self._declared.restore(orjson.loads(self._text[start:stop]))
            self._declared.check(value)
        except ValueError as error:
            raise FileFormatError(
                f"{self._where} cannot be decoded in row {row}: {error}"
            ) from None
        return value


_UNPACKERS: dict[str, Any] = {
    "tensor": _Unpacker.dense,
    "packed": _Unpacker.packed,
    "unbatched": _Unpacker.unbatched,
    "ragged": _Unpacker.ragged,
    "rows": _Unpacker.rows,
    "metadata": _Unpacker.value,
    "repeated": _Unpacker.value,
}


@contextlib.contextmanager
def _decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Damage(f"{dotted(path)} cannot be decoded: {error}") from None


def _starting(shape: Shape, batch: Shape, path: Path) -> Shape:
    if shape[: len(batch)] != batch:
        raise Damage(
            f"the shape {list(shape)} of {dotted(path)} does not start with "
            f"the batch size {list(batch)}"
        )
    return shape


def _spec_of(schema: Schema | None, key: str) -> Spec | None:
    field = schema and schema.fields.get(schema.earlier.get(key) or schema.aliases.get(key, key))
    return field.spec if field else None


def _nested_schema(spec: Spec | None) -> Schema | None:
    return spec.cls._schema if isinstance(spec, RecordSpec) else None
