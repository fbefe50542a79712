"""Reading and changing a record by key."""

from __future__ import annotations

from collections.abc import Callable, Iterator, KeysView, Mapping, Sequence, Set
from typing import Any, TypeAlias

import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from .._base.errors import brief, mismatch
from .._base.keys import NestedKey, Patch, is_key, nest, to_path, unravel_key
from .._leaves import Leaf, NonTensorData, as_leaf, describe, is_mapping, run
from .._record import Changes, Record, entries_of
from .._record.entries import IsLeaf
from .._record.fast import peek, set_quickly, update_quickly
from .._record.forms import Form, get_in_form
from .._record.state import holds_values
from .._schema import UNSET
from .._storage.lazy.storage import Apart

_Source: TypeAlias = Mapping[Any, Any] | Record


class Keys(KeysView[Any]):
    """A record's keys, among which any spelling of a nested key is found."""

    __slots__ = ("_is_nested",)
    _mapping: Mapping[Any, Any]

    def __init__(self, entries: Mapping[Any, Any], is_nested: bool) -> None:
        self._mapping, self._is_nested = entries, is_nested

    def __iter__(self) -> Iterator[Any]:
        return iter(self._mapping)

    def __reversed__(self) -> Iterator[Any]:
        return reversed(list(self._mapping))  # type: ignore[no-any-return]

    def __contains__(self, key: object) -> bool:
        if type(key) is not str:
            key = unravel_key(key)  # type: ignore[arg-type]
            if type(key) is tuple and not self._is_nested:
                raise TypeError(f"{key!r} is a nested key; look in keys(include_nested=True)")
        return key in self._mapping

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Set) and set(self._mapping) == set(other)

    def __repr__(self) -> str:
        return f"Keys({list(self._mapping)})"


class KeyMethods(Record):
    """A key is a string, or a tuple of them for a nested record."""

    __slots__ = ()

    def __contains__(self, key: object) -> bool:
        if type(key) is not str and not is_key(key):
            raise mismatch("a key", brief(key), "`in` looks among a record's keys, not its rows")
        return self._has(to_path(key))

    def get(self, key: NestedKey, default: Any = UNSET, **form: Unpack[Form]) -> Any:
        """The value at a key, or `default`.

        Without a default, a key that is not there gives None in a plain record. In a typed one, a
        key that its class does not declare raises `KeyError`. Unlike `[key]`, a plain record gives
        what is not a tensor as `NonTensorData`, `MetaData` or `Rows`.

        `as_list`, `as_padded_tensor` and `as_nested_tensor` say how the tensors of a lazy stack's
        members are put together. An entry that is stored whole is given as it is.
        """
        if form:
            return get_in_form(self, to_path(key), default, form)
        entry = self._data.get(key) if type(key) is str else peek(self, key)
        if type(entry) is Tensor:
            return entry
        return self._get(to_path(key), default)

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
        listed = self._list_entries(include_nested, False, None, False, True)
        return tuple([(k, v) for k, v in listed.items() if KeyMethods.is_non_tensor(self, k)])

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
            return Keys(self._data, False)
        listed = self._list_entries(include_nested, leaves_only, is_leaf, sort, False)
        return Keys(listed, include_nested)

    def _ipython_key_completions_(self) -> list[str]:
        """What IPython and Jupyter offer after `record["`."""
        return list(self._data)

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
        return iter(self._list_entries(include_nested, leaves_only, is_leaf, sort, True).values())

    def items(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: IsLeaf = None,
        *,
        sort: bool = False,
    ) -> Iterator[tuple[Any, Any]]:
        """The pairs of `keys()` and `values()`."""
        return iter(self._list_entries(include_nested, leaves_only, is_leaf, sort, True).items())

    def set(
        self, key: NestedKey, item: Any, inplace: bool = False, *, non_blocking: bool = False
    ) -> Self:
        """Bind a key to a value. With `inplace`, copy into the entry if there is one.

        `non_blocking` has no effect on this or any other write: a copy between devices waits.
        """
        if not inplace:
            if set_quickly(self, key, item):
                return self
            self._check_unlocked(to_path(key)[:1])
        return self._update(nest([(key, item)]), inplace, merging=False)

    def setdefault(self, key: NestedKey, default: Any, inplace: bool = False) -> Any:
        """The value at a key, which is first `set` to `default` if it is not there."""
        if not self._has(path := to_path(key)):
            self._update(nest([(key, default)]), inplace, False)
        return self._value_at(path, True)

    def set_(self, key: NestedKey, item: Any, *, non_blocking: bool = False) -> Self:
        """Copy a value into an existing entry. `non_blocking` has no effect."""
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
        is_leaf: IsLeaf = None,
        update_batch_size: bool = False,
        ignore_lock: bool = False,
        **values: Any,
    ) -> Self:
        """Bind every key of a mapping or a record, and of the keywords. Nested records merge.

        Args:
            input_dict_or_td: The new values.
            clone: Bind copies of them.
            inplace: Copy into the entries that are there, and bind only the others.
            keys_to_update: Take only these keys.
            non_blocking: Has no effect.
            is_leaf: Picks by their class the nested records that are bound whole, and not merged.
            update_batch_size: Let plain records, nested ones too, take the batch sizes of those
                that are given.
            ignore_lock: As in tensordict, it does not lift a lock.
            values: More new values.
        """
        source = input_dict_or_td
        usual = not (clone or inplace or values or is_leaf) and keys_to_update is None
        if usual and update_quickly(self, source):
            return self
        changes = self._filter_changes(_given(source, values), keys_to_update)
        changes = _cloned(changes) if clone else changes
        if isinstance(source, Record):
            if update_batch_size and _differ_in_batch(self, source):
                if inplace or keys_to_update is not None:
                    given = "inplace=True" if inplace else "keys_to_update"
                    raise mismatch("an update of whole entries to another batch size", given)
                return self._update_resizing(source, changes)
            if any([a != b and a >= 0 <= b for a, b in zip(self._batch, source._batch)]):  # noqa: B905
                hint = "Pass update_batch_size=True to take that one"
                raise mismatch(f"the batch size {list(self._batch)}", describe(source), hint)
        if is_leaf is not None:
            return self._update(_merging(self, changes, is_leaf), inplace, merging=False)
        return self._update(changes, inplace, merging=True)

    def update_(
        self,
        input_dict_or_td: _Source | None = None,
        clone: bool = False,
        *,
        keys_to_update: Sequence[NestedKey] | None = None,
        non_blocking: bool = False,
        **values: Any,
    ) -> Self:
        """Copy values into existing entries. It works on a locked record.

        `clone` has no effect, as the values are copied anyway, and nor has `non_blocking`.
        """
        return self._write(self._filter_changes(_given(input_dict_or_td, values), keys_to_update))

    def copy_(self, tensordict: _Source, non_blocking: bool = False) -> Self:
        """The same as `update_`."""
        return self._write(entries_of(tensordict))

    def replace(self, changes: _Source | None = None, /, **values: Any) -> Self:
        """A shallow copy with other values at some keys. It works on a frozen record.

        A dict merges into a nested record, and a typed record takes its place.
        """
        given = self._make_patches(_given(changes, values), typed_too=False)
        return self._copy_replacing(given)

    def __replace__(self, /, **values: Any) -> Self:
        return KeyMethods.replace(self, values)  # for `copy.replace`

    def pop(self, key: NestedKey, default: Any = UNSET) -> Any:
        """Remove an entry and return its value. A typed record refuses unless it is optional."""
        path = to_path(key)
        if not self._has(path):
            return self._value_at(path, True) if default is UNSET else default
        value = self._value_at(path, True)
        value = value._fetch_local() if isinstance(value, Record) else value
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


def _given(source: Any, values: Changes) -> Changes:
    return {**({} if source is None else entries_of(source)), **values}


def _differ_in_batch(record: Record, source: Record) -> bool:
    """Here, or in nested records under one key."""
    return record._batch != source._batch or any(
        [
            _differ_in_batch(record._data[key], theirs)
            for key, theirs in source._data.items()
            if isinstance(theirs, Record) and key in record._data and record._is_record(key)
        ]
    )


def _merging(record: Record, changes: Changes, is_leaf: Callable[[type[Any]], bool]) -> Changes:
    """With patches in place of the nested records that are not leaves."""
    merged = dict(changes)
    for name, value in changes.items():
        key = record._key(name)
        merges = is_mapping(value) or (isinstance(value, Record) and not is_leaf(type(value)))
        if merges and key in record._data and record._is_record(key):
            merged[name] = Patch(_merging(record._data[key], entries_of(value), is_leaf))
    return merged


def _cloned(value: Any) -> Any:
    if type(value) in (dict, Patch):
        return type(value)({key: _cloned(item) for key, item in value.items()})
    if isinstance(value, Apart):
        return value.cloned()
    if isinstance(value, (Tensor, Leaf)):
        return as_leaf(value)._map(Tensor.clone)
    return value


class RekeyingMethods(KeyMethods):
    """None copies a tensor. A typed record refuses to change in place unless it still fits."""

    __slots__ = ()

    def rename_key_(self, old_key: NestedKey, new_key: NestedKey, safe: bool = False) -> Self:
        """Move an entry to another key. With `safe`, one that is there is not overwritten."""
        run(self._stage_moves({self._stored_path(to_path(old_key)): to_path(new_key)}, not safe))
        return self

    def filter_empty_(self) -> Self:
        """Remove the nested records that hold nothing."""
        empty = [p for p, e in self._walk() if isinstance(e, Record) and e._is_empty()]
        self._exclude_paths(empty, True)
        return self

    def create_nested(self, key: NestedKey) -> Self:
        """Bind a key to an empty record."""
        run(self._bind(nest([(key, {})])))
        return self

    def clear(self) -> Self:
        """Remove every entry."""
        self._remove([(key,) for key in self._data])
        return self

    def popitem(self) -> tuple[str, Any]:
        """Remove the last entry, and return its key and value."""
        keys = [key for key in self._data if self._has((key,))]
        if not keys:
            raise KeyError("the record is empty")
        return keys[-1], KeyMethods.pop(self, keys[-1])

    def cat_tensors(
        self, *keys: NestedKey, out_key: NestedKey, dim: int = 0, keep_entries: bool = False
    ) -> Self:
        """Put the concatenation of some tensors at a key, and remove them unless `keep_entries`."""
        return self._merge_tensors(torch.cat, keys, out_key, dim, keep_entries)

    def stack_tensors(
        self, *keys: NestedKey, out_key: NestedKey, dim: int = 0, keep_entries: bool = False
    ) -> Self:
        """Like `cat_tensors`, along a new dimension."""
        return self._merge_tensors(torch.stack, keys, out_key, dim, keep_entries)

    def _merge_tensors(self, join: Any, keys: Any, out_key: Any, dim: int, keep: bool) -> Self:

        def merge() -> None:
            paths, out = [self._stored_path(to_path(key)) for key in keys], to_path(out_key)
            joined = join([self._value_at(path, False) for path in paths], dim)
            gone = ([] if keep else paths) + ([out] if self._has(out) else [])
            run(self._add([(out, joined)], gone))

        self._run_undisturbed(merge)
        return self

    def cat_from_tensordict(
        self,
        dim: int = 0,
        *,
        sorted: bool | Sequence[NestedKey] | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """The concatenation of all tensors: as they come, by key if `sorted`, or of those keys."""
        return torch.cat(self._order_tensors(sorted), dim, out=out)

    def stack_from_tensordict(
        self,
        dim: int = 0,
        *,
        sorted: bool | Sequence[NestedKey] | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Like `cat_from_tensordict`, along a new dimension."""
        return torch.stack(self._order_tensors(sorted), dim, out=out)

    def _order_tensors(self, order: Any) -> list[Tensor]:
        if not isinstance(order, Sequence):
            order = KeyMethods.keys(self, True, True, sort=bool(order))
        return [self._value_at(to_path(key), False) for key in order]
