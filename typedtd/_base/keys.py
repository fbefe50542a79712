"""Nested keys: a string, or a tuple of nested keys."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any, Final, TypeAlias

from .errors import brief

NestedKey: TypeAlias = str | tuple["NestedKey", ...]
"""A key, or a tuple of keys that leads into nested records."""
Path: TypeAlias = tuple[str, ...]

KEY_SEPARATOR: Final = "."
"""What `flatten_keys` puts between names."""

MAX_DEPTH = 64
"""How deep records, and the values in them, may nest in a file."""


def is_key(candidate: object) -> bool:
    """Whether `record[candidate]` names an entry rather than rows."""
    while isinstance(candidate, tuple) and candidate:
        candidate = candidate[0]
    return isinstance(candidate, str)


def to_path(key: object) -> Path:
    """The flat tuple of strings that a nested key stands for."""
    if isinstance(key, str):
        return (key,)
    if isinstance(key, tuple) and key:
        for part in key:
            if type(part) is not str:
                break
        else:
            return key
        return tuple([name for part in key for name in to_path(part)])
    raise TypeError(f"a key is a string or a tuple of strings, not {brief(key)}")


def from_path(path: Path) -> NestedKey:
    """The shortest spelling of a path."""
    return path[0] if len(path) == 1 else path


def unravel_key(key: NestedKey) -> NestedKey:
    """A nested key as one string, or as a flat tuple of them."""
    return from_path(to_path(key))


def unravel_key_list(keys: Iterable[NestedKey]) -> list[NestedKey]:
    """`unravel_key` of each."""
    return [unravel_key(key) for key in keys]


def unravel_key_to_tuple(key: NestedKey) -> tuple[str, ...]:
    """A nested key as a flat tuple of strings."""
    return to_path(key)


def nested_spelling(key: object, known: Container[str]) -> str:
    """The remedy for a nested key that was written with dots, as errors print it; else nothing."""
    path = tuple(str(key).split("."))
    return f"A nested key is a tuple: {path!r}" if len(path) > 1 and path[0] in known else ""


class Patch(dict[str, Any]):
    """Changes to some entries of a nested record, as opposed to a whole new one."""


def nest(items: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Group values under nested keys by their first name: `("a", "b")` goes in a patch at `a`."""
    tree: dict[str, Any] = {}
    for key, value in items:
        if type(key) is str and key not in tree:
            tree[key] = value
            continue
        path = to_path(key)
        node = tree
        for name in path[:-1]:
            if name not in node:
                node[name] = Patch()
            elif isinstance(node[name], dict):
                node[name] = Patch(node[name])  # a copy: the dict may be the caller's
            else:
                raise ValueError(f"both {name!r} and the key {path!r} inside it are given")
            node = node[name]
        if path[-1] in node:
            if not (isinstance(value, dict) and isinstance(node[path[-1]], dict)):
                raise ValueError(f"the key {from_path(path)!r} is given twice")
            value = Patch(nest([*node[path[-1]].items(), *value.items()]))
        node[path[-1]] = value
    return tree
