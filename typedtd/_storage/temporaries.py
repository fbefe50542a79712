"""What an index gives to a statement that writes straight to it, as `td[mask].a = x` does.

Any other statement gets the ordinary view or copy. None of these records outlives its statement,
except in compiled code, which cannot tell the two apart.
"""

from __future__ import annotations

from typing import Any, ClassVar, TypeVar

from torch import Tensor

from .._base.errors import Fault, ValidationError, mismatch
from .._base.statements import WriteKind, write_to_index
from .._base.torch import in_compiled_call
from .._leaves import Entry, Index, Step
from .._leaves.base import is_unbatched
from .._record import REMOVE, Changes, Here, Mode, Record, Traits, new
from .._record.writes import is_read_as
from .fetching import is_fetched
from .views import Held, Indexed, is_indirect, live_view

_Views = TypeVar("_Views")

_KEPT = (WriteKind.IN_PLACE_KEPT, WriteKind.PART_IN_PLACE_KEPT)
_ASSIGN_AT = "To write to the record, spell it record.at[index].key = value"
_METHOD_AT = (
    "To write to the record, call it on record.at[mask]; for a copy, on record.masked_select(mask)"
)


def written_to(record: Any, index: Index, write: WriteKind) -> Any:
    """The rows at an index, for a statement that is about to write to them."""
    assigning, is_kept = write is WriteKind.ASSIGNMENT, write in _KEPT
    if assigning and index.is_mask:
        return _Marked.of(record, index)
    # A store's own views write through, and can be kept.
    if is_indirect(record) and not (is_fetched(record) and write is WriteKind.IN_PLACE_KEPT):
        if write is WriteKind.AUGMENTATION or not index.copies:
            return live_view(record, index)
    elif write is WriteKind.AUGMENTATION:  # Python stores them back
        return record._rebatch(index.rebatch(live=True))
    if index.copies and not is_kept:
        raise _lost(_METHOD_AT if index.is_mask else _ASSIGN_AT)
    rows = record._rebatch(index.rebatch())
    if index.is_mask:
        return _Selection.around(rows)
    return _View.around(rows) if assigning or write is WriteKind.REBINDING else rows


def _lost(hint: str) -> ValidationError:
    return mismatch("a write that reaches a record", "one to a copy that has no name", hint)


class _Marked(Indexed):
    """The rows that a mask marks, whose entries are being assigned."""

    @staticmethod
    def of(record: Any, index: Index) -> Any:
        if not record._members:
            return _Marked.view(record, index)
        rows = live_view(record, index)  # of the marked members alone, as the others may differ
        return _Members.view(rows, Index.whole(rows._batch)) if rows._is_lazy else rows

    def _rows_of(self, child: Any, index: Index) -> Any:
        return self.of(child, index)

    def __getitem__(self, key: str) -> Entry:
        entry = super().__getitem__(key)  # so that `+=` does not reach what the other rows share
        return entry._map(Tensor.clone) if is_unbatched(entry) else entry

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        hint = "To give the other rows zeros, spell it record.at[mask][key] = value"
        added = [key for key in changes if key not in self and not self._source._schema]
        if added:
            faults = [Fault((key,), "a key that is there", "a new one", hint) for key in added]
            raise ValidationError(faults)
        return super().bind(changes, mode, here)

    def put(self, index: Index, values: Changes, mode: Mode, here: Here) -> list[Step]:
        if index.key:
            raise _lost("To write to the record, spell it record.at[mask][index] = rows")
        return super().put(index, values, mode, here)


class _Members(Indexed):
    """The marked members of a lazy stack. They can gain a key that the others lack."""

    def _rows_of(self, child: Any, index: Index) -> Any:
        return _Members.view(child, index)

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        source: Any = self._source
        kept = {k: v for k, v in changes.items() if source._has((k,)) and v is not REMOVE}
        others = {key: value for key, value in changes.items() if key not in kept}
        steps = super().bind(kept, mode, here) if kept else []
        return steps + self._source._bind(others, mode)


def guarded(record: Record, views: _Views) -> _Views:
    """A public method's result, which like an index's refuses a rebinding that would be lost."""
    write = write_to_index(3, False)
    if write is None or write not in (WriteKind.ASSIGNMENT, WriteKind.REBINDING) or record._is_lazy:
        return views
    result: Any = (
        tuple(map(_View.around, views)) if isinstance(views, tuple) else _View.around(views)
    )
    return result  # type: ignore[no-any-return]


class _Guard(Held):
    """An index's ordinary result, with a say in the writes to it."""

    is_direct: ClassVar[bool] = True

    @classmethod
    def around(cls, rows: Any) -> Any:
        if rows._members:
            return rows._rebuild_around([cls.around(member) for member in rows._members])
        if is_indirect(rows):  # it came from a store or a view that the record holds
            return live_view(rows, Index.whole(rows._batch))
        entries = {k: cls.around(e) if isinstance(e, Record) else e for k, e in rows._data.items()}
        return new(type(rows), cls(entries), rows._batch, rows._traits)


class _View(_Guard):
    """A view, whose entries can be written in place, but whose keys are its own."""

    note: ClassVar[str] = "view without a name"

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        # `td[1:].x += 1` ends by binding x to the tensor that it already is.
        if lost := [k for k, value in changes.items() if not is_read_as(self.get(k), value)]:
            expected, found = "a write that reaches a record", "one to a view that has no name"
            raise ValidationError([Fault((key,), expected, found, _ASSIGN_AT) for key in lost])
        return []


class _Selection(_Guard):
    """A copy of the rows that a mask marks. Its tensors may be changed, as in torch."""

    note: ClassVar[str] = "mask selection without a name"

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        raise _lost(_METHOD_AT)

    def put(self, index: Index, values: Changes, mode: Mode, here: Here) -> list[Step]:
        raise _lost(_METHOD_AT)


class Traced(_Guard):
    """A mask selection that compiled code has made, which may or may not have a name."""

    note: ClassVar[str] = "mask selection from compiled code"

    def for_nesting(self, record: Any, parent: Traits | None) -> Any:
        """An ordinary copy."""
        return record._copy()

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        """Refuse, in compiled code, what would write to the parent if this had no name."""
        if mode.assigning and in_compiled_call() and any([key in self for key in changes]):
            raise RuntimeError(  # whose text, unlike a fault's, Dynamo shows
                "compiled code cannot tell whether an assignment to record[mask] is meant for the "
                "record. Use record.at[mask] if it is, and record.masked_select(mask) for a copy"
            )
        return here(changes)[1]
