"""Loading only some of a file's keys."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from .._base.errors import brief, dotted, suggest
from .._base.keys import NestedKey, Path, to_path
from .._io.selection import Keys
from .._record import Record
from .._typed.selections import NeedsAllFields, selection_of, spellings_of


def to_paths(keys: Iterable[NestedKey]) -> list[Path]:
    """What a user has given as `keys`."""
    if isinstance(keys, str):
        raise TypeError(f"keys is a list of keys. Write keys=[{keys!r}]")
    if not (paths := [to_path(key) for key in keys]):
        raise ValueError("keys is empty. Leave it out to read every key")
    return paths


def selected(
    cls: Any,
    paths: list[Path],
    read: Callable[[Any, Keys], Any],
    names: Callable[[], Iterable[Path]],
    source: object,
) -> Any:
    """A plain record of these paths, out of `read(cls, keys)`. `names` gives the file's own."""
    if cls._schema is not None:
        spelled = [_declared(cls, path) for path in paths]
        paths = [each[0] for each in spelled]
        keys = tuple([path for each in spelled for path in each])
        try:
            record = read(selection_of(cls, tuple(paths)), keys)
        except NeedsAllFields:
            record = read(cls, None)
        return record._keep_keys(paths, True, True)
    record = read(cls, tuple(dict.fromkeys([*paths, *map(_split, paths)])))
    found = [_spelling_in(record, path) for path in paths]
    if missing := [path for path, own in zip(paths, found, strict=True) if own is None]:
        known = [".".join(name) for name in names()]
        hint = suggest(".".join(missing[0]), known) or f"It has {brief(known)}"
        raise KeyError(f"{source} has no key {', '.join(map(_quoted, missing))}. {hint}")
    return record._keep_keys(found, True, True)


def _quoted(path: Path) -> str:
    return repr(path[0]) if len(path) == 1 else dotted(path)


def _split(path: Path) -> Path:
    """A column's name, such as "obs.image", stands for a nested key."""
    return tuple([part for key in path for part in key.split(".")])


def _spelling_in(record: Record, path: Path) -> Path | None:
    return next(filter(record._has, (path, _split(path), (".".join(path),))), None)


def _declared(cls: Any, path: Path) -> list[Path]:
    try:
        return list(spellings_of(cls, path))
    except KeyError:
        if _split(path) == path:
            raise
    return list(spellings_of(cls, _split(path)))
