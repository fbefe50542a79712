"""What the records on one store share in a process: its header, and the way to its server."""

from __future__ import annotations

import hashlib
from typing import Any, Final

from torch import Tensor

from .._base.errors import Fault, FileFormatError, LockedError, ValidationError, brief
from .._leaves import Shape
from .._leaves.ops import positions
from .._record import Record
from .._schema import RecordSpec, Schema
from .._schema.info import describe_schema, disagreements
from .._values import json
from .columns import Note, leaves_of
from .server import Address, Changed, Server
from .sightings import Place, Sightings

MARKER: Final = "typedtd_store"
VERSION: Final = 1


def sealed(document: Note) -> tuple[bytes, bytes]:
    """A header's token and bytes."""
    header = json.compact(document).encode()
    return _token(header), header


def _token(header: bytes) -> bytes:
    return hashlib.sha256(header).hexdigest()[:16].encode()


class Handle:
    """Each request says which header it was made for, so another process's change is noticed."""

    def __init__(self, address: Address, classes: dict[Place, Any], default: Any) -> None:
        self.server = Server(address)
        self.classes, self.default = classes, default
        """The classes of records that no field declares, and that of the members."""
        self.state: tuple[bytes, Note] = (b"", {})
        """The token and the header, as one value for the sake of other threads."""
        self.shared: dict[str, Any] = {}
        """The unbatched tensors that have been read. A write gives one another segment."""
        self.sightings = Sightings()
        self._positions: dict[Shape, Tensor] = {}

    def find_note(self, place: Place, document: Note | None = None) -> Note:
        """What the header says of a record or an entry."""
        note: Note = (document or self.state[1])["members"][place[0]]
        for key in place[1:]:
            if key not in note.get("entries", ()):
                raise self.server.error(f"the nested record {key!r} has been removed from it")
            note = note["entries"][key]
        return note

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

    def settle(self, token: bytes, document: Note, classes: dict[Place, Any]) -> None:
        """Go by a header from now on."""
        kept = {leaf["segment"] for member in document["members"] for leaf in leaves_of(member)}
        self.shared = {name: t for name, t in self.shared.copy().items() if name in kept}
        self.classes, self.state = classes, (token, document)

    def check_writable(self, place: Place) -> None:
        """Refuse a write to a typed record, or under one, that has no class here to check it."""
        for end in range(1, len(place) + 1):
            schema = self.find_note(place[:end])["schema"]
            if schema and self.class_at(place[:end])._schema is None:
                raise LockedError(
                    f"the {self.server.title} holds a {schema['name']}, which is read-only without "
                    f"its class. Attach with {schema['name']}.from_store()"
                )

    def check_class(self, place: Place) -> None:
        """Refuse to change the entries of a nested record that is known only by a base class."""
        note, schema = self.find_note(place), self.class_at(place)._schema
        if len(place) > 1 and schema and note["schema"] and _differences(schema, note):
            raise LockedError(
                f"the {self.server.title} holds a {note['schema']['name']} as {place[-1]!r}, whose "
                f"fields a {schema.name} cannot check. Write in place, or assign the whole record"
            )


def _differences(schema: Schema, note: Note) -> list[Fault]:
    ours = json.loads(json.dumps(describe_schema(schema).to_dict()))
    return disagreements(ours, note["schema"], "in the store")


def _suits(cls: Any, place: Place, document: Note) -> bool:
    """Whether the record at a place is still of a class, as another process may replace it."""
    note = document["members"][place[0]]
    for key in place[1:]:
        note = note.get("entries", {}).get(key, {})
    return bool(note.get("schema")) and not _differences(cls._schema, note)
