"""Which of a file's entries `keys=` asks for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from .._base.keys import Path

Keys: TypeAlias = tuple[Path, ...] | None
"""The paths that are wanted, each with all that is under it. None wants everything."""


def keys_under(keys: Keys, key: str) -> Keys:
    """What is wanted of one entry. It is empty if the entry is not wanted at all."""
    if keys is None or (key,) in keys:
        return None
    return tuple([path[1:] for path in keys if path[0] == key])


def is_within(name: Sequence[str], outer: Sequence[str]) -> bool:
    """Whether a column's name is another, or lies under it. Dots nest as keys do."""
    return f"{'.'.join(name)}.".startswith(f"{'.'.join(outer)}.")
