"""Reading and changing a record by key."""

from __future__ import annotations

from collections.abc import Callable, Iterator, KeysView, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor
from typing_extensions import Self

from .._base.errors import ValidationError, dotted, mismatch, under
from .._base.keys import NestedKey, Patch, Path, nest, to_path
from .._base.statements import Write, write_to_read
from .._leaves import Entry, Index, Leaf, NonTensorData, Step, as_leaf, describe, is_non_tensor, run
from .._schema import UNSET
from .._values.copying import copied, is_editable
from .fast import peek, set_quickly, update_quickly
from .record import Record, entries_of, holds_values, new
from .storage import REMOVE, Changes
from .writes import BINDING, Writable

if TYPE_CHECKING:
    from .._api.collection import TensorCollection, TensorDict

    _Source: TypeAlias = Mapping[Any, Any] | TensorCollection

IsLeaf: TypeAlias = Callable[[type[Any]], bool] | None


class Entries(Writable):
    """The methods that take keys. A key is a string, or a tuple of them for a nested record."""

    __slots__ = ()

    def _owner(self, path: Path) -> tuple[Entries, str]:
        """The record that has, or may have, the entry at a path, and its key there."""
        record = self
        for at, name in enumerate(path, 1):
            schema = record._schema
            key = name if schema is None else schema.aliases.get(name, name)
            if key not in record._data:
                if schema is None or key not in schema.fields:
                    raise record._missing(key)
                break
            if at < len(path):
                record = record._data[key]
                if not isinstance(record, Entries):
                    raise KeyError(f"{dotted(path)} is not there: {key!r} is {describe(record)}")
        return record, key

    def _find(self, path: Path) -> Entry:
        """The entry at a path; None for an optional field that is unset."""
        owner, key = self._owner(path)
        return owner._data.get(key)

    def _value_at(self, path: Path, wrapped: bool) -> Any:
        owner, key = self._owner(path)
        value = owner._value(key, owner._data.get(key), wrapped)
        is_scanned_here = self._scans and owner is not self and isinstance(value, Tensor)
        return self._value(key, value, wrapped) if is_scanned_here else value

    def _value(self, key: str, entry: Entry, wrapped: bool) -> Any:
        """An entry as users see it. `wrapped`: as a plain record's `get` gives it."""
        schema, value = self._schema, entry
        is_guarded = schema is not None and schema.check_values
        if isinstance(entry, Leaf):
            try:
                is_declared = schema is not None and key not in schema.loose
                wrapped = wrapped and schema is None
                value = entry._read() if is_declared else entry._undeclared(self._batch, wrapped)
            except ValidationError as error:
                raise ValidationError(under(key, error.errors), type(self).__name__) from None
            if not entry._numeric:
                is_guarded = is_editable(value)
        # `record.x += y` changes x before it is stored back, which may be refused.
        if is_guarded and write_to_read() is Write.AUGMENTATION:
            return value._map(Tensor.clone) if isinstance(value, Record) else copied(value)
        return value

    def _stored_path(self, path: Path) -> Path:
        key = self._key(path[0])
        child = self._data.get(key) if len(path) > 1 else None
        return (key, *(child._stored_path(path[1:]) if isinstance(child, Entries) else path[1:]))

    def _has(self, path: Path) -> bool:
        key, keys = self._key(path[0]), self._data.keys()
        if len(path) == 1 or key not in keys:
            return key in keys
        child = self._data[key]
        return isinstance(child, Entries) and child._has(path[1:])

    def _has_anywhere(self, path: Path) -> bool:
        """Like `_has`, but in a lazy stack one member that has it is enough."""
        try:
            return self._find(path) is not None
        except KeyError:
            return False

    def _is_empty(self) -> bool:
        return all([isinstance(e, Entries) and e._is_empty() for e in self._data.values()])

    def _is_declared(self, path: Path) -> bool:
        """Whether a schema has the last word on a path that is not there."""
        child = self._data.get(self._key(path[0])) if len(path) > 1 else None
        return child._is_declared(path[1:]) if isinstance(child, Entries) else bool(self._schema)

    def __contains__(self, key: object) -> bool:
        return self._has(to_path(key))

    def get(self, key: NestedKey, default: Any = UNSET) -> Any:
        """The value at a key, or `default`.

        Without a default, a key that is not there gives None in a plain record. In a typed one, a
        key that its class does not declare raises `KeyError`. Unlike `[key]`, a plain record gives
        what is not a tensor as `NonTensorData`, `MetaData` or `Rows`.
        """
        entry = self._data.get(key) if type(key) is str else peek(self, key)
        if type(entry) is Tensor:
            return entry
        return self._get(to_path(key), default)

    def _get(self, path: Path, default: Any, wrapped: bool = True) -> Any:
        if self._has(path) or (default is UNSET and self._is_declared(path)):
            return self._value_at(path, wrapped)
        return None if default is UNSET else default

    def get_non_tensor(self, key: NestedKey, default: Any = UNSET) -> Any:
        """Like `get`, without the wrapper of a value that is not a tensor."""
        return self._get(to_path(key), default, False)

    def set_non_tensor(self, key: NestedKey, value: Any) -> Self:
        """Bind a key to an object as every row's value, even if it is a number or a list."""
        return self._update(nest([(key, NonTensorData(value))]), False, False)

    def is_non_tensor(self, key: NestedKey) -> bool:
        """Whether an entry is metadata, or has an object for each row."""
        return not holds_values(self._find(to_path(key)))

    def non_tensor_items(self, include_nested: bool = False) -> tuple[tuple[Any, Any], ...]:
        """The `items` that are metadata, or have an object for each row."""
        listed = self._listed(include_nested, False, None, False, True)
        return tuple([(key, value) for key, value in listed.items() if is_non_tensor(value)])

    def _listed(
        self,
        nested: bool,
        leaves_only: bool,
        is_leaf: IsLeaf,
        sort: bool,
        reading: bool,
        path: Path = (),
    ) -> dict[Any, Any]:
        """The entries by nested key; with `reading`, their values."""
        data, found = self._data, {}
        is_whole = type(data) is dict or reading or is_leaf or not self._is_remote
        for key in sorted(data.keys()) if sort else data.keys():
            entry = data[key] if is_whole else self._storage.outline(key)
            full = path + (key,) if path else key
            if type(entry) is Tensor and is_leaf is None:
                found[full] = entry
                continue
            is_record = isinstance(entry, Entries)
            value = (
                self._value(key, entry, True) if (reading or is_leaf) and not is_record else entry
            )
            leaf = is_leaf(type(value)) if is_leaf else not is_record and holds_values(entry)
            if sort and (leaf or not leaves_only):
                found[full] = value
            if nested and is_record and not leaf:
                found |= entry._listed(nested, leaves_only, is_leaf, sort, reading, (*path, key))
            if leaf or not leaves_only:
                found[full] = value
        return found

    def keys(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: IsLeaf = None,
        *,
        sort: bool = False,
    ) -> KeysView[Any]:
        """The stored keys. Nested ones are tuples.

        `leaves_only` keeps those of tensors, or of the values whose class `is_leaf` takes.
        """
        if not (include_nested or leaves_only or sort):
            return self._data.keys()
        return self._listed(include_nested, leaves_only, is_leaf, sort, False).keys()

    @property
    def sorted_keys(self) -> list[str]:
        """The keys in alphabetical order."""
        return sorted(self._data.keys())

    def values(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: IsLeaf = None,
        *,
        sort: bool = False,
    ) -> Iterator[Any]:
        """What `get` gives for each of `keys()`."""
        return iter(self._listed(include_nested, leaves_only, is_leaf, sort, True).values())

    def items(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: IsLeaf = None,
        *,
        sort: bool = False,
    ) -> Iterator[tuple[Any, Any]]:
        """The pairs of `keys()` and `values()`."""
        return iter(self._listed(include_nested, leaves_only, is_leaf, sort, True).items())

    def set(self, key: NestedKey, item: Any, inplace: bool = False) -> Self:
        """Bind a key to a value. With `inplace`, copy into the entry if there is one."""
        if not inplace and set_quickly(self, key, item):
            return self
        return self._update(nest([(key, item)]), inplace, merging=False)

    def setdefault(self, key: NestedKey, default: Any) -> Any:
        """The value at a key, which is first bound to `default` if it is not there."""
        if not self._has(path := to_path(key)):
            self._update(nest([(key, default)]), False, False)
        return self._value_at(path, True)

    def set_(self, key: NestedKey, item: Any) -> Self:
        """Copy a value into an existing entry."""
        return self._write(nest([(key, item)]))

    def fill_(self, key: NestedKey, value: complex) -> Self:
        """Fill an existing tensor, or every tensor of a nested record, with a number."""
        return self._write(nest([(key, value)]))

    def zero_(self) -> Self:
        """Fill every tensor with zeros."""
        return self._write(0)

    def update(
        self,
        input_dict_or_td: _Source | None = None,
        clone: bool = False,
        inplace: bool = False,
        *,
        keys_to_update: Sequence[NestedKey] | None = None,
        non_blocking: bool = False,
        update_batch_size: bool = False,
        **values: Any,
    ) -> Self:
        """Bind every key of a mapping or a record, and of the keywords. Nested records merge.

        Args:
            input_dict_or_td: The new values.
            clone: Bind copies of them.
            inplace: Copy into the entries that are there, and bind only the others.
            keys_to_update: Take only these keys.
            non_blocking: Taken for tensordict's sake; a move to the record's device still blocks.
            update_batch_size: Let a plain record take the batch size of the one that is given.
            values: More new values.
        """
        source = input_dict_or_td
        usual = not (clone or inplace or values) and keys_to_update is None
        if usual and update_quickly(self, source):
            return self
        if update_batch_size and isinstance(source, Record) and source._batch != self._batch:
            self._check_resizable(source._batch)
            kept = {key: entry for key, entry in self._data.items() if key not in source._data}
            resized = self._classes.plain(kept, source._batch, self._device, source._names)
            return self._become(
                resized.update(source, clone, keys_to_update=keys_to_update, **values)
            )
        changes = self._only(_given(input_dict_or_td, values), keys_to_update)
        return self._update(_cloned(changes) if clone else changes, inplace, merging=True)

    def update_(
        self,
        input_dict_or_td: _Source | None = None,
        *,
        keys_to_update: Sequence[NestedKey] | None = None,
        non_blocking: bool = False,
        **values: Any,
    ) -> Self:
        """Copy values into existing entries. It works on a locked record."""
        return self._write(self._only(_given(input_dict_or_td, values), keys_to_update))

    def copy_(self, tensordict: _Source, non_blocking: bool = False) -> Self:
        """The same as `update_`."""
        return self._write(entries_of(tensordict))

    def _check_resizable(self, batch: tuple[int, ...]) -> None:
        if self._schema is not None or not (type(self._data) is dict or self._storage.is_direct):
            hint = "A typed record's, or a view's, changes only through reshape() and the like"
            raise mismatch(f"batch size {list(self._batch)}", str(list(batch)), hint)
        self._check_unlocked(["batch_size"])

    def _become(self, other: Record) -> Self:
        """Take the entries, batch size and names of a new plain record."""
        if type(self._data) is not dict:
            self._storage.abandon()
        self._data, self._batch = dict(other._data), other._batch
        self._change_traits(names=other._names)
        return self

    def _receive(self, result: Record, replacing: bool) -> Self:
        """Hold a result, as for `out=`: copied in, or with `replacing`, in place of all else."""
        if not replacing:
            if result._batch != self._batch:
                raise mismatch(f"an out of batch size {list(result._batch)}", describe(self))
            return self._update(dict(result._data), True, True)
        if result._batch != self._batch:
            self._check_resizable(result._batch)
            return self._become(result)
        run(self._bind({**dict.fromkeys(self._data, REMOVE), **result._data}))
        return self

    def replace(self, changes: _Source | None = None, /, **values: Any) -> Self:
        """A shallow copy with other values at some keys. It works on a frozen record.

        A dict merges into a nested record, and a typed record takes its place.
        """
        given = self._merging(_given(changes, values), typed_too=False)
        return self._replaced(given)

    def __replace__(self, /, **values: Any) -> Self:
        return Entries.replace(self, values)  # for `copy.replace`

    def _replaced(self, changes: Changes) -> Self:
        record: Self = self._copy()
        changes = self._schema.stored(changes) if self._schema else changes
        nested = {
            key: record._data[key]._replaced(nest(value.items()))
            for key, value in changes.items()
            if isinstance(value, Patch) and isinstance(record._data.get(key), Entries)
        }
        run(self._screened(partial(record._bind_here, {**changes, **nested}), BINDING)[1])
        return record

    def _only(self, changes: Changes, keys: Sequence[NestedKey] | None) -> Changes:
        if keys is None:
            return changes
        groups, kept = self._grouped([to_path(key) for key in keys]), {}
        for name, value in changes.items():
            rests, child = groups.get(self._key(name)), self._data.get(self._key(name))
            if rests and all(rests):
                child = child if isinstance(child, Entries) else self._classes.plain()
                kept[name] = child._only(entries_of(value), rests)
            elif rests:
                kept[name] = value
        return kept

    def _write(self, values: Any) -> Self:
        self._write_rows(Index.whole(self._batch), values, BINDING)
        return self

    def _update(self, changes: Changes, inplace: bool, merging: bool) -> Self:
        stage = partial(self._stage_update, changes, inplace, merging)
        if inplace or type(self._data) is not dict:
            self._exclusively(stage)
        else:
            run(stage())
        return self

    def _stage_update(self, changes: Changes, inplace: bool, merging: bool) -> list[Step]:
        steps = []
        if inplace:
            existing, changes = self._split_by_presence(changes)
            steps = self._put_rows(Index.whole(self._batch), existing, BINDING)
        return steps + self._bind(self._merging(changes, typed_too=True) if merging else changes)

    def _merging(self, changes: Changes, typed_too: bool) -> Changes:
        """Turn what is given for an existing nested record into a patch of it."""
        merged = dict(changes)
        for name, value in changes.items():
            key = self._key(name)
            merges = isinstance(value, Mapping) or (
                isinstance(value, Record) and (typed_too or value._schema is None)
            )
            if merges and key in self._data and self._is_record(key):
                merged[name] = Patch(self._data[key]._merging(entries_of(value), typed_too))
        return merged

    def _split_by_presence(self, changes: Changes) -> tuple[Changes, Changes]:
        existing, missing = {}, {}
        for name, value in changes.items():
            key = self._key(name)
            if key not in self._data:
                missing[name] = value
            elif isinstance(value, (Mapping, Record)) and self._is_record(key):
                existing[name], rest = self._data[key]._split_by_presence(entries_of(value))
                if rest:
                    missing[name] = Patch(rest)
            else:
                existing[name] = value
        return existing, missing

    def pop(self, key: NestedKey, default: Any = UNSET) -> Any:
        """Remove an entry and return its value. A typed record refuses unless it is optional."""
        path = to_path(key)
        if not self._has(path):
            return self._value_at(path, True) if default is UNSET else default
        value = self._value_at(path, True)
        value = value._dense() if isinstance(value, Record) and value._is_remote else value
        self._remove([path])
        return value

    def del_(self, key: NestedKey) -> Self:
        """Remove an entry. A typed record refuses unless it is optional."""
        self.__delitem__(key)
        return self

    def __delitem__(self, key: NestedKey) -> None:
        path = to_path(key)
        if self._find(path) is not None:
            self._remove([path])

    def _remove(self, paths: Sequence[Path]) -> None:
        run(self._bind(nest([(path, REMOVE) for path in paths])))

    def select(
        self,
        *keys: NestedKey,
        inplace: bool = False,
        strict: bool = True,
        as_tensordict: bool = True,
    ) -> TensorDict:
        """A plain record of these keys alone, around the same tensors.

        Args:
            keys: The keys.
            inplace: Remove the others from this record instead.
            strict: Raise `KeyError` for a key that is not there.
            as_tensordict: If false, keep the class, which refuses unless the others are optional.
        """
        if as_tensordict and not inplace:
            return self._kept(keys, True, strict)
        paths = [to_path(key) for key in keys]
        for path in paths if strict else ():
            self._owner(path)
        others = self._others([path for path in paths if self._has_anywhere(path)])
        if inplace:
            return self._without(others, True)
        return self._replaced(nest([(path, REMOVE) for path in others]))  # type: ignore[return-value]

    def exclude(self, *keys: NestedKey, inplace: bool = False) -> TensorDict:
        """A plain record without these keys, around the same tensors.

        A plain record ignores keys that are not there; a typed one raises for undeclared ones.
        """
        if not inplace:
            return self._kept(keys, False, True)
        paths = [to_path(key) for key in keys]
        for path in paths:
            if self._is_declared(path):
                self._owner(path)
        return self._without(paths, inplace)

    def _grouped(self, paths: Sequence[Path]) -> dict[str, list[Path]]:
        """The rests of paths, by their first key."""
        groups: dict[str, list[Path]] = {}
        for path in paths:
            groups.setdefault(self._key(path[0]), []).append(path[1:])
        return groups

    def _others(self, paths: Sequence[Path]) -> list[Path]:
        """The paths to remove, so that only these are left."""
        groups = self._grouped(paths)
        others: list[Path] = [(key,) for key in self._data if key not in groups]
        for key, rests in groups.items():
            if all(rests):
                others += [(key, *path) for path in self._data[key]._others(rests)]
        return others

    def _without(self, paths: Sequence[Path], inplace: bool) -> TensorDict:
        if not inplace:
            return self._kept(paths, False, False)
        found = {path for path in paths if self._has_anywhere(path)}
        outermost = {p for p in found if not any([p[:n] in found for n in range(1, len(p))])}
        self._remove(list(outermost))
        return self  # type: ignore[return-value]

    def _kept(self, keys: Sequence[NestedKey], keeping: bool, strict: bool) -> TensorDict:
        """A plain record with only what is at these keys, or with all else.

        `strict` raises for a key that a schema does not declare, or that is to be kept and absent.
        """
        source, schema = self._data, self._schema
        whole: list[str] = []
        inner: dict[str, list[Path]] = {}
        for key in keys:
            name, rest = (key, ()) if type(key) is str else ((path := to_path(key))[0], path[1:])
            name = name if schema is None else schema.aliases.get(name, name)
            if name not in source:
                if strict and (keeping if schema is None else name not in schema.fields):
                    raise self._missing(name)
            elif not rest:
                whole.append(name)
            elif isinstance(source[name], Record):
                inner.setdefault(name, []).append(rest)
            elif strict and keeping:
                self._owner(path)
        data = {name: source[name] for name in whole} if keeping else dict(source)
        for name in () if keeping else whole:
            data.pop(name, None)
        for name, entry in data.items():
            if (
                type(entry) is not Tensor
                and isinstance(entry, Leaf)
                and (keeping or name not in inner or not isinstance(entry, Record))
            ):
                data[name] = entry._shallow()
        for name, rests in inner.items():
            if name not in whole and (
                (child := source[name]._kept(rests, keeping, strict))._data or not keeping
            ):
                data[name] = child
        return new(self._classes.plain, data, self._batch, self._traits and self._derived_traits())


def _given(source: Any, values: Changes) -> Changes:
    return {**({} if source is None else entries_of(source)), **values}


def _cloned(value: Any) -> Any:
    if type(value) in (dict, Patch):
        return type(value)({key: _cloned(item) for key, item in value.items()})
    if isinstance(value, (Tensor, Leaf)):
        return as_leaf(value)._map(Tensor.clone)
    return value
