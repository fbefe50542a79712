"""Records to and from messages, whatever carries those."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.dtypes import dtype_name
from .._base.errors import Fault, ValidationError, brief
from .._base.keys import Path
from .._io.damage import Damage, member_of
from .._io.formats.recordfile.objects import TaggedRows, json_rows
from .._io.formats.recordfile.unpacker import Unpacker
from .._io.formats.recordfile.writer import Packer
from .._io.tree import RecordNode
from .._leaves import Branch, Leaf, Node, ObjectsNode, Shape, SharedValueNode, Tree, from_node
from .._leaves.nodes import REPEATED
from .._leaves.rows import check_rows
from .._record import Record, new, to_names
from .._schema import Schema, ValidationOptions
from .._schema.info import describe_schema, disagreements
from .._values import ANY, json
from . import registry, wire
from .structure import by_structure, copy_all, is_uneven, parted
from .wire import CPU, NOTHING, Contents, Header, Message, Plan, digest_of, explaining

# Classes of records and of objects, which a receiver finds among those that it has defined


class Identity(NamedTuple):
    """A class, as other processes see it."""

    data: dict[str, Any] | None
    fingerprint: bytes
    """Equal ones agree. Those that differ may too, as in the order of their fields."""


_identities: weakref.WeakKeyDictionary[type, Identity] = weakref.WeakKeyDictionary()
_PLAIN = Identity(None, NOTHING)


def identity_of(cls: Any) -> Identity:
    """A class's name and schema, as JSON data."""
    if cls._schema is None:
        return _PLAIN
    if (identity := _identities.get(cls)) is None:
        schema = json.dumps(describe_schema(cls._schema).to_dict(), sort_keys=True)
        data = {"name": cls.__name__, "module": cls.__module__, "schema": json.loads(schema)}
        identity = _identities[cls] = Identity(data, digest_of(schema.encode()))
    return identity


def class_for(sent: Any, wanted: Any, where: str) -> Any:
    """The class of a record that was sent as `sent`, to a receiver of the class `wanted`."""
    if sent is None:
        return wanted if wanted._schema else Record._classes.plain
    name, schema = member_of(sent, "name", str), member_of(sent, "schema", dict)
    errors = []
    for cls in [wanted] if wanted._schema else registry.named(name, sent.get("module")):
        ours: Any = identity_of(cls).data
        try:
            faults = disagreements(ours["schema"], schema, where)
        except (KeyError, TypeError, AttributeError):
            raise Damage(f"the schema of {name} is damaged") from None
        if not faults:
            return cls
        errors.append(ValidationError(faults, f"{cls.__name__}, against {name} {where}"))
    if errors:
        raise errors[0]
    return Record._classes.plain


_SELF_EVIDENT = {ANY.name, "str", "int", "float", "bool", "bytes"}
_INSTANCE = b'{"$object":'
_DECLARE = "Define the sender's class here, or receive into a record that declares this type"


def _undeclared_objects(note: dict[str, Any], schema: Schema | None) -> dict[str, Any]:
    """The entries of a record's note that may hold instances of classes, and are not fields."""
    fields = schema.fields if schema else {}
    return {
        key: child
        for key, child in note["entries"].items()
        if str(child.get("type", ANY.name)) not in _SELF_EVIDENT and key not in fields
    }


# Sending


class _ClassPacker(Packer):
    """Also notes the class of each typed record, unless its parent's schema tells it."""

    def __init__(self) -> None:
        super().__init__()
        self.flags = 0

    def pack(self, record: RecordNode) -> dict[str, Any]:
        note, path, declared = super().pack(record), record.path, record.schema
        if declared and not record.is_declared:
            note["class"] = identity_of(record.record._kin).data
        if declared and (declared.check_values or (path and "class" in note)):
            self.flags = wire.DOUBTFUL
        if _undeclared_objects(note, declared):
            self.flags = wire.DOUBTFUL
        return note

    def _encode_rows(self, node: ObjectsNode) -> TaggedRows:
        return json_rows(node)  # the wire format has no tags


def _describe(record: Any) -> tuple[tuple[Header, Plan], list[Tensor]]:
    """A record's header and descriptor, and the tensors for its body."""
    record = record._fetch_local()
    record._check_deeply()
    fingerprint, packer = identity_of(record._kin).fingerprint, _ClassPacker()
    document: dict[str, Any] = {"placed": True} if record._device else {}
    if is_uneven(record):
        if any(map(is_uneven, record._members)):
            raise ValueError("a lazy stack of uneven lazy stacks cannot be sent; send its members")
        document["stack"] = {"dim": record._data.dim, "names": record._names}
        record = parted(record)
    document["tree"] = packer.pack(RecordNode(record))
    document["tensors"] = {n: [dtype_name(t.dtype), t.shape] for n, t in packer.tensors.items()}
    plan = wire.plan_of(json.compact(document).encode())
    header = Header(packer.flags, len(plan.descriptor), plan.body_bytes, plan.digest, fingerprint)
    return (header, plan), list(packer.tensors.values())


described = by_structure(_describe)


def encode(record: Any, carrier: Callable[[list[Tensor]], torch.device] | None = None) -> Message:
    """A copy of a record, in a body on the device that `carrier` picks for its tensors."""
    if not isinstance(record, Record):
        raise TypeError(f"only a record can be sent, not {brief(record)}")
    (header, plan), tensors = described(record)
    body = wire.empty_buffer(plan.body_bytes, CPU if carrier is None else carrier(tensors))
    views = plan.arrangement.views(body)
    copy_all([*views, body[-wire.DIGEST_BYTES :]], [*tensors, plan.seal])
    if not body.is_cpu:
        header = header._replace(flags=header.flags | wire.ON_DEVICE)
    return Message(header, plan.descriptor, body, views)


# Receiving


class _ClassUnpacker(Unpacker):
    """Makes records of the notes that name a class, and of the outermost ones."""

    def __init__(
        self, plan: Plan, tensors: Sequence[Tensor], wanted: Any, where: str, receiver: Any
    ) -> None:
        super().__init__(Contents(plan, tensors), None)
        self._receiver = receiver
        self._wanted, self._where, self._depth = wanted, where, int(plan.stack is not None)

    def unpack_record(self, note: Any, path: Path, schema: Schema | None, parent: Shape) -> Any:
        is_outermost = len(path) == self._depth
        if not is_outermost and (schema is not None or "class" not in note or not path):
            return self._unpack_tree(note, path, schema, parent)
        cls = class_for(
            note.get("class"), self._wanted if is_outermost else Record._classes.plain, self._where
        )
        tree = self._unpack_tree(note, path, cls._schema, parent)
        return cls._adopt(tree, tree._batch, ValidationOptions())

    def _unpack_tree(self, note: Any, path: Path, schema: Schema | None, parent: Shape) -> Any:
        tree: Any = super().unpack_record(note, path, schema, parent)
        for key, child in _undeclared_objects(note, schema).items():
            if self._has_instances(child, place := (*path, key)):
                tree._data[key] = from_node(self._restore(child, place))
        return tree

    def _restore(self, note: Any, path: Path) -> Node:
        """An entry again, with its instances: without their classes they came as dicts."""
        own = None if self._receiver is None else dict(self._receiver._walk()).get(path)
        if (declared := getattr(own, "_type", ANY)).name != note["type"]:
            found = f"{note['type']} {self._where}"
            raise ValidationError([Fault(path, "a type that the receiver knows", found, _DECLARE)])
        node = self.unpack_leaf(note, path, (), declared)
        if isinstance(node, ObjectsNode):
            check_rows(node.values, node.batch, declared)
        elif isinstance(node, SharedValueNode) and node.kind != REPEATED:
            declared.check(node.value)
        else:
            return node
        return node._replace(declared=declared)

    def _has_instances(self, note: Any, path: Path) -> bool:
        if note["kind"] == "rows":
            return _INSTANCE in wire.as_bytes(self.read_divided(note, path, ())[1])
        return _INSTANCE in json.dumps(note.get("value")).encode()


def decode(
    plan: Plan,
    tensors: Sequence[Tensor],
    wanted: Any,
    where: str,
    device: torch.device | None,
    receiver: Any = None,
) -> Any:
    """A record around a body's tensors, for a receiver of the class `wanted`.

    The `receiver` itself, if there is one, tells the types of objects that no class declares.
    """
    generation, template = plan.templates.get(wanted, (-1, None))
    if generation == registry.generation and template is not None:
        record = template.build(tensors)
    else:
        generation = registry.generation
        unpacker = _ClassUnpacker(plan, tensors, wanted, where, receiver)
        with explaining(where):
            record = unpacker.unpack(plan.root, None)
            record = record if plan.stack is None else _restacked(record, plan.stack)
        places = {id(tensor): at for at, tensor in enumerate(tensors)}
        plan.templates[wanted] = generation, _Template.of(record, plan.root, places)
    if device is None and plan.is_placed:
        device = tensors[0].device if tensors else CPU
    return record if device is None else record._move_tensors(device)


def _restacked(tree: Tree, stack: dict[str, Any]) -> Any:
    members, dim = list(tree._data.values()), member_of(stack, "dim", int)
    if not (members and all([isinstance(member, Record) for member in members])):
        raise Damage("the members of its lazy stack are not records")
    if not 0 <= dim <= len(members[0]._batch):
        raise Damage(f"its lazy stack has no dimension {dim}")
    names = member_of(stack, "names", (list, type(None)))
    return Record._classes.lazy._from_members(
        members, dim, to_names(names, (0, *members[0]._batch))
    )


class _Template(NamedTuple):
    """Makes a record like one that has passed its checks, around other tensors."""

    cls: Any
    batch: Shape
    traits: Any
    items: dict[str, Any]
    """A tensor's position, a template, or metadata."""

    @staticmethod
    def of(record: Any, note: Any, places: dict[int, int]) -> _Template | None:
        """None unless the descriptor alone settles all but the tensors' values."""
        schema, notes, items = record._schema, note["entries"], dict[str, Any]()
        if record._members or record._data.keys() != notes.keys():
            return None
        if schema and schema.check_values:
            return None
        for key, entry in record._data.items():
            if isinstance(entry, Branch):
                items[key] = _Template.of(entry, notes[key], places)
            elif isinstance(entry, Leaf) and entry._as_constant():
                items[key] = entry
            else:
                items[key] = places.get(id(entry))
        if any([item is None for item in items.values()]):
            return None
        return _Template(type(record), record._batch, record._traits, items)

    def build(self, tensors: Sequence[Tensor]) -> Any:
        """A record, with no checks."""
        data = {
            key: tensors[item]
            if type(item) is int
            else item.build(tensors)
            if type(item) is _Template
            else item
            for key, item in self.items.items()
        }
        return new(self.cls, data, self.batch, self.traits)
