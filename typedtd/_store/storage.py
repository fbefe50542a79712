"""The storage whose entries are on a server: making one, and attaching to one."""

from __future__ import annotations

import math
import secrets
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._base.errors import ValidationError, mismatch
from .._io.tree import RecordNode
from .._leaves import Index, Rebatch, Step
from .._leaves.partition import Partition
from .._record import Changes, Here, Mode, R, Record
from .._record.storage import Contended
from .columns import PART, Note, Planner, columns_of, encoded, row_bytes
from .handle import MARKER, VERSION, Handle, sealed
from .reading import StoreReader, read
from .revisions import Revising, StoredRows
from .server import Address, CellWrite
from .writing import RowPlan, classes_in, guarded, staged, staged_rows


class Stored(Revising, StoreReader):
    """It stages each write as one script, and ties to the store the rows that would be a view."""

    is_atomic: ClassVar[bool] = True

    _plan: tuple[bytes, RowPlan | None] = (b"", None)
    """For `put_rows`, with the token of the header that it was made for."""

    def reference(self) -> dict[str, Any]:
        handle = self.handle
        clock, last = handle.server.seen
        seen = {"id": handle.state[1]["id"], "clock": clock, "last": last, "place": self.place}
        classes = {"classes": handle.classes, "default": handle.default._schema and handle.default}
        return {"address": tuple(handle.server.address), **seen, **classes}

    def close(self) -> None:
        self.handle.server.disconnect()

    def contended(self) -> list[Contended]:
        return [self]

    def locate(self) -> tuple[StoreReader, Tensor]:
        return self, self.handle.positions(self.batch)

    def fetch(self, op: Rebatch, keys: Collection[str] | None = None) -> Any:
        every = self.handle.positions(self.batch)
        places = op.fn(every)
        # They must count their in-place writes, which the tensors of inference mode do not.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            rows = read(self, places, keys, op)
        if op.copies or places.untyped_storage().data_ptr() != every.untyped_storage().data_ptr():
            return rows
        return StoredRows.tie_to(rows, self.record(), places)

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        self.handle.check_writable(self.place)
        token, nested = self.handle.state[0], self._nested
        # `record.inner += 1` ends by binding inner to the record that it already is.
        entries = {k: e for k, e in here(changes)[0].items() if nested.get(k) is not e}
        notes, places = self.notes, self.handle.positions(self.batch)
        write = staged(self, token, entries, places, whole=True)
        return [*guarded(self, write, notes, entries, places), partial(self._retire, list(entries))]

    def put_rows(self, index: Any, rows: Record) -> bool:
        handle, (token, document) = self.handle, self.handle.state
        if type(index) is not int or len(self.place) > 1:
            return False
        if not -self.batch[0] <= index < self.batch[0]:
            return False
        if (known := self._plan)[0] != token:
            known = self._plan = token, RowPlan.of(handle, self.place, self.find_note(document))
        return known[1] is not None and known[1].put(handle, token, index % self.batch[0], rows)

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


def upload(
    record: R, address: Address, existsok: bool, device: torch.device | None, lazily: bool
) -> R:
    """A copy of a record on a store. Nobody sees it until all of it is there."""
    record._check_deeply()
    members, arrangement = _taken_apart(record, lazily)
    planner = Planner(fresh=True)
    notes = []
    for member in members:
        notes.append(planner.plan(RecordNode(member), member._batch, len(member._batch)))
        planner.finish()
    document = {MARKER: VERSION, "id": secrets.token_hex(8), **arrangement, "members": notes}
    classes = {p: c for at, m in enumerate(members) for p, c in classes_in(m, (at,)).items()}
    handle, (token, header) = Handle(address, classes, Record._classes.plain), sealed(document)
    parts = (part for pair in zip(members, notes, strict=True) for part in _parts(handle, *pair))
    handle.server.create(token, header, parts, existsok)
    handle.adopt(token, header)
    stored: R = _put_together(handle, device or record._device)
    return stored


def attach(cls: type[R], address: Address, device: torch.device | None) -> R:
    """The record on a store, as a class."""
    handle = Handle(address, {}, cls if cls._schema else Record._classes.plain)
    handle.refresh()
    stored: R = _put_together(handle, device)
    return stored


def attach_again(reference: dict[str, Any], device: torch.device | None) -> Any:
    """The inverse of `Stored.reference`."""
    default = reference["default"] or Record._classes.plain
    handle = Handle(Address(*reference["address"]), reference["classes"], default)
    handle.state = b"", {"id": reference["id"]}
    handle.server.seen = reference["clock"], reference.get("last", b"")
    handle.refresh()
    return Stored.open(handle, reference["place"], device)


def _taken_apart(record: Any, lazily: bool) -> tuple[list[Any], Note]:
    """A lazy stack stays one only if its members differ, or `lazily`."""
    node = RecordNode(record)
    if node.ragged is not None:
        lengths = record._data.partition.lengths()
        ragged = {"batch": list(lengths.shape), "lengths": lengths.reshape(-1).tolist()}
        return [record._whole._densify_deeply(torch.strided)], {
            "ragged": ragged,
            "names": node.names,
        }
    try:
        if not lazily:
            return [record._densify_deeply(torch.strided)], {}
    except ValidationError:
        if not record._members:
            raise
    if any([member._members for member in record._members]):
        raise mismatch("a lazy stack of ordinary records", "one of lazy or ragged ones")
    members = [member._densify_deeply(torch.strided) for member in record._members]
    return members, {"stack_dim": node.stack_dim, "names": node.names}


def _put_together(handle: Handle, device: torch.device | None) -> Any:
    document = handle.state[1]
    members = [Stored.open(handle, (at,), device) for at in range(len(document["members"]))]
    names = tuple(document.get("names") or ()) or None
    if ragged := document.get("ragged"):
        lengths = torch.tensor(ragged["lengths"], dtype=torch.int64, device="cpu")
        partition = Partition.of(lengths.view(ragged["batch"]))
        return Record._classes.jagged._from_flat(members[0], partition, names)
    if "stack_dim" in document:
        return Record._classes.lazy._from_members(members, document["stack_dim"], names)
    return members[0]


def _parts(handle: Handle, record: Any, note: Note) -> Iterator[list[CellWrite]]:
    """A record's cells, a few megabytes at a time."""
    batch, places = record._batch, handle.positions(record._batch)
    step = max(1, PART // (row_bytes(note) * max(1, math.prod(batch[1:]))))
    indices = [slice(at, at + step) for at in range(0, max(batch[0], 1), step)] if batch else [...]
    for index in indices:
        columns = columns_of(note, RecordNode(record[index]), places[index], len(batch))
        some = [c for c in columns if index is indices[0] or c.note["kind"] != "unbatched"]
        writes, size = [], 0
        for cells in encoded(some, 1, sparse=True):
            writes.append(cells)
            if (size := size + len(cells.data)) >= PART:
                yield writes
                writes, size = [], 0
        if writes:
            yield writes
