"""Storages whose entries are elsewhere. They answer the whole-record hooks by fetching rows."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from .._base.errors import mismatch
from .._base.statements import refuse_lost_write
from .._leaves import Leaf, Rebatch
from .._leaves.ops import Cut, copying
from .._record import Record, Storage, Traits


class Outline(Leaf):
    """Stands for an entry in a repr, or in a list of keys."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def _describe(self) -> str:
        return self._text


class NumericOutline(Outline):
    """The same for one of numbers."""

    __slots__ = ()
    _numeric = _has_rows = True


class Fetching(Storage):
    """A subclass reads in `fetch`, and writes in `bind` and `put`."""

    @property
    def fetches(self) -> bool:
        """False for a view, if what it stands on is at hand."""
        return True

    def fetch(self, op: Rebatch, keys: Collection[str] | None = None) -> Any:
        """A local record of the rows that an operation leaves; given keys, a plain one of those."""
        raise NotImplementedError

    def rebatch(self, record: Any, op: Rebatch) -> Any:
        return self.fetch(op) if self.fetches else None

    def pieces(self, record: Any, cut: Cut) -> Sequence[Any] | None:
        if self.fetches:
            return tuple(map(record._rebatch, cut.ops()))
        return super().pieces(record, cut)

    def materialize(self, record: Any) -> Any:
        if not self.fetches:
            return None
        refuse_lost_write()
        return self.fetch(copying())

    def for_nesting(self, record: Any, parent: Traits | None) -> Any:
        """Refuse a parent for whose device or names the record would have to be copied."""
        if parent is None or not self.fetches:
            return record
        names = parent.names or ()
        if (
            parent.device not in (None, record._device)
            or record._all_names()[: len(names)] != names
        ):
            hint = "Nest its clone(), or give it these first, with device= and rename_()"
            raise mismatch("a store with this record's device and names", "others", hint)
        return record


def is_fetched(record: Record) -> bool:
    """Whether every read of a record fetches a copy."""
    data = record._data
    return type(data) is not dict and isinstance(data, Fetching) and data.fetches
