"""Storages that stand on another record: fetched rows, `.at` views and typed views."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._base.errors import Fault, ValidationError, dotted, under
from .._base.keys import Path
from .._base.statements import WriteKind, refuse_lost_write, write_to_read
from .._base.torch import shares_memory, version_of
from .._leaves import Entry, Index, Rebatch, Step, as_leaf
from .._leaves.base import is_unbatched
from .._leaves.ops import copying, positions, widened
from .._record import REMOVE, Changes, Here, Mode, R, Record, Storage, Traits, new
from .._record.state import holds_values
from .._record.storage import Contended
from .._record.writes import is_read_as
from .._schema import Schema, Scope, ValidationOptions
from .fetching import Fetching, is_fetched


class Held(Storage):
    """Entries in a mapping, for a storage that only adds a say in reads or writes."""

    def __init__(self, entries: MutableMapping[str, Entry]) -> None:
        self._entries = entries

    def __getitem__(self, key: str) -> Entry:
        return self._entries[key]

    def __setitem__(self, key: str, entry: Entry) -> None:
        self._entries[key] = entry

    def __delitem__(self, key: str) -> None:
        del self._entries[key]

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class Fetched(Held):
    """A copy of rows of a remote record that would otherwise be a view. It acts as one does."""

    note: ClassVar[str] = "fetched rows: in-place methods also write to their store"
    ties_views: ClassVar[bool] = True

    def __init__(self, parent: Any, places: Tensor, entries: dict[str, Entry]) -> None:
        super().__init__(entries)
        self._parent, self._places = parent, places
        self._rebound: set[str] = set()
        """The keys that have been given other entries, which the store has no part in."""
        self._versions = {key: _version(entry) for key, entry in entries.items()}
        """Of the copies, when they last agreed with the store."""

    @classmethod
    def tie_to(cls, rows: R, parent: Any, places: Tensor) -> R:
        """Rows that were just read from these places of a flattened parent."""
        entries = dict(rows._data)
        for key, child in entries.items():
            if isinstance(child, Record):
                inner = widened(places, child._batch[places.ndim :])
                entries[key] = cls.tie_to(child, parent._data[key], inner)
            elif is_unbatched(child) and places.numel() < parent._count():
                entries[key] = child._rebatch(Rebatch(lambda rows: rows, narrows=True))
        return new(type(rows), cls(parent, places, entries), rows._batch, rows._traits)

    def __getitem__(self, key: str) -> Entry:
        entry = self._entries[key]
        if not isinstance(entry, Record) and key not in self._rebound:
            refuse_lost_write()
        return entry

    def for_nesting(self, record: Any, parent: Traits | None) -> Any:
        return record._copy()

    def rebatch(self, record: Any, op: Rebatch) -> Any:
        """A view of these rows acts as one of the store too."""
        places = op.fn(self._places)
        if op.copies or not shares_memory(places, self._places):
            return None
        entries = {key: as_leaf(entry)._rebatch(op) for key, entry in self._entries.items()}
        view = type(self)(self._parent, places, entries)
        view._rebound |= self._rebound
        return new(type(record), view, tuple(places.shape), record._derived_traits(op.rename))

    def _shared(self, changes: Mapping[str, Any]) -> Changes:
        keys = [key for key in changes if key in self._entries and key in self._parent._data]
        return {key: changes[key] for key in keys if key not in self._rebound}

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        entries, steps = here(changes)
        # `rows.x += 1` changes the copy, and then binds x to the tensor that it already is.
        same = {k: e for k, e in entries.items() if is_read_as(self.get(k), changes[k])}
        steps.append(partial(self._rebound.update, entries.keys() - same.keys()))
        changed = {k: e for k, e in self._shared(same).items() if _version(e) != self._versions[k]}
        if not (mode.assigning and changed):
            return steps
        return self._written(Index.whole(tuple(self._places.shape)), changed, mode, steps)

    def put(self, index: Index, values: Changes, mode: Mode, here: Here) -> list[Step]:
        entries, steps = here(values)
        return self._written(index, self._shared(entries), mode, steps)

    def _agree(self, keys: list[str]) -> None:
        self._rebound.difference_update(keys)  # a write to ragged rows may have bound them anew
        self._versions.update({key: _version(self._entries[key]) for key in keys})

    def _written(self, index: Index, entries: Changes, mode: Mode, local: list[Step]) -> list[Step]:
        """Stage on the store the write that some steps make here."""
        parent, places, batch = self._parent, index.take(self._places), self._parent._batch
        rows = Index(torch.unravel_index(places, batch) if batch else (None,) * places.ndim, batch)
        mode = mode._replace(whole_rows=False)
        steps: list[Step] = [*local, partial(self._agree, list(entries))]
        unbatched = {k: e for k, e in entries.items() if is_unbatched(e)}
        if unbatched and not index.key:  # a view shares these whole
            steps += parent._put_rows(Index.whole(batch), unbatched, mode)
            entries = {key: entry for key, entry in entries.items() if key not in unbatched}
        return [*steps, *parent._put_rows(rows, entries, mode)]


def _version(entry: Entry) -> int | None:
    """A count of the in-place writes to an entry's tensor."""
    payload = as_leaf(entry)._payload()
    return None if payload is None else version_of(payload)


class Window(Fetching):
    """A storage that holds nothing: its keys and its lock are those of another record."""

    gathers_objects: ClassVar[bool] = True

    def __init__(self, source: Record) -> None:
        self._source = source

    def __setitem__(self, key: str, entry: Entry) -> None:
        raise NotImplementedError("a view stages its writes on its source")

    def __delitem__(self, key: str) -> None:
        raise NotImplementedError("a view stages its writes on its source")

    def __contains__(self, key: object) -> bool:
        return key in self._source._data

    def __iter__(self) -> Iterator[str]:
        return iter(self._source._data)

    def __len__(self) -> int:
        return len(self._source._data)

    def is_record(self, key: str) -> bool:
        return self._source._is_record(key)

    @property
    def locked(self) -> bool:
        return self._source._locked

    @property
    def _behind(self) -> Any:
        return self._source._data

    def close(self) -> None:
        if type(self._behind) is not dict:
            self._behind.close()

    @property
    def fetches(self) -> bool:
        return is_fetched(self._source)

    @property
    def is_atomic(self) -> bool:  # type: ignore[override]
        return type(self._behind) is not dict and self._behind.is_atomic

    def contended(self) -> list[Contended]:
        return [] if type(self._behind) is dict else self._behind.contended()


class Indexed(Window):
    """Some rows of a record. Every read and every write goes to that record."""

    note: ClassVar[str] = "live view of some rows of its parent"

    def __init__(self, source: Record, index: Index) -> None:
        super().__init__(source)
        self._index = index
        self._op = index.rebatch(live=True)
        self._nested: dict[str, tuple[Any, Any]] = {}
        """The last nested record at each key, and the view of it."""
        self._unbatched: str | None = None
        """The key of the last entry that was fetched, if that has no rows."""
        self._places: tuple[Tensor, ...] = ()
        """For each dimension of the source, where each row lies in it. Found on first need."""

    @classmethod
    def view(cls, record: Any, index: Index) -> Any:
        """A record on this storage."""
        traits = record._derived_traits(index.rename)
        return new(record._kin, cls(record, index), index.shape, traits)

    @staticmethod
    def shows(view: Any, record: Any, index: Index) -> bool:
        """Whether a record is `record.at[index]`."""
        data = view._data
        return isinstance(data, Indexed) and data._source is record and data._index.equals(index)

    @property
    def ties_views(self) -> bool:  # type: ignore[override]
        return (self._index.copies and len(self._index.batch) > 0) or is_indirect(self._source)

    def rebatch(self, record: Any, op: Rebatch) -> Any:
        """What would be a view of these rows, were they not copied when read, is live too."""
        is_tied = not op.copies and self._index.batch and self.ties_views
        if is_tied and (inner := self._narrowed(op, record._count())) is not None:
            return Indexed.view(self._source, inner)
        return super().rebatch(record, op)

    def _narrowed(self, op: Rebatch, count: int) -> Index | None:
        """The source's index for the rows that an operation leaves, if it gives a view."""
        index = self._index
        self._places = self._places or tuple([place.contiguous() for place in index.places()])
        places = tuple([op.fn(place) for place in self._places])
        shape = tuple(places[0].shape)
        repeats = not op.narrows and math.prod(shape) > count
        if repeats or not shares_memory(places[0], self._places[0]):
            return None
        return Index(
            places, index.batch, shape=shape, renaming=lambda n: op.rename(index.rename(n))
        )

    def _rows_of(self, child: Any, index: Index) -> Any:
        return live_view(child, index)

    def fetch(self, op: Rebatch, keys: Collection[str] | None = None) -> Any:
        own = self._op
        both = Rebatch(lambda t: op.fn(own.fn(t)), lambda n: op.rename(own.rename(n)), op.copies)
        return self._behind.fetch(both, keys)

    def __getitem__(self, key: str) -> Entry:
        if self.fetches and not (key in self and self.is_record(key)):
            refuse_lost_write()
            entry = self.fetch(copying(), [key])._data[key]
            self._unbatched = key if is_unbatched(entry) else None
            return entry if self._unbatched is None else entry._rebatch(self._op)
        entry = self._source._data[key]
        if isinstance(entry, Record):
            if self._nested.get(key, (None,))[0] is not entry:
                self._nested[key] = entry, self._rows_of(entry, self._index.over(entry._batch))
            return self._nested[key][1]
        if self._index.copies and holds_values(entry):
            refuse_lost_write()
        return as_leaf(entry)._rebatch(self._op)

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        index, steps = self._index, []
        if removed := {key: value for key, value in changes.items() if value is REMOVE}:
            self._check_every_row(removed, "removed from")
            steps = self._source._bind(removed, mode)
            changes = {key: value for key, value in changes.items() if key not in removed}
        if changes.keys() == {self._unbatched} and write_to_read() is WriteKind.AUGMENTATION:
            index = Index.whole(index.batch)  # as a local view's is, it is all rows' tensor
        return self._source._put_rows(index, changes, mode._replace(creating=True)) + steps

    def move(self, moves: Mapping[Path, Path], overwriting: bool) -> list[Step] | None:
        """Rename in the source. The other rows keep their values, under the new key."""
        source = self._source
        taken = [new for new in moves.values() if new not in moves and source._has_anywhere(new)]
        if overwriting and taken:
            self._check_every_row(map(dotted, taken), "replaced in")
        return source._stage_moves(moves, overwriting)

    def _check_every_row(self, keys: Iterable[str], done: str) -> None:
        """Refuse to take entries from the source, if that has rows which this view lacks."""
        batch = self._index.batch
        if -1 in batch or len(torch.unique(self._index.take(positions(batch)))) < math.prod(batch):
            hint = f"A key cannot be {done} only some rows. Do it to the parent, or to a copy()"
            raise ValidationError([Fault((key,), "a value", "its removal", hint) for key in keys])

    def put(self, index: Index, values: Changes, mode: Mode, here: Here) -> list[Step]:
        partly = mode._replace(whole_rows=False)
        return self._source._put_rows(self._index.then(index), values, partly)


class Live(Window):
    """Another record's entries, checked against a schema on the way out and on the way in."""

    note: ClassVar[str] = "live view of another record"

    def __init__(self, source: Record, cls: Any) -> None:
        super().__init__(source)
        self._class = cls
        self._schema: Schema = cls._schema
        self._batch = source._batch
        self._seen: dict[str, tuple[Entry, Entry]] = {}

    def fetch(self, op: Rebatch, keys: Collection[str] | None = None) -> Any:
        rows = self._behind.fetch(op, keys)
        return rows if keys is not None else self._class._view(rows)

    def _misfit(self, faults: list[Fault]) -> ValidationError:
        return ValidationError(faults, f"the record that this {self._schema.name} is a view of")

    def _check_present(self, keys: Iterable[str]) -> None:
        fields = [self._schema.fields.get(key) for key in keys if key not in self._source._data]
        if lost := [field for field in fields if field and not field.optional]:
            raise self._misfit([Fault((f.key,), f.spec.describe(), "nothing") for f in lost])

    def __iter__(self) -> Iterator[str]:
        self._check_present(self._schema.fields)
        return super().__iter__()

    def __getitem__(self, key: str) -> Entry:
        schema, data = self._schema, self._source._data
        if key not in data:
            self._check_present([key])
        entry = data[key]
        if key not in schema.fields:
            return entry
        if key in self._seen and self._seen[key][0] is entry and key not in schema.linked:
            return self._seen[key][1]
        scope = Scope(self._batch, ValidationOptions(live=True, scanning=False))
        if key in schema.linked:
            schema.bind_dimensions(data, schema.linked, scope)
        try:
            checked = schema.take(key, entry, scope)
        except ValidationError as error:
            raise self._misfit(under(key, error.errors)) from None
        self._seen[key] = entry, checked
        return checked

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        return self._source._bind(here(changes)[0], mode)

    def put(self, index: Index, values: Changes, mode: Mode, here: Here) -> list[Step]:
        if self.fetches and index.key:  # check against those rows, and not against them all
            op = index.rebatch()
            rows = self.fetch(Rebatch(op.fn, op.rename, copies=True))
            here = partial(rows._put_here, Index.whole(rows._batch), mode=mode)
        return self._source._put_rows(index, here(values)[0], mode._replace(whole_rows=False))


def live_view(record: Any, index: Index) -> Any:
    """`record.at[index]`."""
    return record._view_members(index) if record._members else Indexed.view(record, index)


def is_indirect(record: Any) -> bool:
    """Whether a record's entries are elsewhere, so that only `at` gives views of its rows."""
    data = record._data
    if isinstance(data, Live):
        return is_indirect(data._source)
    if record._members and not record._is_lazy:
        return any(map(is_indirect, record._members))
    return bool(
        record._is_lazy or is_fetched(record) or (type(data) is not dict and data.ties_views)
    )


class Arriving(Held):
    """Entries that are still being copied to the host. Their first use waits for the copies."""

    note: ClassVar[str] = "copied without blocking"
    is_direct: ClassVar[bool] = True

    def __init__(self, entries: MutableMapping[str, Entry], events: list[torch.Event]) -> None:
        super().__init__(entries)
        self._events = events

    @staticmethod
    def hold(record: Record, events: list[torch.Event]) -> None:
        """Make a new record wait for events, however its entries are reached."""
        for member in record._members if events else ():
            Arriving.hold(member, events)
        if events and not record._members:
            record._data = Arriving(record._data, events)

    def __getitem__(self, key: str) -> Entry:
        for event in list(self._events):
            event.synchronize()
        self._events.clear()
        return self._entries[key]
