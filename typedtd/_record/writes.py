"""The two ways to change a record: binding entries to keys, and putting values into rows.

Each is staged first. Every check runs, all faults are gathered, and only then do the steps run.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from .._base.errors import (
    Fault,
    LockedError,
    ValidationError,
    brief,
    gather,
    mismatch,
    suggest,
    under,
)
from .._base.keys import Patch, nest, nested_spelling
from .._base.statements import WriteKind, write_to_read
from .._base.torch import is_compiling
from .._leaves import (
    Branch,
    Entry,
    Index,
    Leaf,
    Names,
    Shape,
    Step,
    as_leaf,
    describe,
    expansion,
    run,
)
from .._leaves.base import is_unbatched
from .._schema import Scope
from .._schema.errors import FrozenError
from .._schema.spec import STRICT, screened
from .base import RecordBase
from .state import entries_of, holds_values, new
from .storage import REMOVE, Changes, Contended, Mode

T = TypeVar("T")

BINDING = Mode()
ASSIGNING = Mode(assigning=True)


class _Writing:
    lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # a thread that holds it does not exist in the child
    os.register_at_fork(after_in_child=lambda: setattr(_Writing, "lock", threading.RLock()))


def _is_fixed(record: RecordBase, adding: bool) -> bool:
    """Whether a write goes only into dense tensors that are there. `adding`: it may add keys."""
    data = record._data
    if (adding and record._schema is None) or not (type(data) is dict or record._storage.is_direct):
        return False
    others = [entry for entry in list(data.values()) if not isinstance(entry, Tensor)]
    return all([isinstance(entry, RecordBase) and _is_fixed(entry, adding) for entry in others])


def is_read_as(entry: Entry, value: Any) -> bool:
    """Whether a value is what an entry, if there is one, reads as."""
    return entry is not None and (entry is value or as_leaf(entry)._is_read_as(value))


def _is_filled(entry: Entry, index: Index) -> bool:
    """Whether a number for every tensor of some rows reaches an entry."""
    return not (index.key or entry._is_shared) if is_unbatched(entry) else holds_values(entry)


def contended_in(record: RecordBase) -> list[Contended]:
    """The storages, at any depth, through which a record's values come from what others change."""
    if type(record._data) is not dict and (own := record._storage.contended()):
        return own
    return [storage for child in record._children() for storage in contended_in(child)]


class WritePrimitives(RecordBase):
    """The write primitives."""

    __slots__ = ()

    def _key(self, name: str) -> str:
        return name if self._schema is None else self._schema.aliases.get(name, name)

    def _check_unlocked(self, keys: Iterable[str]) -> None:
        if self._locked:
            start = f"cannot change {', '.join(map(repr, keys))}: this {type(self).__name__} is"
            if self._schema is not None and self._schema.frozen:
                raise FrozenError(f"{start} frozen. Use replace() for a changed copy")
            raise LockedError(
                f"{start} locked. Call unlock_(), or write in place with set_() or update_()"
            )

    def _missing(self, key: str) -> KeyError:
        """The error for a key that is not there."""
        name = type(self).__name__
        if self._schema is None:
            hint = nested_spelling(key, self._data) or suggest(key, self._data)
            hint = hint or f"It has {brief(list(self._data))}"
        else:
            hint = self._schema.suggest(key)
        return KeyError(f"{name} has no key {key!r}. {hint}")

    @property
    def _scans(self) -> bool:
        return self._schema is not None and self._schema.check_values

    def _stage_screened(self, stage: Callable[[Mode], T], mode: Mode) -> T:
        """Stage a write, with the scan of its values if this record is the first to ask for one."""
        if mode.scanning or not self._scans:
            return stage(mode)
        return screened(lambda verdicts: stage(mode._replace(scanning=True, verdicts=verdicts)))

    def _stage_both(
        self,
        own: Callable[[], list[Step]],
        nested: Changes,
        stage: Callable[[str, Any], list[Step]],
        faults: Iterable[Fault] = (),
    ) -> list[Step]:
        """Stage this record's part of a write and its nested records' parts."""
        steps, found = [], list(faults)
        try:
            steps = own()
        except ValidationError as error:
            found = error.errors + found
        for more in gather(nested.items(), stage, type(self).__name__, found).values():
            steps += more
        return steps

    # Bind

    def _assign(self, key: str, value: Any) -> None:
        """`record[key] = value` and `record.field = value`."""
        if self._is_scanned(key, value) and write_to_read() is WriteKind.AUGMENTATION:
            # `record.x += 1` has been done to a copy, so that it can be scanned before it lands.
            self._write_rows(Index.whole(self._batch), {key: value}, BINDING)
        elif type(self._data) is dict:
            run(self._bind({key: value}, ASSIGNING))
        else:  # a view writes to rows
            self._run_exclusively(partial(self._bind, {key: value}, ASSIGNING))

    def _is_scanned(self, key: str, value: Any, above: bool = False) -> bool:
        """Whether a value, or the one at the end of a nested key, is scanned for its numbers."""
        if not isinstance(value, Patch) or len(value) != 1:
            return (above or self._scans) and isinstance(value, (Tensor, RecordBase))
        child, [inner] = self._data.get(self._key(key)), value.items()
        return isinstance(child, WritePrimitives) and child._is_scanned(
            *inner, above or self._scans
        )

    def _bind(self, changes: Changes, mode: Mode = BINDING) -> list[Step]:
        """Stage giving keys new values. `REMOVE` deletes, and a `Patch` reaches a nested record."""
        if not changes:
            return []
        if self._scans and not mode.scanning:
            return self._stage_screened(partial(self._bind, changes), mode)
        if self._schema is not None:
            changes = self._schema.stored(changes)
        data = self._data
        if self._locked and not self._has_already(changes):
            self._check_unlocked(changes)
        patches = {k: v for k, v in changes.items() if isinstance(v, Patch) and k in data}
        own = {key: value for key, value in changes.items() if key not in patches}

        def bind_own() -> list[Step]:
            if type(data) is dict or not own:
                return self._bind_here(own, mode)[1]
            return self._storage.bind(own, mode, partial(self._bind_here, mode=mode))

        def patch(key: str, inner: Patch) -> list[Step]:
            child = data[key]
            if not isinstance(child, WritePrimitives):
                raise mismatch(f"a nested record to hold {brief(list(inner))}", describe(child))
            return child._bind(nest(inner.items()), mode)

        return self._stage_both(bind_own, patches, patch)

    def _has_already(self, changes: Changes) -> bool:
        """`record.x += 1` ends by binding x to the tensor that it already is."""
        data = self._data
        is_at_hand = type(data) is dict or self._storage.is_direct
        if not is_at_hand and write_to_read() is not WriteKind.AUGMENTATION:
            return False
        entry_at: Any = data.get if is_at_hand else self._storage.outline
        return all([key in data and is_read_as(entry_at(key), v) for key, v in changes.items()])

    def _bind_here(self, changes: Changes, mode: Mode) -> tuple[Changes, list[Step]]:
        schema, data = self._schema, self._data
        validation = STRICT if schema is None else schema.validation
        if mode.scanning:
            validation = validation._replace(scanning=True, verdicts=mode.verdicts)
        scope = Scope(self._batch, validation)
        if schema is not None and any([key in changes for key in schema.linked]):
            schema.bind_dimensions(
                data, [key for key in schema.linked if key not in changes], scope
            )

        def take(key: str, value: Any) -> Entry:
            field = None if schema is None else schema.fields.get(key)
            if schema is not None and field is None and key not in data:
                raise schema.unknown(key)
            if value is REMOVE or (field is not None and field.is_unset_by(value)):
                if field is not None and not field.optional:
                    hint = "It is not optional, as it is not declared `| None`"
                    raise mismatch(field.spec.describe(), "its removal", hint)
                return REMOVE
            if schema is None or field is None:
                entry = self._infer(value, self._batch)
            else:
                entry = schema.take(key, value, scope)
            if isinstance(entry, RecordBase) and entry._holds(self):
                raise mismatch("another record", "the one that would hold it", "Nest a copy()")
            return entry if self._traits is None else self._place_entry(entry)

        entries = gather(changes.items(), take, type(self).__name__)
        return entries, [partial(self._store, entries)]

    def _store(self, entries: Changes) -> None:
        for key, entry in entries.items():
            if entry is not REMOVE:
                self._data[key] = entry
            elif key in self._data:
                del self._data[key]
        for entry in entries.values():
            if isinstance(entry, RecordBase) and entry._names is not None:
                self._take_names(entry._names[: len(self._batch)])

    def _take_names(self, names: Names) -> None:
        """An unnamed plain record takes a nested record's names, unless another has others."""
        if self._names is None and self._schema is None and type(self._data) is dict and any(names):
            theirs = [child._all_names()[: len(names)] for child in self._children()]
            if all([own == names or not any(own) for own in theirs]):
                self._rename(names)

    # Put

    def _write_rows(self, index: Index, rows: Any, mode: Mode) -> None:
        """Stage and run a write to rows."""
        self._run_exclusively(partial(self._put_rows, index, rows, mode), mode.creating)

    def _run_exclusively(self, stage: Callable[[], list[Step]], adding: bool = False) -> None:
        """Stage and run a write that could lose another thread's, by making a field anew."""
        is_atomic = type(self._data) is not dict and self._storage.is_atomic
        if is_compiling() or is_atomic or _is_fixed(self, adding):
            run(stage())
        else:
            with _Writing.lock:
                run(stage())

    def _put_rows(self, index: Index, rows: Any, mode: Mode) -> list[Step]:
        """Stage writing in place a record, a mapping, or one value for every tensor."""
        if self._scans and not mode.scanning:
            return self._stage_screened(partial(self._put_rows, index, rows), mode)
        schema, data = self._schema, self._data
        if isinstance(rows, RecordBase):
            behind = () if type(rows._data) is dict else rows._storage.contended()
            if behind and behind[0].has_written(rows, self, index):
                return []
            if rows._batch != index.shape:
                if not mode.stretching:
                    raise mismatch(f"batch size {list(index.shape)}", str(list(rows._batch)))
                rows = rows._rebatch(expansion(rows._batch, index.shape))
        elif not isinstance(rows, Mapping):
            rows = {key: rows for key, entry in data.items() if _is_filled(entry, index)}
            mode = mode._replace(whole_rows=False, assigning=False)
        values = entries_of(rows)
        faults: list[Fault] = []
        if schema is not None:
            values = schema.stored(values)
            faults = self._drop_unwritable(values, mode)
        elif not mode.creating:
            for key in values:
                if key not in data:
                    raise self._missing(key)
        children = {key: data[key] for key in values if key in data and self._is_record(key)}
        own = {key: value for key, value in values.items() if key not in children}
        inner = mode._replace(whole_rows=True) if mode.assigning else mode

        def put_own() -> list[Step]:
            here = partial(self._put_here, index, mode=mode)
            return here(own)[1] if type(data) is dict else self._storage.put(index, own, mode, here)

        def put_nested(key: str, child: WritePrimitives) -> list[Step]:
            return child._put_rows(index.over(child._batch), values[key], inner)

        return self._stage_both(put_own, children, put_nested, faults)

    def _is_record(self, key: str) -> bool:
        data = self._data
        return isinstance(data[key], Branch) if type(data) is dict else self._storage.is_record(key)

    def _drop_unwritable(self, values: Changes, mode: Mode) -> list[Fault]:
        """Compare the keys of rows with a typed record's, and keep those that can be written."""
        schema, data = self._schema, self._data
        assert schema is not None
        faults = []
        for key in list(values):
            field = schema.fields.get(key)
            if key not in data:
                value = values.pop(key)
                if field is None:
                    faults += under(key, schema.unknown(key).errors)
                elif not field.is_unset_by(value):
                    hint = "It is unset in this batch, and cannot be set for only some rows"
                    faults.append(Fault((key,), "nothing", describe(value), hint))
        for key, field in schema.fields.items():
            if mode.whole_rows and field.spec.is_batched and key in data and key not in values:
                hint = (
                    "The old value would stay; to write some fields use record.at[index].update_()"
                )
                faults.append(Fault((key,), field.spec.describe(), "nothing", hint))
        return faults

    def _put_here(self, index: Index, values: Changes, mode: Mode) -> tuple[Changes, list[Step]]:
        fields = {} if self._schema is None else self._schema.fields
        steps: list[Step] = []
        replaced: Changes = {}

        def stage(key: str, value: Any) -> Entry:
            if key not in self._data:
                value = self._infer(value, index.shape)
                replaced[key] = as_leaf(value)._make_blank(self._batch, len(index.shape))
            leaf = as_leaf(replaced[key] if key in replaced else self._data[key])
            incoming = leaf._take_incoming(index, value, key in fields)
            if not mode.stretching and type(incoming) is Tensor and value.shape != incoming.shape:
                ours, theirs = [list(each.shape[len(index.shape) :]) for each in (incoming, value)]
                raise mismatch(f"shape {ours} in each row", f"shape {theirs}")
            if mode.scanning and key in fields:
                fields[key].spec.scan(incoming, len(index.shape), mode.verdicts)
            outcome = leaf._put(index, incoming)
            if isinstance(outcome, Leaf):
                is_held = type(self._data) is dict and key not in replaced
                if is_held and self._locked and leaf._is_replaced_in_place():
                    steps.append(partial(self._data.__setitem__, key, outcome))
                else:
                    replaced[key] = outcome
                steps.append(partial(leaf._supersede, outcome))
            elif key in replaced:
                run(outcome)  # nobody else has the new leaf yet
            else:
                steps.extend(outcome)
            return incoming

        entries = gather(values.items(), stage)
        return entries, steps + self._bind(replaced)

    # Writes that are computed from what the record holds, which others may change meanwhile

    def _stage_revisable(self, stage: Callable[[], list[Step]]) -> list[Step]:
        """Stage a write that reads this record. A local one leaves that to its nested records."""
        if type(self._data) is dict or not (storages := self._storage.contended()):
            return stage()
        return storages[0].revise(self, storages, stage)

    def _run_undisturbed(self, write: Callable[[], T]) -> T:
        """Carry out a write that reads this record, and any store that is nested in it."""
        storages = contended_in(self)
        return storages[0].undisturbed(storages, write) if storages else write()

    # The leaf protocol, for a nested record that a row write adds

    def _make_blank(self, batch: Shape, rank: int) -> Entry:
        data = {key: as_leaf(entry)._make_blank(batch, rank) for key, entry in self._data.items()}
        return new(RecordBase._classes.plain, data, (*batch, *self._batch[rank:]))

    def _take_incoming(self, index: Index, value: Any, strict: bool) -> Entry:
        return value

    def _put(self, index: Index, incoming: Entry) -> list[Step]:
        return self._put_rows(index.over(self._batch), incoming, BINDING)
