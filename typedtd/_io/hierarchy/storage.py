"""The storage whose entries stay in a file: staging the writes to it."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._base.errors import ValidationError, gather, mismatch
from ..._base.keys import Path
from ..._leaves import Entry, Index, Step, as_leaf, describe, run
from ..._leaves.base import is_unbatched
from ..._leaves.ops import copying, selection
from ..._record import REMOVE, Changes, Here, Mode, Record, Traits, new
from ..._schema import spec_of
from ..._values import same_value
from ..doubts import check_trusted
from ..tree import RecordNode, to_node
from .arrays import Part
from .backend import Backend
from .catalog import Group
from .changes import Change, FileWrite, Journal, overwrite, replace, restate
from .handle import Handle
from .planning import Item, plan_entry
from .reading import FileReader


class InFile(FileReader):
    """Values are written in place where they fit. Otherwise their entry is made anew."""

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        self.handle.check_writable()
        # `record.inner += 1` ends by binding inner to the record that it already is.
        entries = {k: e for k, e in here(changes)[0].items() if self._nested.get(k) is not e}
        return [FileWrite(self.handle, self._binding(entries))]

    def put(self, index: Index, values: Changes, mode: Mode, here: Here) -> list[Step]:
        self.handle.check_writable()
        changes, rest = self._putting(index, values, mode)
        if rest:
            changes += self._binding(self._whole_entries(index, rest, mode))
        return [FileWrite(self.handle, changes)]

    def relabelled(self, traits: Traits | None) -> None:
        names, device = (traits.names, traits.device) if traits else (None, None)
        handle, before = self.handle, self.frame.names
        self.frame = self.frame._replace(names=names, device=device)
        is_stated = self._stated == self.frame.batch
        if names != before and is_stated and handle.writable and handle.is_open:
            handle.check_writable()
            FileWrite(handle, [partial(restate, self.group, {"names": names})])()

    def reference(self) -> dict[str, Any] | None:
        handle = self.handle
        handle.check_readable()
        if not handle.backend.is_shared(handle.location):
            return None
        return {
            "file": (handle.backend, handle.location, handle.identity),
            "scan": (f"{handle.start}/{handle.path}", handle.as_stack),
            "classes": handle.classes,
            "record": (self.place, self.frame),
        }

    # Rows

    def _stand_in(self, places: Tensor | None, keys: list[str]) -> Any:
        """A local record of some entries, and of those whose lengths they may have to share."""
        schema = self.cls._schema
        if schema is not None and any([key in schema.linked for key in keys]):
            linked = [key for key in schema.linked if key in self and not self.is_record(key)]
            keys = list(dict.fromkeys([*keys, *linked]))
        rows = self.read(places, keys, copying())
        return new(self.cls, rows._data, rows._batch)

    def _putting(self, index: Index, values: Changes, mode: Mode) -> tuple[list[Change], Changes]:
        """The writes in place, and the values for which there are none."""
        keys = [key for key in values if key in self and self.column(key).has_rows]
        if not keys:
            return [], values
        batch = self.frame.batch
        part = Part(batch, index.take(self.handle.positions(batch)).cpu())
        local = self._stand_in(part.places[None], keys)  # to it too, they are only some rows
        with torch.no_grad():
            run(local._put_here(Index((0,), local._batch), {k: values[k] for k in keys}, mode)[1])

        def plan(key: str, entry: Entry) -> Any:
            node = to_node(as_leaf(entry)._rebatch(selection(0, 0)))
            return self.column(key).overwrite(part, node)

        planned = gather([(key, local._data[key]) for key in keys], plan)
        rest = {key: value for key, value in values.items() if planned.get(key) is None}
        return [partial(overwrite, what) for what in planned.values() if what is not None], rest

    def _whole_entries(self, index: Index, values: Changes, mode: Mode) -> Changes:
        """The entries that a write to rows changes, with all their rows."""
        local = self._stand_in(None, [key for key in values if key in self])
        before = dict(local._data)
        unbatched = {k: e._payload().clone() for k, e in before.items() if is_unbatched(e)}
        with torch.no_grad():
            run(local._put_here(index, values, mode)[1])
        changed, bound = {}, []
        for key in values:
            entry = local._data[key]
            if key in unbatched:
                if not same_value(entry._payload(), unbatched[key]):
                    changed[key] = entry
            elif entry is not before.get(key) or as_leaf(entry)._has_rows:
                changed[key] = entry
                bound += [key] * (key not in self or not self.column(key).has_rows)
        if bound and (owner := self.owner()) is not None:
            owner._check_unlocked(bound)
        return changed

    # Entries

    def _binding(self, entries: Changes) -> list[Change]:
        changes: list[Change] = []
        items: dict[str, Item | None] = {}

        def plan(key: str, entry: Entry) -> None:
            if entry is REMOVE:
                items.update({key: None} if key in self else {})
                return
            self._check_entry(key, entry)
            if isinstance(entry, Record):
                spec = spec_of(self.cls._schema, key)
                items[key] = plan_entry(key, RecordNode(entry, (*self.place, key), spec))
                return
            node, is_there = to_node(entry), key in self and not self.is_record(key)
            if is_there and (what := self.column(key).overwrite(None, node)):
                changes.append(partial(overwrite, what))
            else:
                items[key] = plan_entry(key, node)

        gather(entries.items(), plan)
        if items and self.group.item is None:
            raise mismatch(
                "values that fit the fields of a compound type", f"others for {list(items)}"
            )
        classes = {
            place: cls
            for key in items
            for place, cls in classes_in(entries[key], (*self.place, key)).items()
        }
        return [*changes, *[partial(self._restructure, items, classes)] * bool(items)]

    def _check_entry(self, key: str, entry: Entry) -> None:
        """Refuse what the file would lose, or could not be opened with."""
        check_trusted(holder := new(Record._classes.plain, {key: entry}, self.frame.batch))
        if has_ragged_batch(entry):
            raise ragged_batch_error()
        local = holder if not isinstance(entry, Record) or type(entry._data) is dict else None
        if local is not None and any([tensor.requires_grad for tensor in local._tensors()]):
            raise mismatch("values without a graph", "a tensor that requires grad", "Call detach()")
        stated, extent = self._stated or (), as_leaf(entry)._extent()
        if extent is not None and extent[: len(stated)] != stated:
            expected = f"a shape that starts with {list(stated)}, the file's batch size"
            raise mismatch(expected, describe(entry))

    def _restructure(
        self, items: dict[str, Item | None], classes: dict[Path, Any], journal: Journal
    ) -> None:
        group, handle, schema = self.group, self.handle, self.cls._schema
        journal.ends += self._release(list(items))
        replace(group, items, journal)
        facts = {}
        if schema is not None:
            facts["unset"] = [key for key in schema.fields if key not in group.entries]
            facts["riders"] = [key for key in group.members if key not in schema.fields]
        if group.batch is not None:
            restate(group, facts, journal)
        rank = len(self.place)
        kept = {
            place: cls
            for place, cls in handle.classes.items()
            if not (len(place) > rank and place[:rank] == self.place and place[rank] in items)
        }
        journal.ends.append(partial(setattr, handle, "classes", kept | classes))

    def _release(self, keys: list[str]) -> list[Any]:
        """A nested record that is leaving the file keeps its values, if anybody still holds it."""
        ends = []
        for key in keys:
            if key in self._nested:
                storage, held = self._nested[key]._data, weakref.ref(self._nested.pop(key))
                ends += storage._release(list(storage._nested))
                copy = None if held() is None else storage.fetch(copying())
                storage._nested.clear()
                ends.append(partial(storage._retire, held(), copy))
        return ends

    def _retire(self, record: Any, copy: Any) -> None:
        self._is_retired = True
        if record is not None:
            object.__setattr__(record, "__class__", type(copy))
            object.__setattr__(record, "_data", copy._data)


def attach_again(reference: dict[str, Any], device: torch.device | None) -> Any:
    """The inverse of `InFile.reference`."""
    backend: Backend
    backend, location, identity = reference["file"]
    is_lazy = isinstance(location, str) and not backend.is_directory
    root = location if is_lazy else backend.open(location, writable=False)
    path, as_stack = reference["scan"]
    handle = Handle(backend, root, path, as_stack, {}, is_ours=True)
    if handle.identity != identity:
        raise OSError(f"{handle.source} has been replaced since it was opened")
    handle.is_guest, handle.writable, handle.classes = True, False, reference["classes"]
    return InFile.open(handle, *reference["record"])


def classes_in(entry: Any, place: Path = ()) -> dict[Path, Any]:
    """The typed classes of an entry and of those in it."""
    if not isinstance(entry, Record):
        return {}
    if entry._members:
        return classes_in(entry._members[0], place)
    found = {place: entry._kin} if entry._schema else {}
    for key in entry._data:
        if entry._is_record(key):
            found |= classes_in(entry._data[key], (*place, key))
    return found


def has_ragged_batch(entry: Any) -> bool:
    """Whether an entry or a group is, or holds, a record with a ragged batch dimension."""
    if isinstance(entry, Group):
        return entry.ragged is not None or any(map(has_ragged_batch, entry.entries.values()))
    return isinstance(entry, Record) and (
        -1 in entry._batch or any(map(has_ragged_batch, entry._children()))
    )


def ragged_batch_error() -> ValidationError:
    """Why such a record cannot stay in a file."""
    hint = "Such a record is written and read whole, with to_h5() and from_h5()"
    return mismatch("a batch size without a ragged dimension", "one with -1", hint)
