"""Tensors of several shapes as one value: a list, a padded tensor or a nested tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor

from .._base.errors import gather, mismatch
from .._base.keys import Path
from .._leaves import Branch, Ragged, Shape, describe
from .._leaves.dense import disagreement, from_number
from .state import holds_values


class Form(TypedDict, total=False):
    """The keywords that say how tensors of several shapes are put together."""

    as_list: bool
    as_padded_tensor: bool
    as_nested_tensor: bool
    padding_value: float
    padding_side: Literal["left", "right"]
    layout: torch.layout | None


_KINDS = ("as_list", "as_padded_tensor", "as_nested_tensor")


def is_asked_for(form: Form) -> bool:
    """Whether the keywords choose a form. Raises if they make no sense."""
    if unknown := [name for name in form if name not in Form.__annotations__]:
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    if (side := form.get("padding_side", "right")) not in ("left", "right"):
        raise ValueError(f"padding_side is 'left' or 'right', not {side!r}")
    chosen = [kind for kind in _KINDS if form.get(kind)]
    if len(chosen) > 1:
        raise ValueError(f"give only one of {' and '.join(chosen)}")
    return bool(chosen)


def in_form(values: Sequence[Any], dim: int, form: Form) -> Any:
    """Tensors in the form that was asked for. Only a padded one can have them along `dim`."""
    if form.get("as_list"):
        return list(values)
    for at, value in enumerate(values):
        if not isinstance(value, Tensor) or value.is_nested:
            found = f"{describe(value)} in record {at}"
            raise mismatch("a dense tensor in every record", found, "Use as_list=True")
    if form.get("as_padded_tensor"):
        on_left = form.get("padding_side") == "left"
        return _padded(values, form.get("padding_value", 0), on_left).movedim(0, dim)
    if (layout := form.get("layout")) not in (None, torch.jagged):
        return torch.nested.as_nested_tensor(list(values), layout=layout)
    return ragged_leaf(list(values), (len(values),))._read()


def _padded(tensors: Sequence[Tensor], value: float, on_left: bool) -> Tensor:
    first = tensors[0]
    for at, tensor in enumerate(tensors):
        if (tensor.ndim, tensor.dtype, tensor.device) != (first.ndim, first.dtype, first.device):
            raise disagreement(first, tensor, at)
    shape = tuple(map(max, zip(*[tensor.shape for tensor in tensors], strict=True)))

    def widened(tensor: Tensor) -> Tensor:
        if tensor.shape == shape:
            return tensor
        whole = from_number(value, first.dtype, first.device, shape)
        pairs = zip(tensor.shape, shape, strict=True)
        whole[tuple([slice(most - n, most) if on_left else slice(n) for n, most in pairs])] = tensor
        return whole

    return torch.stack([widened(tensor) for tensor in tensors])


def ragged_axis(rows: Sequence[Any]) -> int:
    """The first axis in which tensors differ."""
    sizes = zip(*[tuple(row.shape) for row in rows if isinstance(row, Tensor)], strict=False)
    return next((at for at, column in enumerate(sizes) if len(set(column)) > 1), 0)


def ragged_leaf(rows: list[Any], batch: Shape) -> Ragged:
    """Tensors as a ragged leaf, along the first axis in which they differ."""
    axis = ragged_axis(rows)
    return Ragged._from_rows(rows, batch, lambda rank: axis)


def get_in_form(record: Any, path: Path, default: Any, form: Form) -> Any:
    """`get`, with a say in how the tensors of a lazy stack's members are put together."""
    if is_asked_for(form) and record._has(path):
        owner, key = record._owner(path)
        if owner._is_lazy and _holds_tensors(owner, key):
            return gather([(key, owner)], lambda _, stack: _collected(stack, key, form))[key]
    return record._get(path, default)


def _holds_tensors(record: Any, key: str) -> bool:
    if record._is_lazy:
        return all([_holds_tensors(member, key) for member in record._members])
    entry = record._data[key]
    return holds_values(entry) and not isinstance(entry, Branch)


def _collected(record: Any, key: str, form: Form) -> Any:
    if not record._is_lazy:
        return record._value_at((key,), False)
    values = [_collected(member, key, form) for member in record._members]
    return in_form(values, record._data.dim, form)
