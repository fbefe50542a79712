"""What a file holds, whoever wrote it, found without reading its rows."""

from __future__ import annotations

import functools
import warnings
from typing import Any, NamedTuple

from ..._base.errors import brief
from ..._leaves import (
    DenseNode,
    Names,
    Node,
    RaggedNode,
    Shape,
    SharedTensorNode,
    Tree,
    form_of,
)
from ..._leaves.nodes import REPEATED, STRIDED
from ..._leaves.ops import common_start
from ..._record import to_names
from ..._schema import Schema, nested_schema, spec_of
from ..damage import Damage, parse_json, parse_shape
from ..selection import Keys, keys_under
from ..tree import check_depth, to_tree
from . import NOTE_KEY, THEIR_GROUP, THEIR_STACK, THEIR_VALUE, THEIRS, VERSION, VERSION_KEY
from .arrays import Array
from .backend import Backend, blaming
from .columns import (
    Attribute,
    Column,
    Document,
    ForeignNumbers,
    ForeignRagged,
    ForeignValues,
    Numbers,
    Ragged,
    Strings,
    is_string,
    varying,
)


class Member(NamedTuple):
    """An item of a group."""

    name: str
    entry: Column | Group | None
    """None for an item that has only attributes."""
    attributes: dict[str, Attribute]


class Group:
    """A record in a file. Without an `item`, it is the fields of an array's compound type."""

    def __init__(self, source: str, path: str, item: Any, note: dict[str, Any]) -> None:
        self.source, self.path, self.item = source, path, item
        self.members: dict[str, Member] = {}
        self.attributes: dict[str, Attribute] = {}
        self.entries: dict[str, Column | Group] = {}
        """By key: the members, then the attributes."""
        self.restate(note)

    def restate(self, note: dict[str, Any]) -> None:
        """Go by a note."""
        self.note = note
        self.batch = parse_shape(note.get("batch"), "the batch size") if note else None
        """The batch size that the file states."""
        self.ragged = parse_shape(note["ragged"], "a ragged batch") if "ragged" in note else None
        lists = [note.get(name, []) for name in ("riders", "unset", "order")]
        if type(note.get("version", 0)) is not int or not all(
            isinstance(keys, list) and all(isinstance(key, str) for key in keys) for keys in lists
        ):
            raise Damage(f"its attribute {NOTE_KEY} is damaged: {brief(note)}")
        full = (*(self.batch or ()), *(() if self.ragged is None else (-1, *self.ragged)))
        self.names: Names | None = to_names(note.get("names"), full)

    def list_entries(self) -> None:
        """Bring `entries` up to date."""
        entries = {key: m.entry for key, m in self.members.items() if m.entry is not None}
        attributes = dict(self.attributes)
        for key, member in self.members.items():
            attributes |= {f"{key}@{name}": value for name, value in member.attributes.items()}
        self.entries = entries | {f"@{k}" if k in entries else k: v for k, v in attributes.items()}

    def keep(self, keys: Keys) -> None:
        """Forget the other entries."""
        self.entries = {k: e for k, e in self.entries.items() if keys_under(keys, k) != ()}
        for key, entry in self.entries.items():
            if isinstance(entry, Group):
                entry.keep(keys_under(keys, key))

    def path_of(self, key: str) -> str:
        """Where an entry is in the file."""
        return f"{self.path.rstrip('/')}/{self.members[key].name if key in self.members else key}"

    def extent(self) -> Shape | None:
        """The longest start that the shapes in it share."""
        shapes = [shape for e in self.entries.values() if (shape := e.extent()) is not None]
        return functools.reduce(common_start, shapes) if shapes else None

    def batch_for(self, child: Group, batch: Shape) -> Shape:
        """That of a nested record if this has `batch`. One that had this one's follows it."""
        own = child.batch
        return batch if own is None or own == self.batch or own[: len(batch)] != batch else own

    def tree(self, schema: Schema | None, batch: Shape | None, hollow: bool = False) -> Tree:
        """Its entries, under another batch size if one is given. `hollow`: without their rows."""
        nodes: dict[str, Node | Tree] = {}
        for key, entry in self.entries.items():
            spec = spec_of(schema, key)
            if isinstance(entry, Group):
                inner = None
                if batch is not None and entry.batch is not None:
                    inner = self.batch_for(entry, batch)
                nodes[key] = entry.tree(nested_schema(spec), inner, hollow)
                continue
            column = entry.within(batch or (), spec)
            with blaming(self.source, self.path_of(key)):
                nodes[key] = column.outline(spec) if hollow else column.read(None, spec)
        attributes = [key for key, entry in self.entries.items() if isinstance(entry, Attribute)]
        return to_tree(
            nodes,
            self.batch if batch is None else batch,
            self.names if batch in (None, self.batch) else self.names_for(batch or ()),
            undeclared=[*self.note.get("riders", ()), *attributes],
            unset=self.note.get("unset", ()),
            version=self.note.get("version", 0),
            ragged=self.ragged,
        )

    def names_for(self, batch: Shape) -> Names | None:
        """Its names, for a batch size that may have another length."""
        return self.names and (*self.names, *[None] * len(batch))[: len(batch)]


class Scanner:
    """One pass over a file. `as_stack`: another program's strings are one for each row."""

    def __init__(self, backend: Backend, source: str, as_stack: bool) -> None:
        self._backend, self._source, self._as_stack = backend, source, as_stack
        self._groups: set[Any] = set()

    def scan(self, root: Any, path: str) -> Group:
        """The group at a path from another."""
        backend, item = self._backend, root
        with blaming(self._source):
            version = backend.attribute(root, VERSION_KEY) if VERSION_KEY in root.attrs else VERSION
            if version != VERSION:
                raise Damage(
                    f"its format version is {brief(version)}, and this typedtd reads version "
                    f"{VERSION}"
                )
            for name in filter(None, path.split("/")):
                item = backend.child(item, name)
            if not backend.is_group(item):
                raise Damage(f"{brief(path)} is not a group")
            return self._group(item, self._note(item), 0)

    def _group(self, item: Any, note: dict[str, Any], depth: int) -> Group:
        check_depth(depth, "groups")
        if (identity := self._backend.identity(item)) in self._groups:
            raise Damage("it is a second link to a group")  # links could loop, or multiply the work
        self._groups.add(identity)
        group = Group(self._source, item.name, item, note)
        group.attributes = self._attributes(item)
        for name in self._backend.names(item):
            key, member = self.member(group, name, depth)
            if key in group.members:
                with blaming(self._source, f"{item.name.rstrip('/')}/{name}"):
                    raise Damage(f"its key {brief(key)} is taken")
            group.members[key] = member
        first = {key: group.members[key] for key in note.get("order", ()) if key in group.members}
        group.members = first | group.members
        group.list_entries()
        return group

    def member(self, group: Group, name: str, depth: int = 0) -> tuple[str, Member]:
        """An item of a group, and its key."""
        backend = self._backend
        with blaming(self._source, f"{group.path.rstrip('/')}/{name}"):
            item = backend.child(group.item, name)
            if not (backend.is_group(item) or backend.is_array(item)):  # a name for a type
                return name, Member(name, None, self._attributes(item))
            note = self._note(item)
            if not isinstance(key := note.get("key", name), str):
                raise Damage(f"its key {brief(key)} is not a string")
            if backend.is_group(item) and note.get("kind") in (None, "record"):
                return key, Member(name, self._group(item, note, depth + 1), {})
            attributes = {} if backend.is_group(item) else self._attributes(item)
            return key, Member(name, self._column(item, note, group), attributes)

    def _column(self, item: Any, note: dict[str, Any], group: Group) -> Column | Group:
        if (kind := note.get("kind")) is None:
            return self._foreign(self._array(item), group)
        form = form_of(kind) if isinstance(kind, str) else None
        if form is None:
            raise Damage(f"it cannot be of the kind {brief(kind)}")
        if form is RaggedNode:
            names = ["values", "offsets", *["shapes"] * (kind == STRIDED)]
            parts = [self._backend.child(item, name) for name in names]
            values, *dividing = [
                Numbers(self._array(part), self._note(part) | {"kind": "tensor"}) for part in parts
            ]
            return Ragged(values, note, *[part.tensor(None) for part in dividing])
        array = self._array(item)
        if form in (DenseNode, SharedTensorNode):
            return Numbers(array, note)
        if note.get("encoding") == "document":
            return Document(array, note)
        return ForeignValues(array) if note.get("theirs") else Strings(array, note)

    def _foreign(self, array: Array, group: Group) -> Column | Group:
        if names := array.dtype.names:
            fields = Group(self._source, array.item.name, None, {})
            for name in names:
                fields.members[name] = Member(name, self._foreign(array.field(name), fields), {})
            fields.list_entries()
            return fields
        if is_string(array.dtype):
            return ForeignValues(array, self._as_stack)
        if (inner := varying(array.dtype)) is not None:
            return ForeignRagged(array, inner)
        # tensordict marks neither a Python number nor an unbatched tensor.
        if group.note.get("theirs") and array.shape[: len(group.batch or ())] != group.batch:
            return Numbers(array, {"kind": "unbatched"}) if array.shape else ForeignValues(array)
        return ForeignNumbers(array, {})

    def _array(self, item: Any) -> Array:
        if not self._backend.is_array(item):
            raise Damage("it is not a dataset")
        return Array.of(self._backend, item)

    def _attributes(self, item: Any) -> dict[str, Attribute]:
        """What others have attached to an item."""
        found = {}
        for name in item.attrs:
            if name not in (NOTE_KEY, VERSION_KEY) and not name.startswith(THEIRS):
                try:
                    found[name] = Attribute(item, name, self._backend.attribute(item, name))
                except TypeError as error:
                    place = f"{self._source}: the attribute {name!r} of {item.name}"
                    warnings.warn(f"{place} is left out, as {error}", stacklevel=2)
        return found

    def _note(self, item: Any) -> dict[str, Any]:
        """What we wrote about an item, or what tensordict did, in our words."""
        marks = set(item.attrs)
        if NOTE_KEY in marks:
            return _object(item, NOTE_KEY)
        note: dict[str, Any] = {}
        if THEIR_GROUP in marks and "batch_size" in (stated := _object(item, THEIR_GROUP)):
            note = {"batch": stated["batch_size"], "names": stated.get("names")}
        if THEIR_VALUE in marks:
            if _object(item, THEIR_VALUE).get("encoding") != "json":
                raise Damage("it holds a pickle, which is never loaded, as that can run any code")
            note = {"kind": REPEATED, "encoding": "document"}
        if THEIR_STACK in marks:
            note |= {"kind": "rows", "batch": self._backend.attribute(item, THEIR_STACK)}
        return note and note | {"theirs": True}


def _object(item: Any, name: str) -> dict[str, Any]:
    value = item.attrs[name]
    value = dict(value) if isinstance(value, dict) else parse_json(value, f"its attribute {name}")
    if not isinstance(value, dict):
        raise Damage(f"its attribute {name} is not a JSON object")
    return value
