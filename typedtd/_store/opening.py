"""Making a store, and attaching to one."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator
from typing import Any

import torch

from .._base.errors import ValidationError, mismatch
from .._leaves.partition import Partition
from .._record import Record
from .client import Address
from .columns import PART, Node, Planner, columns_of, encoded
from .handle import MARKER, VERSION, Handle, row_bytes, sealed
from .server import Cells
from .storage import stored
from .writing import classes_in

__all__ = ["Address", "attach", "attach_again", "upload"]


def upload(record: Any, address: Address, existsok: bool, device: torch.device | None) -> Any:
    """A copy of a record on a store. Nobody sees it until all of it is there."""
    record._check_deeply()
    members, arrangement = _taken_apart(record)
    planner = Planner(fresh=True)
    nodes = []
    for member in members:
        nodes.append(planner.node(member, member._batch, len(member._batch)))
        planner.finish()
    document = {MARKER: VERSION, "id": secrets.token_hex(8), **arrangement, "members": nodes}
    classes = {p: c for at, m in enumerate(members) for p, c in classes_in(m, (at,)).items()}
    handle, (token, header) = Handle(address, classes, Record._classes.plain), sealed(document)
    parts = (part for pair in zip(members, nodes, strict=True) for part in _parts(handle, *pair))
    handle.server.create(token, header, parts, existsok)
    handle.adopt(token, header)
    return _put_together(handle, device or record._device)


def attach(cls: Any, address: Address, device: torch.device | None) -> Any:
    """The record on a store, as a class."""
    handle = Handle(address, {}, cls if cls._schema else Record._classes.plain)
    handle.refresh()
    return _put_together(handle, device)


def attach_again(reference: dict[str, Any], device: torch.device | None) -> Any:
    """The inverse of `Stored.reference`."""
    default = reference["default"] or Record._classes.plain
    handle = Handle(Address(*reference["address"]), reference["classes"], default)
    handle.state = b"", {"id": reference["id"]}
    handle.server.seen = reference["clock"], reference.get("last", b"")
    handle.refresh()
    return stored(handle, reference["place"], device)


def _taken_apart(record: Any) -> tuple[list[Any], Node]:
    """A lazy stack stays one only if its members differ."""
    if record._kind == "jagged":
        lengths = record._data.partition.lengths()
        ragged = {"batch": list(lengths.shape), "lengths": lengths.reshape(-1).tolist()}
        return [record._whole._densified(torch.strided)], {"ragged": ragged, "names": record._names}
    try:
        return [record._densified(torch.strided)], {}
    except ValidationError:
        if not record._members:
            raise
    if any([member._members for member in record._members]):
        raise mismatch("a lazy stack of ordinary records", "one of lazy or ragged ones")
    members = [member._densified(torch.strided) for member in record._members]
    return members, {"stack_dim": record._data.dim, "names": record._names}


def _put_together(handle: Handle, device: torch.device | None) -> Any:
    document = handle.state[1]
    members = [stored(handle, (at,), device) for at in range(len(document["members"]))]
    names = tuple(document.get("names") or ()) or None
    if ragged := document.get("ragged"):
        lengths = torch.tensor(ragged["lengths"], dtype=torch.int64, device="cpu").view(
            ragged["batch"]
        )
        return Record._classes.jagged._from_flat(members[0], Partition.of(lengths), names)
    if "stack_dim" in document:
        return Record._classes.lazy._from_members(members, document["stack_dim"], names)
    return members[0]


def _parts(handle: Handle, record: Any, node: Node) -> Iterator[list[Cells]]:
    """A record's cells, a few megabytes at a time."""
    batch, places = record._batch, handle.positions(record._batch)
    step = max(1, PART // (row_bytes(node) * max(1, math.prod(batch[1:]))))
    indices = [slice(at, at + step) for at in range(0, max(batch[0], 1), step)] if batch else [...]
    for index in indices:
        columns = columns_of(node, record[index], places[index], len(batch))
        some = [c for c in columns if index is indices[0] or c.node["kind"] != "unbatched"]
        writes, size = [], 0
        for cells in encoded(some, 1, sparse=True):
            writes.append(cells)
            if (size := size + len(cells.data)) >= PART:
                yield writes
                writes, size = [], 0
        if writes:
            yield writes
