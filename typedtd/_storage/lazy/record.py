"""The lazy stack, and making one."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from typing_extensions import Self

from ..._base.errors import mismatch, plural
from ..._base.keys import Path
from ..._leaves import Entry, Names, Reduction, Shape, describe
from ..._leaves.padding import Plan
from ..._record import Record, Traits, new, stack, traits_of
from ..._record.arguments import to_names
from ..composite import has_uneven
from .growing import LazyGrowth
from .storage import Stacked, ragged_stack, stacked_shape


class LazyStack(LazyGrowth):
    """Records side by side along a new dimension."""

    __slots__ = ()

    _dense_class: ClassVar[type[Any]]
    """The class of its members, or the plain one if they differ."""

    def _untie(self) -> Self:
        if not self._data.can_grow:
            return self
        record = self._rebuild_around(list(self._members))
        record._data.can_grow = False
        return record

    def _shape_at(self, path: Path) -> Shape:
        shapes = [member._shape_at(path) for member in self._members]
        if len(set(map(len, shapes))) != 1:
            return super()._shape_at(path)
        return stacked_shape(shapes, self._data.dim)

    # Users see only the keys that every member has

    def _shared_keys(self) -> list[str]:
        return [key for key in self._data if self._data.is_shared(key)]

    def _has(self, path: Path) -> bool:
        return bool(self._members) and all([member._has(path) for member in self._members])

    def _list_entries(self, *options: Any, **named: Any) -> dict[Any, Any]:
        shared = {key: self._data[key] for key in self._shared_keys()}
        record = new(self._kin, shared, self._batch, self._traits)
        return record._list_entries(*options, **named)  # type: ignore[no-any-return]

    # The arrangement

    @staticmethod
    def _from_members(members: list[Any], dim: int, names: Names | None) -> Any:
        """A lazy stack. `names` are those of its first dimensions, where the members have none."""
        first = members[0] if members else None
        if not isinstance(first, Record):
            raise mismatch("a record as member 0", describe(first))
        for at, member in enumerate(members):
            if not isinstance(member, Record) or len(member._batch) != len(first._batch):
                expected = f"a record of {plural(len(first._batch), 'dimension')} as in member 0"
                raise mismatch(expected, f"{describe(member)} in member {at}")
        batch = stacked_shape([member._batch for member in members], dim)
        own = first._all_names()
        own = (*own[:dim], None, *own[dim:])
        if names and len(names) <= len(own):
            own = names + own[len(names) :]
        alike = all([member._kin is first._kin for member in members])
        device = first._device if all([m._device == first._device for m in members]) else None
        traits = traits_of(own, device)
        storage = Stacked(members, dim, traits and traits.names)
        return new(
            _lazy_class(first._kin if alike else Record._classes.plain), storage, batch, traits
        )

    @staticmethod
    def _without_members(inner: Shape, dim: int, traits: Traits | None) -> Any:
        """An empty stack for members of batch size `inner`. The first one may have another."""
        at = min(dim, len(inner)) if dim >= 0 else max(dim + len(inner) + 1, 0)
        storage = Stacked([], at, traits and traits.names)
        storage.first_dim = dim
        return new(Record._classes.lazy, storage, (*inner[:at], 0, *inner[at:]), traits)

    @property
    def _kin(self) -> type[Any]:
        return self._dense_class

    def _rebuild_around(self, members: list[Any]) -> Self:
        data = self._data
        if members:
            record = self._from_members(members, data.dim, self._names)
        else:
            record = self._without_members(self._inner, data.first_dim, self._derived_traits())
        record._data.can_grow = data.can_grow
        return record  # type: ignore[no-any-return]

    def _is_arranged_as(self, other: Any) -> bool:
        return isinstance(other._data, Stacked) and self._data.dim == other._data.dim

    def _count(self) -> int:
        return sum([member._count() for member in self._members])

    def _rename(self, names: Sequence[str | None] | None) -> None:
        dim, checked = self._data.dim, to_names(names, self._batch)
        if (
            checked
            and checked[dim]
            and checked[dim] in _inner_names(self._members, len(self._inner))
        ):
            raise ValueError(f"a nested record has a dimension named {checked[dim]!r} already")
        own = self._name_dims(names)
        for member in self._members:
            member._rename(own[:dim] + own[dim + 1 :])

    # Seeing the entries whole

    def _make_dense(self) -> Any:
        return self._densify_deeply(torch.strided)

    def _densify_deeply(self, layout: torch.layout, nesting: bool = False) -> Any:
        members = [member._densify_deeply(layout, nesting) for member in self._members]
        dim, nests = self._data.dim, nesting or layout is torch.jagged
        if not members:
            return self._stand_in()
        if layout is torch.jagged and dim == 0:
            record = ragged_stack(members, self._batch, layout)
        elif nests and -1 not in self._batch and has_uneven(self):
            record = ragged_stack(members, (len(members), *self._inner), layout)
            record = record._permute_batch([*range(1, dim + 1), 0])
        else:
            record = stack(members, dim)
        if self._names:
            record._rename(self._names)
        return record

    def _pad_rows(self, plan: Plan) -> tuple[Any, Any]:
        return self._densify_deeply(torch.jagged)._pad_rows(plan)  # type: ignore[no-any-return]

    def _flatten_batch(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        if -1 in self._batch[self._dim(start_dim) : self._dim(end_dim) + 1]:
            return self._densify_deeply(torch.jagged)._flatten_batch(start_dim, end_dim)
        return super()._flatten_batch(start_dim, end_dim)

    def _reduce(self, op: Reduction, batch: Shape) -> Any:
        if -1 in self._batch:
            return self._densify_deeply(torch.jagged)._reduce(op, batch)
        return super()._reduce(op, batch)

    # Pickle and pytrees

    def _parts(self) -> dict[str, Any]:
        parts = {
            "members": self._members,
            "dim": self._data.first_dim,
            "names": self._names,
            "locked": bool(self._traits and self._traits.locked),
            "can_grow": self._data.can_grow,
        }
        return parts if self._members else {**parts, "inner": self._inner, "device": self._device}

    @classmethod
    def _from_parts(cls, parts: dict[str, Any]) -> Entry:
        if parts["members"]:
            record = cls._from_members(parts["members"], parts["dim"], parts["names"])
        else:
            traits = traits_of(parts["names"], parts["device"])
            record = cls._without_members(parts["inner"], parts["dim"], traits)
        record._data.can_grow = parts.get("can_grow", False)
        if parts["locked"]:
            record._lock()
        return record


def _inner_names(records: list[Any], rank: int) -> set[str]:
    """The names of the dimensions after the first `rank`, in records at any depth."""
    found = {name for record in records for name in record._all_names()[rank:] if name}
    for record in records:
        found |= _inner_names([record._data[k] for k in record._data if record._is_record(k)], rank)
    return found


_classes = threading.Lock()


def _lazy_class(cls: Any) -> Any:
    """The class of lazy stacks of a record class: for a typed one, a subclass of both."""
    if cls._schema is None:
        return Record._classes.lazy
    with _classes:
        if "_lazy_class" not in vars(cls):
            body = {"__module__": cls.__module__, "__qualname__": f"{cls.__qualname__}[lazy]"}
            bases = (Record._classes.lazy, cls)
            cls._lazy_class = type(cls)(cls.__name__, bases, {**body, "_dense_class": cls})
    return cls._lazy_class


def lazy_where(model: Any, record: Any) -> Any:
    """A new plain record of `model`'s nested keys, with lazy stacks where that one has them."""
    if not model._is_lazy:
        for key, child in model._data.items():
            if isinstance(child, Record) and key in record._data:
                record._data[key] = lazy_where(child, record._data[key])
        return record
    dim = min(model._data.dim, len(record._batch) - 1)
    if dim < 0 or not record._batch[dim]:
        return record
    return LazyStack._from_members(list(record._unbind_batch(dim)), dim, record._names)
