"""Storages that stand on another record: mask selections, `.at` views and typed views."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._compat import version_of
from .._errors import Fault, ValidationError, under
from .._leaves import Entry, Index, Rebatch, Step, UnbatchedLeaf, as_leaf, run
from .._leaves.ops import copying, widened
from .._schema import Intake, Schema, Scope
from .._storage import REMOVE, Changes, Here, Mode, Storage
from .core import R, new
from .writes import Writable


class Selection(Storage):
    """The rows that a mask marked, copied. Assignments and in-place writes reach the parent too."""

    note: ClassVar[str] = (
        "mask selection: assignments and in-place methods also write to its parent"
    )
    is_snapshot: ClassVar[bool] = True

    def __init__(self, parent: Writable, index: Index, entries: dict[str, Entry]) -> None:
        self._parent = parent
        self._index = index
        self._entries = entries

    @staticmethod
    def tie(snapshot: R, parent: Any, index: Index) -> R:
        """The rows that were just read from `parent` at `index`, as a selection."""
        entries = dict(snapshot._data)
        for key, child in entries.items():
            if isinstance(child, Writable):
                source = parent._data[key]
                entries[key] = source._selected(child, index.over(source._batch))
        storage = Selection(parent, index, entries)
        return new(type(snapshot), storage, snapshot._batch, snapshot._traits)

    def __getitem__(self, key: str) -> Entry:
        return self._entries[key]

    def __setitem__(self, key: str, entry: Entry) -> None:
        self._entries[key] = entry

    def __delitem__(self, key: str) -> None:
        del self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _shared(self, changes: Changes) -> Changes:
        parent = self._parent._data
        return {k: v for k, v in changes.items() if k in self._entries and k in parent}

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        shared = self._shared(changes) if mode.assigning else {}
        if not shared:
            return here(changes)[1]
        self._parent._check_unlocked(shared)
        steps = self._parent._put_rows(self._index, shared, mode)
        steps += here({key: value for key, value in changes.items() if key not in shared})[1]
        return [*steps, partial(self._read_again, list(shared), here)]

    def _read_again(self, keys: list[str], here: Here) -> None:
        """Writing into the old snapshot instead would spoil what autograd has saved of it."""
        op = self._index.rebatch()
        for key in keys:
            source = self._parent._data[key]
            entry = as_leaf(source)._rebatch(op)
            if isinstance(entry, Writable):
                self._entries[key] = source._selected(entry, self._index.over(source._batch))
            else:
                run(here({key: entry})[1])

    def put(self, index: Index, values: Changes, mode: Mode, here: Here) -> list[Step]:
        entries, steps = here(values)
        partly = mode._replace(whole_rows=False)
        return (
            self._parent._put_rows(self._index.then(index), self._shared(entries), partly) + steps
        )


class Fetched(Selection):
    """A copy of rows of a remote record that would otherwise be a view. It acts as one does."""

    note: ClassVar[str] = "fetched rows: in-place methods also write to their store"

    def __init__(self, parent: Any, places: Tensor, entries: dict[str, Entry]) -> None:
        self._parent, self._places, self._entries = parent, places, entries
        self._rebound: set[str] = set()
        """The keys that have been given other entries, which the store has no part in."""
        self._versions = {key: _version(entry) for key, entry in entries.items()}
        """Of the copies, when they last agreed with the store."""

    @classmethod
    def tie_to(cls, rows: R, parent: Any, places: Tensor) -> R:
        """Rows that were just read from these places of a flattened parent."""
        entries = dict(rows._data)
        for key, child in entries.items():
            if isinstance(child, Writable):
                inner = widened(places, child._batch[places.ndim :])
                entries[key] = cls.tie_to(child, parent._data[key], inner)
        return new(type(rows), cls(parent, places, entries), rows._batch, rows._traits)

    def _shared(self, changes: Changes) -> Changes:
        return {k: v for k, v in super()._shared(changes).items() if k not in self._rebound}

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        entries, steps = here(changes)
        # `rows.x += 1` changes the copy, and then binds x to the tensor that it already is.
        same = {k: e for k, e in entries.items() if _is_same_tensor(self._entries.get(k), e)}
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
        unbatched = {k: e for k, e in entries.items() if isinstance(e, UnbatchedLeaf)}
        if unbatched and not index.key:  # a view shares these whole
            steps += parent._put_rows(Index.whole(batch), unbatched, mode)
            entries = {key: entry for key, entry in entries.items() if key not in unbatched}
        return [*steps, *parent._put_rows(rows, entries, mode)]


def _version(entry: Entry) -> int | None:
    """A count of the in-place writes to an entry's tensor."""
    payload = as_leaf(entry)._payload()
    return None if payload is None else version_of(payload)


def _is_same_tensor(old: Entry, entry: Entry) -> bool:
    """Whether two entries hold one tensor, whatever has been wrapped around it."""
    if isinstance(old, Tensor):
        return old is entry
    ours, theirs = as_leaf(old)._payload(), as_leaf(entry)._payload()
    if type(old) is not type(entry) or ours is None or theirs is None:
        return False
    forms = [(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in (ours, theirs)]
    return forms[0] == forms[1] and ours.dtype is theirs.dtype


class _Window(Storage):
    """A storage that holds nothing: its keys and its lock are those of another record."""

    def __init__(self, source: Writable) -> None:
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
    def is_remote(self) -> bool:  # type: ignore[override]
        return self._source._is_remote


class Indexed(_Window):
    """Some rows of a record. Every read and every write goes to that record."""

    note: ClassVar[str] = "live view of some rows of its parent"

    def __init__(self, source: Writable, index: Index) -> None:
        super().__init__(source)
        self._index = index
        self._op = index.rebatch()

    @staticmethod
    def view(record: Any, index: Index) -> Any:
        """`record.at[index]`."""
        traits = record._derived_traits(index.rename)
        return new(record._kin, Indexed(record, index), index.shape, traits)

    def fetch(self, op: Rebatch, keys: Collection[str] | None = None) -> Any:
        own = self._op
        both = Rebatch(lambda t: op.fn(own.fn(t)), lambda n: op.rename(own.rename(n)), op.copies)
        return self._source._storage.fetch(both, keys)

    def __getitem__(self, key: str) -> Entry:
        if self.is_remote and not (key in self and self.is_record(key)):
            return self.fetch(copying(), [key])._data[key]
        entry = self._source._data[key]
        if isinstance(entry, Writable):
            return entry._at(self._index.over(entry._batch))  # type: ignore[attr-defined]
        return as_leaf(entry)._rebatch(self._op)

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        hint = "A key cannot be removed from only some rows"
        if removed := [key for key, value in changes.items() if value is REMOVE]:
            raise ValidationError(
                [Fault((key,), "a value", "its removal", hint) for key in removed]
            )
        return self._source._put_rows(self._index, changes, mode._replace(creating=True))

    def put(self, index: Index, values: Changes, mode: Mode, here: Here) -> list[Step]:
        partly = mode._replace(whole_rows=False)
        return self._source._put_rows(self._index.then(index), values, partly)


class Live(_Window):
    """Another record's entries, checked against a schema on the way out and on the way in."""

    note: ClassVar[str] = "live view of another record"

    def __init__(self, source: Writable, cls: Any) -> None:
        super().__init__(source)
        self._class = cls
        self._schema: Schema = cls._schema
        self._batch = source._batch
        self._seen: dict[str, tuple[Entry, Entry]] = {}

    def fetch(self, op: Rebatch, keys: Collection[str] | None = None) -> Any:
        rows = self._source._storage.fetch(op, keys)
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
        scope = Scope(self._batch, Intake(live=True, scanning=False))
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
        if self.is_remote and index.key:  # check against those rows, and not against them all
            op = index.rebatch()
            rows = self.fetch(Rebatch(op.fn, op.rename, copies=True))
            here = partial(rows._put_here, Index.whole(rows._batch), mode=mode)
        return self._source._put_rows(index, here(values)[0], mode._replace(whole_rows=False))
