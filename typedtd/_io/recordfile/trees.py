"""The tree in a record file's header, as the rows of several files are joined."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..._leaves import Shape

_MEMBERS = {
    "tensor": {"tensor": "tensor"},
    "packed": {"tensor": "tensor"},
    "unbatched": {"tensor": "shared"},
    "ragged": {"values": "values", "offsets": "offsets"},
    "rows": {"values": "values", "offsets": "offsets"},
}
_SIZES = {"record": "batch", "ragged": "batch", "rows": "batch", "packed": "shape"}


def with_batch(node: Any, batch: Shape, rank: int) -> Any:
    """A node with other sizes in place of its first `rank` batch dimensions."""
    changed, kind = dict(node), node.get("kind", "record")
    if sizes := _SIZES.get(kind):
        changed[sizes] = [*batch, *node[sizes][rank:]]
    if kind == "record":
        changed["entries"] = {
            key: with_batch(child, batch, rank) for key, child in node["entries"].items()
        }
    return changed


def roles(node: Any) -> Iterator[tuple[str, str]]:
    """Each tensor's name, and how its parts add up."""
    for child in node["entries"].values():
        if child["kind"] == "record":
            yield from roles(child)
        for member, role in _MEMBERS.get(child["kind"], {}).items():
            yield child[member], role
