"""Reading and changing a record by key."""

from __future__ import annotations

from collections.abc import Iterator, KeysView, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor
from typing_extensions import Self

from .._errors import dotted
from .._keys import NestedKey, Patch, Path, from_path, nest, to_path
from .._leaves import Entry, Index, Leaf, as_leaf, describe, run
from .._schema import UNSET
from .._storage import REMOVE, Changes
from .core import Core, entries_of, holds_values, new, read
from .writes import BINDING, Writable

if TYPE_CHECKING:
    from .collection import TensorCollection, TensorDict

    _Source: TypeAlias = Mapping[Any, Any] | TensorCollection


class Entries(Writable):
    """The methods that take keys. A key is a string, or a tuple of them for a nested record."""

    __slots__ = ()

    def _key(self, name: str) -> str:
        return name if self._schema is None else self._schema.aliases.get(name, name)

    def _find(self, path: Path) -> Entry:
        """The entry at a path; None for an optional field that is unset."""
        key = self._key(path[0])
        if key not in self._data:
            if self._schema is None or key not in self._schema.fields:
                raise self._missing(key)
            return None
        entry = self._data[key]
        if len(path) == 1:
            return entry
        if not isinstance(entry, Entries):
            raise KeyError(f"{dotted(path)} is not there: {key!r} is {describe(entry)}")
        return entry._find(path[1:])

    def _has(self, path: Path) -> bool:
        key = self._key(path[0])
        if len(path) == 1 or key not in self._data:
            return key in self._data
        child = self._data[key]
        return isinstance(child, Entries) and child._has(path[1:])

    def _is_declared(self, path: Path) -> bool:
        """Whether a schema has the last word on a path that is not there."""
        child = self._data.get(self._key(path[0])) if len(path) > 1 else None
        return child._is_declared(path[1:]) if isinstance(child, Entries) else bool(self._schema)

    def __contains__(self, key: object) -> bool:
        return self._has(to_path(key))

    def get(self, key: NestedKey, default: Any = UNSET) -> Any:
        """The value at a key, or `default`.

        Without a default, a key that is not there gives None in a plain record. In a typed one, a
        key that its class does not declare raises `KeyError`.
        """
        return self._get(to_path(key), default)

    def _get(self, path: Path, default: Any) -> Any:
        if self._has(path) or (default is UNSET and self._is_declared(path)):
            return read(self._find(path))
        return None if default is UNSET else default

    def _listed(self, nested: bool, leaves_only: bool, sort: bool) -> list[tuple[Any, Entry]]:
        found = self._walk() if nested else [((key,), entry) for key, entry in self._data.items()]
        if leaves_only:
            found = [(p, e) for p, e in found if holds_values(e) and not isinstance(e, Core)]
        if sort:
            found.sort(key=lambda item: item[0])
        return [(from_path(path), entry) for path, entry in found]

    def keys(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> KeysView[Any]:
        """The stored keys. Nested ones are tuples; `leaves_only` keeps those of tensors."""
        if not (include_nested or leaves_only or sort):
            return self._data.keys()
        return dict(self._listed(include_nested, leaves_only, sort)).keys()

    def values(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> Iterator[Any]:
        """The values of `keys()`."""
        return iter([read(entry) for _, entry in self._listed(include_nested, leaves_only, sort)])

    def items(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> Iterator[tuple[Any, Any]]:
        """The pairs of `keys()` and `values()`."""
        listed = self._listed(include_nested, leaves_only, sort)
        return iter([(key, read(entry)) for key, entry in listed])

    def set(self, key: NestedKey, item: Any, inplace: bool = False) -> Self:
        """Bind a key to a value. With `inplace`, copy into the entry if there is one."""
        return self._update(nest([(key, item)]), inplace, merging=False)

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
        **values: Any,
    ) -> Self:
        """Bind every key of a mapping or a record, and of the keywords. Nested records merge.

        Args:
            input_dict_or_td: The new values.
            clone: Bind copies of them.
            inplace: Copy into the entries that are there, and bind only the others.
            keys_to_update: Take only these keys.
            values: More new values.
        """
        changes = self._only(_given(input_dict_or_td, values), keys_to_update)
        return self._update(_cloned(changes) if clone else changes, inplace, merging=True)

    def update_(
        self,
        input_dict_or_td: _Source | None = None,
        *,
        keys_to_update: Sequence[NestedKey] | None = None,
        **values: Any,
    ) -> Self:
        """Copy values into existing entries. It works on a locked record."""
        return self._write(self._only(_given(input_dict_or_td, values), keys_to_update))

    def replace(self, changes: _Source | None = None, /, **values: Any) -> Self:
        """A shallow copy with other values at some keys. It works on a frozen record.

        A dict merges into a nested record, and a typed record takes its place.
        """
        given = self._merging(_given(changes, values), typed_too=False)
        return self._replaced(given)

    def _replaced(self, changes: Changes) -> Self:
        record: Self = self._copy()
        changes = self._schema.stored(changes) if self._schema else changes
        nested = {
            key: record._data[key]._replaced(nest(value.items()))
            for key, value in changes.items()
            if isinstance(value, Patch) and isinstance(record._data.get(key), Entries)
        }
        run(record._bind_here({**changes, **nested}, self._passed_down(BINDING))[1])
        return record

    def _only(self, changes: Changes, keys: Sequence[NestedKey] | None) -> Changes:
        if keys is None:
            return changes
        groups, kept = self._grouped([to_path(key) for key in keys]), {}
        for name, value in changes.items():
            rests, child = groups.get(self._key(name)), self._data.get(self._key(name))
            if rests and all(rests):
                child = child if isinstance(child, Entries) else self._plain()
                kept[name] = child._only(entries_of(value), rests)
            elif rests:
                kept[name] = value
        return kept

    def _write(self, values: Any) -> Self:
        run(self._put_rows(Index.whole(self._batch), values, BINDING))
        return self

    def _update(self, changes: Changes, inplace: bool, merging: bool) -> Self:
        steps = []
        if inplace:
            existing, changes = self._split_by_presence(changes)
            steps = self._put_rows(Index.whole(self._batch), existing, BINDING)
        run(steps + self._bind(self._merging(changes, typed_too=True) if merging else changes))
        return self

    def _merging(self, changes: Changes, typed_too: bool) -> Changes:
        """Turn what is given for an existing nested record into a patch of it."""
        merged = dict(changes)
        for name, value in changes.items():
            key = self._key(name)
            merges = isinstance(value, Mapping) or (
                isinstance(value, Core) and (typed_too or value._schema is None)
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
            elif isinstance(value, (Mapping, Core)) and self._is_record(key):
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
            return self._find(path) if default is UNSET else default
        value = read(self._find(path))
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

    def select(self, *keys: NestedKey, inplace: bool = False, strict: bool = True) -> TensorDict:
        """A plain record of these keys alone, around the same tensors.

        With `strict`, a key that is not there raises `KeyError`. With `inplace`, the other keys
        are removed from this record instead.
        """
        paths = [to_path(key) for key in keys]
        for path in paths if strict else ():
            self._find(path)
        return self._without(self._others([path for path in paths if self._has(path)]), inplace)

    def exclude(self, *keys: NestedKey, inplace: bool = False) -> TensorDict:
        """A plain record without these keys, around the same tensors.

        A plain record ignores keys that are not there; a typed one raises for undeclared ones.
        """
        paths = [to_path(key) for key in keys]
        for path in paths:
            if self._is_declared(path):
                self._find(path)
        return self._without([path for path in paths if self._has(path)], inplace)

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
        if inplace:
            outermost = {p for p in paths if not any([p[:n] in paths for n in range(1, len(p))])}
            self._remove(list(outermost))
            return self  # type: ignore[return-value]
        groups, data = self._grouped(paths), {}
        for key in self._data:
            if key not in groups:
                entry = self._data[key]
                data[key] = entry._copy() if isinstance(entry, Core) else entry
            elif all(groups[key]):
                data[key] = self._data[key]._without(groups[key], False)
        return new(self._plain, data, self._batch, self._derived_traits())


def _given(source: Any, values: Changes) -> Changes:
    return {**({} if source is None else entries_of(source)), **values}


def _cloned(value: Any) -> Any:
    if type(value) in (dict, Patch):
        return type(value)({key: _cloned(item) for key, item in value.items()})
    if isinstance(value, (Tensor, Leaf)):
        return as_leaf(value)._map(Tensor.clone)
    return value
