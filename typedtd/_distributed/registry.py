"""The record classes that are defined, by name."""

from __future__ import annotations

import weakref
from typing import Any

_defined: dict[str, list[weakref.ref[Any]]] = {}
generation = 0
"""Rises with each new class, after which a name may stand for another."""


def register(cls: type) -> None:
    """Let records arrive as a class."""
    global generation
    generation += 1
    alive = [ref for ref in _defined.get(cls.__name__, ()) if ref() is not None]
    _defined[cls.__name__] = [weakref.ref(cls), *alive]


def named(name: str, module: Any) -> list[Any]:
    """Those of the sender's module first, and then the newest first."""
    classes = [ref() for ref in _defined.get(name, ())]
    typed = [c for c in classes if c and c._schema and "_dense_class" not in vars(c)]
    return sorted(typed, key=lambda cls: cls.__module__ != module)
