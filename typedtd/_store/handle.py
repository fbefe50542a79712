"""What the records on one store share in a process: its header, and the way to its server."""

from __future__ import annotations

import copy
import hashlib
import json
import math
from collections.abc import Collection, Sequence
from typing import Any, Final, TypeAlias

from torch import Tensor

from .._base.errors import Fault, FileFormatError, LockedError, ValidationError, brief
from .._leaves import Shape
from .._leaves.ops import positions
from .._leaves.steps import Joint
from .._record import Record
from .._schema import RecordSpec, Schema, describe_schema
from .._schema.agreement import disagreements
from .client import Address
from .columns import Node, Selection, encoded, leaves_of, prefixes_of
from .server import Cells, Changed, Cursor, Outdated, Server
from .sightings import OutdatedError, Sighting, Sightings

MARKER: Final = "typedtd_store"
VERSION: Final = 1

OUTDATED: Final = (
    "these rows have changed since they were read, so nothing was written. Read them again, or use "
    "a method such as store.at[index].add_(), which does so by itself. To overwrite the change, "
    "assign a clone()"
)

Place: TypeAlias = tuple[Any, ...]
"""A member's number, and the keys of an entry in it."""


def sealed(document: Node) -> tuple[bytes, bytes]:
    """A header's token and bytes."""
    header = json.dumps(document, separators=(",", ":")).encode()
    return _token(header), header


def _token(header: bytes) -> bytes:
    return hashlib.sha256(header).hexdigest()[:16].encode()


class Handle:
    """Each request says which header it was made for, so another process's change is noticed."""

    def __init__(self, address: Address, classes: dict[Place, Any], default: Any) -> None:
        self.server = Server(address)
        self.classes, self.default = classes, default
        """The classes of records that no field declares, and that of the members."""
        self.state: tuple[bytes, Node] = (b"", {})
        """The token and the header, as one value for the sake of other threads."""
        self.shared: dict[str, Any] = {}
        """The unbatched tensors that have been read. A write gives one another segment."""
        self.sightings = Sightings()
        self._positions: dict[Shape, Tensor] = {}

    def node(self, place: Place, document: Node | None = None) -> Node:
        """What the header says of a record or an entry."""
        node: Node = (document or self.state[1])["members"][place[0]]
        for key in place[1:]:
            if key not in node.get("entries", ()):
                raise self.server.error(f"the nested record {key!r} has been removed from it")
            node = node["entries"][key]
        return node

    def class_at(self, place: Place) -> Any:
        """The class of a stored record."""
        if len(place) == 1:
            return self.classes.get(place, self.default)
        schema = self.class_at(place[:-1])._schema
        spec = schema and place[-1] in schema.fields and schema.fields[place[-1]].spec
        declared = (
            spec.cls if isinstance(spec, RecordSpec) and spec.cls._schema else Record._classes.plain
        )
        return self.classes.get(place, declared)

    def positions(self, batch: Shape) -> Tensor:
        """Each row's place."""
        if batch not in self._positions:
            self._positions[batch] = positions(batch)
        return self._positions[batch]

    def refresh(self) -> None:
        """Learn of changes to the header, and to the count of rows."""
        try:
            self.server.read(self.state[0], [])
        except Changed as changed:
            self.adopt(*changed.args)
            self.refresh()

    def adopt(self, token: bytes, header: bytes | None) -> None:
        """Take a header from the server, once it is known to suit this process's classes."""
        title = self.server.title
        if header is None or _token(header) != token:
            raise FileFormatError(f"{title}: its header is damaged")
        document = json.loads(header)
        if (version := document.get(MARKER)) != VERSION:
            cause = f"its layout has version {brief(version)}, not {VERSION}; upgrade typedtd"
            raise FileFormatError(f"{title}: {cause}")
        if self.state[1].get("id", document["id"]) != document["id"]:
            raise self.server.error("another store has replaced it. Attach again to use that one")
        for at, member in enumerate(document["members"]):
            if (schema := self.class_at((at,))._schema) is not None:
                hint = "Attach as a TensorDict, and call from_tensordict() on that"
                plain = [Fault((), "a typed record", "a plain one", hint)]
                if faults := _differences(schema, member) if member["schema"] else plain:
                    raise ValidationError(faults, f"the {title} as {schema.name}")
        suited = {p: c for p, c in self.classes.items() if _suits(c, p, document)}
        self.settle(token, document, suited)

    def settle(self, token: bytes, document: Node, classes: dict[Place, Any]) -> None:
        """Go by a header from now on."""
        kept = {leaf["segment"] for member in document["members"] for leaf in leaves_of(member)}
        self.shared = {name: t for name, t in self.shared.copy().items() if name in kept}
        self.classes, self.state = classes, (token, document)

    def check_writable(self, place: Place) -> None:
        """Refuse a write to a typed record, or under one, that has no class here to check it."""
        for end in range(1, len(place) + 1):
            schema = self.node(place[:end])["schema"]
            if schema and self.class_at(place[:end])._schema is None:
                raise LockedError(
                    f"the {self.server.title} holds a {schema['name']}, which is read-only without "
                    f"its class. Attach with {schema['name']}.from_store()"
                )

    def check_class(self, place: Place) -> None:
        """Refuse to change the entries of a nested record that is known only by a base class."""
        node, schema = self.node(place), self.class_at(place)._schema
        if len(place) > 1 and schema and node["schema"] and _differences(schema, node):
            raise LockedError(
                f"the {self.server.title} holds a {node['schema']['name']} as {place[-1]!r}, whose "
                f"fields a {schema.name} cannot check. Write in place, or assign the whole record"
            )


def _differences(schema: Schema, node: Node) -> list[Fault]:
    ours = json.loads(json.dumps(describe_schema(schema).to_dict()))
    return disagreements(ours, node["schema"], "in the store")


def _suits(cls: Any, place: Place, document: Node) -> bool:
    """Whether the record at a place is still of a class, as another process may replace it."""
    node = document["members"][place[0]]
    for key in place[1:]:
        node = node.get("entries", {}).get(key, {})
    return bool(node.get("schema")) and not _differences(cls._schema, node)


class Write(Joint):
    """A change to a store. All those of one staged write reach the server as one script."""

    def __init__(
        self,
        handle: Handle,
        token: bytes,
        columns: Sequence[Selection],
        edits: Sequence[tuple[Place, Node | None]] = (),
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
            edited = self._edited(document)
            before, after = _cells_in(document), _cells_in(edited)
            header, dropped = sealed(edited), [item for item in before if item not in after]
        first = self._sent(encoded(self.columns, rows), header, dropped)
        if self.edits:
            changed_places = [place for place, _ in self.edits]
            kept = {
                place: cls
                for place, cls in handle.classes.items()
                if not any([place[: len(edit)] == edit for edit in changed_places])
            }
            handle.settle(header[0], json.loads(header[1]), kept | self.classes)
        return first

    def _sent(self, writes: list[Cells], header: tuple[bytes, bytes], dropped: list[Any]) -> int:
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

    def _edited(self, document: Node) -> Node:
        document = copy.deepcopy(document)
        for place, node in self.edits:
            entries = self.handle.node(place[:-1], document)["entries"]
            if node is None:
                entries.pop(place[-1], None)
            else:
                entries[place[-1]] = node
        return document


def _cells_in(document: Node) -> dict[tuple[str, int], None]:
    leaves = [leaf for member in document["members"] for leaf in leaves_of(member)]
    return {(prefix, leaf["count"]): None for leaf in leaves for prefix in prefixes_of(leaf)}


def row_bytes(node: Node, keys: Collection[str] | None = None) -> int:
    """About how many bytes the cells of a record, or of some entries, have for each of its rows."""
    some = (
        node
        if keys is None
        else {"entries": {k: n for k, n in node["entries"].items() if k in keys}}
    )
    cells = {leaf["segment"]: leaf for leaf in leaves_of(some) if leaf["kind"] != "unbatched"}
    total = sum([leaf["count"] * leaf.get("width", 1024) for leaf in cells.values()])
    return max(1, total // max(1, math.prod(node["batch"])))
