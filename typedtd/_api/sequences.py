"""Rows of tokens: joining their fields, shortening them and grouping them."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

from typing_extensions import Self

from .._base.errors import ValidationError, brief, mismatch, refusal
from .._base.keys import NestedKey, Path, nest, to_path
from .._base.shapes import is_ragged
from .._leaves import Entry, Ragged
from .._leaves.sequences import (
    Kept,
    as_part,
    as_sequences,
    check_joinable,
    gathered,
    is_sequences,
    join_rows,
    shortened,
)
from .._record import Record
from .._record.base import as_requested
from .._schema import TensorSpec
from .groups import Groups, groups_of

_R = TypeVar("_R")


class SequenceMethods(Record):
    """Methods for rows of tokens, other than those that give a plain record."""

    __slots__ = ()

    def truncate(
        self, length: int, *keys: NestedKey, side: Literal["left", "right"] = "right"
    ) -> Self:
        """A copy in which no row of a ragged field is longer than `length`.

        Args:
            length: The most that a row keeps.
            keys: The fields to shorten, if not all ragged ones. In a typed record, the fields
                that share a ragged dimension with them are shortened too.
            side: The side that is cut off.
        """
        length = as_count(length, "length", 0)
        if side not in ("left", "right"):
            raise ValueError(f"side is 'left' or 'right', not {brief(side)}")
        source = self._make_dense()
        kept: dict[Any, Kept] = {}
        changes = []
        for path, leaf in find_tied(source, keys).items():
            if (key := leaf.partition.key()) not in kept:
                kept[key] = shortened(leaf.partition, length, side)
            changes.append((path, gathered(leaf.values, *kept[key], leaf.axis)))
        return source._copy_replacing(nest(changes))._separate_from(source)  # type: ignore[no-any-return]

    def groups(self, by: NestedKey) -> Groups:
        """The rows, grouped by a field with one value for each: a number, a string or the like."""
        source = self._fetch_local()
        found = for_each_path(
            source, [to_path(by)], lambda _, entry: groups_of(entry, self._batch, self._device)
        )
        return found[to_path(by)]


def as_count(value: Any, name: str, least: int) -> int:
    """A limit as an integer that a tensor can hold. It must not be below `least`."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} is an integer, not {brief(value)}")
    if (count := operator.index(value)) < least:
        raise ValueError(f"{name} is at least {least}, not {count}")
    return min(count, sys.maxsize)


def for_each_path(
    source: Record, paths: Iterable[Path], step: Callable[[Path, Entry], _R]
) -> dict[Path, _R]:
    """`step` of the entry at each path. One error has the faults of them all."""
    results, faults = {}, []
    for path, entry in [(path, source._find(path)) for path in paths]:
        try:
            results[path] = step(path, entry)
        except ValidationError as error:
            faults += [fault._move_under(path) for fault in error.errors]
    if faults:
        raise refusal(faults, type(source).__name__)
    return results


def find_tied(source: Record, keys: Sequence[NestedKey]) -> dict[Path, Ragged]:
    """The ragged fields at some keys, or all; and those that share a dimension with them."""
    paths = [source._stored_path(to_path(key)) for key in keys]
    paths = paths or [path for path, entry in source._walk() if is_sequences(entry)]
    if not paths:
        raise mismatch("a field with one ragged dimension", "none")
    tied = [(*path[:-1], key) for path in paths for key in _list_tied(*source._owner(path))]
    return for_each_path(source, dict.fromkeys(paths + tied), lambda _, entry: as_sequences(entry))


def _list_tied(owner: Any, key: str) -> list[str]:
    fields = owner._schema.fields if owner._schema else {}
    names = {
        name: {dim for dim in field.spec.shape or () if is_ragged(dim)}
        for name, field in fields.items()
        if isinstance(field.spec, TensorSpec) and name in owner._data
    }
    return [other for other in names if names[other] & names.get(key, set())]


def cat_ragged(
    source: Any,
    keys: Sequence[NestedKey],
    out_key: NestedKey,
    mask_key: NestedKey | None,
    keep_entries: bool,
    into: Any,
) -> Any:
    """`cat_ragged`."""
    if not keys:
        raise TypeError("cat_ragged takes the keys of the fields to join")
    paths = [source._stored_path(to_path(key)) for key in keys]
    ragged = [path for path in paths if is_sequences(source._find(path))] or paths
    model, *_ = for_each_path(source, ragged, lambda _, entry: as_sequences(entry)).values()
    leaves = for_each_path(source, paths, lambda _, entry: as_part(entry, model))
    parts = [leaves[path] for path in paths]
    for_each_path(source, leaves, lambda path, _: check_joinable(parts[0], leaves[path]))
    gone = [] if keep_entries else source._add_emptied(paths)
    record = source._exclude_paths(gone, False)._copy(plain=True)
    made = zip((out_key, mask_key), join_rows(parts), strict=True)
    changes = [(key, leaf) for key, leaf in made if key is not None]
    for key, _ in changes:
        if record._has(to_path(key)):
            raise mismatch("a new key for the result", repr(key), "Call exclude() first")
    return as_requested(record._update(nest(changes), False, False)._separate_from(source), into)
