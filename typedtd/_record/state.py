"""What a record is made of, and the ways to look at it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

from .._base import kernel
from .._base.errors import DimensionError, mismatch
from .._base.keys import nest
from .._leaves import (
    Branch,
    Entry,
    Leaf,
    Names,
    Shape,
    as_leaf,
    describe,
)
from .._schema import Schema
from .arguments import to_names
from .storage import Storage, Traits

_S = TypeVar("_S", bound="State")


class Classes:
    """The public classes, for the code beneath them that must make one. `_api` fills it in."""

    collection: Any
    """`TensorCollection`, which all of them extend."""
    plain: Any
    """`TensorDict`: the class of results that have no schema."""
    typed: Any
    """`TypedTensorDict`, which every class with a schema extends."""
    lazy: Any
    """`LazyStackedTensorDict`. Its `_from_members` makes one."""
    jagged: Any
    """A record with a ragged batch dimension. Its `_from_flat` and `_from_values` make one."""
    params: Any
    """`TensorDictParams`."""
    attrs: Any
    """`TensorAttrs`."""
    from_dataclass: Any
    """The function of this name, which makes a `TensorClass`."""
    persistent: Any
    """`PersistentTensorDict`."""


_set = object.__setattr__  # typed records define __setattr__, which is slower


def new(cls: type[_S], data: Mapping[str, Entry], batch: Shape, traits: Traits | None = None) -> _S:
    """A record of entries that are known to fit."""
    if cls._schema is None:
        is_special = cls._is_module or cls._is_handle
        record: _S = object.__new__(State._classes.plain if is_special else cls)
        record._data = data  # type: ignore[assignment]
        record._batch = batch
        record._traits = traits
        return record
    if (record := kernel.new(cls, data, batch, traits)) is not None:
        return record
    record = object.__new__(cls)
    _set(record, "_data", data)
    _set(record, "_batch", batch)
    _set(record, "_traits", traits)
    return record


def traits_of(names: Names | None, device: torch.device | None) -> Traits | None:
    """The traits of a new record."""
    if names is not None and all([name is None for name in names]):
        names = None
    return None if names is None and device is None else Traits(names, device)


class State(Branch):
    """What a record holds, without any operation."""

    __slots__ = ("__weakref__", "_outer_rank", "_traits", "_way_back")

    _data: MutableMapping[str, Entry]
    _traits: Traits | None
    _outer_rank: int
    """Unset, unless this record was put into or read from another: see `nesting.py`."""
    _way_back: Any
    """Unset, unless a `with` block on this record would write back to another."""

    _schema: ClassVar[Schema | None] = None
    _classes: ClassVar[Classes] = Classes()
    _bare: ClassVar[type | None] = Tensor
    """The class of the entries that a key gives just as they are."""
    _is_module: ClassVar[bool] = False
    """Whether it is also an `nn.Module`, which the records that are made from it are not."""
    _is_handle: ClassVar[bool] = False
    """Whether its class says that it is in a file or on a server, where those records are not."""
    _is_lazy: ClassVar[bool] = False
    """Whether it is a lazy stack."""

    @property
    def _kin(self) -> type[Any]:
        """The class that the record would have on ordinary storage."""
        return type(self)

    @property
    def _names(self) -> Names | None:
        return None if self._traits is None else self._traits.names

    @property
    def _device(self) -> torch.device | None:
        return None if self._traits is None else self._traits.device

    @property
    def _locked(self) -> bool:
        return (
            (self._traits is not None and self._traits.locked)
            or (self._schema is not None and self._schema.frozen and not self._thawed)
            or (type(self._data) is not dict and self._storage.locked)
        )

    @property
    def _thawed(self) -> bool:
        return self._traits is not None and self._traits.thawed

    @property
    def _storage(self) -> Storage:
        return self._data  # type: ignore[return-value]

    def _change_traits(self, **changes: Any) -> None:
        traits = Traits(**changes) if self._traits is None else self._traits._replace(**changes)
        _set(self, "_traits", traits)

    def _derived_traits(self, rename: Callable[[Names], Names] | None = None) -> Traits | None:
        """The traits that a result inherits: names and device, but no lock."""
        if self._traits is None:
            return None
        names = self._traits.names
        if names and rename is not None:
            names = rename(names)
        return traits_of(names, self._traits.device)

    def _all_names(self) -> Names:
        return self._names or (None,) * len(self._batch)

    def _name_dims(self, names: Sequence[str | None] | None) -> Names:
        """Set the dimension names of this record alone, and return them."""
        checked = to_names(names, self._batch) or (None,) * len(self._batch)
        self._change_traits(names=checked if any([name is not None for name in checked]) else None)
        if type(self._data) is not dict:
            self._storage.relabelled(self._derived_traits())
        return checked

    def _rename(self, names: Sequence[str | None] | None) -> None:
        """Set the dimension names here and in nested records."""
        own = self._name_dims(names)
        for child in self._children():
            extra = [None if name in own else name for name in child._all_names()[len(own) :]]
            child._rename([*own, *extra])

    def _count(self) -> int:
        return math.prod(self._batch)

    def _children(self) -> list[Self]:
        data = self._data
        if type(data) is not dict:
            return [data[key] for key in data if self._storage.is_record(key)]
        return [entry for entry in data.values() if isinstance(entry, Branch)]  # type: ignore[misc]

    def _holds(self, record: State) -> bool:
        return self is record or any([child._holds(record) for child in self._children()])

    def _dim(self, dim: int, added: int = 0) -> int:
        """A batch dimension, counted from the left. `added` is 1 for one that is to be inserted."""
        rank = len(self._batch) + added
        if not -rank <= dim < rank:
            batch = list(self._batch)
            raise DimensionError(f"dimension {dim} is out of range for batch size {batch}")
        return dim % rank

    def _fetch_local(self) -> Self:
        """This record, or a local copy of it if its entries are elsewhere."""
        local = None if type(self._data) is dict else self._storage.materialize(self)
        return self if local is None else local

    def _make_dense(self) -> Any:
        """This record, for an operation that has to see its entries whole."""
        return self._fetch_local()

    def _densify_deeply(self, layout: torch.layout, nesting: bool = False) -> Any:
        """The same at every depth.

        Tensors that differ in shape become nested ones with `torch.jagged`, or with `nesting`.
        """
        source = self._make_dense()._data
        data = {
            k: e._densify_deeply(layout, nesting) if isinstance(e, State) else e
            for k, e in source.items()
        }
        return new(type(self), data, self._batch, self._derived_traits())

    def _walk(self, path: tuple[str, ...] = ()) -> list[tuple[tuple[str, ...], Entry]]:
        """Every entry at every depth; a nested record comes after its own entries."""
        found: list[tuple[tuple[str, ...], Entry]] = []
        for key, entry in self._data.items():
            if isinstance(entry, State):
                found += entry._walk((*path, key))
            found.append(((*path, key), entry))
        return found

    def _tensors(self) -> list[Tensor]:
        found = []
        for entry in self._data.values():
            if isinstance(entry, Tensor):
                found.append(entry)
            elif isinstance(entry, State):
                found += entry._tensors()
            elif (payload := as_leaf(entry)._payload()) is not None:
                found.append(payload)
        return found

    def _memory(self) -> list[Tensor]:
        entries = self._members or self._data.values()
        return [tensor for entry in entries for tensor in as_leaf(entry)._memory()]

    def _pair_tensors(self, other: Any) -> list[Tensor | None]:
        """For each of `_tensors()`, what another record has at its key."""
        found: list[Tensor | None] = []
        for key, entry in self._data.items():
            theirs = other._data.get(key) if isinstance(other, State) else None
            if isinstance(entry, State):
                found += entry._pair_tensors(theirs)
            elif as_leaf(entry)._payload() is not None:
                found.append(as_leaf(theirs)._payload())
        return found


def read(entry: Entry) -> Any:
    """An entry as users see it."""
    return entry._read() if isinstance(entry, Leaf) else entry


def holds_values(entry: Entry) -> bool:
    """Whether arithmetic reaches an entry: it is a tensor of any kind, or a record."""
    return entry._numeric if isinstance(entry, Leaf) else True


def unsupported(entry: Entry, error: Exception) -> Exception:
    """The error for an entry that torch has refused to compute with."""
    if type(error) not in (RuntimeError, NotImplementedError, IndexError):  # out of memory, say
        return error
    reason = str(error).partition("\n")[0]
    return mismatch("values that torch can do this to", describe(entry), f"Why: {reason}")


def entries_of(source: Any) -> dict[str, Any]:
    """A record's entries, or a mapping's values with nested keys grouped."""
    if isinstance(source, Branch):
        return dict(source._data)
    if type(source) is dict:
        for key in source:
            if type(key) is not str:
                return nest(source.items())
        return source.copy()
    if isinstance(source, Mapping):
        return nest(source.items())
    raise TypeError(f"expected a record or a mapping, not {describe(source)}")
