"""Rows of a stored record, as a local one."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._leaves import Entry, MetaData, Ragged, Rebatch, Repeated, Shape, UnbatchedLeaf, as_leaf
from .._leaves.ops import widened
from .._leaves.partition import Partition
from .._record import Record, cat, new, traits_of
from .._values import ANY, ValueType
from .columns import Node, Reading, Selection, ragged_of, rows_of
from .handle import row_bytes
from .server import Changed
from .sightings import Sighting, Sightings, Source

if TYPE_CHECKING:
    from .storage import Stored

_READ_BYTES = 1 << 26  # a script holds up the server, so a larger read is made in several

Keys = Collection[str] | None


def read(storage: Stored, places: Tensor, keys: Keys, op: Rebatch | None = None) -> Any:
    """The rows at some places; given keys, a plain record of those. `op` gives their names."""
    count = places.numel()
    step = max(1, _READ_BYTES // row_bytes(storage.node(), keys)) if count > 1 else 1
    sightings: list[Sighting] = []
    if count <= step:
        record, node = _read_at_once(storage, places, keys, op, sightings)
    else:
        some = torch.split(places.reshape(-1), step)
        parts = [_read_at_once(storage, part, keys, None, sightings) for part in some]
        record, node = cat([rows for rows, _ in parts])._reshaped(tuple(places.shape)), parts[0][1]
        if op is not None:
            _name(storage, record, op)
    source = Source(storage.place, places, node["entries"], sightings)
    _trace(storage.handle.sightings, record, source)
    if keys is not None:
        storage.handle.sightings.expect_back(source, keys)
    return record


def _trace(sightings: Sightings, record: Any, source: Source) -> None:
    sightings.trace(source, record._data)
    for key, entry in record._data.items():
        if isinstance(entry, Record):
            places = widened(source.places, entry._batch[len(record._batch) :])
            inner = (*source.place, key), places, source.nodes[key]["entries"], source.sightings
            _trace(sightings, entry, Source(*inner))


def _name(storage: Stored, record: Any, op: Rebatch) -> None:
    record._named(storage.names and op.rename(storage.names))
    for key in record._data:
        if record._is_record(key):
            _name(storage[key]._data, record._data[key], op)


def _read_at_once(
    storage: Stored, places: Tensor, keys: Keys, op: Rebatch | None, sightings: list[Sighting]
) -> tuple[Any, Node]:
    """The rows, and the node that they were read by. It adds to `sightings`."""
    handle = storage.handle
    while True:
        token, document = handle.state
        plan = _Plan(storage, node := storage.node(document), places, keys)
        reading = Reading(plan.columns)
        try:
            clock, answers = handle.server.read(token, reading.spans)
        except Changed as changed:
            handle.adopt(*changed.args)
            continue
        sightings.append(Sighting(token, clock, partial(reading.digests, answers)))
        handle.sightings.add(sightings[-1])
        try:
            return plan.record(reading.decoded(answers), op), node
        except ValueError as error:
            raise handle.server.error(f"a row has been damaged ({error})") from None


class _Plan:
    """The columns that some rows of a record need, and how to make the rows of them."""

    def __init__(self, storage: Stored, node: Node, places: Tensor, keys: Keys = None) -> None:
        self._storage, self._batch = storage, tuple(places.shape)
        self._class = storage.cls if keys is None else Record._classes.plain
        self._nodes = {k: n for k, n in node["entries"].items() if keys is None or k in keys}
        self._shared = storage.handle.shared
        self._nested: dict[str, _Plan] = {}
        self.columns: list[Selection] = []
        for key, child in self._nodes.items():
            if child["kind"] == "record":
                inner = widened(places, child["batch"][len(storage.batch) :])
                self._nested[key] = _Plan(storage.child(key, child)._data, child, inner)
                self.columns += self._nested[key].columns
            elif child["kind"] == "unbatched":
                if child["segment"] not in self._shared:
                    self.columns.append(Selection(child, storage.handle.positions(())))
            elif "segment" in child:
                self.columns.append(Selection(child, places))

    def record(self, found: dict[int, Any], op: Rebatch | None) -> Any:
        """The rows, from what `Reading` has decoded."""
        storage, device, names = self._storage, self._storage.device, self._storage.names
        partitions: dict[bytes, Partition] = {}
        data = {}
        for key, node in self._nodes.items():
            if key in self._nested:
                data[key] = self._nested[key].record(found, op)
                continue
            raw = found.get(id(node))
            if node["kind"] == "unbatched":
                raw = self._shared.setdefault(node["segment"], raw)
            entry = entry_of(storage.cls, key, node, raw, self._batch)
            if isinstance(entry, Ragged):  # torch combines only those that share offsets
                lengths = entry.partition.offsets.numpy().tobytes()
                entry = entry.sharing(partitions.setdefault(lengths, entry.partition))
            data[key] = entry if device is None else as_leaf(entry)._aliased(lambda t: t.to(device))
        names = op.rename(names) if op and names else None
        return new(self._class, data, self._batch, traits_of(names, device))


def entry_of(cls: Any, key: str, node: Node, raw: Any, batch: Shape) -> Entry:
    """An entry of a record of some class, from its decoded column if it has one."""
    kind = node["kind"]
    if kind == "tensor":
        return raw
    if kind == "unbatched":
        return UnbatchedLeaf(raw.clone(), marked=not cls._schema or key not in cls._schema.fields)
    if kind == "ragged":
        return ragged_of(node, raw, batch)
    declared = type_of(cls, key)
    if kind == "rows":
        return rows_of(node, raw, batch, declared)
    value = declared.restore(node["value"])
    return Repeated(value, declared) if kind == "repeated" else MetaData._of(value, declared)


def type_of(cls: Any, key: str) -> ValueType:
    """What a class declares an entry's values to be."""
    field = cls._schema and cls._schema.fields.get(key)
    return getattr(field.spec, "type", ANY) if field else ANY
