"""The keys of a record in a file, and its rows as a local record."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.errors import ValidationError, gather
from ..._base.keys import Path
from ..._base.statements import refuse_lost_write
from ..._base.torch import shares_memory
from ..._leaves import Entry, Leaf, Names, Rebatch, Shape, as_leaf, from_node, infer_entry
from ..._leaves.ops import copying, widened
from ..._record import Record, new, traits_of
from ..._record.state import holds_values
from ..._schema import Scope, spec_of
from ..._storage.fetching import Fetching, NumericOutline
from ..._storage.views import Fetched
from .arrays import Part
from .backend import blaming
from .catalog import Group
from .columns import Column
from .handle import Handle


class Frame(NamedTuple):
    """How a group is seen as a record."""

    batch: Shape
    names: Names | None
    device: torch.device | None
    is_inferred: bool = False
    """Whether nested records that state no batch size get the longest one that fits."""


class FileReader(Fetching):
    """One record's entries."""

    owner: weakref.ref[Record]
    """The record that users hold, and may lock."""

    def __init__(self, handle: Handle, place: Path, frame: Frame) -> None:
        self.handle, self.place, self.frame = handle, place, frame
        self.cls = handle.classes.get(place, Record._classes.persistent)
        self._nested: dict[str, Any] = {}
        self._is_retired = False
        if place:  # which may be replaced
            self._stated = self._find_stated()

    def _find_stated(self) -> Shape | None:
        group = self.handle.group_at(self.place)
        return None if group is None else group.batch

    _stated = functools.cached_property(_find_stated)
    """The batch size that the file gave this record when it was found."""

    @classmethod
    def open(cls, handle: Handle, place: Path, frame: Frame) -> Any:
        """The record at some keys in a file."""
        storage = cls(handle, place, frame)
        record = storage.record()
        object.__setattr__(record, "__class__", storage.cls)
        storage.owner = weakref.ref(record)
        return record

    def record(self) -> Any:
        """A new record on this storage."""
        batch, names, device, _ = self.frame
        return new(self.cls, self, batch, traits_of(names, device))

    @property
    def note(self) -> str:  # type: ignore[override]
        return f"in {self.handle.source}" + ("" if self.handle.is_open else ", closed")

    @property
    def group(self) -> Group:
        """What the file holds for this record now."""
        group = self.handle.group_at(self.place)
        if self._is_retired or group is None or group.batch != self._stated:
            raise KeyError(
                f"the nested record {self.place[-1]!r} of {self.handle.source} has been replaced "
                "or removed. Get the new one from its parent"
            )
        return group

    def column(self, key: str) -> Column:
        """That of an entry which is no record."""
        entry: Any = self.group.entries[key]
        return entry.within(self.frame.batch, spec_of(self.cls._schema, key))  # type: ignore[no-any-return]

    def __contains__(self, key: object) -> bool:
        return key in self.group.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.group.entries)

    def __len__(self) -> int:
        return len(self.group.entries)

    def __setitem__(self, key: str, entry: Entry) -> None:
        raise NotImplementedError("a file stages its writes")

    def __delitem__(self, key: str) -> None:
        raise NotImplementedError("a file stages its writes")

    def __getitem__(self, key: str) -> Entry:
        if self.is_record(key):
            return self.child(key)
        refuse_lost_write()
        entry = self.fetch(copying(), [key])._data[key]
        if isinstance(entry, Leaf):
            entry._fix()
        return entry

    def is_record(self, key: str) -> bool:
        return isinstance(self.group.entries[key], Group)

    def outline(self, key: str) -> Entry:
        if self.is_record(key):
            return self.child(key)
        if not self.handle.is_open and not self.column(key).has_rows:
            return infer_entry(..., ())
        with blaming(self.handle.source, self.group.path_of(key)):
            entry = from_node(self.column(key).outline(spec_of(self.cls._schema, key)))
        if not holds_values(entry):
            return entry
        return NumericOutline(as_leaf(entry)._describe().replace(" on meta", ""))

    def close(self) -> None:
        self.handle.close()

    def child(self, key: str) -> Any:
        """A nested record. It is kept, for its lock and its names."""
        group: Any = self.group.entries[key]
        child = self._nested.get(key)
        if child is None or child._data._stated != group.batch:
            batch, names, device, is_inferred = self.frame
            rank, batch = len(batch), self.group.batch_for(group, batch)
            if group.batch is None and is_inferred:
                batch += (group.extent() or ())[rank:]
            own = group.names_for(batch) or (None,) * len(batch)
            frame = Frame(batch, (*names, *own[rank:]) if names else own, device, is_inferred)
            child = self._nested[key] = self.open(self.handle, (*self.place, key), frame)
        return child

    def fetch(self, op: Rebatch, keys: Collection[str] | None = None) -> Any:
        every = self.handle.positions(self.frame.batch)
        places = op.fn(every)
        # They must count their in-place writes, which the tensors of inference mode do not.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            rows = self.read(None if places is every else places, keys, op)
        if op.copies or not shares_memory(places, every):
            return rows
        return Fetched.tie_to(rows, self.record(), places)

    def read(self, places: Tensor | None, keys: Collection[str] | None, op: Rebatch) -> Any:
        """The rows at some places, or all; given keys, a plain record of those. `op` names them."""
        self.handle.check_readable()
        (batch, names, device, _), schema, group = self.frame, self.cls._schema, self.group
        part = None if places is None else Part(batch, places)
        scope = Scope(batch if places is None else tuple(places.shape))

        def entry_at(key: str, found: Column | Group) -> Entry:
            if isinstance(found, Group):
                inner = self.child(key)._data
                extra = inner.frame.batch[len(batch) :]
                return inner.read(None if places is None else widened(places, extra), None, op)
            with blaming(self.handle.source, group.path_of(key)):
                entry = from_node(self.column(key).read(part, spec_of(schema, key)))
            if schema is not None and key in schema.fields:
                entry = schema.take(key, entry, scope)
            else:
                entry = infer_entry(entry, scope.batch)
            return entry if device is None else as_leaf(entry)._map_aliasing(lambda t: t.to(device))

        wanted = [(k, group.entries[k]) for k in (group.entries if keys is None else keys)]
        try:
            data = gather(wanted, entry_at)
        except ValidationError as error:
            raise ValidationError(error.errors, self.handle.source) from None
        cls = self.cls if keys is None else Record._classes.plain
        return new(cls, data, scope.batch, traits_of(names and op.rename(names), device))
