"""Dealing what is written to a lazy stack among its members."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._base.errors import ValidationError, gather, mismatch
from ..._base.keys import Patch, Path
from ..._leaves import Index, Leaf, Rebatch, Shape, Step, as_leaf, describe, is_mapping
from ..._leaves.dense import innermost
from ..._leaves.ops import expansion, positions, selection
from ..._record import REMOVE, Changes, Mode, Record, entries_of
from ..._record.applying import Call
from ..._record.pointwise import Function, Options
from ..._schema import UNSET, Scope
from ..._values import same_value
from ..composite import Composite, Uneven, flattened, has_uneven
from .moving import LazyMoves, Places, index_of
from .storage import Apart


class ByMember:
    """A value that has been dealt already. A member whose part is `UNSET` is left as it is."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts


class LazyWrites(LazyMoves):
    """Each member checks and stages its own part, so a write that one refuses reaches none."""

    __slots__ = ()

    # Operands

    def _deal_operand(self, operand: Any) -> Sequence[Any]:
        if isinstance(operand, Record):
            return operand._unbind_batch(self._data.dim)
        if isinstance(operand, Tensor) and operand.ndim:
            return operand.unbind(self._data.dim)
        return [operand] * len(self._members)

    def _deal_mask(self, mask: Tensor) -> Sequence[Tensor]:
        dim, count = self._data.dim, len(self._members)
        if mask.ndim <= dim:
            return [mask] * count
        if mask.shape[dim] not in (1, count):
            raise mismatch(f"a shape that starts with {list(self._batch)}", describe(mask))
        return mask.unbind(dim) * (count // mask.shape[dim])

    def _deal_value(self, value: Any) -> Sequence[Any]:
        """The parts of a value that comes as one for each member; else nothing."""
        dim, count = self._data.dim, len(self._members)
        if isinstance(value, ByMember):
            return value.parts
        if isinstance(value, Apart):
            entries = value.along(dim)
            return entries if len(entries) == count else ()
        if isinstance(value, Tensor) and value.is_nested and -1 in self._batch:
            value = value.unbind()
        parts = _dealt_list(value, dim, count)
        return parts if all([isinstance(innermost(p), (Tensor, Record)) for p in parts]) else ()

    # Bind

    def _deal_changes(self, changes: Changes) -> Sequence[Changes]:
        if changes and not self._members:
            raise mismatch("a member to write to", "an empty lazy stack", "Call append() first")
        changes = self._schema.stored(changes) if self._schema else changes
        columns = gather(changes.items(), self._divide_value, type(self).__name__)
        dealt = [
            {key: parts[at] for key, parts in columns.items() if parts[at] is not UNSET}
            for at in range(len(self._members))
        ]
        self._check_repeats(range(len(dealt)), dealt.__getitem__)
        return dealt

    def _check_repeats(self, places: Sequence[int], part: Callable[[int], Any]) -> None:
        """Refuse to give two values to a record that is a member twice."""
        first: dict[int, int] = {}
        for at in places:
            other = first.setdefault(id(self._members[at]), at)
            if other != at and not same_value(_contents(part(other)), _contents(part(at))):
                expected = f"one value for members {other} and {at}, which are one record"
                raise mismatch(expected, "two", "Stack a clone() of it for each")

    def _combine_in_place(
        self, fn: Function, operands: Sequence[Any], options: Options, mode: Mode
    ) -> list[Step]:
        self._check_repeats(range(len(self._members)), partial(self._parts_of, operands))
        return super()._combine_in_place(fn, operands, options, mode)

    def _apply_in_place(self, call: Call, others: Sequence[Any], path: Path) -> list[Step]:
        self._check_repeats(range(len(self._members)), partial(self._parts_of, others))
        return super()._apply_in_place(call, others, path)

    def _parts_of(self, operands: Sequence[Any], at: int) -> list[Any]:
        op = selection(self._data.dim, at)
        aligned = [self._align_operand(other) for other in operands]
        return [_taken(other, op, at) if getattr(other, "ndim", 0) else other for other in aligned]

    def _divide_value(self, key: str, value: Any) -> Sequence[Any]:
        """Each member's part of a key's new value."""
        schema, batch, count = self._schema, self._batch, len(self._members)
        field = schema.fields.get(key) if schema else None
        if value is REMOVE or (field and field.is_unset_by(value)):
            return [value] * count
        if isinstance(value, Patch):
            child = self._data.get(key)
            dealer = child if isinstance(child, Composite) else self._copy(plain=True)
            return [Patch(part) for part in dealer._deal_changes(value)]
        is_shared_list = field and not field.spec.is_batched and isinstance(value, (list, tuple))
        if not is_shared_list and (parts := self._deal_value(value)):
            return parts
        if isinstance(value, Record) and value._batch[: len(batch)] == batch:
            return self._deal_operand(value)
        if schema and field:
            entry = schema.take(key, value, Scope(batch))
        else:
            try:
                entry = self._infer(value, batch)
            except ValidationError:  # lists of numbers may have another length in each member
                if parts := _dealt_list(value, self._data.dim, count):
                    return parts
                raise
        return [_taken(entry, selection(self._data.dim, at), at) for at in range(count)]

    def _make_patches(self, changes: Changes, typed_too: bool) -> Changes:
        """Where only some members have a nested record, or get one, each merges for itself."""
        merged = super()._make_patches(changes, typed_too)
        for name, value in merged.items():
            key = self._key(name)
            if not isinstance(value, (Mapping, Record, Apart)) or isinstance(value, Patch):
                continue
            if any([key in member._data and member._is_record(key) for member in self._members]):
                given = Patch(entries_of(value)) if is_mapping(value) else value
                pairs = zip(self._members, self._divide_value(key, given), strict=True)
                merged[name] = ByMember(
                    [m._make_patches({key: v}, typed_too)[key] for m, v in pairs]
                )
        return merged

    def _merged_into(self, record: Any) -> Any:
        """An ordinary record's update by this stack, as a stack; None if it can stay as it is."""
        dim = self._data.dim
        is_plain = record._schema is None and type(record._data) is dict and not record._locked
        lead = self._batch[: dim + 1]
        if not (is_plain and record._batch[: dim + 1] == lead and has_uneven(self)):
            return None
        parts = list(record._copy()._unbind_batch(dim))
        stack = Record._classes.lazy._from_members(parts, dim, record._names)
        return stack._update(dict(self._data), False, True)

    # Put

    def _put_rows(self, index: Index, rows: Any, mode: Mode) -> list[Step]:
        """Each member that is addressed gets one write, of all of its rows."""
        is_distinct = -1 in self._batch and len(set(map(id, self._members))) == len(self._members)
        if is_distinct and (view := self._pick_ragged(index.rebatch(), False)) is not None:
            return view._put_rows(Index.whole(view._batch), rows, mode)  # type: ignore[no-any-return]
        grid = self._grid
        self._check_addressable(index.rebatch())
        places = grid.locate(index.take(grid.numbers()))
        touched = torch.unique(places.member).tolist()
        if not touched:
            return []
        model, batch = self._members[touched[0]], tuple(places.member.shape)
        rows = self._conform_rows(model, rows, batch, whole=not index.key)
        if rows is model and len(touched) == 1 and places.row.equal(positions(grid.inner)):
            return []  # the end of `lazy[0] += 1`
        parts = {at: self._part_for(at, places, rows) for at in touched}
        self._check_repeats(touched, lambda at: parts[at][1])
        return flattened([self._members[at]._put_rows(*parts[at], mode) for at in touched])

    def _part_for(self, at: int, places: Places, rows: Any) -> tuple[Index, Any]:
        """Which rows of a member a write of `rows` to `places` reaches, and with what."""
        member, inner, batch = self._members[at], self._grid.inner, tuple(places.member.shape)
        count, is_own = math.prod(inner), places.member == at
        sources, targets = is_own.nonzero(), places.row[is_own]
        if not inner or targets.equal(positions((count,))):
            index = Index.whole(member._batch)
            sources = sources[-count:].view(*inner, len(batch))  # of repeats, the last wins
        else:
            index = index_of(targets, inner, member._batch)
        if batch:
            op = Index(sources.unbind(-1), batch).rebatch()
        else:
            op = expansion((), tuple(sources.shape[:-1]))
        return index, _taken(rows, op, at)

    def _conform_rows(self, model: Any, rows: Any, batch: Shape, *, whole: bool) -> Any:
        """What is written, broadcast to `batch` in whatever has rows, so that it can be indexed.

        `model` is a member, or a record in one. `whole` says that every row is written.
        """
        rank = len(self._grid.inner)
        if isinstance(rows, Record):
            rest = rows._batch[len(batch) :] if -1 in self._batch else model._batch[rank:]
            fits = rows._batch == batch + rest
            return rows if fits else rows._rebatch(expansion(rows._batch, batch + rest))
        if not is_mapping(rows):
            return rows
        fields = model._schema.fields if model._schema else {}

        def conformed(name: str, value: Any) -> Any:
            entry = model._data.get(key := model._key(name))
            if whole and (parts := self._deal_value(value)):
                return ByMember(parts)
            if isinstance(entry, Record):
                return self._conform_rows(entry, value, batch, whole=whole)
            if value is None or isinstance(value, (int, float, complex)):
                return value
            if entry is None or isinstance(value, Uneven):
                return self._infer(value, batch)
            if type(value) is type(entry) is Tensor and _has_rows(value, batch, entry.ndim - rank):
                return value
            leaf = as_leaf(as_leaf(entry)._make_blank(batch, rank))
            return leaf._take_incoming(
                Index.whole(batch + model._batch[rank:]), value, key in fields
            )

        return gather(entries_of(rows).items(), conformed, type(self).__name__)


def _dealt_list(value: Any, dim: int, count: int) -> Sequence[Any]:
    """Nested lists, taken apart at depth `dim`; nothing unless they have `count` items there."""
    if not isinstance(value, (list, tuple)):
        return ()
    if dim == 0:
        return value if len(value) == count else ()
    rows = [_dealt_list(item, dim - 1, count) for item in value]
    return list(map(list, zip(*rows, strict=True))) if all(map(len, rows)) else ()


def _contents(value: Any) -> Any:
    """A member's part of a write, in a form that `same_value` compares."""
    if isinstance(value, (Record, Mapping)):
        return {key: _contents(item) for key, item in entries_of(value).items()}
    if isinstance(value, list):
        return [_contents(item) for item in value]
    return value._parts() if isinstance(value, Leaf) else value


def _has_rows(tensor: Tensor, batch: Shape, row_rank: int) -> bool:
    return tensor.ndim == len(batch) + row_rank and tensor.shape[: len(batch)] == batch


def _taken(value: Any, op: Rebatch, member: int) -> Any:
    """A member's rows of an entry, or of each in a dict. Anything else is every row's."""
    if isinstance(value, ByMember):
        return value.parts[member]
    if isinstance(value, dict):
        parts = {key: _taken(item, op, member) for key, item in value.items()}
        return {key: part for key, part in parts.items() if part is not UNSET}
    if isinstance(value, Leaf) and not value._has_rows:  # each member has it whole
        return value._map(lambda tensor: tensor)
    return as_leaf(value)._rebatch(op) if isinstance(value, (Tensor, Leaf)) else value
