"""The storage whose entries are on a server."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._dtypes import BY_NAME
from ..._errors import LockedError, ValidationError
from ..._leaves import (
    Entry,
    Index,
    Leaf,
    MetaData,
    Ragged,
    Rebatch,
    Repeated,
    Rows,
    Shape,
    Step,
    UnbatchedLeaf,
    as_leaf,
    run,
)
from ..._leaves.dense import NUMBERS
from ..._leaves.ops import copying, selection, widened
from ..._storage import REMOVE, Changes, Here, Mode, Storage
from ..._values import ANY, ValueType
from ..core import Core, new, traits_of
from ..joins import cat
from ..views import Fetched
from .columns import Column, Node, Planner, Reading, columns_of, ragged_of, rows_of
from .handle import Handle, Place, Write, row_bytes
from .server import Changed

_READ_BYTES = 1 << 26  # a script holds up the server, so a larger read is made in several


def stored(handle: Handle, place: Place, device: torch.device | None) -> Any:
    """The record at a place in a store."""
    node = handle.node(place)
    traits = traits_of(node["names"] and tuple(node["names"]), device)
    return new(handle.class_at(place), Stored(handle, place, traits), tuple(node["batch"]), traits)


def classes_in(record: Any, place: Place) -> dict[Place, Any]:
    """The typed classes of an entry and of those in it."""
    if not isinstance(record, Core):
        return {}
    found = {place: record._kin} if record._schema else {}
    for key in record._data:
        if record._is_record(key):  # type: ignore[attr-defined]
            found |= classes_in(record._data[key], (*place, key))
    return found


class _Outline(Leaf):
    """Stands for an entry in a repr."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def _describe(self) -> str:
        return self._text


class Stored(Storage):
    """One record's entries. Its keys are those of the header as it was last seen."""

    is_remote: ClassVar[bool] = True

    def __init__(self, handle: Handle, place: Place, traits: Any) -> None:
        self.handle, self.place, self._traits = handle, place, traits
        self._class, self._batch = handle.class_at(place), tuple(handle.node(place)["batch"])
        self._nested: dict[str, Any] = {}

    @property
    def note(self) -> str:  # type: ignore[override]
        return self.handle.server.title

    @property
    def _nodes(self) -> dict[str, Node]:
        return self.handle.node(self.place)["entries"]  # type: ignore[no-any-return]

    def __contains__(self, key: object) -> bool:
        return key in self._nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def __setitem__(self, key: str, entry: Entry) -> None:
        raise NotImplementedError("a store stages its writes")

    def __delitem__(self, key: str) -> None:
        raise NotImplementedError("a store stages its writes")

    def is_record(self, key: str) -> bool:
        return self._nodes[key]["kind"] == "record"  # type: ignore[no-any-return]

    def relabelled(self, traits: Any) -> None:
        self._traits = traits

    def reference(self) -> dict[str, Any]:
        handle = self.handle
        seen = {"id": handle.state[1]["id"], "clock": handle.server.clock, "place": self.place}
        classes = {"classes": handle.classes, "default": handle.default._schema and handle.default}
        return {"address": tuple(handle.server.address), **seen, **classes}

    def outline(self, key: str) -> Entry:
        node, batch = self._nodes[key], list(self._batch)
        if node["kind"] == "record":
            return self[key]
        if "value" in node:
            return self._shared_value(key, node)
        if node["kind"] == "rows":
            return _Outline(f"{'object' if (t := self._type(key)) is ANY else t} per row {batch}")
        shape = batch * (node["kind"] != "unbatched") + node["shape"]
        if "axis" in node:
            shape.insert(len(batch) + node["axis"], "~")
        sizes = ", ".join(map(str, shape))
        return _Outline(f"{node['kind']} {node['dtype']} [{sizes}]".removeprefix("tensor "))

    # Reading

    def __getitem__(self, key: str) -> Entry:
        if key not in self._nodes:
            self.handle.refresh()
        if not self.is_record(key):
            entry = self.fetch(copying(), [key])._data[key]
            if isinstance(entry, Rows):
                entry._cells.fixed = True
            return entry
        place, child = (*self.place, key), self._nested.get(key)
        form = self.handle.class_at(place), tuple(self._nodes[key]["batch"])
        if child is None or (type(child), child._batch) != form:
            child = self._nested[key] = stored(self.handle, place, self._device)
        return child

    @property
    def _device(self) -> torch.device | None:
        return self._traits and self._traits.device  # type: ignore[no-any-return]

    def fetch(self, op: Rebatch, keys: Collection[str] | None = None) -> Any:
        every = self.handle.positions(self._batch)
        places = op.fn(every)
        step = max(1, _READ_BYTES // row_bytes(self.handle.node(self.place)))
        if places.numel() <= step:
            record = self._read(places, keys, op)
        else:
            parts = [self._read(some, keys, None) for some in torch.split(places.reshape(-1), step)]
            record = cat(parts)._reshaped(tuple(places.shape))
            self._name(record, op)
        if op.copies or places.untyped_storage().data_ptr() != every.untyped_storage().data_ptr():
            return record
        return Fetched.tie_to(record, new(self._class, self, self._batch, self._traits), places)

    def _name(self, record: Any, op: Rebatch) -> None:
        names = self._traits and self._traits.names
        record._named(names and op.rename(names))
        for key in record._data:
            if record._is_record(key):
                self[key]._data._name(record._data[key], op)

    def _read(self, places: Tensor, keys: Collection[str] | None, op: Rebatch | None) -> Any:
        handle = self.handle
        while True:
            (token, document), columns = handle.state, []  # type: ignore[var-annotated]
            build = self._plan(handle.node(self.place, document), places, keys, op, columns)
            reading = Reading(columns)
            try:
                answers = handle.server.read(token, reading.spans)
            except Changed as changed:
                handle.adopt(*changed.args)
                continue
            try:
                return build(reading.decoded(answers))
            except ValueError as error:
                raise handle.server.error(f"a row has been damaged ({error})") from None

    def _plan(
        self, node: Node, places: Tensor, keys: Any, op: Rebatch | None, columns: list[Column]
    ) -> Callable[[dict[int, Any]], Any]:
        """Add the columns that some rows need, and give what makes a record of the answer."""
        nodes = {k: n for k, n in node["entries"].items() if keys is None or k in keys}
        nested, known = {}, self.handle.shared
        for key, child in nodes.items():
            if child["kind"] == "record":
                inner = widened(places, child["batch"][len(self._batch) :])
                nested[key] = self[key]._data._plan(child, inner, None, op, columns)
            elif child["kind"] == "unbatched" and child["segment"] not in known:
                columns.append(Column(child, self.handle.positions(())))
            elif child["kind"] != "unbatched" and "segment" in child:
                columns.append(Column(child, places))

        def build(found: dict[int, Any]) -> Any:
            batch, device, partitions = tuple(places.shape), self._device, {}  # type: ignore[var-annotated]
            data = {}
            for key, child in nodes.items():
                if key in nested:
                    data[key] = nested[key](found)
                    continue
                if child["kind"] == "unbatched" and id(child) in found:
                    known[child["segment"]] = found[id(child)]
                raw = known[child["segment"]] if child["kind"] == "unbatched" else None
                entry = self._entry(key, child, found.get(id(child), raw), batch)
                if isinstance(entry, Ragged):  # torch combines only those that share offsets
                    lengths = entry.partition.offsets.numpy().tobytes()
                    entry = entry.sharing(partitions.setdefault(lengths, entry.partition))
                data[key] = (
                    entry if device is None else as_leaf(entry)._aliased(lambda t: t.to(device))
                )
            names = op and self._traits and self._traits.names
            cls = self._class if keys is None else Core._plain
            return new(cls, data, batch, traits_of(names and op.rename(names), device))  # type: ignore[union-attr, arg-type]

        return build

    def _entry(self, key: str, node: Node, raw: Any, batch: Shape) -> Entry:
        kind = node["kind"]
        if kind == "tensor":
            return raw
        if kind == "unbatched":
            schema = self._class._schema
            return UnbatchedLeaf(raw.clone(), marked=schema is None or key not in schema.fields)
        if kind == "ragged":
            return ragged_of(node, raw, batch)
        if kind == "rows":
            return rows_of(node, raw, batch, self._type(key))
        return self._shared_value(key, node)

    def _type(self, key: str) -> ValueType:
        field = self._class._schema and self._class._schema.fields.get(key)
        return getattr(field.spec, "type", ANY) if field else ANY

    def _shared_value(self, key: str, node: Node) -> Entry:
        declared = self._type(key)
        value = declared.restore(node["value"])
        return (
            Repeated(value, declared)
            if node["kind"] == "repeated"
            else MetaData._of(value, declared)
        )

    # Writing

    def _check_checked(self) -> None:
        for end in range(1, len(self.place) + 1):
            schema = self.handle.node(self.place[:end])["schema"]
            if schema and self.handle.class_at(self.place[:end])._schema is None:
                raise LockedError(
                    f"the {self.note} holds a {schema['name']}, which is read-only without its "
                    f"class. Attach with {schema['name']}.from_store()"
                )

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        self._check_checked()
        token = self.handle.state[0]
        return [self._written(token, here(changes)[0], self.handle.positions(self._batch), True)]

    def put(self, index: Index, values: Changes, mode: Mode, here: Here) -> list[Step]:
        self._check_checked()
        token, nodes = self.handle.state[0], self._nodes
        places = index.take(self.handle.positions(self._batch)).cpu()
        lead, ready = list(places.shape), {}
        for key, value in () if mode.scanning else values.items():
            node = nodes.get(key)
            if (
                type(value) is Tensor
                and node is not None
                and node["kind"] == "tensor"
                and value.dtype is BY_NAME[node["dtype"]]
                and value.layout is torch.strided
                and list(value.shape) == lead + node["shape"]
            ):
                ready[key] = value
        if others := {key: value for key, value in values.items() if key not in ready}:
            ready |= self._checked(index, places, others, mode)
        return [self._written(token, ready, places, not index.key)]

    def _checked(self, index: Index, places: Tensor, values: Changes, mode: Mode) -> Changes:
        """Write into a local stand-in for the rows, in the ordinary way, and give what changed."""
        nodes, rows = self._nodes, places[None] if index.key else places
        ragged = [key for key, node in nodes.items() if node["kind"] == "ragged"]
        given = [key for key in ragged if key in values and not isinstance(values[key], NUMBERS)]
        # A number keeps the old lengths, and the fields that are left out may have to share them.
        needed = ragged if given != ragged and not values.keys().isdisjoint(ragged) else []
        unbatched = [key for key in values if nodes.get(key, {}).get("kind") == "unbatched"]
        needed += [key for key in unbatched if nodes[key]["segment"] not in self.handle.shared]
        data = dict(self._read(rows, needed, None)._data) if needed else {}
        batch = tuple(rows.shape)
        for key in values.keys() & nodes.keys() - data.keys():
            data[key] = self._blank(key, nodes[key], batch)
        before, local = dict(data), new(self._class, data, batch)
        before |= {key: data[key]._map(Tensor.clone) for key in unbatched}
        with torch.no_grad():
            run(local._put_here(Index((0,) * bool(index.key), batch), values, mode)[1])
        changed = {}
        for key in values:
            old, entry = before.get(key), data[key]
            if key in unbatched:
                if not entry.tensor.equal(old.tensor):  # type: ignore[union-attr]
                    changed[key] = entry
            elif not (isinstance(old, MetaData) and old._same(entry)):
                changed[key] = as_leaf(entry)._rebatch(selection(0, 0)) if index.key else entry
        return changed

    def _blank(self, key: str, node: Node, batch: Shape) -> Entry:
        if node["kind"] == "tensor":
            return torch.zeros((*batch, *node["shape"]), dtype=BY_NAME[node["dtype"]], device="cpu")
        if node["kind"] == "rows":
            return Rows._repeat(None, batch, self._type(key))
        shared = self.handle.shared.get(node.get("segment", ""))
        empty = [b""] * torch.Size(batch).numel()
        return self._entry(key, node, empty if shared is None else shared, batch)

    def _written(self, token: bytes, entries: Changes, places: Tensor, whole: bool) -> Write:
        """`whole`: these are all the rows, so that an entry may take another form."""
        planner, nodes, rank = Planner(), self._nodes, len(self._batch)
        edits: list[tuple[Place, Node | None]] = []
        columns: list[Column] = []
        classes: dict[Place, Any] = {}
        for key, entry in entries.items():
            node, place = nodes.get(key), (*self.place, key)
            if entry is REMOVE:
                edits.append((place, None))
                continue
            if node is None or not _holds(node, entry, places.ndim):
                try:
                    old, node = node, planner.node(entry, self._batch, places.ndim)
                except ValidationError as error:
                    raise ValidationError([f._at((key,)) for f in error.errors]) from None
                if old is not None and "value" in old and "default" in node and not whole:
                    node["default"] = old["value"]
                edits.append((place, node))
                classes |= classes_in(entry, place)
            columns += columns_of(node, entry, places, rank)
        planner.finish()
        return Write(self.handle, token, columns, edits, classes)


def _holds(node: Node, entry: Entry, rank: int) -> bool:
    """Whether an entry can go into the cells that a node has."""
    form: tuple[Any, ...]
    if isinstance(entry, Tensor):
        form = ("tensor", entry.dtype, list(entry.shape)[rank:], None)
    elif isinstance(entry, Ragged):
        form = ("ragged", entry.values.dtype, list(entry.values.shape)[1:], entry.axis)
    else:
        return isinstance(entry, Rows) and node["kind"] == "rows"
    dtype = BY_NAME.get(node.get("dtype", ""))
    return form == (node["kind"], dtype, node.get("shape"), node.get("axis"))
