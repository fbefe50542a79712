"""Steps in the making: arrays by their paths, with a row for each environment.

NumPy's arrays stay what they are until a batch is made, as a call on one takes a fifth of the time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..._base.errors import Fault, ValidationError
from ..._base.keys import Path, nest, to_path
from ..._leaves.dense import to_tensor
from ..._record import Record

Array: TypeAlias = Any
"""A tensor, or one of NumPy's arrays."""
Values: TypeAlias = dict[Path, Any]

SUBJECT: Final = "what the environment gave"


def flattened(value: Any, path: Path = (), is_leaf: Callable[[Path], bool] | None = None) -> Values:
    """The entries of nested records and mappings, but for None, which leaves a field unset.

    `is_leaf` tells the mappings that are values themselves.
    """
    if isinstance(value, Record) and not value._is_lazy:
        value = value._data
    elif not isinstance(value, Mapping) or (path and is_leaf and is_leaf(path)):
        return {} if value is None else {path: value}
    values = {}
    for key, item in value.items():
        inner = (*path, key) if type(key) is str else path + to_path(key)
        if type(item) is Tensor:
            values[inner] = item
        else:
            values.update(flattened(item, inner, is_leaf))
    return values


def as_tensor(value: Any) -> Any:
    """An array as a tensor of the same memory. Anything else stays as it is."""
    return torch.from_numpy(value) if type(value) is np.ndarray else value


def nested(values: Values) -> dict[str, Any]:
    """Nested dicts of tensors, which share the values' memory."""
    return nest([(path, as_tensor(value)) for path, value in values.items()])


def on_host(value: Array) -> Any:
    """One of NumPy's arrays. This waits for a device."""
    if type(value) is not np.ndarray and isinstance(value, Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return value


def copied(value: Any, path: Path) -> Values:
    """Copies of what an environment gave, as it may write its next results into the same arrays."""
    if type(value) is np.ndarray and value.dtype in _PLAIN:
        return {path: value.copy()}
    if isinstance(value, Tensor):
        return {path: value.clone()}
    if isinstance(value, tuple):
        value = {str(at): item for at, item in enumerate(value)}
    if hasattr(value, "items"):
        parts = [copied(item, path + to_path(key)) for key, item in value.items()]
        return {inner: array for part in parts for inner, array in part.items()}
    try:
        with torch.device("cpu"):  # whatever torch's default is
            return {path: to_tensor(value).clone()}
    except ValidationError as error:
        raise ValidationError([each._move_under(path) for each in error.errors], SUBJECT) from None


_PLAIN = frozenset(map(np.dtype, "?bhiqBHIQefd"))


def where(marks: Array, chosen: Array, other: Array) -> Array:
    """The rows of `chosen` that are marked, and the rest of `other`."""
    if added := other.ndim - marks.ndim:
        marks = marks.reshape(*marks.shape, *[1] * added)
    if type(marks) is type(chosen) is type(other) is Tensor and marks.device == other.device:
        return torch.where(marks, chosen, other)
    if isinstance(other, Tensor):
        device = other.device
        return torch.where(as_tensor(marks).to(device), as_tensor(chosen).to(device), other)
    return np.where(on_host(marks), on_host(chosen), other)


def joined(arrays: Sequence[Array]) -> Array:
    """Arrays of one kind, end to end in a new one."""
    return np.concatenate(arrays) if type(arrays[0]) is np.ndarray else torch.cat(tuple(arrays))


def form_of(values: Values) -> list[Any] | None:
    """What the checks of arrays depend on, short of their values. None if some are no arrays."""
    form = []
    for path, value in values.items():
        if (kind := type(value)) is not np.ndarray and (kind is not Tensor or value.is_nested):
            return None
        form.append((path, kind, value.dtype, value.shape))
    return form


def misgiven(path: Path, expected: str, found: str, hint: str = "") -> ValidationError:
    """The error for something that an environment gave."""
    return ValidationError([Fault(path, expected, found, hint)], SUBJECT)


def cloned(value: Any) -> Any:
    """A copy of an entry, or of an array as a tensor."""
    if type(value) is np.ndarray:
        return torch.from_numpy(value.copy())
    return value.clone() if isinstance(value, Tensor) else value._map(Tensor.clone)
