"""Changes to an open file. If one of those that make up a write fails, all are taken back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeAlias

from ..._leaves.steps import Joint
from .backend import Action, blaming
from .catalog import Group
from .columns import Attribute, Overwrite
from .handle import Handle
from .planning import Item


class Journal:
    """What takes back the changes so far, and what completes them once none can fail."""

    def __init__(self, handle: Handle) -> None:
        self.handle, self.undo = handle, ExitStack()
        self.ends: list[Action] = []
        self.has_restructured = False


Change: TypeAlias = Callable[[Journal], None]


class FileWrite(Joint):
    """All the changes that one staged write makes to a file."""

    def __init__(self, handle: Handle, changes: list[Change]) -> None:
        self.owner = self._handle = handle
        self._changes = changes

    def absorb(self, other: Any) -> None:
        self._changes += other._changes

    def __call__(self) -> None:
        handle, journal, is_done = self._handle, Journal(self._handle), False
        try:
            with journal.undo:
                for change in self._changes:
                    change(journal)
                journal.undo.pop_all()
            for end in journal.ends:
                end()
            is_done = True
        finally:
            if journal.has_restructured:
                handle.note_change(is_known=is_done)
            handle.backend.flush(handle.root, journal.has_restructured)


def overwrite(what: Overwrite, journal: Journal) -> None:
    """Write values in place."""
    array, part, data = what
    with blaming(journal.handle.source, array.item.name):
        old = array.read(part)
    journal.undo.callback(array.write, part, old)
    array.write(part, data)


def replace(group: Group, items: dict[str, Item | None], journal: Journal) -> None:
    """Put new items, or nothing, in the place of some entries."""
    backend = journal.handle.backend
    journal.has_restructured = True
    for key, item in items.items():
        if isinstance(old := group.entries.get(key), Attribute):
            _remove_attribute(group, old, journal)
        member, kept = group.members.get(key), {}
        if member is not None:
            kept = {name: found.item.attrs[name] for name, found in member.attributes.items()}
            restore, discard = backend.set_aside(group.item, member.name)
            journal.undo.callback(restore)
            journal.ends.append(discard)
        if item is None:
            group.members.pop(key, None)
            continue
        name = backend.name_for(key, [m.name for m in group.members.values() if m is not member])
        journal.undo.callback(_remove, group.item, name)
        backend.add(
            group.item, name, item if name == key else item.keyed(key), journal.handle.options
        )
        if kept and not isinstance(item.content, dict):
            group.item[name].attrs.update(kept)
        group.members[key] = journal.handle.scanner().member(group, name)[1]
    group.list_entries()


def restate(group: Group, facts: dict[str, Any], journal: Journal) -> None:
    """Change what the note of a group says. An empty fact is left out."""
    backend = journal.handle.backend
    old = {name: fact for name, fact in group.note.items() if name != "theirs"}
    if not backend.keeps_order and "order" in old:
        facts = facts | {"order": list(group.members)}
    if all([list(old.get(name) or ()) == list(fact or ()) for name, fact in facts.items()]):
        return
    note = {"kind": "record"} | {
        n: fact for n, fact in (old | facts).items() if fact or n == "batch"
    }
    journal.has_restructured = True
    journal.undo.callback(backend.annotate, group.item, {"kind": "record"} | old)
    backend.annotate(group.item, note)
    group.restate(note)


def _remove(group: Any, name: str) -> None:
    with contextlib.suppress(KeyError):
        del group[name]


def _remove_attribute(group: Group, attribute: Attribute, journal: Journal) -> None:
    item, name = attribute.item, attribute.name
    for found in (group.attributes, *[member.attributes for member in group.members.values()]):
        if found.get(name) is attribute:
            journal.undo.callback(item.attrs.__setitem__, name, item.attrs[name])
            del item.attrs[name], found[name]
