"""What a record file adds to a safetensors header, and how that of several parts adds up."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Final

from ...._base.keys import Path
from ...._leaves import DenseNode, ObjectsNode, RaggedNode, Shape, SharedTensorNode, form_of

TAGS_VERSION: Final = 2
"""It adds the tags of per-row values, and more forms of times."""

BLOCKS_VERSION: Final = 3
"""It has a checksum for each block of a tensor."""

VERSION: Final = BLOCKS_VERSION
"""The newest."""

VERSION_KEY: Final = "typedtd.version"
RECORD_KEY: Final = "typedtd.record"
CHECKSUMS_KEY: Final = "typedtd.checksums"

PACKED: Final = "packed"
"""The kind of a dense field that lies in packed rows."""


_ROLES: dict[Any, dict[str, str]] = {
    DenseNode: {"tensor": "tensor"},
    SharedTensorNode: {"tensor": "shared"},
    RaggedNode: {"values": "values", "offsets": "offsets", "shapes": "tensor"},
    ObjectsNode: {"values": "values", "offsets": "offsets", "tags": "tensor"},
}


def with_batch(note: Any, batch: Shape, rank: int) -> Any:
    """A description with other sizes in place of its first `rank` batch dimensions."""
    changed, kind = dict(note), note.get("kind", "record")
    if kind == PACKED:
        changed["shape"] = [*batch, *note["shape"][rank:]]
    elif kind == "record" or form_of(kind) in (RaggedNode, ObjectsNode):
        changed["batch"] = [*batch, *note["batch"][rank:]]
    if kind == "record":
        changed["entries"] = {
            key: with_batch(child, batch, rank) for key, child in note["entries"].items()
        }
    return changed


def with_keys(note: Any, keys: Iterable[Path]) -> Any:
    """A record's description with only the entries at some paths."""
    keys = list(keys)
    if () in keys or note.get("kind", "record") != "record":
        return note
    entries = {
        name: with_keys(child, inner)
        for name, child in note["entries"].items()
        if (inner := [key[1:] for key in keys if key[0] == name])
    }
    return note | {"entries": entries}


def leaves_in(note: Any) -> Iterator[tuple[Any, dict[str, str]]]:
    """Each leaf's description, and for its members that name tensors, how their parts add up."""
    for child in note["entries"].values():
        if (kind := child["kind"]) == "record":
            yield from leaves_in(child)
        else:
            members = _ROLES.get(DenseNode if kind == PACKED else form_of(kind), {})
            yield child, {member: role for member, role in members.items() if member in child}


def roles(note: Any) -> dict[str, str]:
    """How the parts of each tensor add up, by its name."""
    return {leaf[member]: role for leaf, own in leaves_in(note) for member, role in own.items()}
