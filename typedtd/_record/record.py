"""A record's state, and the primitives that make new records from it.

A record is a storage, a batch size, traits, and its class's schema if that has one. The library
calls only underscored methods on records, as a field may hide any public one.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import ValidationError, brief, gather, mismatch
from .._base.keys import nest
from .._base.statements import refuse_lost_write
from .._leaves import (
    Branch,
    Entry,
    Leaf,
    Names,
    Rebatch,
    Shape,
    Tree,
    as_leaf,
    describe,
    infer_entry,
)
from .._leaves.dense import innermost
from .._leaves.ops import Cut, Transfer, common_start, copying, probe
from .._leaves.ragged import is_jagged
from .._schema import Schema, Scope, ValidationOptions
from .._schema.numbers import measure
from .._schema.spec import STRICT
from .storage import Storage

BatchSize: TypeAlias = Sequence[int] | int
"""The sizes of the batch dimensions; one number stands for one dimension."""
Device: TypeAlias = torch.device | str | int
"""Whatever `torch.device` takes."""

R = TypeVar("R", bound="Record")


class Traits(NamedTuple):
    """What few records have. The rest hold None instead, which makes them quicker to build."""

    names: Names | None = None
    device: torch.device | None = None
    locked: bool = False
    holders: tuple[weakref.ref[Any], ...] = ()
    """The records whose `lock_` reached this one."""
    undos: tuple[Callable[[Any], object], ...] = ()
    """For `with`: what ends each enclosing block, then what undoes the last operation."""


class Classes(NamedTuple):
    """The public classes, for the code beneath them that must make one. `_api` supplies them."""

    plain: Any
    """`TensorDict`: the class of results that have no schema."""
    typed: Any
    """`TypedTensorDict`, which every class with a schema extends."""
    lazy: Any
    """`LazyStackedTensorDict`. Its `_from_members` makes one."""
    jagged: Any
    """A record with a ragged batch dimension. Its `_from_flat` and `_from_values` make one."""


_set = object.__setattr__  # typed records define __setattr__, which is slower


def new(cls: type[R], data: Mapping[str, Entry], batch: Shape, traits: Traits | None = None) -> R:
    """A record of entries that are known to fit."""
    if cls._schema is None:
        record: R = object.__new__(cls._classes.plain if cls._is_module else cls)  # type: ignore[assignment]
        record._data = data  # type: ignore[assignment]
        record._batch = batch
        record._traits = traits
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


class Record(Branch):
    """The state that every record has."""

    __slots__ = ("__weakref__", "_traits")

    _data: MutableMapping[str, Entry]
    _traits: Traits | None

    _schema: ClassVar[Schema | None] = None
    _classes: ClassVar[Classes]
    _bare: ClassVar[type | None] = Tensor
    """The class of the entries that a key gives just as they are."""
    _is_module: ClassVar[bool] = False
    """Whether it is also an `nn.Module`, which the records that are made from it are not."""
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
            or (self._schema is not None and self._schema.frozen)
            or (type(self._data) is not dict and self._storage.locked)
        )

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
        return traits_of(rename(names) if names and rename else names, self._traits.device)

    def _all_names(self) -> Names:
        return self._names or (None,) * len(self._batch)

    def _named(self, names: Sequence[str | None] | None) -> Names:
        """Set the dimension names of this record alone, and return them."""
        checked = to_names(names, self._batch) or (None,) * len(self._batch)
        self._change_traits(names=checked if any([name is not None for name in checked]) else None)
        if type(self._data) is not dict:
            self._storage.relabelled(self._derived_traits())
        return checked

    def _rename(self, names: Sequence[str | None] | None) -> None:
        """Set the dimension names here and in nested records."""
        own = self._named(names)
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

    def _holds(self, record: Record) -> bool:
        return self is record or any([child._holds(record) for child in self._children()])

    def _dim(self, dim: int, added: int = 0) -> int:
        """A batch dimension, counted from the left. `added` is 1 for one that is to be inserted."""
        rank = len(self._batch) + added
        if not -rank <= dim < rank:
            raise IndexError(f"dimension {dim} is out of range for batch size {list(self._batch)}")
        return dim % rank

    # Taking values in

    @classmethod
    def _admit(
        cls, values: Mapping[str, Any], batch: Shape, validation: ValidationOptions = STRICT
    ) -> dict[str, Entry]:
        """Values as the entries of a new record of this class."""
        entries = dict(values)
        others = unfit(entries, batch)
        if others and (others := [item for item in others if not _is_child(item[1], batch)]):
            gather(others, lambda _, value: cls._infer(value, batch), cls.__name__, (), entries)
        return entries

    @classmethod
    def _infer(cls, value: Any, batch: Shape) -> Entry:
        """The entry for a value that no schema declares."""
        if type(value) is dict:
            return new(
                cls._classes.plain, cls._classes.plain._admit(entries_of(value), batch), batch
            )
        if batch and type(value) is list and isinstance(innermost(value), Record):
            value = cls._listed_records(value)
        if isinstance(value, (Mapping, Tree)):
            own = value._batch if isinstance(value, Tree) and value.batched else batch
            value = cls._classes.plain._adopt(value, own, STRICT)
        elif isinstance(value, Record):
            rank = len(value._batch)
            if value._schema is None and rank < len(batch) and batch[:rank] == value._batch:
                return value._resized(batch)
            value = value._independent()
        return infer_entry(value, batch)

    @staticmethod
    def _listed_records(records: list[Any]) -> Record:
        """Records in nested lists, stacked; lazily if they differ."""
        parts = [Record._listed_records(item) if type(item) is list else item for item in records]
        lazy: Record = Record._classes.lazy._from_members(parts, 0, None)
        try:
            return lazy._dense()  # type: ignore[no-any-return]
        except ValidationError:
            return lazy

    @classmethod
    def _adopt(cls, value: Any, batch: Shape, validation: ValidationOptions) -> Self:
        """A record, `Tree` or mapping as a record of this class and batch size."""
        if isinstance(value, cls):
            return value._independent()
        if isinstance(value, Record):
            raise mismatch(cls.__name__, describe(value), "Convert it with to_tensordict()")
        target: Any = cls._classes.plain if issubclass(cls._classes.plain, cls) else cls
        if isinstance(value, Tree) and value.ragged is not None:
            return cls._classes.jagged._from_values(value._data, batch, value.ragged, value.names)  # type: ignore[no-any-return]
        if isinstance(value, Tree):
            return new(target, cls._admit(value._data, batch), batch, traits_of(value.names, None))  # type: ignore[no-any-return]
        return new(target, cls._admit(nest(value.items()), batch), batch)  # type: ignore[no-any-return]

    def _resized(self, batch: Shape) -> Self:
        """A plain record's entries under another batch size."""
        names = self._names and (*self._names, *[None] * len(batch))[: len(batch)]
        return new(
            type(self), self._admit(self._data, batch), batch, traits_of(names, self._device)
        )

    def _independent(self) -> Self:
        """This record, fit to be nested: without a tie to the record that it was read from."""
        return self._copy() if type(self._data) is not dict and self._storage.is_snapshot else self

    def _place(self, device: Device | None, names: Sequence[str | None] | None) -> None:
        """Finish a new record: move its entries to its device, and pass its names down."""
        place = None if device is None else to_device(device)
        _set(self, "_traits", traits_of(to_names(names, self._batch), place))
        _set(self, "_data", {key: self._placed(entry) for key, entry in self._data.items()})

    def _placed(self, entry: Entry) -> Entry:
        """An entry with this record's device and names."""
        names, device = self._names, self._device
        if isinstance(entry, Record) and entry._is_remote:
            own = entry._all_names()[: len(names or ())]
            if device not in (None, entry._device) or own != (names or ()):
                hint = "Nest its clone(), or give it these first, with device= and rename_()"
                raise mismatch("a store with this record's device and names", "others", hint)
        if device is not None and not isinstance(entry, Record):
            entry = as_leaf(entry)._aliased(lambda tensor: tensor.to(device))
        elif device is not None and entry._device != device:
            entry = entry._moved(device)
        if names is not None and isinstance(entry, Record):
            own = entry._all_names()
            if own[: len(names)] != names:
                entry = entry._copy()
                entry._place(entry._device, names + own[len(names) :])
        return entry

    @staticmethod
    def _fits(data: Mapping[str, Entry], batch: Shape) -> bool:
        """A quick yes or no to whether entries fit the schema. Typed classes generate theirs."""
        return True

    def _rechecked(self) -> Self:
        """This new record, once it is known to fit its schema."""
        if not self._fits(self._data, self._batch):
            _set(self, "_data", self._check(STRICT))
        return self

    def _check(self, validation: ValidationOptions) -> dict[str, Entry]:
        """Check the entries in the ordinary way, which explains."""
        schema, data = self._schema, self._data
        if schema is None:
            return self._admit(data, self._batch)
        return schema.admit(data, Scope(self._batch, validation), undeclared=data, defaults=False)

    def _check_deeply(self) -> None:
        """The same at every depth, for what may never have been checked."""
        self._check(ValidationOptions(scanning=False))
        for child in self._children():
            child._check_deeply()

    # Records whose entries have to be put together, or fetched

    @property
    def _is_remote(self) -> bool:
        return type(self._data) is not dict and self._storage.is_remote

    def _dense(self) -> Any:
        """This record, for an operation that has to see its entries whole."""
        if not self._is_remote:
            return self
        refuse_lost_write()
        return self._storage.fetch(copying())

    def _densified(self, layout: torch.layout) -> Any:
        """The same at every depth."""
        source = self._dense()._data
        data = {k: e._densified(layout) if isinstance(e, Record) else e for k, e in source.items()}
        return new(type(self), data, self._batch, self._derived_traits())

    # Rebatch: move rows

    def _rebatch(self, op: Rebatch, batch: Shape | None = None) -> Self:
        """`batch` is the new batch size, where the caller knows it anyway."""
        fn, source = op.fn, self._data
        if type(source) is not dict:
            if block := self._storage.block:
                return block.rebatched(op, self._traits and self._derived_traits(op.rename))  # type: ignore[no-any-return]
            if (rows := self._storage.rebatched(self, op)) is not None:
                return rows  # type: ignore[no-any-return]
            if self._storage.is_remote:
                return self._storage.fetch(op)  # type: ignore[no-any-return]
        data = {}
        for key, entry in source.items():
            data[key] = fn(entry) if isinstance(entry, Tensor) else entry._rebatch(op)
        if batch is None:
            # It is whatever the operation left in front of a field's own dimensions. So no
            # operation needs a rule for it, and symbolic sizes stay symbolic.
            for key, entry in source.items():
                if isinstance(entry, Tensor):
                    shape = tuple(data[key].shape)
                    batch = shape[: len(shape) - entry.ndim + len(self._batch)]
                    break
            else:
                batch = tuple(fn(probe(self._batch)).shape)
        traits = None if self._traits is None else self._derived_traits(op.rename)
        return new(type(self), data, batch, traits)

    def _pieces(self, cut: Cut) -> Sequence[Entry]:
        rank, cls = len(self._batch), type(self)
        traits = self._traits and self._derived_traits(cut.piece(0).rename)
        if type(self._data) is not dict:
            if block := self._storage.block:
                return block.pieces(cut, traits)  # type: ignore[no-any-return]
            if self._storage.is_remote or self._storage.ties_views:
                return tuple(map(self._rebatch, cut.ops()))
        columns = [
            cut.fn(entry)
            if isinstance(entry, Tensor)
            else entry._pieces(
                cut.followed_by(entry._batch[rank:]) if isinstance(entry, Record) else cut
            )
            for entry in self._data.values()
        ]
        keys = list(self._data)
        rows = zip(*columns, strict=True) if keys else [()] * len(cut.batches)
        return tuple(
            [
                new(cls, dict(zip(keys, row)), batch, traits)  # noqa: B905 (strict takes time)
                for batch, row in zip(cut.batches, rows, strict=True)
            ]
        )

    # Map: change values

    def _map(self, fn: Callable[[Tensor], Tensor]) -> Self:
        source = self._data if type(self._data) is dict else self._dense()._data
        data = {
            key: fn(entry) if isinstance(entry, Tensor) else entry._map(fn)
            for key, entry in source.items()
        }
        traits = None if self._traits is None else self._derived_traits()
        return new(type(self), data, self._batch, traits)

    def _transferred(self, fn: Callable[[Tensor], Tensor]) -> Self:
        """`_map`, for a function that only copies bytes, and so can take packed rows whole."""
        if type(self._data) is not dict and (block := self._storage.block):
            return block.mapped(fn, lambda e: as_leaf(e)._map(fn), self._derived_traits())  # type: ignore[no-any-return]
        return self._map(fn)

    def _compute(
        self, step: Callable[[str, Entry], Entry], batch: Shape | None
    ) -> dict[str, Entry]:
        """`step` of every entry, for a record of this class and `batch`, or if None of no class."""
        data: dict[str, Entry] = {}
        try:
            return gather(self._data.items(), step, type(self).__name__, (), data)
        except ValidationError as error:
            faults, schema = error.errors, self._schema
            if schema is None or batch is None:
                raise
        # The result will not be checked, so say now what that check would have added.
        scope = Scope(batch)
        declared = [(k, e) for k, e in data.items() if k in schema.fields and e is not None]
        return gather(declared, lambda k, e: schema.take(k, e, scope), schema.name, faults)

    def _aliased(self, fn: Callable[[Tensor], Tensor]) -> Self:
        data = {key: as_leaf(entry)._aliased(fn) for key, entry in self._dense()._data.items()}
        return new(type(self), data, self._batch, self._derived_traits())

    def _moved(self, device: torch.device, non_blocking: bool = False) -> Self:
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=non_blocking)

        if non_blocking:
            move = Transfer(move)

        if type(self._data) is not dict and (block := self._storage.block):
            stays = block.buffer.device == device

            def other(entry: Entry) -> Entry:
                if isinstance(entry, Record):
                    return entry._moved(device, non_blocking)
                return as_leaf(entry)._aliased(move) if stays else as_leaf(entry)._map(move)

            return block.mapped(move, other, traits_of(self._names, device))  # type: ignore[no-any-return]
        if self._is_remote:
            return self._dense()._moved(device, non_blocking)  # type: ignore[no-any-return]
        stays = all([tensor.device == device for tensor in self._tensors()])
        record = self._copy() if stays else self._map(move)
        record._label(device)
        return record

    def _label(self, device: torch.device | None) -> None:
        """Give a record, and its nested ones, the device that their tensors are on."""
        self._change_traits(device=device)
        if type(self._data) is not dict:
            self._storage.relabelled(self._derived_traits())
        for child in self._children():
            child._label(device)

    # Rekey: keep values

    def _copy(self, plain: bool = False) -> Any:
        """New records, nested ones too, around the same leaves."""
        if type(self._data) is not dict and not plain and (block := self._storage.block):
            return block.mapped(
                lambda buffer: buffer,
                lambda e: e._shallow() if isinstance(e, Leaf) else e,
                self._derived_traits(),
            )
        data = dict(self._data if type(self._data) is dict else self._dense()._data)
        for key, entry in data.items():
            if type(entry) is not Tensor and isinstance(entry, Leaf):
                data[key] = entry._copy(plain) if isinstance(entry, Record) else entry._shallow()
        traits = self._traits and self._derived_traits()
        return new(self._classes.plain if plain else type(self), data, self._batch, traits)

    def _shallow(self) -> Entry:
        return self._copy()

    def _apart_from(self, source: Record) -> Self:
        """This result, so that a row write reaches all of its source's row or none of it."""
        held = [] if source._is_remote else source._tensors()
        theirs = {id(tensor) for tensor in held}
        if all([id(tensor) in theirs for tensor in self._tensors()]):
            return self
        return self._map(lambda tensor: tensor.clone() if id(tensor) in theirs else tensor)

    def _drop(self, unwanted: Callable[[Entry], bool]) -> None:
        """Remove entries, at any depth, from a new plain record."""
        for child in self._children():
            child._drop(unwanted)
        _set(self, "_data", {k: e for k, e in self._data.items() if not unwanted(e)})

    def _walk(self, path: tuple[str, ...] = ()) -> list[tuple[tuple[str, ...], Entry]]:
        """Every entry at every depth; a nested record comes after its own entries."""
        found: list[tuple[tuple[str, ...], Entry]] = []
        for key, entry in self._data.items():
            if isinstance(entry, Record):
                found += entry._walk((*path, key))
            found.append(((*path, key), entry))
        return found

    def _tensors(self) -> list[Tensor]:
        found = []
        for entry in self._data.values():
            if isinstance(entry, Tensor):
                found.append(entry)
            elif isinstance(entry, Record):
                found += entry._tensors()
            elif (payload := as_leaf(entry)._payload()) is not None:
                found.append(payload)
        return found

    def _memory(self) -> list[Tensor]:
        entries = self._members or self._data.values()
        return [tensor for entry in entries for tensor in as_leaf(entry)._memory()]


def unfit(values: dict[str, Any], batch: Shape) -> list[tuple[str, Any]]:
    """The items other than ordinary dense tensors whose shapes start with a batch size."""
    rank, known, others = len(batch), None, []
    for key, value in values.items():
        if type(value) is not Tensor or value.is_nested:
            others.append((key, value))
        elif (shape := value.shape) != known:  # slicing a shape takes as long as all the rest
            if tuple(shape)[:rank] == batch:
                known = shape
            else:
                others.append((key, value))
    return others


def _is_child(value: Any, batch: Shape) -> bool:
    """Whether a value is an ordinary plain record of just this batch size."""
    return (
        type(value) is Record._classes.plain and value._batch == batch and type(value._data) is dict
    )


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


def as_tree(record: Record, with_undeclared: bool = False) -> Tree:
    """A record's entries, on their way into another class. `with_undeclared`: all keys stay."""
    entries = {
        k: as_tree(e, with_undeclared) if isinstance(e, Record) else e
        for k, e in record._data.items()
    }
    return Tree(
        entries, record._batch, record._names, undeclared=entries if with_undeclared else ()
    )


def batch_of(cls: type[Record], tree: Tree) -> Shape:
    """The batch size that a file states, or else that its fields imply."""
    if tree.batched or cls._schema is None or cls._schema.implied_batch(tree._data) is None:
        return tree._batch
    return cls._schema.infer_batch(tree._data)


def to_batch(batch_size: Any) -> Shape:
    """A user's batch size as a tuple."""
    if type(batch_size) in (list, tuple, torch.Size):
        for size in batch_size:
            if type(size) is not int or size < 0:
                break
        else:
            return tuple(batch_size)
    sizes = batch_size if isinstance(batch_size, Iterable) else (batch_size,)
    try:
        batch = tuple([s if isinstance(s, SIZES) else s.__index__() for s in sizes])
    except (AttributeError, TypeError):
        batch = (-1,)
    if isinstance(batch_size, str) or any([isinstance(size, bool) or size < 0 for size in batch]):
        raise mismatch("a batch_size of sizes, such as [128]", brief(batch_size))
    return batch


SIZES: Any = (int, torch.SymInt)
_CPU = torch.device("cpu")


def to_device(device: Device) -> torch.device:
    """A device as its tensors report it, so that `cuda` equals `cuda:0`."""
    if device == "cpu":
        return _CPU
    device = torch.device(device)
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    return torch.empty(0, device=device).device if device.index is None else device


def to_names(names: Sequence[str | None] | None, batch: Shape) -> Names | None:
    """A user's dimension names as a tuple."""
    if names is None:
        return None
    given = [name for name in names if name is not None]
    if (
        isinstance(names, str)
        or len(names) != len(batch)
        or not all([isinstance(name, str) for name in given])
        or len(set(given)) != len(given)
    ):
        expected = f"names: a distinct string, or None, for each dimension of {list(batch)}"
        raise mismatch(expected, brief(names))
    return tuple(names)


def shared_start(values: Mapping[str, Any]) -> Shape | None:
    """The leading sizes that all numbers, arrays and tensors in nested mappings share."""
    shared = None
    for value in values.values():
        if isinstance(value, Mapping):
            shape = shared_start(value)
        elif is_jagged(value):
            shape = (value.shape[0],)
        else:
            shape = value._extent() if isinstance(value, Leaf) else measure(value)
        if shape is not None:
            shared = shape if shared is None else common_start(shared, shape)
    return shared
