"""tensordict's objects in memory. Whoever has one has imported tensordict, so this never does."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar, Protocol

from torch import Tensor

from .._base.errors import LockedError, gather, mismatch
from .._base.keys import MAX_DEPTH
from .._leaves import (
    Branch,
    Entry,
    Index,
    MetaData,
    Ragged,
    Repeated,
    Rows,
    Shape,
    Step,
    UnbatchedLeaf,
    as_leaf,
    describe,
    infer_entry,
)
from .._leaves.rows import unnest
from .._leaves.strided import Strided
from .._record import REMOVE, Changes, Here, Mode, Record, Storage, new, to_device, traits_of
from .._schema import MetaSpec, Schema, Spec, nested_schema, spec_of
from .._values import same_value


class ForeignContainer(Protocol):
    """What checkers take for one of tensordict's containers."""

    @property
    def batch_size(self) -> Any:
        """Its batch size."""


def _peer() -> Any:
    return sys.modules.get("tensordict")


def is_foreign(value: object) -> bool:
    """Whether a value is one of tensordict's containers, or an instance of a tensorclass."""
    peer = _peer()
    if peer is None or isinstance(value, Record):  # under the alias, ours are the peer's
        return False
    if isinstance(value, (type, peer.NonTensorDataBase, peer.NonTensorStack)):
        return False
    return bool(peer.is_tensor_collection(value))


def viewed(source: Any, schema: Schema | None) -> Any:
    """A plain record that reads and writes a container. `schema` is what it will be checked by."""
    names = tuple(source.names)
    if members := _members(source):
        return Record._classes.lazy._from_members(
            [viewed(each, schema) for each in members], source.stack_dim, names
        )
    device = None if source.device is None else to_device(source.device)
    storage = Foreign(source, schema)
    return new(Record._classes.plain, storage, tuple(source.batch_size), traits_of(names, device))


def _members(source: Any) -> list[Any]:
    """Those of a lazy stack, which a tensorclass may stand on."""
    members = getattr(source, "tensordicts", None)
    return members if isinstance(members, list) else []


class Foreign(Storage):
    """The entries of one of tensordict's containers."""

    note: ClassVar[str] = "live view of a tensordict"

    def __init__(self, source: Any, schema: Schema | None) -> None:
        self._source, self._schema, self._batch = source, schema, tuple(source.batch_size)
        self._staged: dict[str, Entry] = {}
        """While a write to rows is staged, the leaves that it goes to."""

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._source.keys()))

    def __len__(self) -> int:
        return len(list(self._source.keys()))

    def __contains__(self, key: object) -> bool:
        return key in self._source.keys()  # noqa: SIM118 (a tensorclass has no `in`)

    def __getitem__(self, key: str) -> Entry:
        if key not in self:
            raise KeyError(key)
        if key in self._staged:
            return self._staged[key]
        source = self._source
        # A tensorclass's `get` unwraps objects, and so hides whether each row has its own.
        value = dict(source.items())[key] if _peer().is_tensorclass(source) else source.get(key)
        entry = gather([(key, value)], self._imported)[key]
        if isinstance(entry, Rows):
            entry._cells.is_copy = True  # which only `put` hands back
        return entry

    def _imported(self, key: str, value: Any) -> Entry:
        return _entry(value, self._batch, spec_of(self._schema, key))

    def __setitem__(self, key: str, entry: Entry) -> None:
        self._source.set(key, _value(as_leaf(entry), self._batch, 0))

    def __delitem__(self, key: str) -> None:
        self._source.del_(key)

    @property
    def locked(self) -> bool:
        """Whether the container is."""
        return bool(self._source.is_locked)

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        """Refuse what tensordict cannot hold before anything is written."""
        entries, steps = here(changes)
        kept = [(key, as_leaf(entry)) for key, entry in entries.items() if entry is not REMOVE]
        gather(kept, lambda _, leaf: _value(leaf, self._batch, 0))
        return steps

    def put(self, index: Index, values: Changes, mode: Mode, here: Here) -> list[Step]:
        """Write to the leaves, then hand back those that are not the container's own."""
        staged = self._staged = {key: self[key] for key in values if key in self}
        try:
            steps = here(values)[1]
        finally:
            self._staged = {}
        for key, entry in staged.items():
            if isinstance(entry, Rows):
                if self.locked:
                    raise LockedError(f"cannot change {key!r}: the tensordict is locked")
                steps.append(partial(self.__setitem__, key, entry))
            elif isinstance(entry, Tensor) and entry is not self._source.get(key):  # as in HDF5
                steps.append(partial(self._source.set_, key, entry))
        return steps


def _own(entry: Entry) -> Entry:
    return entry._copy(entry._positions, deep=False) if isinstance(entry, Rows) else entry


def detached(record: Any) -> Any:
    """A view of a container as a record with its own keys and per-row values."""
    if record._members:
        return record._rebuild_around([detached(member) for member in record._members])
    data = {k: detached(e) if isinstance(e, Record) else _own(e) for k, e in record._data.items()}
    return new(type(record), data, record._batch, record._derived_traits())


def _entry(value: Any, batch: Shape, spec: Spec | None) -> Entry:
    peer = _peer()
    if isinstance(value, peer.UnbatchedTensor):
        if hasattr(value, "__tensor_flatten__"):  # on a recent torch it wraps a tensor
            value = getattr(value, value.__tensor_flatten__()[0][0])
        return UnbatchedLeaf(value.as_subclass(Tensor), marked=True)
    if isinstance(value, peer.NonTensorDataBase):
        is_shared = isinstance(value, peer.MetaData) and (spec is None or spec.kind != "rows")
        return MetaData(value.data) if is_shared else Repeated(value.data)
    if isinstance(value, peer.NonTensorStack):
        shape = tuple(value.batch_size)
        items = unnest(value.tolist(), shape)
        # Stacking turns a value that tensordicts share into one for each.
        if isinstance(spec, MetaSpec) and items and all(same_value(items[0], v) for v in items):
            return MetaData(items[0])
        return Rows._of(items, shape)
    if is_foreign(value):
        return viewed(value, nested_schema(spec))
    return infer_entry(value, batch)


def exported(record: Any, depth: int = 0) -> Any:
    """A record as one of tensordict's containers, around the same tensors."""
    peer = _peer()
    if record._as_stored() is not record:
        hint = "Call to_padded_tensor() or flatten() first"
        raise mismatch("a batch without a ragged dimension", describe(record), hint)
    if record._members:
        dim, numbered = record._data.dim, [(str(at), m) for at, m in enumerate(record._members)]
        members = gather(numbered, lambda _, m: exported(m, depth + 1), type(record).__name__)
        name = record._all_names()[dim]
        return peer.LazyStackedTensorDict(*members.values(), stack_dim=dim, stack_dim_name=name)
    if depth >= MAX_DEPTH:
        raise mismatch(f"at most {MAX_DEPTH} levels of nested records", "more")
    batch, subject = record._batch, type(record).__name__
    values = gather(record._data.items(), lambda _, e: _value(as_leaf(e), batch, depth), subject)
    names = record._names and list(record._names)
    return peer.TensorDict(values, batch_size=record._batch, device=record._device, names=names)


def _value(leaf: Any, batch: Shape, depth: int) -> Any:
    peer = _peer()
    if isinstance(leaf, Branch):
        return exported(leaf, depth + 1)
    if isinstance(leaf, UnbatchedLeaf):
        if hasattr(peer.UnbatchedTensor, "__tensor_flatten__"):
            return peer.UnbatchedTensor(leaf.tensor)
        return leaf.tensor.as_subclass(peer.UnbatchedTensor)  # its constructor would detach
    if isinstance(leaf, (Ragged, Strided)) and len(leaf._extent()) > 1:
        raise mismatch("one batch dimension", describe(leaf), "Call flatten() first")
    if isinstance(leaf, Rows):
        return _stack(leaf.tolist(), tuple(leaf.shape))
    if isinstance(leaf, MetaData):
        wrapper = peer.NonTensorData if isinstance(leaf, Repeated) else peer.MetaData
        return wrapper(leaf.data, batch_size=batch)
    return leaf._export() if isinstance(leaf, Strided) else leaf._read()


def _stack(items: Any, shape: Shape) -> Any:
    """Level by level, as tensordict would take a row that is a list for another dimension."""
    if not shape or 0 in shape:
        return _peer().NonTensorData(None if shape else items, batch_size=shape)
    return _peer().NonTensorStack(*[_stack(item, shape[1:]) for item in items])
