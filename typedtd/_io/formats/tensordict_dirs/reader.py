"""Reading a tensordict directory. No class that it names is imported."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import math
import os
import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...._base.errors import FileFormatError, ValidationError, brief, dotted
from ...._leaves import (
    DenseNode,
    Entry,
    Node,
    ObjectsNode,
    RaggedNode,
    Shape,
    SharedValueNode,
    Tree,
    as_leaf,
    form_of,
    from_node,
)
from ...._leaves.nodes import REPEATED, STRIDED
from ...._leaves.partition import Partition
from ...._leaves.rows import unnest
from ...._leaves.shapes import common_shape
from ...._record import R, Record, new, to_names, traits_of
from ...._schema import Schema, StridedSpec, nested_schema, spec_of
from ...._values import ValueType
from ...._values.codec import Unstorable, decode, encode
from ...damage import Damage, blaming, member_of, parse_shape
from ...selection import keys_under
from ...tree import adopted, check_depth, with_shapes
from .files import Files, Refusal
from .ledger import check_version
from .names import (
    CONTENT,
    DATA,
    DTYPES,
    EXACT,
    META,
    NODE_KEYS,
    NOTE,
    OURS_ALONE,
    OVERWRITTEN_KEYS,
    PICKLED_FIELDS,
    PICKLED_ROWS,
    PICKLED_TYPES,
    ROWS,
    SHAPES,
    VERSION,
    is_position,
)

Notes: TypeAlias = Mapping[int, dict[str, Any]]
"""What we noted about records when we wrote them, by the `id` of those that have been read."""

_MAX_COMPONENTS = 1 << 28  # a sparse file can claim any number at no cost
_TYPE = re.compile(r"<class '(.+)'>")
_OWN_CLASS = re.compile(r"tensordict(?:\.\w+)*[.:](\w+)(?:\[.*\])?")
_VALUE_KINDS = ("NonTensorData", "MetaData", "NonTensorStack")
_CONTAINERS = {cls.__name__: cls for cls in (dict, OrderedDict, list, tuple)}


def content_of(files: Files, directory: Path) -> Path:
    """The directory that has a record's entries, which for a tensorclass is not its own."""
    is_wrapped = files.exists(directory / CONTENT) and files.exists(directory / CONTENT / META)
    return (
        directory / CONTENT
        if is_wrapped and not _is_dict(files.peek(directory / META))
        else directory
    )


def _is_dict(meta: dict[str, Any]) -> bool:
    return isinstance(meta.get("shape"), list)


class Reader:
    """One reading of a tree of directories. `parent` is the batch size that a node starts with."""

    def __init__(self, files: Files) -> None:
        self.files, self.start = files, files.root
        self.origins: dict[int, tuple[Path, dict[str, Any]]] = {}
        """The directory and the description of each record, by its `id`."""
        self._keys = files.options.keys
        """What is wanted of the record that is being read."""
        self._notes: dict[int, dict[str, Any]] = {}
        self._records: list[Record] = []  # which keeps their ids apart

    def read(self, cls: Any = None) -> Record:
        """The save, or the part of it that the options name, once it has been verified."""
        root, options = self.files.root, self.files.options
        if not root.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(root))
        with self.files.reading():
            for key in options.subpath:
                self.start = self.files.find(content_of(self.files, self.start), key)
                if not self.files.exists(self.start / META):
                    raise FileFormatError(f"{root}: it has no record at {dotted(options.subpath)}")
            record: Record = self._read_record(self.start, (), 0)
        if cls is not None and cls._schema is not None:
            return as_class(cls, record, os.fspath(root), self._notes)  # type: ignore[no-any-return]
        return record if options.classes is None else self._classify(record)

    def _classify(self, record: Any) -> Any:
        """Give records the classes that they were saved with, where those are defined and fit."""
        stated, classes = self._notes.get(id(record), {}).get("class"), self.files.options.classes
        for cls in classes(*stated) if stated and classes else ():
            with contextlib.suppress(ValidationError):
                return as_class(cls, record, "", self._notes)
        if record._members:
            return record._rebuild_around(list(map(self._classify, record._members)))
        for key, entry in record._data.items():
            if isinstance(entry, Record):
                record._data[key] = self._classify(entry)
        return record

    def _read_record(self, directory: Path, parent: Shape, depth: int) -> Any:
        node = self._read_entry(directory, parent, depth)
        if not isinstance(node, Record):
            raise FileFormatError(f"{directory}: it holds Python values, and not a record")
        return node

    def _read_entry(
        self, directory: Path, parent: Shape, depth: int, is_ours: bool = False
    ) -> Entry:
        """`is_ours` if we wrote the record above, and no other program has rewritten that."""
        self.files.enter(directory)
        meta = self.files.json(directory / META)
        with blaming(directory / META):
            check_depth(depth)
            kind, note = _kind(meta), _note_in(meta)
            is_values = kind in _VALUE_KINDS or meta["_type"] == OURS_ALONE
            if note is not None or (is_ours and is_values):
                self.files.vouch(directory)
            if is_ours and is_values and self.files.exists(directory / EXACT):
                kind, meta = _exact(self.files.json(directory / EXACT))
            try:
                entry = self._read_kind(kind, directory, meta, parent, depth + 1)
            except ValidationError as error:
                raise Damage(str(error.errors[0])) from None
        if isinstance(entry, Record):
            self._records.append(entry)
            self.origins.setdefault(id(entry), (directory, meta))
            self._notes.setdefault(id(entry), {}).update(note or {})
        return entry

    def _read_kind(
        self, kind: str, directory: Path, meta: dict[str, Any], parent: Shape, depth: int
    ) -> Entry:
        if kind in ("NonTensorData", "MetaData"):
            fields = meta if "data" in meta else self._read_pickled_fields(directory)
            if "data" not in fields:
                raise Damage("it has no value")
            node = SharedValueNode(fields["data"])
            return from_node(node if kind == "MetaData" else node._replace(kind=REPEATED))
        if kind == "NonTensorStack":
            return self._read_rows(directory, meta, parent)
        if kind == "LazyStackedTensorDict":
            return self._read_stack(directory, meta, parent, depth)
        if kind == "_SubTensorDict":
            raise Damage("it is a view of another tensordict; save its to_tensordict() instead")
        if kind != "TensorDict" and self.files.exists(directory / CONTENT):
            return self._read_tensorclass(directory, meta, parent, depth)
        if kind != "TensorDict" and "shape" not in meta:
            raise Damage(f"the directory {CONTENT} of {brief(meta['_type'])} is missing")
        return self._read_dict(directory, meta, parent, depth)

    def _read_dict(self, directory: Path, meta: dict[str, Any], parent: Shape, depth: int) -> Entry:
        batch = parse_shape(meta.get("shape"), "the batch size")
        _check_start(batch, parent)
        if not (is_ours := isinstance(meta.get(NOTE), list)):
            _check_nothing_lost(self.files, directory, meta)
        entries, wanted = {}, self._keys
        for key, member in meta.items():
            if isinstance(member, dict):
                self._keys = keys_under(wanted, key)
                if self._keys != ():
                    entries[key] = self.read_member(directory, key, member, batch, depth, is_ours)
                self._keys = wanted
            elif key not in NODE_KEYS and _has_data(self.files, directory, key):
                raise Damage(f"the entry of {brief(key)} is {brief(member)}")
        names = None if isinstance(meta.get("_names"), dict) else meta.get("_names")
        if not isinstance(names, (list, type(None))):
            raise Damage(f"its names are {brief(names)}")
        return new(Record._classes.plain, entries, batch, traits_of(to_names(names, batch), None))

    def read_member(
        self,
        directory: Path,
        key: str,
        member: dict[str, Any],
        batch: Shape,
        depth: int = 0,
        is_ours: bool = False,
    ) -> Entry:
        """One entry of a record."""
        if "type" in member:
            return self._read_entry(self.files.find(directory, key), batch, depth, is_ours)
        return from_node(_read_tensor(self.files, directory, key, member, batch))

    def _read_stack(
        self, directory: Path, meta: dict[str, Any], parent: Shape, depth: int
    ) -> Entry:
        dim, name = meta.get("stack_dim"), meta.get("stack_dim_name")
        if type(dim) is not int or dim < 0:
            raise Damage(f"its stack_dim is {brief(dim)}")
        inner = parent[:dim] + parent[dim + 1 :]
        paths = _members(self.files, directory, (_note_in(meta) or {}).get("members"))
        members = [self._read_record(path, inner, depth) for path in paths]
        own = members[0]._all_names()
        if dim > len(own):
            raise Damage(f"its stack_dim is {dim}, and its members have {len(own)} dimensions")
        names = to_names((*own[:dim], name, *own[dim:]), (0,) * (len(own) + 1))
        stack = Record._classes.lazy._from_members(members, dim, names)
        _check_start(stack._batch, parent)
        return stack

    def _read_tensorclass(
        self, directory: Path, meta: dict[str, Any], parent: Shape, depth: int
    ) -> Entry:
        record = self._read_record(directory / CONTENT, parent, depth)
        fields = {key: value for key, value in meta.items() if key not in NODE_KEYS[2:]}
        if self.files.exists(directory / PICKLED_FIELDS):
            fields |= self._read_pickled_fields(directory)
        module, _, name = meta["_type"][len("<class '") : -2].rpartition(".")
        self._notes[id(record)]["class"] = [module, name]
        _add(record, {key: value for key, value in fields.items() if value is not None})
        return record

    def _read_rows(self, directory: Path, meta: dict[str, Any], parent: Shape) -> Entry:
        data = meta.get("data")
        if data == PICKLED_ROWS:
            path = directory / PICKLED_ROWS
            data = self.files.unpickled(path, self.files.content(path))
        if not isinstance(data, list):
            raise Damage(f"its rows are {brief(data)}")
        batch = parent or (len(data),)
        return from_node(ObjectsNode(unnest(data, batch), batch))

    def _read_pickled_fields(self, directory: Path) -> dict[str, Any]:
        path = directory / PICKLED_FIELDS
        content = self.files.content(path)
        fields = self._read_listed_types(directory, content) or self.files.unpickled(path, content)
        if not isinstance(fields, dict) or not all(isinstance(key, str) for key in fields):
            raise FileFormatError(f"{path}: it holds {brief(fields)}, and not fields by name")
        return fields

    def _read_listed_types(self, directory: Path, pickled: bytes) -> dict[str, Any] | None:
        """What `from_pytree` pickles is also written by name, and so needs no unpickling."""
        if not self.files.exists(directory / PICKLED_TYPES):
            return None
        listed = self.files.json(directory / PICKLED_TYPES)
        types, digest = listed.get("types"), hashlib.sha256(pickled).hexdigest()
        if not isinstance(types, dict) or listed.get("pickle_sha256") != digest:
            return None
        classes = {key: _CONTAINERS.get(str(name)) for key, name in types.items()}
        return None if None in classes.values() else classes


def _kind(meta: dict[str, Any]) -> str:
    """The name of the node's class, if it is one of tensordict's own."""
    version, stated = meta.get("_format_version", 0), meta.get("_type")
    if not isinstance(version, dict) and version not in range(VERSION + 1):
        raise Damage(
            f"its format version is {brief(version)}, and this typedtd reads up to {VERSION}"
        )
    if not isinstance(stated, str) or not (named := _TYPE.fullmatch(stated)):
        raise Damage(f"it is not tensordict's: its _type is {brief(stated)}")
    own = _OWN_CLASS.fullmatch(meta["_class"] if isinstance(meta.get("_class"), str) else named[1])
    return own[1] if own else ""


def _check_start(batch: Shape, parent: Shape) -> None:
    if batch[: len(parent)] != parent:
        raise Damage(
            f"its batch size {list(batch)} does not start with its parent's {list(parent)}"
        )


def _has_data(files: Files, directory: Path, key: str) -> bool:
    return any(files.exists(files.find(directory, key, suffix)) for suffix in ("", DATA))


def _check_nothing_lost(files: Files, directory: Path, meta: dict[str, Any]) -> None:
    for key in OVERWRITTEN_KEYS:
        for name in (key, key + DATA):
            if files.exists(directory / name) and not isinstance(meta.get(key), dict):
                raise Damage(
                    f"it does not list {name}, as tensordict loses an entry with the key {key!r}; "
                    f"remove {name} to load the rest"
                )


def _members(files: Files, directory: Path, count: int | None) -> list[Path]:
    """The directories of a lazy stack, whose number tensordict does not store."""
    names = set(filter(is_position, files.names_in(directory)))
    count = max(len(names) if count is None else count, 1)
    for at in range(count):
        if str(at) not in names:
            raise Damage(f"member {at} of the lazy stack is missing")
    return [directory / str(at) for at in range(count)]


def _note_in(meta: dict[str, Any]) -> dict[str, Any] | None:
    """What we noted of a record, if we wrote it."""
    if not isinstance(stated := meta.get(NOTE), list):
        return None
    check_version(stated[0] if stated else None)
    note = stated[-1]
    is_sound = (
        isinstance(note, dict)
        and all([type(note.get(name, 0)) is int for name in ("version", "members")])
        and all([_is_texts(note.get(name, [])) for name in ("riders", "unset", "class")])
        and len(note.get("class", "  ")) == 2
    )
    if not is_sound:
        raise Damage(f"its member {NOTE} is {brief(stated)}")
    return note  # type: ignore[no-any-return]


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all([isinstance(item, str) for item in value])


def _exact(document: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The kind and the description of values that JSON would have changed."""
    if (kind := member_of(document, "kind", str)) not in _VALUE_KINDS or "data" not in document:
        raise Damage(f"its {EXACT} is {brief(document)}")
    try:
        return kind, {"data": decode(document["data"], {})}
    except ValueError as error:
        raise Damage(str(error)) from None


def _add(record: Any, fields: dict[str, Any]) -> None:
    """Give a new record the values that its tensorclass kept beside it."""
    for member in record._members:
        _add(member, fields)
    for key, value in () if record._members else fields.items():
        if key in record._data:
            raise Damage(f"it has two values for {brief(key)}")
        record._data[key] = from_node(SharedValueNode(value, kind=REPEATED))


def as_class(cls: type[R], record: Record, source: str, notes: Notes | None = None) -> R:
    """A plain record from a tensordict directory as a checked one. No tensor is copied.

    The class supplies what that format lacks: the types of values that JSON has flattened, and the
    ragged axis of rows that happen to be equally long.
    """
    if cls._schema is None:
        return record  # type: ignore[return-value]
    if record._members:
        members = [as_class(cls, member, source, notes) for member in record._members]
        return record._rebuild_around(members)  # type: ignore[attr-defined, no-any-return]
    tree = _declared_tree(record, cls._schema, source, notes or {})
    return adopted(cls, tree, record._batch, source)


def _declared_tree(record: Record, schema: Schema, source: str, notes: Notes) -> Tree:
    entries = {k: _declared(e, spec_of(schema, k), source, notes) for k, e in record._data.items()}
    note = notes.get(id(record), {})
    return Tree(
        entries,
        record._batch,
        record._names,
        undeclared=note.get("riders", ()),
        unset=note.get("unset", ()),
        version=note.get("version", 0),
    )


def _declared(entry: Entry, spec: Any, source: str, notes: Notes) -> Entry:
    if spec is None or isinstance(entry, Tensor):
        return entry
    if isinstance(entry, Record):
        schema = nested_schema(spec)
        if schema is not None and entry._members:
            return as_class(spec.cls, entry, source, notes)
        return entry if schema is None else _declared_tree(entry, schema, source, notes)
    node, form = as_leaf(entry)._to_node(), form_of(spec.kind)
    if isinstance(node, RaggedNode):
        if node.kind == STRIDED or isinstance(spec, StridedSpec):
            return entry
        return (
            from_node(_turned(node, spec.axis(node.values.ndim))) if form is RaggedNode else entry
        )
    if form not in (ObjectsNode, SharedValueNode):
        return None if isinstance(node, SharedValueNode) and node.value is None else entry
    if isinstance(node, ObjectsNode):
        node = node._replace(values=[_typed(item, spec.type) for item in node.values])
    elif isinstance(node, SharedValueNode):
        node = node._replace(value=_typed(node.value, spec.type))
    return from_node(node)


def _typed(value: Any, declared: ValueType) -> Any:
    try:
        return value if declared.accepts(value) else declared.restore(encode(value))
    except Unstorable:
        return value


def _turned(node: RaggedNode, axis: int) -> RaggedNode:
    """Rows that are equally long, and so do not show their ragged axis, with that at `axis`."""
    lengths = node.partition.lengths()
    if (
        node.axis == axis
        or not 0 <= axis < node.values.ndim
        or len(set(lengths.view(-1).tolist())) != 1
    ):
        return node
    rows = [row.movedim(axis, 0) for row in node.rows()]
    partition = Partition.of(torch.full_like(lengths, len(rows[0])))
    if node.axis == 0 and math.prod(node.rows()[0].shape[:axis]) == 1:  # they lie end to end
        return RaggedNode(node.values.view(-1, *rows[0].shape[1:]), partition, axis)
    return RaggedNode(torch.cat(rows), partition, axis)


def _read_tensor(
    files: Files, directory: Path, key: str, member: dict[str, Any], batch: Shape
) -> Node:
    """A dense tensor, or a strided nested one as a ragged field."""
    name, nested = member.get("dtype"), member.get("is_nested", False)
    if not isinstance(name, str) or name not in DTYPES:
        raise Damage(f"{brief(key)} has the unsupported dtype {brief(name)}")
    shape = parse_shape(member.get("shape"), "the shape", key)
    if not isinstance(nested, bool):
        raise Damage(f"is_nested of {brief(key)} is {brief(nested)}")
    if nested and (len(shape) != 2 or 0 in shape or shape[0] * shape[1] > _MAX_COMPONENTS):
        raise Damage(f"the nested tensor {brief(key)} has the count and rank {list(shape)}")
    if (shape[:1] if nested else shape)[: len(batch)] != batch:
        raise Damage(
            f"the shape {list(shape)} of {brief(key)} does not start with "
            f"the batch size {list(batch)}"
        )
    if nested:
        return _read_ragged(files, directory, key, DTYPES[name], shape, member.get(ROWS))
    return DenseNode(files.tensor(directory, key, DATA, DTYPES[name], shape))


def _read_ragged(
    files: Files, directory: Path, key: str, dtype: torch.dtype, shape: Shape, form: Any
) -> RaggedNode:
    shapes = files.tensor(directory, key, SHAPES, torch.int64, shape)
    with blaming(files.find(directory, key, SHAPES)):
        largest = parse_shape([len(shapes), *shapes.amax(0).tolist()], "its largest shape")[1:]
        if shapes.min() < 0:
            raise Damage("it holds a negative size")
        axis, *others = (shapes != shapes[0]).any(0).nonzero().flatten().tolist() or [0]
    if others or form is not None:
        partition = Partition.of(shapes.prod(1))
        values = files.tensor(directory, key, DATA, dtype, (int(partition.offsets[-1]),))
        form = list(common_shape(shapes)) if form is None else form
        return with_shapes(RaggedNode(values, partition, 0), shapes, form, brief(key))
    partition = Partition.of(shapes[:, axis])
    rest = largest[:axis] + largest[axis + 1 :]
    values = files.tensor(directory, key, DATA, dtype, (int(partition.offsets[-1]), *rest))
    if math.prod(largest[:axis]) == 1 or values.is_meta or not values.numel():
        return RaggedNode(values, partition, axis)
    if files.writable:
        raise Refusal(
            f"{directory}: {brief(key)} is ragged after its first dimension, so it has to be "
            'copied, and writes would not reach its file; pass mode="r"'
        )
    parts = values.view(-1).split_with_sizes(shapes.prod(1).tolist())
    rows = [part.view(sizes) for part, sizes in zip(parts, shapes.tolist(), strict=True)]
    return RaggedNode(torch.cat([row.movedim(axis, 0) for row in rows]), partition, axis)
