"""Lazy stacks: records that stay apart, and may differ in their shapes and keys."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, KeysView, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from .._compat import shares_memory
from .._errors import Fault, ValidationError, gather, mismatch, plural
from .._keys import NestedKey, Patch, to_path
from .._leaves import (
    Entry,
    Index,
    Join,
    Leaf,
    Names,
    Ragged,
    Rebatch,
    Shape,
    Step,
    as_leaf,
    describe,
)
from .._leaves.ops import Cut, expansion, positions, selection
from .._leaves.partition import Partition
from .._schema import UNSET, Scope
from .._storage import REMOVE, Changes, Mode
from .collection import TensorCollection, TensorDict
from .composite import Composite, Parts, Uneven, flattened
from .core import Core, entries_of, new, traits_of
from .joins import cat, join_column, lazy_stack, stack
from .views import Indexed

_APART = "Index a member, or use get(key, as_list=True) or densify(layout=torch.jagged)"


class Stacked(Parts):
    """Each entry is the stack of the members', made anew whenever it is read."""

    note: ClassVar[str] = "lazy stack"

    def __init__(self, members: list[Any], dim: int, names: Names | None) -> None:
        super().__init__(members)
        self.dim, self.names = dim, names
        self._op = Join(dim, stacking=True)  # kept, so that ragged fields share their offsets

    def keys(self) -> KeysView[str]:
        """The keys that every member has. Iteration gives all, so that no operation loses one."""
        return {key: None for key in self if all([key in m._data for m in self.members])}.keys()

    def __getitem__(self, key: str) -> Entry:
        members = self.members
        present = [key in member._data for member in members]
        if not any(present):
            raise KeyError(key)
        if not all(present):
            fault = Fault((), "a value in every member", f"none in member {present.index(False)}")
            return Uneven(key, f"in {sum(present)} of {plural(len(members), 'member')}", [fault])
        column = [member._data[key] for member in members]
        try:
            if all([isinstance(entry, Core) for entry in column]):
                return stacked(column, self.dim, self.names)
            if len(self._op.memo) > len(members[0]._data):
                self._op.memo.clear()
            batches = [member._batch for member in members]
            return join_column(members[0]._schema, key, column, self._op, batches)
        except ValidationError as error:
            faults = [Fault(f.path, f.expected, f.found, _APART) for f in error.errors]
            return Uneven(key, f"{describe(column[0])} in member 0, and not in all", faults)


class LazyStackedTensorDict(Composite):
    """Records side by side along a new dimension, without a copy. `lazy_stack` makes one too.

    A write reaches the members. Reading a key stacks their values anew, so changing that tensor
    does not. Where their batch sizes differ, this one's has -1.
    """

    __slots__ = ()
    _kind = "lazy"

    _data: Stacked
    _dense_class: ClassVar[type[Any]] = TensorDict

    def __new__(
        cls, *tensordicts: TensorCollection, stack_dim: int = 0, stack_dim_name: str | None = None
    ) -> Self:
        """Stack records lazily."""
        return lazy_stack(tensordicts, stack_dim, stack_dim_name=stack_dim_name)  # type: ignore[return-value]

    def __init__(
        self, *tensordicts: TensorCollection, stack_dim: int = 0, stack_dim_name: str | None = None
    ) -> None:
        pass

    @property
    def tensordicts(self) -> list[Any]:
        """The members, in a new list."""
        return list(self._members)

    @property
    def stack_dim(self) -> int:
        """The dimension along which the members lie."""
        return self._data.dim

    def insert(self, index: int, tensordict: TensorCollection) -> None:
        """Add a member before a position."""
        self._restack([*self._members[:index], tensordict, *self._members[index:]])

    def append(self, tensordict: TensorCollection) -> None:
        """Add a member at the end."""
        self._restack([*self._members, tensordict])

    def extend(self, tensordict: Iterable[TensorCollection]) -> None:
        """Add members at the end."""
        self._restack([*self._members, *tensordict])

    def _restack(self, members: list[Any]) -> None:
        self._check_unlocked(["tensordicts"] * bool(self._traits and self._traits.locked))
        other = stacked(members, self._data.dim, self._names)
        if type(other) is not type(self):
            raise mismatch(f"members of the class {self._kin.__name__}", "another class")
        self._data, self._batch = other._data, other._batch
        self._change_traits(device=other._device)

    def get(
        self,
        key: NestedKey,
        default: Any = UNSET,
        *,
        as_list: bool = False,
        as_nested_tensor: bool = False,
        as_padded_tensor: bool = False,
        padding_value: float = 0.0,
        layout: torch.layout = torch.jagged,
    ) -> Any:
        """The value at a key. For values of several shapes, ask for a list, or a tensor's form."""
        path = to_path(key)
        if not (as_list or as_nested_tensor or as_padded_tensor) or not self._has(path):
            return self._get(path, default)
        values = [member._value_at(path, False) for member in self._members]
        if as_list:
            return values
        if as_nested_tensor and layout is not torch.jagged:
            return torch.nested.as_nested_tensor(values, layout=layout)
        leaf = _ragged(values, (len(values),))
        return (
            leaf._read()
            if as_nested_tensor
            else leaf.padded(padding_value).movedim(0, self.stack_dim)
        )

    # The arrangement

    @property
    def _kin(self) -> type[Any]:
        return self._dense_class

    def _around(self, members: list[Any]) -> Self:
        return stacked(members, self._data.dim, self._names)  # type: ignore[no-any-return]

    def _arranged_as(self, other: Any) -> bool:
        return isinstance(other._data, Stacked) and self._data.dim == other._data.dim

    def _count(self) -> int:
        return sum([member._count() for member in self._members])

    def _rename(self, names: Sequence[str | None] | None) -> None:
        own, dim = self._named(names), self._data.dim
        for member in self._members:
            member._rename(own[:dim] + own[dim + 1 :])
        self._data.names = self._names

    def _dense(self) -> Any:
        return self._densified(torch.strided)

    def _densified(self, layout: torch.layout) -> Any:
        members = [member._densified(layout) for member in self._members]
        if layout is torch.jagged and self._data.dim == 0:
            record = _jagged(members, self._batch)
        else:
            record = stack(members, self._data.dim)
        if self._names:
            record._rename(self._names)
        return record

    def _padded(self, padding: float) -> tuple[Any, dict[Any, Partition]]:
        return self._densified(torch.jagged)._padded(padding)  # type: ignore[no-any-return]

    def _join(self, parts: Sequence[Any], op: Join, batches: Sequence[Shape]) -> Any:
        dim = self._data.dim
        if op.stacking:
            return stacked([part._map(torch.clone) for part in parts], op.dim, None)
        op.batch(
            [tuple([max(size, 0) for size in part._batch]) for part in parts if op.dim != dim]
            or [self._batch]
        )
        columns = [part._unbound(dim) for part in parts]
        if op.dim == dim:
            return self._around([member._map(torch.clone) for c in columns for member in c])
        return self._around(
            [cat(row, op.dim - (op.dim > dim)) for row in zip(*columns, strict=True)]
        )

    def _parts(self) -> dict[str, Any]:
        locked = bool(self._traits and self._traits.locked)
        return {
            "members": self._members,
            "dim": self.stack_dim,
            "names": self._names,
            "locked": locked,
        }

    @classmethod
    def _from_parts(cls, parts: dict[str, Any]) -> Entry:
        record = stacked(parts["members"], parts["dim"], parts["names"])
        if parts["locked"]:
            record._lock()
        return record

    # Moving rows: an operation on the rows' numbers says which rows of which member are where

    def _lead(self) -> Shape:
        """The batch dimensions before any in which the members differ."""
        batch = self._batch
        lead = batch[: batch.index(-1)] if -1 in batch else batch
        if len(lead) <= self._data.dim:
            raise mismatch("members that agree before the stacked dimension", str(list(batch)))
        return lead

    def _located(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """For rows' numbers, their members and their numbers within those."""
        inner, count = math.prod(self._lead()[self._data.dim + 1 :]) or 1, len(self._members)
        return numbers // inner % count, numbers // (inner * count) * inner + numbers % inner

    def _unbound(self, dim: int) -> tuple[Self, ...]:
        return tuple(self._members) if dim == self._data.dim else super()._unbound(dim)

    def _pieces(self, cut: Cut) -> Sequence[Entry]:
        return [self._rebatch(op) for op in cut.ops()]

    def _rebatch(self, op: Rebatch, batch: Shape | None = None) -> Any:
        self._check_addressable(op, self._lead())
        numbers = positions(self._lead())
        picked = op.fn(numbers)
        return self._picked(picked, op, op.copies or not shares_memory(picked, numbers))

    def _at(self, index: Index) -> Any:
        return self._picked(index.take(positions(self._lead())), index.rebatch(), False)

    def _selected(self, snapshot: Any, index: Index) -> Any:
        return self._at(index) if snapshot._members else super()._selected(snapshot, index)

    def _picked(self, picked: Tensor, op: Rebatch, copies: bool) -> Any:
        which, local = self._located(picked)
        lead, dim = self._lead(), self._data.dim
        inner = lead[:dim] + lead[dim + 1 :]
        apart = (
            [at for at in range(picked.ndim) if (which != which.narrow(at, 0, 1)).any()]
            if picked.numel()
            else []
        )
        pieces = math.prod([picked.shape[at] for at in apart])
        names = self._names and op.rename(self._names)
        if picked.numel() == 0:
            return (
                self._members[0]
                ._unsqueezed(dim)
                ._expanded(lead + self._members[0]._batch[len(inner) :])
                ._rebatch(op)
            )
        if picked.numel() // pieces < math.prod(inner) and pieces > len(torch.unique(which)):
            # The members' rows are scattered, so it would take a piece for each row.
            view = Indexed.view(self, _index_of(picked, lead, self._batch, op.rename))
            record = view._map(lambda tensor: tensor) if copies else view
        else:
            record = self._assembled(which, local, inner, copies, names)
        if names and not any([record is member for member in self._members]):
            record._named(names)
            if isinstance(record._data, Stacked):
                record._data.names = record._names
        return record

    def _assembled(
        self, which: Tensor, local: Tensor, inner: Shape, copies: bool, names: Names | None = None
    ) -> Any:
        member = self._members[int(which.reshape(-1)[0])]
        for at, size in enumerate(which.shape):
            spare = which.ndim > len(inner) and (size == 1 or not inner)
            if spare or (which != which.narrow(at, 0, 1)).any():
                pairs = zip(which.unbind(at), local.unbind(at), strict=True)
                return stacked([self._assembled(*pair, inner, copies) for pair in pairs], at, None)
        if local.shape == inner and local.equal(positions(inner)):
            return member._map(torch.clone) if copies else member
        own = (names or (None,) * local.ndim)[: local.ndim]
        index = _index_of(local, inner, member._batch, lambda old: own + old[len(inner) :])
        if copies:
            return member._rebatch(index.rebatch())._map(torch.clone)
        return member._at(index)

    # Writing

    def _shares(self, operand: Any) -> Sequence[Any]:
        if isinstance(operand, Core):
            return operand._unbound(self._data.dim)  # type: ignore[attr-defined, no-any-return]
        if isinstance(operand, Tensor) and operand.ndim:
            return operand.unbind(self._data.dim)
        return [operand] * len(self._members)

    def _bound(self, changes: Changes) -> Sequence[Changes]:
        schema = self._schema
        changes = schema.stored(changes) if schema else changes

        def divided(key: str, value: Any) -> Sequence[Any]:
            field = schema.fields.get(key) if schema else None
            if value is REMOVE or (field and field.is_unset_by(value)):
                return [value] * len(self._members)
            if isinstance(value, Patch):
                child = self._data.get(key)
                parts = (child if isinstance(child, Composite) else self._copy(plain=True))._bound(
                    value
                )
                return [Patch(part) for part in parts]
            if (listed := self._listed_by_member(value)) and (not field or field.spec.is_batched):
                return listed
            if isinstance(value, Core) and value._batch[: len(self._batch)] == self._batch:
                return self._shares(value)
            scope = Scope(self._batch)
            entry = (
                schema.take(key, value, scope)
                if schema and field
                else self._infer(value, self._batch)
            )
            return [
                _taken(entry, selection(self._data.dim, at), at) for at in range(len(self._members))
            ]

        columns = gather(changes.items(), divided, type(self).__name__)
        return [
            {key: parts[at] for key, parts in columns.items()} for at in range(len(self._members))
        ]

    def _listed_by_member(self, value: Any) -> list[Any]:
        """The items of a value that has a tensor or a record for each member."""
        if isinstance(value, Tensor) and value.is_nested and -1 in self._batch:
            value = list(value.unbind())
        fits = isinstance(value, (list, tuple)) and len(value) == len(self._members)
        whole = fits and all([isinstance(item, (Tensor, Core)) for item in value])
        return list(value) if whole and self._data.dim == 0 else []

    def _put_rows(self, index: Index, rows: Any, mode: Mode) -> list[Step]:
        """Each member that is addressed gets one write, of all of its rows."""
        lead, dim = self._lead(), self._data.dim
        inner = lead[:dim] + lead[dim + 1 :]
        count = math.prod(inner)
        which, local = self._located(index.take(positions(lead)))
        touched = torch.unique(which).tolist()
        if not touched:
            return []
        model, batch = self._members[touched[0]], tuple(which.shape)
        rows = self._rows_for(model, rows, batch, len(inner), whole=not index.key)

        def stage(at: int) -> list[Step]:
            member, mask = self._members[at], which == at
            places = mask.nonzero()
            if not inner or local[mask].equal(torch.arange(count)):
                own, places = Index.whole(member._batch), places[-count:].view(*inner, len(batch))
            else:
                own = _index_of(local[mask], inner, member._batch)
            if batch:
                op = Index(places.unbind(-1), batch).rebatch()
            else:
                op = expansion((), tuple(places.shape[:-1]))
            return member._put_rows(own, _taken(rows, op, at), mode)  # type: ignore[no-any-return]

        return flattened([stage(at) for at in touched])

    def _rows_for(self, model: Any, rows: Any, batch: Shape, rank: int, *, whole: bool) -> Any:
        """What is written, with this batch size in whatever has rows.

        `model` is a member, or a record in one, whose first `rank` dimensions `batch` stands for.
        """
        if isinstance(rows, Core):
            rest = rows._batch[len(batch) :] if -1 in self._batch else model._batch[rank:]
            fits = rows._batch == batch + rest
            return rows if fits else rows._rebatch(expansion(rows._batch, batch + rest))
        if not isinstance(rows, Mapping):
            return rows
        fields = model._schema.fields if model._schema else {}

        def conformed(name: str, value: Any) -> Any:
            entry = model._data.get(key := model._key(name))
            if whole and (listed := self._listed_by_member(value)):
                return _ByMember(listed)
            if isinstance(entry, Core):
                return self._rows_for(entry, value, batch, rank, whole=whole)
            if value is None or isinstance(value, (int, float, complex)):
                return value
            if entry is None or isinstance(value, Uneven):
                return self._infer(value, batch)
            if type(value) is type(entry) is Tensor and value.shape[: len(batch)] == batch:  # noqa: SIM102
                if value.ndim - len(batch) == entry.ndim - rank:
                    return value
            leaf = as_leaf(as_leaf(entry)._blank(batch, rank))
            return leaf._incoming(Index.whole(batch + model._batch[rank:]), value, key in fields)

        return gather(entries_of(rows).items(), conformed, type(self).__name__)


class _ByMember(list[Any]):
    """A value for each member."""


def _taken(value: Any, op: Rebatch, member: int) -> Any:
    """A member's rows of an entry, or of each in a dict. Anything else is every row's."""
    if isinstance(value, _ByMember):
        return value[member]
    if isinstance(value, dict):
        return {key: _taken(item, op, member) for key, item in value.items()}
    return as_leaf(value)._rebatch(op) if isinstance(value, (Tensor, Leaf)) else value


def _index_of(numbers: Tensor, lead: Shape, batch: Shape, rename: Any = None) -> Index:
    """The index of rows that are counted through the first dimensions of a batch."""
    key = tuple([numbers // math.prod(lead[at + 1 :]) % size for at, size in enumerate(lead)])
    return Index(key, batch, shape=(*numbers.shape, *batch[len(lead) :]), renaming=rename)


def _ragged(rows: list[Any], batch: Shape) -> Ragged:
    """Tensors as a ragged leaf, along the first axis in which they differ."""
    shapes = [tuple(row.shape) for row in rows if isinstance(row, Tensor)]
    sizes = list(zip(*shapes, strict=False))
    axis = next((at for at, column in enumerate(sizes) if len(set(column)) > 1), 0)
    return Ragged._from_rows(rows, batch, lambda rank: axis)


def _jagged(members: list[Any], batch: Shape) -> Any:
    """Records as one along a new first dimension, with whatever differs in length as ragged."""
    first = members[0]
    if -1 in batch:
        lengths = torch.tensor([member._batch[0] for member in members])
        flat = cat([member._copy(plain=True) for member in members])
        return first._ragged(flat, Partition.of(lengths), None)
    view = stacked(members, 0, None)
    if not any([isinstance(entry, Uneven) for _, entry in view._walk()]):
        return stack(members)

    def joined(key: str, entry: Entry) -> Entry:
        column = [member._data.get(key) for member in members]
        if isinstance(entry, Core):
            return _jagged(column, entry._batch)
        if not isinstance(entry, Uneven):
            return entry
        if not all([isinstance(part, Tensor) for part in column]):
            entry._refuse()
        rank = len(first._batch)
        return _ragged([row for part in column for row in part[None].flatten(0, rank)], batch)

    data = gather(view._data.items(), joined, type(first).__name__)
    return new(first._plain, data, batch, view._derived_traits())


_classes = threading.Lock()


def _lazy_class(cls: Any) -> Any:
    """The class of lazy stacks of a record class: for a typed one, a subclass of both."""
    if cls._schema is None:
        return LazyStackedTensorDict
    with _classes:
        if "_lazy_class" not in vars(cls):
            body = {"__module__": cls.__module__, "__qualname__": f"{cls.__qualname__}[lazy]"}
            bases = (LazyStackedTensorDict, cls)
            cls._lazy_class = type(cls)(cls.__name__, bases, {**body, "_dense_class": cls})
    return cls._lazy_class


def stacked(members: list[Any], dim: int, names: Names | None) -> Any:
    """A lazy stack. `names` are those of its first dimensions, where the members have none."""
    first = members[0]
    for at, member in enumerate(members):
        if not isinstance(member, Core) or len(member._batch) != len(first._batch):
            expected = f"a record of {plural(len(first._batch), 'dimension')} as in member 0"
            raise mismatch(expected, f"{describe(member)} in member {at}")
    columns = zip(*[member._batch for member in members], strict=True)
    sizes = [column[0] if len(set(column)) == 1 else -1 for column in columns]
    batch = (*sizes[:dim], len(members), *sizes[dim:])
    own = first._all_names()
    own = (*own[:dim], None, *own[dim:])
    if names and len(names) <= len(own):
        own = names + own[len(names) :]
    alike = all([member._kin is first._kin for member in members])
    device = first._device if all([m._device == first._device for m in members]) else None
    traits = traits_of(own, device)
    storage = Stacked(members, dim, traits and traits.names)
    return new(_lazy_class(first._kin if alike else TensorDict), storage, batch, traits)


Core._stacked = staticmethod(stacked)
