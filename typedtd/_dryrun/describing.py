"""Tensors and records in words, with the names of their dimensions."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._base.dtypes import dtype_name
from .._base.errors import dotted
from .._leaves import describe
from .._record import Record
from .sizes import Dimensions

_MOST_FIELDS = 40


def described(value: Any, dimensions: Dimensions) -> str:
    """Such as `float32 [batch, 1]` or `Step [envs, time]`; nothing for any other value."""
    if isinstance(value, Record):
        return f"{type(value).__name__} {dimensions.spell(value._batch)}"
    if not isinstance(value, Tensor):
        return ""
    try:
        return f"{dtype_name(value.dtype)} {dimensions.spell(value.shape)}"
    except RuntimeError:  # a strided nested tensor, or a parameter that has no shape yet
        return dtype_name(value.dtype)


def fields_of(value: Any, dimensions: Dimensions) -> tuple[str, ...]:
    """A line for each value in a record."""
    is_local = isinstance(value, Record) and type(value._data) is dict
    entries = (
        [pair for pair in value._walk() if not isinstance(pair[1], Record)] if is_local else []
    )
    return tuple(
        f"{dotted(path)}: {described(entry, dimensions) or describe(entry)}"
        for path, entry in entries[:_MOST_FIELDS]
    )
