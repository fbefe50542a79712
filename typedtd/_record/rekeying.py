"""Moving entries to other keys, and between records."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import dotted, gather, mismatch
from .._base.keys import NestedKey, Patch, Path, nest, to_path
from .._leaves import Entry, Step, as_leaf, describe, run
from .._values import same_value
from .entries import Entries
from .record import Record, holds_values, new
from .storage import REMOVE

if TYPE_CHECKING:
    from .._api.collection import TensorCollection, TensorDict


class Rekeying(Entries):
    """None copies a tensor. A typed record refuses to change in place unless it still fits."""

    __slots__ = ()

    def _plain_of(self, pairs: Iterable[tuple[NestedKey, Entry]]) -> TensorDict:
        """A plain record of these entries, with this one's batch size, names and device."""
        try:
            values = nest(pairs)
        except ValueError as error:
            raise KeyError(str(error)) from None
        return self._classes.plain(values, self._batch, self._device, self._names)

    def flatten_keys(self, separator: str = ".", inplace: bool = False) -> TensorDict:
        """A plain record without nested ones, whose keys are the joined paths."""
        record = self._flat(separator)
        return self._receive(record, True) if inplace else record  # type: ignore[return-value]

    def _flat(self, separator: str) -> TensorDict:
        data: dict[str, Entry] = {}
        if self._flatten_into(data, "", separator) > len(data):
            paths = [p for p, entry in self._walk() if not isinstance(entry, Record)]
            [(key, _)] = Counter(map(separator.join, paths)).most_common(1)
            raise KeyError(f"two entries would have the key {key!r}; try another separator")
        return new(self._classes.plain, data, self._batch, self._traits and self._derived_traits())

    def _flatten_into(self, data: dict[str, Entry], prefix: str, separator: str) -> int:
        """Returns how many entries it has added."""
        count = len(self._data)
        for key, entry in self._data.items():
            if type(entry) is Tensor or not isinstance(entry, Rekeying):
                data[prefix + key] = entry
            else:
                count += entry._flatten_into(data, prefix + key + separator, separator) - 1
        return count

    def unflatten_keys(self, separator: str = ".", inplace: bool = False) -> TensorDict:
        """A plain record in which keys that hold the separator are nested keys."""
        record = self._unflat(separator)
        return self._receive(record, True) if inplace else record  # type: ignore[return-value]

    def _unflat(self, separator: str) -> TensorDict:
        data = self._copy(plain=True)._data
        record = self._plain_of([(key, e) for key, e in data.items() if separator not in key])
        split = [(tuple(key.split(separator)), e) for key, e in data.items() if separator in key]
        run(record._add(split))
        return record

    def _add(self, pairs: Sequence[tuple[Path, Entry]], gone: Sequence[Path] = ()) -> list[Step]:
        """Stage binding entries to keys that must be free once those that are `gone` are."""
        for path, _ in pairs:
            self._check_free(path, gone)
        # What lies above, at or below a new key is replaced, and need not be removed.
        removed = [old for old in gone if not any([_in_line(old, path) for path, _ in pairs])]
        try:
            changes = nest([*[(path, REMOVE) for path in removed], *pairs])
        except ValueError as error:
            raise KeyError(str(error)) from None
        for old in gone:
            _replace_whole(changes, old)
        return self._bind(changes)

    def _check_free(self, path: Path, gone: Sequence[Path]) -> None:
        for length in range(1, len(path) + 1):
            head = path[:length]
            if head in gone or not self._has(head):
                return
            if head == path or not isinstance(self._find(head), Record):
                raise KeyError(f"{dotted(path)} would overwrite {dotted(head)}")

    def _moves(self, moves: Mapping[Path, Path], overwriting: bool) -> list[Step]:
        """Stage moving entries to other keys, all at once."""
        pairs = [(path, self._find(old)) for old, path in moves.items()]
        taken = [path for path in moves.values() if overwriting and self._has(path)]
        return self._add(pairs, [*moves, *taken])

    def rename_key_(self, old_key: NestedKey, new_key: NestedKey, safe: bool = False) -> Self:
        """Move an entry to another key. With `safe`, one that is there is not overwritten."""
        run(self._moves({self._stored_path(to_path(old_key)): to_path(new_key)}, not safe))
        return self

    def rename_keys(self, mapping: Mapping[Any, NestedKey], *, strict: bool = True) -> TensorDict:
        """A plain record with entries under other keys. `strict` wants each old one there."""
        moves = {self._stored_path(to_path(old)): to_path(key) for old, key in mapping.items()}
        moves = {old: path for old, path in moves.items() if strict or self._has(old)}
        record: TensorDict = self._copy(plain=True)
        run(record._moves(moves, overwriting=False))
        return record

    def split_keys(
        self, *key_sets: Sequence[NestedKey], inplace: bool = False, strict: bool = True
    ) -> tuple[TensorDict, ...]:
        """A plain record for each set of keys, and last the rest; with `inplace`, this record."""
        parts = [Entries.select(self, *keys, strict=strict) for keys in key_sets]
        paths = [path for keys in key_sets for path in map(to_path, keys) if self._has(path)]
        return (*parts, self._without(self._with_emptied(paths), inplace))

    def separates(self, *keys: NestedKey, strict: bool = True) -> TensorDict:
        """Remove these keys, and return them as a plain record."""
        return Rekeying.split_keys(self, keys, inplace=True, strict=strict)[0]

    def _with_emptied(self, paths: list[Path]) -> list[Path]:
        """The paths, and those of the nested records that would be left with nothing."""
        gone = {self._stored_path(path) for path in paths}
        for path, entry in self._walk():
            keys = entry._data if isinstance(entry, Record) else ()
            if keys and all([(*path, key) in gone for key in keys]):
                gone.add(path)
        return list(gone)

    def union(self, *others: TensorCollection) -> TensorDict:
        """A plain record of the entries of all. Those under one key must be equal."""
        record: TensorDict = self._dense()._copy(plain=True)
        for other in others:
            record._unite(other)
        return record

    def _unite(self, other: Any) -> None:
        if not isinstance(other, Record) or other._batch != self._batch:
            raise mismatch(f"a record of batch size {list(self._batch)}", describe(other))

        def unite(key: str, theirs: Entry) -> None:
            if key not in self._data:
                self._data[key] = self._placed(theirs)
            elif isinstance(ours := self._data[key], Rekeying):
                ours._unite(theirs)
            elif not _equal(ours, theirs, self._batch):
                raise mismatch(f"the same {describe(ours)} in both", f"another {describe(theirs)}")

        gather(other._dense()._copy(plain=True)._data.items(), unite, "union")

    def filter_non_tensor_data(self) -> TensorDict:
        """A plain record of the tensors alone."""
        return self._without([p for p, e in self._walk() if not holds_values(e)], False)

    def filter_empty_(self) -> Self:
        """Remove the nested records that hold nothing."""
        empty = [p for p, e in self._walk() if isinstance(e, Entries) and e._is_empty()]
        self._without(empty, True)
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
        return keys[-1], Entries.pop(self, keys[-1])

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
        paths, out = [self._stored_path(to_path(key)) for key in keys], to_path(out_key)
        joined = join([self._value_at(path, False) for path in paths], dim)
        gone = ([] if keep else paths) + ([out] if self._has(out) else [])
        run(self._add([(out, joined)], gone))
        return self

    def cat_from_tensordict(
        self,
        dim: int = 0,
        *,
        sorted: bool | Sequence[NestedKey] | None = None,
    ) -> Tensor:
        """The concatenation of all tensors: as they come, by key if `sorted`, or of those keys."""
        return torch.cat(self._ordered(sorted), dim)

    def stack_from_tensordict(
        self,
        dim: int = 0,
        *,
        sorted: bool | Sequence[NestedKey] | None = None,
    ) -> Tensor:
        """Like `cat_from_tensordict`, along a new dimension."""
        return torch.stack(self._ordered(sorted), dim)

    def _ordered(self, order: Any) -> list[Tensor]:
        if not isinstance(order, Sequence):
            order = Entries.keys(self, True, True, sort=bool(order))
        return [self._value_at(to_path(key), False) for key in order]


def _replace_whole(changes: dict[str, Any], path: Path) -> None:
    """Let new keys below a path make a new record there, and not patch what is leaving."""
    inner = changes.get(path[0])
    if isinstance(inner, dict) and len(path) > 1:
        _replace_whole(inner, path[1:])
    elif isinstance(inner, Patch):
        changes[path[0]] = dict(inner)


def _in_line(one: Path, other: Path) -> bool:
    return one[: len(other)] == other[: len(one)]


def _equal(ours: Entry, theirs: Entry, batch: tuple[int, ...]) -> bool:
    one, other = as_leaf(ours), as_leaf(theirs)
    if not (holds_values(one) or holds_values(other)):
        return bool(one._equals(other, batch).all())
    return ours is theirs or (one._same(other) and same_value(one._payload(), other._payload()))
