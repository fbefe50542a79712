"""What a value becomes when no schema says."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from .._base.errors import ValidationError, mismatch
from .base import Entry, Leaf
from .dense import NUMBERS, as_leaf, describe, innermost, to_tensor
from .nontensor import NonTensorData, Repeated
from .ops import Shape
from .ragged import Ragged, is_jagged
from .rows import Rows
from .unbatched import UnbatchedLeaf, UnbatchedTensor, unmarked


def infer_entry(value: Any, batch: Shape) -> Entry:
    """Numbers become tensors, other lists one object per row, and other objects every row's."""
    entry: Entry
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "OSU":
        value = value.tolist()
    if isinstance(value, UnbatchedTensor):
        entry = UnbatchedLeaf(unmarked(value), marked=True)
    elif isinstance(value, UnbatchedLeaf):
        entry = value.marked_as(True)
    elif isinstance(value, NonTensorData):
        entry = Repeated(value._value)
    elif isinstance(value, Tensor):
        if value.is_nested and not is_jagged(value):
            raise mismatch("a dense or jagged tensor", describe(value), "Use layout=torch.jagged")
        entry = Ragged.from_jagged(value) if value.is_nested else value
    elif isinstance(value, Leaf):
        entry = value
    elif _is_numeric(innermost(value)):
        entry = to_tensor(value)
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
