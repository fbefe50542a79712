"""Checking what is written to a stored record, and staging it."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._base.dtypes import BY_NAME
from .._base.errors import ValidationError
from .._leaves import Entry, Index, MetaData, Ragged, Rows, Shape, Step, as_leaf, run
from .._leaves.dense import NUMBERS
from .._leaves.ops import selection
from .._record import REMOVE, Changes, Mode, Record, new
from .columns import Node, Planner, Selection, columns_of, same_bytes
from .handle import OUTDATED, Place, Write
from .reading import entry_of, read, type_of

if TYPE_CHECKING:
    from .storage import Stored


def classes_in(record: Any, place: Place) -> dict[Place, Any]:
    """The typed classes of an entry and of those in it."""
    if not isinstance(record, Record):
        return {}
    found = {place: record._kin} if record._schema else {}
    for key in record._data:
        if record._is_record(key):
            found |= classes_in(record._data[key], (*place, key))
    return found


def staged_rows(storage: Stored, index: Index, values: Changes, mode: Mode) -> list[Step]:
    """A write to some rows. Tensors that are just like the stored ones need no more checks."""
    token, nodes = storage.handle.state[0], storage.nodes
    places = index.take(storage.handle.positions(storage.batch)).cpu()
    lead, ready = list(places.shape), {}
    for key, value in () if mode.scanning else values.items():
        node = nodes.get(key)
        if (
            type(value) is Tensor
            and node is not None
            and node["kind"] == "tensor"
            and value.dtype is BY_NAME[node["dtype"]]
            and value.layout is torch.strided
            and not value.is_meta
            and list(value.shape) == lead + node["shape"]
        ):
            ready[key] = Selection(node, places, value)
    if others := {key: value for key, value in values.items() if key not in ready}:
        others = _checked(storage, places, others, mode, whole=not index.key)
    write = staged(storage, token, others, places, whole=not index.key)
    write.columns += ready.values()
    return guarded(storage, write, nodes, values, places)


def guarded(
    storage: Stored, write: Write, nodes: dict[str, Node], values: Changes, places: Tensor
) -> list[Step]:
    """The steps of a write. If it takes back a changed copy, it depends on that copy's source."""
    sightings, sources = storage.handle.sightings, {}
    for key, value in values.items():
        source, is_changed = sightings.source_of(key, value)
        if (expected := sightings.come_back(storage.place, key)) and source is None:
            source, is_changed = expected, True
        if source is not None and is_changed and source.is_at(storage.place, key, places):
            sources[key] = source
    if not sources:
        return [write]
    # In `store[index] += 1` the per-row values come back too.
    first = next(iter(sources.values()))
    sources |= {k: first for k, v in values.items() if isinstance(v, Rows) and first.has(k)}
    for key, source in sources.items():
        if nodes.get(key) != source.nodes[key]:
            raise storage.handle.server.error(OUTDATED)
        write.sightings += source.of(key)
    edits, columns = dict(write.edits), {id(column.node): column for column in write.columns}
    after = {key: id(edits.get((*storage.place, key)) or nodes[key]) for key in sources}
    written = {key: columns[node] for key, node in after.items() if node in columns}
    return [write, partial(sightings.agree, storage.place, places, written)]


def _checked(storage: Stored, places: Tensor, values: Changes, mode: Mode, whole: bool) -> Changes:
    """Write into a local stand-in for the rows, in the ordinary way, and give what changed."""
    rows = places if whole else places[None]  # to the stand-in too, they are only some of its rows
    local = _stand_in(storage, rows, values)
    data, before = local._data, dict(local._data)
    unbatched = {k: e.tensor.clone() for k, e in data.items() if as_leaf(e)._kind == "unbatched"}
    with torch.no_grad():
        run(local._put_here(Index(() if whole else (0,), local._batch), values, mode)[1])
    # Ragged rows of other lengths are bound anew only here: on the store they are written in place.
    bound = [k for k, e in data.items() if e is not before.get(k)]
    if bound := [k for k in bound if not isinstance(before.get(k), Ragged)]:
        storage.check_unlocked(bound)
    changed = {}
    for key in values:
        old, entry = before.get(key), data[key]
        if key in unbatched:
            if whole and not same_bytes(entry.tensor, unbatched[key]):
                changed[key] = entry
        elif not (isinstance(old, MetaData) and old._same(entry)):
            changed[key] = entry if whole else as_leaf(entry)._rebatch(selection(0, 0))
    return changed


def _stand_in(storage: Stored, rows: Tensor, values: Changes) -> Any:
    """A record of the entries that checking a write needs. It reads only those whose values do."""
    nodes, shared = storage.nodes, storage.handle.shared
    frozen = storage.cls._schema and storage.cls._schema.frozen
    ragged = [key for key, node in nodes.items() if node["kind"] == "ragged"]
    given = [key for key in ragged if key in values and not isinstance(values[key], NUMBERS)]
    # A number or a frozen class keeps the old lengths, and fields left out may have to share them.
    needed = ragged if (frozen or given != ragged) and not values.keys().isdisjoint(ragged) else []
    unbatched = [key for key in values if nodes.get(key, {}).get("kind") == "unbatched"]
    needed += [key for key in unbatched if nodes[key]["segment"] not in shared]
    data, batch = dict(read(storage, rows, needed)._data) if needed else {}, tuple(rows.shape)
    for key in values.keys() & nodes.keys() - data.keys():
        data[key] = _blank(storage.cls, key, nodes[key], batch, shared)
    return new(storage.cls, data, batch)


def _blank(cls: Any, key: str, node: Node, batch: Shape, shared: dict[str, Any]) -> Entry:
    if node["kind"] == "tensor":
        return torch.zeros((*batch, *node["shape"]), dtype=BY_NAME[node["dtype"]], device="cpu")
    if node["kind"] == "rows":
        return Rows._repeat(None, batch, type_of(cls, key))
    if node["kind"] == "ragged":
        return entry_of(cls, key, node, [b""] * torch.Size(batch).numel(), batch)
    return entry_of(cls, key, node, shared.get(node.get("segment", "")), batch)


def staged(storage: Stored, token: bytes, entries: Changes, places: Tensor, whole: bool) -> Write:
    """`whole`: these are all the rows, so that an entry may take another form."""
    planner, nodes, rank = Planner(), storage.nodes, len(storage.batch)
    edits: list[tuple[Place, Node | None]] = []
    columns: list[Selection] = []
    classes: dict[Place, Any] = {}
    for key, entry in entries.items():
        node, place = nodes.get(key), (*storage.place, key)
        if entry is REMOVE:
            edits.append((place, None))
            continue
        if node is None or not _holds(node, entry, places.ndim):
            try:
                old, node = node, planner.node(entry, storage.batch, places.ndim)
            except ValidationError as error:
                raise ValidationError([f._at((key,)) for f in error.errors]) from None
            if old is not None and "value" in old and "default" in node and not whole:
                node["default"] = old["value"]
            edits.append((place, node))
            classes |= classes_in(entry, place)
        columns += columns_of(node, entry, places, rank)
    planner.finish()
    if edits:
        storage.handle.check_class(storage.place)
    return Write(storage.handle, token, columns, edits, classes)


def _holds(node: Node, entry: Entry, rank: int) -> bool:
    """Whether an entry can go into the cells that a node has."""
    form: tuple[Any, ...]
    if isinstance(entry, Tensor):
        if entry.layout is not torch.strided or entry.is_meta:
            return False  # so that the planner explains
        form = ("tensor", entry.dtype, list(entry.shape)[rank:], None)
    elif isinstance(entry, Ragged):
        form = ("ragged", entry.values.dtype, list(entry.values.shape)[1:], entry.axis)
    else:
        return isinstance(entry, Rows) and node["kind"] == "rows"
    dtype = BY_NAME.get(node.get("dtype", ""))
    return form == (node["kind"], dtype, node.get("shape"), node.get("axis"))
