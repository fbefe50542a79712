"""Checking what is written to a stored record, staging it, and sending it."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from .._base.dtypes import BY_NAME
from .._base.errors import ValidationError, under
from .._io.tree import RecordNode
from .._leaves import (
    DenseNode,
    Entry,
    Index,
    Node,
    ObjectsNode,
    RaggedNode,
    Shape,
    Step,
    as_leaf,
    from_node,
    run,
)
from .._leaves.base import holds_row_objects, is_unbatched
from .._leaves.dense import NUMBERS
from .._leaves.ops import selection
from .._leaves.steps import Joint
from .._record import REMOVE, Changes, Mode, Record, new
from .._values import json
from .columns import (
    PART,
    Note,
    Planner,
    Selection,
    cell_form,
    check_objects,
    columns_of,
    encoded,
    leaves_of,
    node_of,
    prefixes_of,
    same_bytes,
)
from .handle import Handle, sealed
from .reading import StoreReader, entry_of, read, type_of
from .server import CellWrite, Changed, Cursor, Outdated, Span
from .sightings import OutdatedError, Place, Sighting

OUTDATED: Final = (
    "these rows have changed since they were read, so nothing was written. Read them again, or use "
    "a method such as store.at[index].add_(), which does so by itself. To overwrite the change, "
    "assign a clone()"
)


class StoreWrite(Joint):
    """A change to a store. All those of one staged write reach the server as one script."""

    def __init__(
        self,
        handle: Handle,
        token: bytes,
        columns: Sequence[Selection],
        edits: Sequence[tuple[Place, Note | None]] = (),
        classes: dict[Place, Any] | None = None,
    ) -> None:
        self.owner = self.handle = handle
        self.token, self.columns, self.edits = token, list(columns), list(edits)
        self.classes = classes or {}
        self.cursor = Cursor()
        self.sightings: list[Sighting] = []
        """What the changed copies among its values were made from."""

    def absorb(self, other: Any) -> None:
        """Take on another write to the same store."""
        self.columns += other.columns
        self.edits += other.edits
        self.classes |= other.classes
        self.sightings += other.sightings
        self.token = self.token if self.token == other.token else b""

    def __call__(self) -> int:
        """Carry it out, and give the count of appended rows from before."""
        handle, document = self.handle, self.handle.state[1]
        if not (self.columns or self.edits) and self.cursor == Cursor():
            return handle.server.written
        rows = (document["members"][0]["batch"] or [1])[0]
        header, dropped, edited = (b"", b""), [], document
        if self.edits:
            edited = self._edit(document)
            before, after = _cells_in(document), _cells_in(edited)
            header, dropped = sealed(edited), [item for item in before if item not in after]
        first = self._send(encoded(self.columns, rows), header, dropped)
        if self.edits:
            changed_places = [place for place, _ in self.edits]
            kept = {
                place: cls
                for place, cls in handle.classes.items()
                if not any([place[: len(edit)] == edit for edit in changed_places])
            }
            handle.settle(header[0], json.loads(header[1]), kept | self.classes)
        return first

    def _send(
        self, writes: list[CellWrite], header: tuple[bytes, bytes], dropped: list[Any]
    ) -> int:
        server, sightings = self.handle.server, self.sightings + self.handle.sightings.relied_on()
        conditions = [condition for sighting in sightings for condition in sighting.conditions()]
        try:
            if any([sighting.token not in (None, self.token) for sighting in sightings]):
                raise Outdated
            return server.write(self.token, writes, self.cursor, header, dropped, conditions)
        except Changed as changed:
            self.handle.adopt(*changed.args)
            cause = (
                "another process or thread has changed its keys or shared values, so nothing was "
                "written. This record now shows the change; write again"
            )
        except Outdated:
            cause = OUTDATED
        is_final = not sightings or any([sighting.token is None for sighting in sightings])
        raise (server.error(cause) if is_final else OutdatedError(f"{server.title}: {cause}"))

    def _edit(self, document: Note) -> Note:
        document = copy.deepcopy(document)
        for place, note in self.edits:
            entries = self.handle.find_note(place[:-1], document)["entries"]
            if note is None:
                entries.pop(place[-1], None)
            else:
                entries[place[-1]] = note
        return document


def _cells_in(document: Note) -> dict[tuple[str, int], None]:
    leaves = [leaf for member in document["members"] for leaf in leaves_of(member)]
    return {(prefix, leaf["count"]): None for leaf in leaves for prefix in prefixes_of(leaf)}


def classes_in(record: Any, place: Place) -> dict[Place, Any]:
    """The typed classes of an entry and of those in it."""
    if not isinstance(record, Record):
        return {}
    found = {place: record._kin} if record._schema else {}
    for key in record._data:
        if record._is_record(key):
            found |= classes_in(record._data[key], (*place, key))
    return found


def staged_rows(storage: StoreReader, index: Index, values: Changes, mode: Mode) -> list[Step]:
    """A write to some rows. Tensors that are just like the stored ones need no more checks."""
    token, notes = storage.handle.state[0], storage.notes
    places = index.take(storage.handle.positions(storage.batch)).cpu()
    lead, ready = list(places.shape), {}
    for key, value in () if mode.scanning else values.items():
        note = notes.get(key)
        if (
            type(value) is Tensor
            and note is not None
            and note["kind"] == "tensor"
            and value.dtype is BY_NAME[note["dtype"]]
            and value.layout is torch.strided
            and not value.is_meta
            and list(value.shape) == lead + note["shape"]
        ):
            ready[key] = Selection(note, places, value)
    if others := {key: value for key, value in values.items() if key not in ready}:
        others = _checked(storage, places, others, mode, whole=not index.key)
    write = staged(storage, token, others, places, whole=not index.key)
    write.columns += ready.values()
    return guarded(storage, write, notes, values, places)


def guarded(
    storage: StoreReader, write: StoreWrite, notes: dict[str, Note], values: Changes, places: Tensor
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
    sources |= {k: first for k, v in values.items() if holds_row_objects(v) and first.has(k)}
    for key, source in sources.items():
        if notes.get(key) != source.notes[key]:
            raise storage.handle.server.error(OUTDATED)
        write.sightings += source.of(key)
    edits, columns = dict(write.edits), {id(column.note): column for column in write.columns}
    after = {key: id(edits.get((*storage.place, key)) or notes[key]) for key in sources}
    written = {key: columns[note] for key, note in after.items() if note in columns}
    return [write, partial(sightings.agree, storage.place, places, written)]


def _checked(
    storage: StoreReader, places: Tensor, values: Changes, mode: Mode, whole: bool
) -> Changes:
    """StoreWrite into a local stand-in for the rows, in the ordinary way, and give what changed."""
    rows = places if whole else places[None]  # to the stand-in too, they are only some of its rows
    notes = storage.notes
    local = _stand_in(storage, notes, rows, values)
    data, before = local._data, dict(local._data)
    unbatched = {k: e._payload().clone() for k, e in data.items() if is_unbatched(e)}
    with torch.no_grad():
        run(local._put_here(Index(() if whole else (0,), local._batch), values, mode)[1])
    # Ragged rows of other lengths are bound anew only here: on the store they are written in place.
    bound = [k for k, e in data.items() if e is not before.get(k)]
    if bound := [k for k in bound if "axis" not in notes.get(k, ())]:
        storage.check_unlocked(bound)
    changed = {}
    for key in values:
        entry = data[key]
        if key in unbatched:
            if whole and not same_bytes(entry._payload(), unbatched[key]):
                changed[key] = entry
        elif not ("value" in notes.get(key, ()) and as_leaf(before[key])._is_alike(entry)):
            changed[key] = entry if whole else as_leaf(entry)._rebatch(selection(0, 0))
    return changed


def _stand_in(storage: StoreReader, notes: dict[str, Note], rows: Tensor, values: Changes) -> Any:
    """A record of the entries that checking a write needs. It reads only those whose values do."""
    shared = storage.handle.shared
    frozen = storage.cls._schema and storage.cls._schema.frozen
    ragged = [key for key, note in notes.items() if "axis" in note]
    given = [key for key in ragged if key in values and not isinstance(values[key], NUMBERS)]
    # A number or a frozen class keeps the old lengths, and fields left out may have to share them.
    needed = ragged if (frozen or given != ragged) and not values.keys().isdisjoint(ragged) else []
    unbatched = [key for key in values if notes.get(key, {}).get("kind") == "unbatched"]
    needed += [key for key in unbatched if notes[key]["segment"] not in shared]
    data, batch = dict(read(storage, rows, needed)._data) if needed else {}, tuple(rows.shape)
    for key in values.keys() & notes.keys() - data.keys():
        data[key] = _blank(storage.cls, key, notes[key], batch, shared)
    return new(storage.cls, data, batch)


def _blank(cls: type[Record], key: str, note: Note, batch: Shape, shared: dict[str, Any]) -> Entry:
    if note["kind"] == "tensor":
        return torch.zeros((*batch, *note["shape"]), dtype=BY_NAME[note["dtype"]], device="cpu")
    if note["kind"] == "rows":
        return from_node(ObjectsNode([None] * math.prod(batch), batch, type_of(cls, key)))
    if "axis" in note:
        return entry_of(cls, key, note, [b""] * math.prod(batch), batch, {})
    return entry_of(cls, key, note, shared.get(note.get("segment", "")), batch, {})


def staged(
    storage: StoreReader, token: bytes, entries: Changes, places: Tensor, whole: bool
) -> StoreWrite:
    """`whole`: these are all the rows, so that an entry may take another form."""
    planner, notes, rank = Planner(), storage.notes, len(storage.batch)
    edits: list[tuple[Place, Note | None]] = []
    columns: list[Selection] = []
    classes: dict[Place, Any] = {}
    for key, entry in entries.items():
        note = old = notes.get(key)
        place = (*storage.place, key)
        if entry is REMOVE:
            edits.append((place, None))
            continue
        try:
            node = node_of(entry)
            if note is None or not _holds(note, node, places.ndim):
                note = planner.plan(node, storage.batch, places.ndim)
            elif whole and isinstance(node, ObjectsNode):  # a write to some rows has checked them
                check_objects(node)
        except ValidationError as error:
            raise ValidationError(under(key, error.errors)) from None
        if note is not old:
            if old is not None and "value" in old and "default" in note and not whole:
                note["default"] = old["value"]
            edits.append((place, note))
            classes |= classes_in(entry, place)
        columns += columns_of(note, node, places, rank)
    planner.finish()
    if edits:
        storage.handle.check_class(storage.place)
    return StoreWrite(storage.handle, token, columns, edits, classes)


def _holds(note: Note, node: Node | RecordNode, rank: int) -> bool:
    """Whether a node can go into the cells that a note has. Only those with rows ever do."""
    if not isinstance(node, (DenseNode, RaggedNode, ObjectsNode)):
        return False
    return cell_form(node, rank).items() <= note.items()


# One row of dense tensors is written without staging. This way only answers yes or no.

_form = attrgetter("dtype", "shape")


class RowPlan(NamedTuple):
    """How a header lays out a record whose rows are each one whole cell."""

    note: Note
    forms: list[tuple[Any, ...]]
    order: list[int]
    """Its tensors, by their offsets."""
    prefix: str
    width: int

    @staticmethod
    def of(handle: Handle, place: Place, note: Note) -> RowPlan | None:
        """None unless the record is so simple, and a write to it needs no scan."""
        leaves = list(leaves_of(note))
        if len(note["batch"]) != 1 or not leaves or not _is_simple(handle, place, note):
            return None
        forms = [(BY_NAME[leaf["dtype"]], tuple(leaf["shape"])) for leaf in leaves]
        if len({leaf["segment"] for leaf in leaves}) > 1 or not 0 < leaves[0]["width"] <= PART:
            return None
        order = sorted(range(len(leaves)), key=lambda at: leaves[at]["offset"])
        return RowPlan(note, forms, order, prefixes_of(leaves[0])[0], leaves[0]["width"])

    def put(self, handle: Handle, token: bytes, index: int, row: Record) -> bool:
        """Write a row whose tensors are just like the stored ones."""
        tensors: list[Tensor] = []
        if not _collect(self.note, row, tensors) or [*map(_form, tensors)] != self.forms:
            return False
        try:
            data = b"".join([tensors[at].numpy().tobytes() for at in self.order])
        except (TypeError, RuntimeError):  # not on the CPU, not a dtype of NumPy's, or tracked
            return False
        if len(data) != self.width:  # the cell also holds what has been removed, or is another's
            return False
        cells = CellWrite(Span(self.prefix, 0, self.width, self.width, [index]), data)
        try:
            handle.server.write(token, [cells], Cursor())
        except Changed:
            return False
        return True


def _is_simple(handle: Handle, place: Place, note: Note) -> bool:
    schema = handle.class_at(place)._schema
    if (schema and schema.check_values) or (note["schema"] and not schema):
        return False
    return all(
        [
            child["kind"] == "tensor"
            or (child.get("batch") == note["batch"] and _is_simple(handle, (*place, key), child))
            for key, child in note["entries"].items()
        ]
    )


def _collect(note: Note, row: Any, tensors: list[Tensor]) -> bool:
    if not isinstance(row, Record) or type(row._data) is not dict or row._batch:
        return False
    for key, child in note["entries"].items():
        entry = row._data.get(key)
        if "entries" not in child and type(entry) is Tensor and not entry.is_nested:
            tensors.append(entry)
        elif "entries" not in child or not _collect(child, entry, tensors):
            return False
    return len(row._data) == len(note["entries"])
