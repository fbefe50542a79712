"""Changing a lazy stack's members, and so its batch size, in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from typing_extensions import Self

from ..._base.errors import Fault, ValidationError, mismatch
from ..._leaves import Shape, describe, run
from ..._record import Changes, Record
from .writing import LazyWrites


class LazyGrowth(LazyWrites):
    """Only a stack that no record holds can change, as that one's batch size would not follow."""

    __slots__ = ()

    @property
    def _inner(self) -> Shape:
        """The batch size without the stacked dimension."""
        return self._batch[: self._data.dim] + self._batch[self._data.dim + 1 :]

    def _check_growable(self) -> None:
        self._check_unlocked(["tensordicts"])
        if not self._data.can_grow or any([holder() is not None for holder in self._data.holders]):
            hint = "Make another with lazy_stack([*stack.tensordicts, ...])"
            raise mismatch("a stack that no record holds", "a nested or derived one", hint)

    def _restack(self, members: list[Any]) -> None:
        """Take other members."""
        self._check_growable()
        data = self._data
        if members:
            dim, names = members[0]._dim(data.first_dim, 1), self._names
            if names and (dim, len(members[0]._batch)) != (data.dim, len(self._inner)):
                names = (*[None] * dim, names[data.dim])
            other = Record._classes.lazy._from_members(members, dim, names)
        else:
            other = self._rebuild_around(members)
        if type(other) is not type(self):
            if self._schema is not None:
                raise mismatch(f"members of the class {self._kin.__name__}", "another class")
            self.__class__ = type(other)  # its first members are typed
        other._data.can_grow = True
        self._data, self._batch = other._data, other._batch
        self._change_traits(device=other._device, names=other._names)

    def _add_members(self, index: int, added: list[Any]) -> None:
        """Insert records, which must agree with the members wherever those agree."""
        inner, device = self._inner, self._device
        for member in added:
            if not isinstance(member, Record) or member._holds(self):
                raise mismatch("another record", describe(member))
            if None not in (device, member._device) and member._device != device:
                raise mismatch(f"a record on {device}", f"one on {member._device}")
            sizes = zip(inner, member._batch, strict=False)
            if self._members and any([ours not in (-1, theirs) for ours, theirs in sizes]):
                hint = "To mix batch sizes, use lazy_stack([*stack.tensordicts, ...])"
                raise mismatch(f"batch size {list(inner)}", describe(member), hint)
        self._restack([*self._members[:index], *added, *self._members[index:]])

    def _update_resizing(self, source: Any, changes: Changes) -> Self:
        """A source of another batch size replaces the members. Any other updates each."""
        dim = source._dim(self._data.dim)
        parts = [part._copy() for part in source._unbind_batch(dim)]
        if parts:
            Record._classes.lazy._from_members(parts, dim, None)._update(changes, False, False)
        if source._batch != self._batch:
            if lost := [key for key in self._data if key not in changes]:
                expected = f"new values for batch size {list(source._batch)}"
                raise ValidationError([Fault((key,), expected, "none") for key in lost])
            self._restack(parts)
            return self
        for member in self._members:
            if not member._is_lazy:
                member._check_resizable(member._batch)
        for record in (self._copy(), self):  # a copy first, so that a refusal changes nothing
            record._call_each(lambda m, part: m._update_resizing(part, dict(part._data)), parts)
        return self

    def _take_padded(self, result: Any, counts: Sequence[int]) -> Self:
        """Become the result of `pad` with these counts. The members that are left stay members."""
        self._check_growable()
        start = 2 * self._data.dim
        before = counts[start] if start < len(counts) else 0
        changes_members = any([*counts[:start], *counts[start + 2 :]])
        parts, steps = list(result._unbind_batch(self._data.dim)), []
        for at, member in enumerate(self._members, before):
            if 0 <= at < len(parts):
                if changes_members:
                    steps += member._stage_resizing(parts[at])
                parts[at] = member
        run(steps)
        self._restack(parts)
        return self
