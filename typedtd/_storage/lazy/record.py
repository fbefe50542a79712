"""The lazy stack, and making one."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from typing_extensions import Self

from ..._base.errors import mismatch, plural
from ..._base.keys import Path
from ..._leaves import Entry, Names, Reduction, Shape, describe
from ..._record import Record, new, stack, traits_of
from .storage import Stacked, ragged_stack, stacked_shape
from .writing import LazyWrites


class LazyStack(LazyWrites):
    """Records side by side along a new dimension."""

    __slots__ = ()

    _dense_class: ClassVar[type[Any]]
    """The class of its members, or the plain one if they differ."""

    def _untie(self) -> Self:
        return self._rebuild_around(list(self._members)) if self._data.can_grow else self

    def _shape_at(self, path: Path) -> Shape:
        shapes = [member._shape_at(path) for member in self._members]
        if len(set(map(len, shapes))) > 1:
            return super()._shape_at(path)
        return stacked_shape(shapes, self._data.dim)

    # Users see only the keys that every member has

    def _shared_keys(self) -> list[str]:
        return [key for key in self._data if self._data.is_shared(key)]

    def _has(self, path: Path) -> bool:
        return all([member._has(path) for member in self._members])

    def _list_entries(self, *options: Any, **named: Any) -> dict[Any, Any]:
        shared = {key: self._data[key] for key in self._shared_keys()}
        record = new(self._kin, shared, self._batch, self._traits)
        return record._list_entries(*options, **named)  # type: ignore[no-any-return]

    # The arrangement

    @staticmethod
    def _from_members(members: list[Any], dim: int, names: Names | None) -> Any:
        """A lazy stack. `names` are those of its first dimensions, where the members have none."""
        first = members[0]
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

    @property
    def _kin(self) -> type[Any]:
        return self._dense_class

    def _rebuild_around(self, members: list[Any]) -> Self:
        return self._from_members(members, self._data.dim, self._names)  # type: ignore[no-any-return]

    def _is_arranged_as(self, other: Any) -> bool:
        return isinstance(other._data, Stacked) and self._data.dim == other._data.dim

    def _count(self) -> int:
        return sum([member._count() for member in self._members])

    def _rename(self, names: Sequence[str | None] | None) -> None:
        own, dim = self._name_dims(names), self._data.dim
        for member in self._members:
            member._rename(own[:dim] + own[dim + 1 :])
        self._data.names = self._names

    # Seeing the entries whole

    def _make_dense(self) -> Any:
        return self._densify_deeply(torch.strided)

    def _densify_deeply(self, layout: torch.layout) -> Any:
        members = [member._densify_deeply(layout) for member in self._members]
        if layout is torch.jagged and self._data.dim == 0:
            record = ragged_stack(members, self._batch)
        else:
            record = stack(members, self._data.dim)
        if self._names:
            record._rename(self._names)
        return record

    def _pad_rows(self, fills: Mapping[Any, float], length: int | None) -> tuple[Any, Any]:
        return self._densify_deeply(torch.jagged)._pad_rows(fills, length)  # type: ignore[no-any-return]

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
        locked = bool(self._traits and self._traits.locked)
        return {
            "members": self._members,
            "dim": self._data.dim,
            "names": self._names,
            "locked": locked,
        }

    @classmethod
    def _from_parts(cls, parts: dict[str, Any]) -> Entry:
        record = cls._from_members(parts["members"], parts["dim"], parts["names"])
        if parts["locked"]:
            record._lock()
        return record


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
