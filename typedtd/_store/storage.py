"""The storage whose entries are on a server."""

from __future__ import annotations

import weakref
from collections.abc import Collection, ItemsView, Iterator, ValuesView
from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._base.errors import ValidationError
from .._base.statements import refuse_lost_write
from .._leaves import Entry, Index, Leaf, Names, Rebatch, Rows, Step
from .._leaves.ops import copying
from .._record import Changes, Here, Mode, Traits, new, traits_of
from .._record.storage import Contended
from .._storage.fetching import Fetching
from .._values import ANY
from .columns import Node
from .fetched import StoredRows
from .handle import Handle, Place
from .reading import entry_of, read, type_of
from .revisions import Revising
from .shortcut import RowPlan
from .writing import guarded, staged, staged_rows


def stored(handle: Handle, place: Place, device: torch.device | None) -> Any:
    """The record at a place in a store."""
    node = handle.node(place)
    storage = Stored(handle, place, node["names"] and tuple(node["names"]), device)
    record = storage.record()
    storage.owner = weakref.ref(record)
    return record


class _Outline(Leaf):
    """Stands for an entry in a repr, or in a list of keys."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def _describe(self) -> str:
        return self._text


class _NumericOutline(_Outline):
    __slots__ = ()
    _numeric = _has_rows = True


class Stored(Revising, Fetching):
    """One record's entries. Its keys are those of the header as it was last seen."""

    is_atomic: ClassVar[bool] = True

    owner: weakref.ref[Any]
    """The record that users hold, and may lock."""

    def __init__(
        self, handle: Handle, place: Place, names: Names | None, device: torch.device | None
    ) -> None:
        self.handle, self.place, self.names, self.device = handle, place, names, device
        self.cls, self.batch = handle.class_at(place), tuple(handle.node(place)["batch"])
        self._nested: dict[str, Any] = {}
        self._is_retired = False
        self._seen: tuple[Node | None, Node] = (None, {})
        """The last header in which this was the record at its place, and its node there."""
        self._plan: tuple[bytes, RowPlan | None] = (b"", None)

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

    def node(self, document: Node | None = None) -> Node:
        """What a header, by default the last one seen, says of this record."""
        document = document or self.handle.state[1]
        seen, node = self._seen
        if document is not seen:
            node = self.handle.node(self.place, document)
            if self._is_retired or not self._is_like(node):
                raise self.handle.server.error(
                    f"the nested record {self.place[-1]!r} has been replaced. Get the new one from "
                    "its parent; to keep an old one, clone() it first"
                )
            self._seen = document, node
        return node

    def _is_like(self, node: Node) -> bool:
        same_class = self.cls is self.handle.class_at(self.place)
        return same_class and node["kind"] == "record" and tuple(node["batch"]) == self.batch

    @property
    def nodes(self) -> dict[str, Node]:
        """Those of the entries."""
        seen, node = self._seen
        nodes: dict[str, Node] = (node if seen is self.handle.state[1] else self.node())["entries"]
        return nodes

    def __contains__(self, key: object) -> bool:
        return key in self.nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def __setitem__(self, key: str, entry: Entry) -> None:
        raise NotImplementedError("a store stages its writes")

    def __delitem__(self, key: str) -> None:
        raise NotImplementedError("a store stages its writes")

    def is_record(self, key: str) -> bool:
        return bool(self.nodes[key]["kind"] == "record")

    def relabelled(self, traits: Traits | None) -> None:
        self.names, self.device = (traits.names, traits.device) if traits else (None, None)

    def reference(self) -> dict[str, Any]:
        handle = self.handle
        clock, last = handle.server.seen
        seen = {"id": handle.state[1]["id"], "clock": clock, "last": last, "place": self.place}
        classes = {"classes": handle.classes, "default": handle.default._schema and handle.default}
        return {"address": tuple(handle.server.address), **seen, **classes}

    def outline(self, key: str) -> Entry:
        node, batch = self.nodes[key], list(self.batch)
        if node["kind"] == "record":
            return self[key]
        if "value" in node:
            return entry_of(self.cls, key, node, None, self.batch)
        if node["kind"] == "rows":
            declared = type_of(self.cls, key)
            return _Outline(f"{'object' if declared is ANY else declared} per row {batch}")
        shape = batch * (node["kind"] != "unbatched") + node["shape"]
        if "axis" in node:
            shape.insert(len(batch) + node["axis"], "~")
        sizes = ", ".join(map(str, shape))
        return _NumericOutline(f"{node['kind']} {node['dtype']} [{sizes}]".removeprefix("tensor "))

    # Reading

    def child(self, key: str, node: Node) -> Any:
        """The nested record that a node describes. It is kept, for its lock and its names."""
        child = self._nested.get(key)
        if child is None or not child._data._is_like(node):
            child = self._nested[key] = stored(self.handle, (*self.place, key), self.device)
        return child

    def __getitem__(self, key: str) -> Entry:
        if key not in self.nodes:
            self.handle.refresh()
        if self.is_record(key):
            return self.child(key, self.nodes[key])
        return self._entries([key])[key]

    def items(self) -> ItemsView[str, Entry]:
        return self._entries(None).items()

    def values(self) -> ValuesView[Entry]:
        return self._entries(None).values()

    def _entries(self, keys: Collection[str] | None) -> dict[str, Entry]:
        """Some entries, or all, from one request. Nested records stay on the store."""
        while True:
            nodes = self._nodes_of(keys)
            leaves = {key for key, node in nodes.items() if node["kind"] != "record"}
            found = self.fetch(copying(), leaves)._data if leaves else {}
            if found.keys() == leaves and _kinds(self._nodes_of(keys)) == _kinds(nodes):
                break  # or else the request has brought news of other keys
        if found:
            refuse_lost_write()
        for entry in found.values():
            if isinstance(entry, Rows):
                entry._cells.fixed = True
        return {k: found[k] if k in leaves else self.child(k, node) for k, node in nodes.items()}

    def _nodes_of(self, keys: Collection[str] | None) -> dict[str, Node]:
        nodes = self.nodes
        return nodes if keys is None else {key: nodes[key] for key in keys if key in nodes}

    def fetch(self, op: Rebatch, keys: Collection[str] | None = None) -> Any:
        every = self.handle.positions(self.batch)
        places = op.fn(every)
        # They must count their in-place writes, which the tensors of inference mode do not.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            rows = read(self, places, keys, op)
        if op.copies or places.untyped_storage().data_ptr() != every.untyped_storage().data_ptr():
            return rows
        return StoredRows.tie_to(rows, self.record(), places)

    # Writing

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        self.handle.check_writable(self.place)
        token, nested = self.handle.state[0], self._nested
        # `record.inner += 1` ends by binding inner to the record that it already is.
        entries = {k: e for k, e in here(changes)[0].items() if nested.get(k) is not e}
        nodes, places = self.nodes, self.handle.positions(self.batch)
        write = staged(self, token, entries, places, whole=True)
        return [*guarded(self, write, nodes, entries, places), partial(self._retire, list(entries))]

    def _retire(self, keys: list[str]) -> None:
        """Nested records that have been replaced must not show their successors' values."""
        for key in keys:
            if (child := self._nested.pop(key, None)) is not None:
                storage = child._data
                storage._is_retired, storage._seen = True, (None, {})
                storage._retire(list(storage._nested))

    def contended(self) -> list[Contended]:
        return [self]

    def locate(self) -> tuple[Any, Tensor]:
        return self, self.handle.positions(self.batch)

    def put_rows(self, index: Any, rows: Any) -> bool:
        token, document = self.handle.state
        if (
            type(index) is not int
            or len(self.place) > 1
            or not -self.batch[0] <= index < self.batch[0]
        ):
            return False
        if (known := self._plan)[0] != token:
            known = self._plan = token, RowPlan.of(self.handle, self.place, self.node(document))
        return known[1] is not None and known[1].put(
            self.handle, token, index % self.batch[0], rows
        )

    def put(self, index: Index, values: Changes, mode: Mode, here: Here) -> list[Step]:
        self.handle.check_writable(self.place)
        token = self.handle.state[0]
        try:
            return staged_rows(self, index, values, mode)
        except ValidationError:
            self.handle.refresh()  # they may suit what another process has made of the store
            if self.handle.state[0] == token:
                raise
        return staged_rows(self, index, values, mode)


def _kinds(nodes: dict[str, Node]) -> dict[str, str]:
    return {key: node["kind"] for key, node in nodes.items()}
