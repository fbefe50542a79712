"""Ordinary tensors, with and without batch dimensions."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from .._base.dtypes import dtype_name, holds
from .._base.errors import ValidationError, brief, mismatch
from .._base.torch import is_compiling, shares_memory, view_base
from .base import Entry, Leaf, from_node
from .casting import cast_for_write
from .index import Index
from .nodes import NODES, DenseNode, Node
from .ops import Cut, Join, Rebatch, Reduction, Shape, broadcasts
from .steps import Assignment, Step

NUMBERS = (bool, int, float, complex)


class Dense(Leaf):
    """The protocol for a bare tensor. Records hold the tensor itself, for speed."""

    __slots__ = ("tensor",)
    _kind = "tensor"
    _form: ClassVar[type[Node]] = DenseNode
    _numeric = _has_rows = True

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def _describe(self) -> str:
        return describe(self.tensor)

    def _read(self) -> Tensor:
        return self.tensor

    def _extent(self) -> Shape | None:
        return tuple(self.tensor.shape)

    def _payload(self) -> Tensor:
        return self.tensor

    def _with_payload(self, tensor: Any) -> Entry:
        return tensor

    def _rebatch(self, op: Rebatch) -> Entry:
        return op.fn(self.tensor)

    def _cut_pieces(self, cut: Cut) -> Sequence[Entry]:
        return cut.fn(self.tensor)

    def _join(self, parts: Sequence[Any], op: Join, batches: Sequence[Shape]) -> Entry:
        try:
            return op.fn(parts)
        except (RuntimeError, TypeError):
            holders = [part for part in parts if isinstance(part, Leaf) and not part._numeric]
            if holders and self._is_vacant(batches[0]) and not op.stacking:
                return holders[0]._join(parts, op, batches)
            rank = len(batches[0])
            for at, part in enumerate(parts):
                if not (
                    isinstance(part, Tensor)
                    and part.shape[rank:] == self.tensor.shape[rank:]
                    and part.device == self.tensor.device
                ):
                    raise disagreement(self, part, at) from None
            raise

    def _is_vacant(self, batch: Shape) -> bool:
        """Whether it is what `[]` becomes, which says nothing of what its rows would hold."""
        return isinstance(self.tensor, Tensor) and self.tensor.shape == batch and 0 in batch

    def _reduce(self, op: Reduction, batch: Shape) -> Entry:
        return op.of(self.tensor, len(batch))

    def _line_up_entry(self, other: Any, batch: Shape) -> Any:
        if not isinstance(other, Tensor):
            raise self._unlike(describe(other))
        if other.ndim != self.tensor.ndim:  # torch would line a batch dimension up with a feature
            raise mismatch(f"as many dimensions as {self._describe()}", describe(other))
        return other

    def _spread(self, per_row: Tensor) -> Tensor:
        return per_row[(..., *[None] * (self.tensor.ndim - per_row.ndim))]

    def _apply(self, fn: Callable[..., Any], others: Sequence[Any]) -> Entry:
        result = fn(self.tensor, *[as_leaf(other)._read() for other in others])
        return None if result is None else self._with_payload(result)

    def _take_incoming(self, index: Index, value: Any, strict: bool) -> Entry:
        self._check_writable()
        row = tuple(self.tensor.shape[len(index.batch) :])
        return conform(value, self.tensor, index.shape, row, strict)

    def _put(self, index: Index, incoming: Entry) -> list[Step] | Leaf:
        return [Assignment(self.tensor, index.key_for(self.tensor), incoming)]

    def _is_read_as(self, value: Any) -> bool:
        return is_same_view(self.tensor, value)

    def _check_writable(self) -> None:
        check_writable(self.tensor)

    def _make_blank(self, batch: Shape, rank: int) -> Entry:
        return self.tensor.new_zeros((*batch, *self.tensor.shape[rank:]))

    def _to_node(self) -> Node:
        return DenseNode(self.tensor, self._kind)

    @classmethod
    def _from_node(cls, node: Any) -> Entry:
        return node.tensor

    def _parts(self) -> dict[str, Any]:
        return {"tensor": visible(self.tensor)}

    @classmethod
    def _from_parts(cls, parts: dict[str, Any]) -> Entry:
        return parts["tensor"]


def as_leaf(entry: Entry) -> Leaf:
    """Any entry, with the leaf protocol."""
    return entry if isinstance(entry, Leaf) else Dense(entry)


def describe(value: Any) -> str:
    """Any entry, node or value in a few words."""
    if isinstance(value, NODES):
        value = from_node(value)
    if isinstance(value, Leaf):
        return value._describe()
    if isinstance(value, np.ndarray):
        return f"a NumPy array of {value.dtype} {list(value.shape)}"
    if not isinstance(value, Tensor):
        return "None" if value is None else f"{type(value).__name__} {brief(value)}"
    if value.is_nested:
        return f"a nested tensor of {dtype_name(value.dtype)}"
    return f"{dtype_name(value.dtype)} {list(value.shape)}{where(value)}"


def is_dense(value: object) -> bool:
    """Whether a value is a tensor, and no nested one."""
    return isinstance(value, Tensor) and not value.is_nested


def where(tensor: Tensor) -> str:
    """The device, when it is worth a mention."""
    return "" if tensor.is_cpu or tensor.is_meta else f" on {tensor.device}"


def disagreement(first: Entry, other: Entry, at: int) -> ValidationError:
    """The error for two entries that cannot be joined."""
    return mismatch(f"{describe(first)} as in record 0", f"{describe(other)} in record {at}")


def from_number(
    number: complex, dtype: torch.dtype, device: torch.device | None, shape: Shape = ()
) -> Tensor:
    """A Python number as a tensor, unless that would change it."""
    if not holds(dtype, number):
        raise mismatch(f"a value that {dtype_name(dtype)} can hold", brief(number))
    return torch.full(shape, number, dtype=dtype, device=device)


def conform(value: Any, like: Tensor, batch: Shape, row: Shape, strict: bool) -> Tensor:
    """A value as a tensor of shape `batch + row`, with the dtype and device of `like`."""
    shape = (*batch, *row)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, NUMBERS):
        return from_number(value, like.dtype, like.device).expand(shape)
    if not strict and isinstance(value, (list, tuple, np.ndarray)):
        value = _exactly(value)
    if not isinstance(value, Tensor) or value.is_nested:
        raise mismatch("a tensor or a number", describe(value))
    if value.dtype is not like.dtype:
        value = cast_for_write(value, like.dtype, strict, len(batch) * (value.shape == shape))
    if value.shape != shape:
        found = tuple(value.shape)
        # A typed row may be repeated over the batch, but is never stretched itself.
        if not broadcasts(found, shape) or (strict and row and found[-len(row) :] != row):
            raise mismatch(f"shape {list(shape)}", f"shape {list(found)}")
        value = value.expand(shape)
    return value.to(like.device)  # type: ignore[no-any-return]


def _exactly(value: Any) -> Tensor:
    """`to_tensor`, without rounding Python's floats to the default dtype."""
    if isinstance(value, np.ndarray) or not isinstance(innermost(value), NUMBERS) or is_compiling():
        return to_tensor(value)
    try:
        return to_tensor(np.array(value))
    except (ValueError, ValidationError):
        return to_tensor(value)  # which explains


def as_tensor(value: Any) -> Tensor:
    """`torch.as_tensor`, which would move a tensor to the default device."""
    return value if isinstance(value, Tensor) else torch.as_tensor(value)


def to_tensor(value: Any) -> Tensor:
    """Numbers, arrays, tensors and nested lists of them as one tensor."""
    try:
        if isinstance(value, (np.ndarray, np.generic)):
            return torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W"]))
        if isinstance(value, (list, tuple)) and isinstance(innermost(value), (Tensor, np.ndarray)):
            return torch.stack([to_tensor(item) for item in value])
        return as_tensor(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise mismatch("numbers in a regular shape", describe(value), f"Why: {error}") from None


def innermost(value: Any) -> Any:
    """The first item of nested lists."""
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    return value


def is_same_view(tensor: Tensor, other: Any) -> bool:
    """Whether a value is a tensor of just the same elements in memory."""
    if other is tensor or is_compiling() or not isinstance(other, Tensor):
        return other is tensor
    if not (other.layout is tensor.layout is torch.strided and shares_memory(tensor, other)):
        return False
    forms = [
        (t.storage_offset(), t.shape, t.stride(), t.dtype, t.requires_grad) for t in (tensor, other)
    ]
    return forms[0] == forms[1]


def is_expanded(tensor: Tensor) -> bool:
    """Whether several of a tensor's elements are one in memory, as after `expand`."""
    return not tensor.is_contiguous() and any(
        stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
    )


def check_writable(tensor: Tensor) -> None:
    """Raise now what torch would raise halfway through a write to several fields."""
    if is_compiling():  # tracing fails before anything runs
        return
    if tensor.requires_grad and torch.is_grad_enabled() and view_base(tensor).is_leaf:
        found, hint = "a leaf that requires grad", "Write under torch.no_grad()"
    elif tensor.is_inference() and not torch.is_inference_mode_enabled():
        found, hint = "one made in inference mode", "Call clone() first"
    elif is_expanded(tensor):
        found, hint = "an expanded one, whose elements share memory", "Call clone() first"
    else:
        return
    raise mismatch("a tensor that can be written in place", found, hint)


class _Sending(threading.local):
    by_reference = False


sending = _Sending()
"""Set while a record crosses between processes, which copies only what it must by itself."""


def visible(tensor: Any) -> Any:
    """A tensor that pickles as its own elements, not as the storage that it is a view of."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or not tensor.is_cpu:
        return tensor
    if sending.by_reference or tensor.untyped_storage().nbytes() <= tensor.nbytes:
        return tensor
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
