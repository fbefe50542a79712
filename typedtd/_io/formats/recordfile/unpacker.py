"""Turning the descriptions that a `Packer` made back into nodes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...._base.dtypes import BY_NAME, dtype_name
from ...._base.errors import brief, dotted
from ...._base.keys import MAX_DEPTH, Path
from ...._leaves import (
    DenseNode,
    Node,
    ObjectsNode,
    RaggedNode,
    Shape,
    SharedTensorNode,
    SharedValueNode,
    Tree,
    form_of,
)
from ...._leaves.layout import UNITS, FieldGroup, PackedField
from ...._leaves.nodes import STRIDED, Unread
from ...._leaves.partition import Partition
from ...._schema import Schema, nested_schema, spec_of
from ...._values import ANY, ValueType
from ...damage import Damage, member_of, parse_shape
from ...tree import check_depth, to_tree, with_shapes
from .header import PACKED
from .objects import LazyRows, TaggedRows
from .safetensors import StoredTensor


class RowWindow(NamedTuple):
    """Consecutive rows of a batch, counted through all of its dimensions."""

    start: int
    batch: Shape
    """Of the same rank as the whole."""


class TensorSource(Protocol):
    """What holds the tensors that a tree names: a file, or a message."""

    path: str
    """Its name, for errors."""
    batch: Shape
    tensors: dict[str, StoredTensor]
    owners: dict[str, Path]
    """Gets the field of each tensor that the tree names."""
    shared_bytes: dict[str, int]
    """Gets the size of each tensor that has no rows."""

    def tensor(self, stored: StoredTensor, shape: Shape, first: int) -> Tensor:
        """A tensor of `shape` from the elements from `first` on."""


def _strings(note: Any, name: str, kind: Any = str) -> tuple[Any, ...]:
    items = member_of(note, name, (list, type(None))) or ()
    if not all(isinstance(item, kind) for item in items):
        raise Damage(f"its header is damaged: {name!r} is {brief(items)}")
    return tuple(items)


def parse_form(name: str, declared: Any) -> tuple[torch.dtype, Shape]:
    """A tensor's dtype and shape, from the pair that declares them."""
    valid = isinstance(declared, list) and len(declared) == 2 and isinstance(declared[0], str)
    if not valid or declared[0] not in BY_NAME or declared[0].startswith("q"):
        raise Damage(f"the dtype and shape of {brief(name)} are {brief(declared)}")
    return BY_NAME[declared[0]], parse_shape(declared[1], "the shape", name)


class Unpacker:
    """One reading of a tree."""

    def __init__(
        self,
        source: TensorSource,
        window: RowWindow | None,
        *,
        hollow: bool = False,
        lazy: bool = False,
        owning: bool = False,
    ) -> None:
        """With `owning`, nothing else holds or changes the memory that the source gives."""
        self._source = source
        self._window = window or RowWindow(0, source.batch)
        self._hollow, self._lazy, self._owning = hollow, lazy, owning
        self.buffers: dict[str, Tensor] = {}
        self._partitions: dict[tuple[str, Shape], tuple[Partition, int, int]] = {}

    def unpack(self, root: Any, schema: Schema | None) -> Tree:
        """The outermost record, which must account for every tensor."""
        tree = self.unpack_record(root, (), schema, ())
        for name in self._source.tensors.keys() - self._source.owners.keys():
            raise Damage(f"the tensor {brief(name)} is not part of the record")
        return tree

    def unpack_record(self, note: Any, path: Path, schema: Schema | None, parent: Shape) -> Tree:
        """A record's entries, with values decoded by the types that `schema` declares."""
        check_depth(len(path))
        batch = self._parse_batch(note, path, parent)
        names = _strings(note, "names", (str, type(None))) or None
        ragged = parse_shape(note["ragged"], "a ragged batch") if "ragged" in note else None
        if names and len(names) != len(batch) + (0 if ragged is None else 1 + len(ragged)):
            raise Damage(f"it has {len(names)} names for the batch size {list(batch)}")
        nodes: dict[str, Node | Tree] = {}
        for key, child in member_of(note, "entries", dict).items():
            place, spec = (*path, key), spec_of(schema, key)
            if member_of(child, "kind", str) == "record":
                nodes[key] = self.unpack_record(child, place, nested_schema(spec), batch)
            else:
                nodes[key] = self.unpack_leaf(child, place, batch, getattr(spec, "type", ANY))
        return to_tree(
            nodes,
            self._cut(batch)[0],
            names,
            undeclared=_strings(note, "riders"),
            unset=_strings(note, "unset"),
            version=member_of(note, "version", (int, type(None))) or 0,
            ragged=ragged,
        )

    def unpack_leaf(self, note: Any, path: Path, batch: Shape, declared: ValueType) -> Node:
        """An entry of a record of this batch size. Its objects are decoded as `declared`."""
        kind = note["kind"]
        form = form_of(kind)
        if form is DenseNode:
            stored = self._claim(note, "tensor", path)
            shape, first = self._cut(_starting(stored.shape, batch, path))
            return DenseNode(self._read(stored, shape, first), kind)
        if kind == PACKED:
            return DenseNode(self._view_packed(note, path, batch))
        if form is RaggedNode:
            return self._unpack_ragged(note, path, batch)
        if form is ObjectsNode:
            return self._unpack_objects(note, path, batch, declared)
        if form is SharedTensorNode:
            stored = self._claim(note, "tensor", path)
            self._source.shared_bytes[note["tensor"]] = stored.stop - stored.start
            return SharedTensorNode(self._read(stored, stored.shape), kind)
        if form is not SharedValueNode:
            raise Damage(f"{dotted(path)} is of the unknown kind {brief(kind)}")
        if "value" not in note:
            raise Damage(f"the value of {dotted(path)} is missing")
        with _decoding(path):
            return SharedValueNode(declared.restore(note["value"]), ANY, kind)

    def unpack_dotted(self, names: dict[str, str], schema: Schema | None, depth: int) -> Tree:
        """A plain file's tensors, by what is left of their names, with dots as nesting."""
        entries: dict[str, Any] = {}
        for rest, name in names.items():
            head, dot, tail = rest.partition(".")
            # A name stays whole if a field or another tensor has a claim on its first part.
            if not dot or head in names or depth >= MAX_DEPTH or spec_of(schema, rest):
                stored = self._source.tensors[name]
                entries[rest] = self._read(stored, stored.shape)
            else:
                entries.setdefault(head, {})[tail] = name
        for key, entry in entries.items():
            if isinstance(entry, dict):
                entries[key] = self.unpack_dotted(
                    entry, nested_schema(spec_of(schema, key)), depth + 1
                )
        return Tree(entries, None)

    def _parse_batch(self, note: Any, path: Path, parent: Shape) -> Shape:
        return _starting(
            parse_shape(note.get("batch"), f"the batch size of {dotted(path)}"), parent, path
        )

    def _cut(self, shape: Shape) -> tuple[Shape, int]:
        """The window's part of a shape that starts with the batch, and its first element."""
        row = shape[len(self._source.batch) :]
        return (*self._window.batch, *row), self._window.start * math.prod(row)

    def _claim(self, note: Any, member: str, path: Path) -> StoredTensor:
        name = member_of(note, member, str)
        if name not in self._source.tensors:
            raise Damage(f"the tensor {brief(name)} of {dotted(path)} is missing")
        self._source.owners.setdefault(name, path)
        return self._source.tensors[name]

    def _read(self, stored: StoredTensor, shape: Shape, first: int = 0) -> Tensor:
        if self._hollow:
            return torch.empty(shape, dtype=stored.dtype, device="meta")
        return self._source.tensor(stored, shape, first)

    def read_divided(self, note: Any, path: Path, parent: Shape) -> tuple[Partition, Tensor]:
        """The window's part of values that offsets divide into rows."""
        batch = self._parse_batch(note, path, parent)
        values, offsets = self._claim(note, "values", path), self._claim(note, "offsets", path)
        rows = math.prod(batch)
        if not values.shape or offsets[:2] != (torch.int64, (rows + 1,)):
            raise Damage(f"the offsets of {dotted(path)} do not fit the batch size {list(batch)}")
        shape, first = self._cut(batch)
        count, total = math.prod(shape), values.shape[0]
        if (note["offsets"], batch) not in self._partitions:
            edges = self._read(offsets, (count + 1,), first)
            start, stop = (0, total) if self._hollow else edges[[0, -1]].tolist()
            if not self._hollow and (start < 0 or (edges[1:] < edges[:-1]).any()):
                raise Damage(f"the offsets of {dotted(path)} are out of order")
            # A record's clone shares its offsets, and must not depend on a mapped file.
            is_borrowed = self._hollow or (self._lazy and not start)
            partition = Partition(edges if is_borrowed else edges - start, shape)
            self._partitions[note["offsets"], batch] = partition, start, stop
        partition, start, stop = self._partitions[note["offsets"], batch]
        if stop > total or (first == 0 and start) or (first + count == rows and stop != total):
            raise Damage(f"the offsets of {dotted(path)} do not cover its {total} values")
        rest = values.shape[1:]
        return partition, self._read(values, (stop - start, *rest), start * math.prod(rest))

    def _view_packed(self, note: Any, path: Path, batch: Shape) -> Tensor:
        stored, whole = self._claim(note, "tensor", ("packed rows",)), self._source.batch
        shape = _starting(
            parse_shape(note.get("shape"), "the shape of a packed field"), batch, path
        )
        name, offset = member_of(note, "dtype", str), member_of(note, "offset", int)
        if name not in BY_NAME or name.startswith("q") or stored.dtype not in UNITS.values():
            raise Damage(
                f"{dotted(path)} cannot be {brief(name)} in {dtype_name(stored.dtype)} rows"
            )
        column = PackedField(BY_NAME[name], shape[len(whole) :])
        size, itemsize = math.prod(column.shape), column.dtype.itemsize
        width = stored.shape[-1] * stored.dtype.itemsize if stored.shape else 0
        aligned = stored.shape[:-1] == whole and offset % itemsize == width % itemsize == 0
        if not (aligned and size and 0 <= offset <= width - size * itemsize):
            raise Damage(f"{dotted(path)} does not lie within its packed rows")
        if self._hollow:
            return torch.empty(self._cut(shape)[0], dtype=column.dtype, device="meta")
        if note["tensor"] not in self.buffers:
            self.buffers[note["tensor"]] = self._read(stored, *self._cut(stored.shape))
        buffer = self.buffers[note["tensor"]]
        if buffer.data_ptr() % itemsize:
            raise Damage(f"the packed rows of {dotted(path)} are not aligned")
        return FieldGroup(column, offset, 1).of(buffer.view(column.dtype))[0]

    def _unpack_ragged(self, note: Any, path: Path, batch: Shape) -> RaggedNode:
        partition, values = self.read_divided(note, path, batch)
        axis = member_of(note, "axis", int)
        if not 0 <= axis < values.ndim:
            raise Damage(f"{dotted(path)} has no axis {brief(axis)}")
        node = RaggedNode(values, partition, axis, note["kind"])
        if node.kind != STRIDED:
            return node
        stored = self._claim(note, "shapes", path)
        shape, first = self._cut(_starting(stored.shape, tuple(note["batch"]), path))
        return with_shapes(node, self._read(stored, shape, first), note.get("shape"), dotted(path))

    def _unpack_objects(
        self, note: Any, path: Path, batch: Shape, declared: ValueType
    ) -> ObjectsNode:
        (partition, data), kind = self.read_divided(note, path, batch), note["kind"]
        if data.dtype is not torch.uint8 or data.ndim != 1:
            raise Damage(f"the rows of {dotted(path)} are not stored as bytes")
        tags = self._read_tags(note, path) if "tags" in note else None
        if self._hollow:
            return ObjectsNode(Unread(member_of(note, "type", str)), partition.batch, ANY, kind)
        is_copied = tags is not None and not (self._owning or self._lazy)
        rows = TaggedRows(
            data.to("cpu", copy=is_copied).numpy(),
            partition.offsets.numpy(force=True),
            None if tags is None else tags.numpy(force=True).reshape(-1),
        )
        values: Any
        with _decoding(path):
            if not self._lazy:
                values, declared = rows.decode(declared)
            elif (values := rows.as_strings()) is None or not values.is_surely(declared):
                values = LazyRows(rows, declared, f"{self._source.path}: {dotted(path)}")
        return ObjectsNode(values, partition.batch, declared, kind)

    def _read_tags(self, note: Any, path: Path) -> Tensor:
        stored = self._claim(note, "tags", path)
        if stored[:2] != (torch.uint8, tuple(note["batch"])):
            raise Damage(f"the tags of {dotted(path)} are not a byte for each row")
        return self._read(stored, *self._cut(stored.shape))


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
