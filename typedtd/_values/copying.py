"""Copies of values that share nothing which could be edited."""

from __future__ import annotations

import copy
import enum
from typing import Any

import numpy as np
from torch import Tensor

_ATOMS = dict.fromkeys((str, bytes, int, float, bool, complex, type(None), frozenset, range))
"""A dict, as the Dynamo of torch 2.7 cannot search a set of classes."""


def copied(value: Any) -> Any:
    """A value that equals this one, and that no edit of this one reaches.

    An object that equals only itself, such as a file or a module, is a reference and stays one.
    """
    try:
        return _copied(value)
    except RecursionError:  # it holds itself
        return copy.deepcopy(value)


def is_editable(value: Any) -> bool:
    """Whether a value could be changed in place, as far as a quick look tells."""
    return type(value) not in _ATOMS


def copied_each(values: list[Any]) -> list[Any]:
    """`copied` of each, so that no two rows share one."""
    return values if _ATOMS.keys() >= set(map(type, values)) else [*map(copied, values)]


def _copied(value: Any) -> Any:
    kind: Any = type(value)
    if kind in _ATOMS:
        return value
    if kind is dict:
        return {k: item if type(item) in _ATOMS else _copied(item) for k, item in value.items()}
    if kind is list or kind is tuple:
        return kind([item if type(item) in _ATOMS else _copied(item) for item in value])
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.copy()
    if kind.__eq__ is object.__eq__ or isinstance(value, enum.Enum):
        return value
    # What it holds is copied by the same rules, and not by those of `deepcopy`.
    parts = [*getattr(value, "__dict__", {}).values()]
    parts += value.values() if isinstance(value, dict) else ()
    parts += value if isinstance(value, (list, tuple)) else ()
    return copy.deepcopy(value, {id(part): _copied(part) for part in parts})
