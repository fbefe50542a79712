"""Dividing a record's entries between sets of keys."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from .._base.keys import NestedKey, Path, nest, to_path
from .._leaves import run
from .._record import Record
from .._record.state import holds_values
from .._schema import UNSET

KeySet: TypeAlias = Iterable[NestedKey] | Mapping[Any, NestedKey] | Callable[[Path, Any], bool]


def split_by_keys(
    record: Record, key_sets: Sequence[KeySet], default: Any, strict: bool
) -> tuple[list[Any], list[Path]]:
    """A plain record for each set, and the paths that they have taken between them."""
    parts = []
    taken: list[Path] = []
    for keys in key_sets:
        names = _new_paths(record, keys, set(taken))
        part = record._keep_keys(list(names), True, strict)
        found = [path for path in names if record._has(path)]
        moves = {record._stored_path(path): names[path] for path in found if names[path] != path}
        if moves:
            run(part._stage_moves(moves, overwriting=False))
            part._exclude_paths(_emptied(part, moves), True)
        if default is not UNSET:
            lacking = [new for path, new in names.items() if not record._has(path)]
            part._update(nest([(path, default) for path in lacking]), False, True)
        parts.append(part)
        taken += found
    return parts, taken


def _new_paths(record: Record, keys: KeySet, taken: set[Path]) -> dict[Path, Path]:
    """For each path that a set names, the one that it has in its part."""
    if isinstance(keys, Mapping):
        return {to_path(old): to_path(new) for old, new in keys.items()}
    if callable(keys):
        tensors = [p for p, e in record._walk() if holds_values(e) and not isinstance(e, Record)]
        free = [p for p in tensors if not any([p[: n + 1] in taken for n in range(len(p))])]
        return {path: path for path in free if keys(path, record._value_at(path, True))}
    return {path: path for path in map(to_path, keys)}


def _emptied(part: Record, moves: Mapping[Path, Path]) -> list[Path]:
    """The nested records that the moves have left with nothing."""
    above = {path[:n] for path in moves for n in range(1, len(path))}
    return [path for path in above if part._has(path) and part._find(path)._is_empty()]
