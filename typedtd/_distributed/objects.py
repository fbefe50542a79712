"""Objects in a message whose types only the sender's entry, or the sender's class, declares."""

from __future__ import annotations

import json
from typing import Any

from .._base.errors import Fault, ValidationError
from .._base.keys import Path
from .._io.formats.recordfile.unpacker import Unpacker
from .._leaves import Entry, MetaData, from_node
from .._schema import Schema
from .._values import ANY
from . import wire

_SELF_EVIDENT = {ANY.name, "str", "int", "float", "bool", "bytes"}
_INSTANCE = b'{"$object":'


def undeclared_objects(node: dict[str, Any], schema: Schema | None) -> dict[str, Any]:
    """The entries of a record's node that may hold instances of classes, and are not fields."""
    fields = schema.fields if schema else {}
    return {
        key: child
        for key, child in node["entries"].items()
        if str(child.get("type", ANY.name)) not in _SELF_EVIDENT and key not in fields
    }


def restored(
    unpacker: Unpacker, node: Any, path: Path, entry: Entry, receiver: Any, where: str
) -> Entry:
    """An entry again, with its instances: without their classes they came as dicts and values."""
    if node["kind"] == "rows":
        text = wire.as_bytes(unpacker.read_divided(node, path, ())[1])
    else:
        text = json.dumps(node.get("value")).encode()
    if _INSTANCE not in text:
        return entry
    own = None if receiver is None else dict(receiver._walk()).get(path)
    if (declared := getattr(own, "_type", ANY)).name != node["type"]:
        hint = "Define the sender's class here, or receive into a record that declares this type"
        found = f"{node['type']} {where}"
        raise ValidationError([Fault(path, "a type that the receiver knows", found, hint)])
    value = from_node(unpacker.unpack_leaf(node, path, (), declared))
    if node["kind"] == "rows":
        return value._checked(declared)
    return MetaData._of(value.data, declared) if type(value) is MetaData else value
