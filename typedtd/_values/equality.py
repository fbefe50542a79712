"""Equality that copes with what metadata holds: NaN, arrays and objects made of them."""

from __future__ import annotations

import dataclasses
import datetime as dt
import functools
from collections import deque
from typing import Any

import numpy as np
import torch


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, pydantic model or named tuple; None for anything else."""
    cls = type(value)
    if dataclasses.is_dataclass(cls):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(cls, "__pydantic_fields__"):
        return dict(iter(value))
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return dict(zip(cls._fields, value, strict=True))
    return None


def hidden_state(value: Any) -> dict[str, Any]:
    """What a dataclass or a pydantic model holds beside its fields."""
    fields = fields_of(value) or {}
    if hasattr(value, "__pydantic_fields_set__"):
        state = {name: getattr(value, name) for name in _PYDANTIC_STATE}
        usual = dict(zip(_PYDANTIC_STATE, (set(fields), None), strict=True))
        return {name: item for name, item in state.items() if item != usual[name]}
    return {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if name not in fields
        and name != "__orig_class__"
        and not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


_PYDANTIC_STATE = ("__pydantic_fields_set__", "__pydantic_private__")


def same_value(left: Any, right: Any, *, exact: bool = False) -> bool:
    """Whether two values are equal, NaN included. With `exact`, their types must match too."""
    if left is right:
        return True
    alike = type(left) is type(right)
    if exact and not alike:
        return False
    if isinstance(left, str):
        return isinstance(right, str) and left == right
    if isinstance(left, _ARRAYS) or isinstance(right, _ARRAYS):
        tensors = isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor)
        return (alike or tensors) and _same_array(left, right)
    if alike and isinstance(left, (list, tuple, deque)):
        return len(left) == len(right) and all(
            same_value(a, b, exact=exact) for a, b in zip(left, right, strict=True)
        )
    if alike and isinstance(left, dict):
        return left.keys() == right.keys() and all(
            same_value(value, right[key], exact=exact) for key, value in left.items()
        )
    if alike and (fields := fields_of(left)) is not None:
        return same_value(fields, fields_of(right), exact=exact) and (
            not exact or same_value(hidden_state(left), hidden_state(right), exact=True)
        )
    if _is_aware(left) and _is_aware(right):  # `==` is wrong in an hour that clocks repeat
        return bool(left - _EPOCH == right - _EPOCH)
    return bool(left == right) or bool(left != left and right != right)


_ARRAYS = (np.ndarray, torch.Tensor)
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.timezone.utc)


def _is_aware(value: Any) -> bool:
    return isinstance(value, dt.datetime) and value.tzinfo is not None


def _same_array(left: Any, right: Any) -> bool:
    if left.shape != right.shape or left.dtype != right.dtype:
        return False
    if isinstance(left, torch.Tensor):
        right = right.to(left.device)
    return bool(((left == right) | ((left != left) & (right != right))).all())
