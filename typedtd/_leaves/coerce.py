"""What a value becomes when no schema says."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._base.errors import ValidationError, mismatch
from .base import Entry, Leaf
from .dense import NUMBERS, as_leaf, describe, innermost, to_tensor
from .nontensor import Repeated
from .objects import Objects
from .ops import Shape
from .ragged import Ragged, is_jagged
from .rows import Rows, is_array_of_objects
from .strided import Strided
from .unbatched import UnbatchedLeaf, UnbatchedTensor, unmarked


def infer_entry(value: Any, batch: Shape) -> Entry:
    """Numbers become tensors, other lists one object per row, and other objects every row's."""
    entry: Entry
    if is_array_of_objects(value):
        value = value.tolist()
    if isinstance(value, UnbatchedTensor):
        entry = UnbatchedLeaf(unmarked(value), marked=True)
    elif isinstance(value, UnbatchedLeaf):
        entry = value.marked_as(True)
    elif isinstance(value, Objects):
        entry = value._as_entry()
    elif isinstance(value, Tensor):
        entry = value
        if value.is_nested:
            entry = Ragged.from_jagged(value) if is_jagged(value) else Strided.from_nested(value)
    elif isinstance(value, Leaf):
        entry = value
    elif (numbers := _as_numbers(value, batch)) is not None:
        entry = numbers
    elif batch and isinstance(value, (list, tuple)):
        try:
            entry = Rows._nested(value, batch)
        except ValidationError as error:
            [fault] = error.errors
            hint = "Wrap a list that the whole batch shares in MetaData(...)"
            raise mismatch(fault.expected, fault.found, hint) from None
    else:
        entry = Repeated(value)
    check_batch(entry, batch)
    return entry


def _as_numbers(value: Any, batch: Shape) -> Tensor | None:
    """A value as a tensor, unless it is or holds something other than numbers."""
    first = innermost(value)
    is_empty = type(first) is list and not first and (bool(value) or batch in ((), (0,)))
    if not (_is_numeric(first) or is_empty):
        return None
    try:
        return to_tensor(value)
    except ValidationError as error:
        if not (_is_numeric(first) and _holds_only_numbers(value)):
            return None
        if not (batch and isinstance(value, (list, tuple)) and _differ_in_shape(value)):
            raise
        [fault] = error.errors
        hint = (
            "For rows of different lengths, wrap the list in Rows(...), or give a "
            "torch.nested.nested_tensor(..., layout=torch.jagged)"
        )
        raise mismatch(fault.expected, fault.found, hint) from None


def _differ_in_shape(rows: Sequence[Any]) -> bool:
    shapes = {len(r) if isinstance(r, (list, tuple)) else getattr(r, "shape", ()) for r in rows}
    return len(shapes) > 1


def _holds_only_numbers(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all([_holds_only_numbers(item) for item in value])
    return _is_numeric(value)


def _is_numeric(item: Any) -> bool:
    return type(item) in NUMBERS or isinstance(item, (Tensor, np.ndarray, np.number, np.bool_))


def check_batch(entry: Entry, batch: Shape) -> None:
    """Raise unless an entry has one part for each row, or is shared by all."""
    if not isinstance(entry, (Tensor, Leaf)):
        raise mismatch("a tensor", describe(entry))
    extent = as_leaf(entry)._extent()
    if extent is not None and extent[: len(batch)] != batch:
        hint = "" if extent else "Wrap a value that the whole batch shares in MetaData(...)"
        raise mismatch(f"a shape that starts with {list(batch)}", describe(entry), hint)
