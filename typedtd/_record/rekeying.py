"""The rekey primitive: the same entries, or some of them, under other keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._base.errors import dotted, gather, mismatch
from .._base.keys import NestedKey, Patch, Path, nest, to_path
from .._leaves import Entry, Leaf, Step, as_leaf, describe, run
from .._values import same_value
from .base import RecordBase
from .entries import EntryPrimitives
from .state import holds_values, new
from .storage import REMOVE


class RekeyPrimitives(EntryPrimitives):
    """None copies a tensor."""

    __slots__ = ()

    def _plain_of(self, pairs: Iterable[tuple[NestedKey, Entry]]) -> Any:
        """A plain record of these entries, with this one's batch size, names and device."""
        try:
            values = nest(pairs)
        except ValueError as error:
            raise KeyError(str(error)) from None
        return RecordBase._classes.plain(values, self._batch, self._device, self._names)

    def _flatten_keys(self, separator: str) -> Any:
        data: dict[str, Entry] = {}
        if self._flatten_into(data, "", separator) > len(data):
            paths = [p for p, entry in self._walk() if not isinstance(entry, RecordBase)]
            [(key, _)] = Counter(map(separator.join, paths)).most_common(1)
            raise KeyError(f"two entries would have the key {key!r}; try another separator")
        return new(
            RecordBase._classes.plain, data, self._batch, self._traits and self._derived_traits()
        )

    def _flatten_into(self, data: dict[str, Entry], prefix: str, separator: str) -> int:
        """Returns how many entries it has added."""
        count = len(self._data)
        for key, entry in self._data.items():
            if type(entry) is Tensor or not isinstance(entry, RekeyPrimitives):
                data[prefix + key] = entry
            else:
                count += entry._flatten_into(data, prefix + key + separator, separator) - 1
        return count

    def _unflatten_keys(self, separator: str) -> Any:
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
            if head == path or not isinstance(self._find(head), RecordBase):
                raise KeyError(f"{dotted(path)} would overwrite {dotted(head)}")

    def _stage_moves(self, moves: Mapping[Path, Path], overwriting: bool) -> list[Step]:
        """Stage moving entries to other keys, all at once."""
        if type(self._data) is not dict and (own := self._storage.move(moves, overwriting)):
            return own

        def stage() -> list[Step]:
            pairs = [(path, self._find(old)) for old, path in moves.items()]
            taken = [path for path in moves.values() if overwriting and self._has(path)]
            return self._add(pairs, [*moves, *taken])

        return self._stage_revisable(stage)

    def _add_emptied(self, paths: list[Path]) -> list[Path]:
        """The paths, and those of the nested records that would be left with nothing."""
        gone = {self._stored_path(path) for path in paths}
        for path, entry in self._walk():
            keys = entry._data if isinstance(entry, RecordBase) else ()
            if keys and all([(*path, key) in gone for key in keys]):
                gone.add(path)
        return list(gone)

    def _unite(self, other: Any) -> None:
        if not isinstance(other, RecordBase) or other._batch != self._batch:
            raise mismatch(f"a record of batch size {list(self._batch)}", describe(other))

        def unite(key: str, theirs: Entry) -> None:
            if key not in self._data:
                self._data[key] = self._place_entry(theirs)
            elif isinstance(ours := self._data[key], RekeyPrimitives):
                ours._unite(theirs)
            elif not _equal(ours, theirs, self._batch):
                raise mismatch(f"the same {describe(ours)} in both", f"another {describe(theirs)}")

        gather(other._make_dense()._copy(plain=True)._data.items(), unite, "union")

    def _others(self, paths: Sequence[Path]) -> list[Path]:
        """The paths to remove, so that only these are left."""
        groups = self._group_paths(paths)
        others: list[Path] = [(key,) for key in self._data if key not in groups]
        for key, rests in groups.items():
            if all(rests):
                others += [(key, *path) for path in self._data[key]._others(rests)]
        return others

    def _exclude_paths(self, paths: Sequence[Path], inplace: bool) -> Any:
        if not inplace:
            return self._keep_keys(paths, False, False)
        found = {path for path in paths if self._has_anywhere(path)}
        outermost = {p for p in found if not any([p[:n] in found for n in range(1, len(p))])}
        self._remove(list(outermost))
        return self

    def _keep_keys(self, keys: Sequence[NestedKey], keeping: bool, strict: bool) -> Any:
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
            elif isinstance(source[name], RecordBase):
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
                and (keeping or name not in inner or not isinstance(entry, RecordBase))
            ):
                data[name] = entry._copy_shallowly()
        for name, rests in inner.items():
            if name not in whole and (
                (child := source[name]._keep_keys(rests, keeping, strict))._data or not keeping
            ):
                data[name] = child
        return new(
            RecordBase._classes.plain, data, self._batch, self._traits and self._derived_traits()
        )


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
    return ours is theirs or (one._is_alike(other) and same_value(one._payload(), other._payload()))
