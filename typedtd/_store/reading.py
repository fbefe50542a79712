"""A stored record's keys, and its rows as a local record."""

from __future__ import annotations

import weakref
from collections.abc import Collection, ItemsView, Iterator, ValuesView
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.statements import refuse_lost_write
from .._leaves import (
    Entry,
    Leaf,
    Names,
    Rebatch,
    Shape,
    SharedTensorNode,
    SharedValueNode,
    as_leaf,
    from_node,
    infer_entry,
)
from .._leaves.nodes import STRIDED
from .._leaves.ops import copying, widened
from .._leaves.partition import Partition
from .._record import Record, Traits, cat, new, traits_of
from .._storage.fetching import Fetching, NumericOutline, Outline
from .._values import ANY, ValueType
from .columns import ColumnReading, Note, Selection, objects_of, ragged_of, row_bytes, strided_of
from .handle import Handle
from .server import Changed
from .sightings import Place, Sighting, Sightings, SourceRows

_READ_BYTES = 1 << 26  # a script holds up the server, so a larger read is made in several

Keys = Collection[str] | None


class StoreReader(Fetching):
    """One record's entries. Its keys are those of the header as it was last seen."""

    owner: weakref.ref[Record]
    """The record that users hold, and may lock."""

    def __init__(
        self, handle: Handle, place: Place, names: Names | None, device: torch.device | None
    ) -> None:
        self.handle, self.place, self.names, self.device = handle, place, names, device
        self.cls, self.batch = handle.class_at(place), tuple(handle.find_note(place)["batch"])
        self._nested: dict[str, Any] = {}
        self._is_retired = False
        self._seen: tuple[Note | None, Note] = (None, {})
        """The last header in which this was the record at its place, and its note there."""

    @classmethod
    def open(cls, handle: Handle, place: Place, device: torch.device | None) -> Any:
        """The record at a place in a store."""
        names = handle.find_note(place)["names"]
        storage = cls(handle, place, names and tuple(names), device)
        record = storage.record()
        storage.owner = weakref.ref(record)
        return record

    @property
    def note(self) -> str:  # type: ignore[override]
        return self.handle.server.title

    def record(self) -> Any:
        """A new record on this storage."""
        return new(self.cls, self, self.batch, traits_of(self.names, self.device))

    def check_unlocked(self, keys: list[str]) -> None:
        """Refuse to bind keys if its record is locked."""
        if (owner := self.owner()) is not None:
            owner._check_unlocked(keys)

    def find_note(self, document: Note | None = None) -> Note:
        """What a header, by default the last one seen, says of this record."""
        document = document or self.handle.state[1]
        seen, note = self._seen
        if document is not seen:
            note = self.handle.find_note(self.place, document)
            if self._is_retired or not self._is_like(note):
                raise self.handle.server.error(
                    f"the nested record {self.place[-1]!r} has been replaced. Get the new one from "
                    "its parent; to keep an old one, clone() it first"
                )
            self._seen = document, note
        return note

    def _is_like(self, note: Note) -> bool:
        same_class = self.cls is self.handle.class_at(self.place)
        return same_class and note["kind"] == "record" and tuple(note["batch"]) == self.batch

    @property
    def notes(self) -> dict[str, Note]:
        """Those of the entries."""
        seen, note = self._seen
        notes: dict[str, Note] = (note if seen is self.handle.state[1] else self.find_note())[
            "entries"
        ]
        return notes

    def __contains__(self, key: object) -> bool:
        return key in self.notes

    def __iter__(self) -> Iterator[str]:
        return iter(self.notes)

    def __len__(self) -> int:
        return len(self.notes)

    def __setitem__(self, key: str, entry: Entry) -> None:
        raise NotImplementedError("a store stages its writes")

    def __delitem__(self, key: str) -> None:
        raise NotImplementedError("a store stages its writes")

    def is_record(self, key: str) -> bool:
        return bool(self.notes[key]["kind"] == "record")

    def relabelled(self, traits: Traits | None) -> None:
        self.names, self.device = (traits.names, traits.device) if traits else (None, None)

    def outline(self, key: str) -> Entry:
        note, batch = self.notes[key], list(self.batch)
        if note["kind"] == "record":
            return self[key]
        if "value" in note:
            return entry_of(self.cls, key, note, None, self.batch, {})
        if note["kind"] == "rows":
            declared = type_of(self.cls, key)
            return Outline(f"{'object' if declared is ANY else declared} per row {batch}")
        shape = batch * (note["kind"] != "unbatched") + note["shape"]
        if "rows" in note:
            shape += ["~" if size is None else size for size in note["rows"]]
        elif "axis" in note:
            shape.insert(len(batch) + note["axis"], "~")
        sizes = ", ".join(map(str, shape))
        kind = "ragged" if "axis" in note else note["kind"]
        return NumericOutline(f"{kind} {note['dtype']} [{sizes}]".removeprefix("tensor "))

    def child(self, key: str, note: Note) -> Any:
        """The nested record that a note describes. It is kept, for its lock and its names."""
        child = self._nested.get(key)
        if child is None or not child._data._is_like(note):
            child = self._nested[key] = self.open(self.handle, (*self.place, key), self.device)
        return child

    def _retire(self, keys: list[str]) -> None:
        """Nested records that have been replaced must not show their successors' values."""
        for key in keys:
            if (child := self._nested.pop(key, None)) is not None:
                storage = child._data
                storage._is_retired, storage._seen = True, (None, {})
                storage._retire(list(storage._nested))

    def __getitem__(self, key: str) -> Entry:
        if key not in self.notes:
            self.handle.refresh()
        if self.is_record(key):
            return self.child(key, self.notes[key])
        return self._read_entries([key])[key]

    def items(self) -> ItemsView[str, Entry]:
        return self._read_entries(None).items()

    def values(self) -> ValuesView[Entry]:
        return self._read_entries(None).values()

    def _read_entries(self, keys: Collection[str] | None) -> dict[str, Entry]:
        """Some entries, or all, from one request. Nested records stay on the store."""
        while True:
            notes = self._select_notes(keys)
            leaves = {key for key, note in notes.items() if note["kind"] != "record"}
            found = self.fetch(copying(), leaves)._data if leaves else {}
            if found.keys() == leaves and _kinds(self._select_notes(keys)) == _kinds(notes):
                break  # or else the request has brought news of other keys
        if found:
            refuse_lost_write()
        for entry in found.values():
            if isinstance(entry, Leaf):
                entry._fix()
        return {k: found[k] if k in leaves else self.child(k, note) for k, note in notes.items()}

    def _select_notes(self, keys: Collection[str] | None) -> dict[str, Note]:
        notes = self.notes
        return notes if keys is None else {key: notes[key] for key in keys if key in notes}


def _kinds(notes: dict[str, Note]) -> dict[str, str]:
    return {key: note["kind"] for key, note in notes.items()}


def read(storage: StoreReader, places: Tensor, keys: Keys, op: Rebatch | None = None) -> Any:
    """The rows at some places; given keys, a plain record of those. `op` gives their names."""
    count = places.numel()
    step = max(1, _READ_BYTES // row_bytes(storage.find_note(), keys)) if count > 1 else 1
    sightings: list[Sighting] = []
    if count <= step:
        record, note = _read_at_once(storage, places, keys, op, sightings)
    else:
        some = torch.split(places.reshape(-1), step)
        parts = [_read_at_once(storage, part, keys, None, sightings) for part in some]
        record, note = (
            cat([rows for rows, _ in parts])._reshape_batch(tuple(places.shape)),
            parts[0][1],
        )
        if op is not None:
            _name(storage, record, op)
    source = SourceRows(storage.place, places, note["entries"], sightings)
    _trace(storage.handle.sightings, record, source)
    if keys is not None:
        storage.handle.sightings.expect_back(source, keys)
    return record


def _trace(sightings: Sightings, record: Any, source: SourceRows) -> None:
    sightings.trace(source, record._data)
    for key, entry in record._data.items():
        if isinstance(entry, Record):
            places = widened(source.places, entry._batch[len(record._batch) :])
            inner = (*source.place, key), places, source.notes[key]["entries"], source.sightings
            _trace(sightings, entry, SourceRows(*inner))


def _name(storage: StoreReader, record: Any, op: Rebatch) -> None:
    record._name_dims(storage.names and op.rename(storage.names))
    for key in record._data:
        if record._is_record(key):
            _name(storage[key]._data, record._data[key], op)


def _read_at_once(
    storage: StoreReader, places: Tensor, keys: Keys, op: Rebatch | None, sightings: list[Sighting]
) -> tuple[Any, Note]:
    """The rows, and the note that they were read by. It adds to `sightings`."""
    handle = storage.handle
    while True:
        token, document = handle.state
        plan = _ReadPlan(storage, note := storage.find_note(document), places, keys)
        reading = ColumnReading(plan.columns)
        try:
            clock, answers = handle.server.read(token, reading.spans)
        except Changed as changed:
            handle.adopt(*changed.args)
            continue
        sightings.append(Sighting(token, clock, partial(reading.digests, answers)))
        handle.sightings.add(sightings[-1])
        try:
            return plan.record(reading.decoded(answers), op), note
        except ValueError as error:
            raise handle.server.error(f"a row has been damaged ({error})") from None


class _ReadPlan:
    """The columns that some rows of a record need, and how to make the rows of them."""

    def __init__(self, storage: StoreReader, note: Note, places: Tensor, keys: Keys = None) -> None:
        self._storage, self._batch = storage, tuple(places.shape)
        self._class = storage.cls if keys is None else Record._classes.plain
        self._nodes = {k: n for k, n in note["entries"].items() if keys is None or k in keys}
        self._shared = storage.handle.shared
        self._nested: dict[str, _ReadPlan] = {}
        self.columns: list[Selection] = []
        for key, child in self._nodes.items():
            if child["kind"] == "record":
                inner = widened(places, child["batch"][len(storage.batch) :])
                self._nested[key] = _ReadPlan(storage.child(key, child)._data, child, inner)
                self.columns += self._nested[key].columns
            elif child["kind"] == "unbatched":
                if child["segment"] not in self._shared:
                    self.columns.append(Selection(child, storage.handle.positions(())))
            elif "segment" in child:
                self.columns.append(Selection(child, places))

    def record(self, found: dict[int, Any], op: Rebatch | None) -> Any:
        """The rows, from what `ColumnReading` has decoded."""
        storage, device, names = self._storage, self._storage.device, self._storage.names
        partitions: dict[Shape, Partition] = {}
        data = {}
        for key, note in self._nodes.items():
            if key in self._nested:
                data[key] = self._nested[key].record(found, op)
                continue
            raw = found.get(id(note))
            if note["kind"] == "unbatched":
                raw = self._shared.setdefault(note["segment"], raw)
            entry = entry_of(storage.cls, key, note, raw, self._batch, partitions)
            data[key] = (
                entry if device is None else as_leaf(entry)._map_aliasing(lambda t: t.to(device))
            )
        names = op.rename(names) if op and names else None
        return new(self._class, data, self._batch, traits_of(names, device))


def entry_of(
    cls: type[Record],
    key: str,
    note: Note,
    raw: Any,
    batch: Shape,
    partitions: dict[Shape, Partition],
) -> Entry:
    """An entry of a record of some class, from its decoded column if it has one."""
    kind = note["kind"]
    if kind == "tensor":
        return raw
    if kind == "unbatched":
        entry = from_node(SharedTensorNode(raw.clone()))
        return entry if cls._schema and key in cls._schema.fields else infer_entry(entry, batch)
    if kind == "ragged":
        return from_node(ragged_of(note, raw, batch, partitions))
    if kind == STRIDED:
        return from_node(strided_of(note, raw, batch))
    declared = type_of(cls, key)
    if kind == "rows":
        return from_node(objects_of(note, raw, batch, declared))
    declared.check(value := declared.restore(note["value"]))
    return from_node(SharedValueNode(value, declared, kind))


def type_of(cls: type[Record], key: str) -> ValueType:
    """What a class declares an entry's values to be."""
    field = cls._schema.fields.get(key) if cls._schema else None
    return getattr(field.spec, "type", ANY) if field else ANY
