"""Tensors without batch dimensions, which every row shares."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.errors import mismatch
from .._base.torch import (
    assert_in_graph,
    is_compiling,
    shares_memory,
    tree_leaves,
    tree_map_only,
    without_subclasses,
)
from .._values import same_value
from .base import Entry, Leaf
from .dense import Dense, as_tensor, conform, describe, disagreement, is_same_view
from .index import Index
from .nodes import Node, SharedTensorNode
from .objects import Frame
from .ops import Cut, Join, Rebatch, Reduction, Shape
from .steps import Assignment, Step


class UnbatchedTensor(Tensor):
    """A tensor that a plain record holds for the whole batch: batch operations leave it alone.

    It is a view of the tensor that it is given. What is computed from it stays unbatched, unless
    an ordinary tensor with dimensions took part.
    """

    _record_batch: Shape = ()

    def __new__(cls, data: Any, batch_size: Sequence[int] | int | None = None) -> UnbatchedTensor:
        """Mark a tensor as unbatched."""
        marked = as_tensor(data).as_subclass(cls)
        if batch_size is not None:
            marked.batch_size = batch_size
        return marked

    def __init__(self, data: Any, batch_size: Sequence[int] | int | None = None) -> None:
        """`batch_size` is only a label. The tensor takes that of any record that it is put in."""

    @property
    def batch_size(self) -> torch.Size:
        """That of the record that it was read from. It says nothing of its shape."""
        return torch.Size(self._record_batch)

    @batch_size.setter
    def batch_size(self, batch_size: Sequence[int] | int) -> None:
        self._record_batch = Frame.given(batch_size, None, None).batch

    def copy(self) -> UnbatchedTensor:
        """Another view of the same tensor, as a record's `copy` has."""
        return UnbatchedTensor(unmarked(self), self._record_batch)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"UnbatchedTensor({unmarked(self)!r})"

    def __str__(self) -> str:
        return str(unmarked(self))

    def __format__(self, format_spec: str) -> str:
        return format(unmarked(self), format_spec)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if not all([issubclass(kind, Tensor) for kind in types]):
            return NotImplemented
        with without_subclasses():
            result = func(*args, **(kwargs or {}))
            given = [item for item in tree_leaves((args, kwargs)) if isinstance(item, Tensor)]
            if func in _OWN_TENSORS or any([t.ndim and not isinstance(t, cls) for t in given]):
                return result
            batch = next((t._record_batch for t in given if isinstance(t, cls)), ())
            return tree_map_only(
                Tensor, lambda t: t if isinstance(t, cls) else cls(t, batch or None), result
            )


_OWN_TENSORS = torch.overrides.get_default_nowrap_functions()  # such as `grad` and `_base`


def unmarked(value: Any) -> Any:
    """An `UnbatchedTensor` as an ordinary one."""
    return value.as_subclass(Tensor) if isinstance(value, UnbatchedTensor) else value


class UnbatchedLeaf(Dense):
    """`marked` says that no schema declares it, so that it must read as an `UnbatchedTensor`.

    `shared` says that its record is a view of only some of the rows that have this tensor.
    """

    __slots__ = ("_shown", "marked", "shared")
    _kind = "unbatched"
    _form = SharedTensorNode
    _has_rows = False

    def __init__(self, tensor: Tensor, marked: bool = False, shared: bool = False) -> None:
        self.tensor = tensor
        self.marked, self.shared = marked, shared
        self._shown: UnbatchedTensor | None = None

    def marked_as(self, marked: bool) -> UnbatchedLeaf:
        """This leaf, for a record that declares it or for one that does not."""
        return self if marked == self.marked else UnbatchedLeaf(self.tensor, marked, self.shared)

    def _describe(self) -> str:
        return f"unbatched {describe(self.tensor)}"

    def _read(self) -> Tensor:
        marked = self.marked and isinstance(self.tensor, Tensor) and not is_compiling()
        return UnbatchedTensor(self.tensor) if marked else self.tensor

    def _read_undeclared(self, batch: Shape, wrapped: bool) -> Tensor:
        tensor, shown = self.tensor, self._shown
        if is_compiling() or not isinstance(tensor, Tensor):
            return tensor
        if tensor.requires_grad:  # then a view belongs to the grad mode in which it is made
            return UnbatchedTensor(tensor, batch)
        with without_subclasses():
            if shown is None or shown._record_batch != batch or not is_same_view(tensor, shown):
                shown = self._shown = UnbatchedTensor(tensor, batch)
        return shown

    def _extent(self) -> None:
        return None

    def _with_payload(self, tensor: Any) -> Entry:
        shared = self.shared and isinstance(tensor, Tensor) and shares_memory(tensor, self.tensor)
        return UnbatchedLeaf(unmarked(tensor), self.marked, shared)

    @property
    def _is_shared(self) -> bool:
        return self.shared

    def _copied(self) -> UnbatchedLeaf:
        return UnbatchedLeaf(self.tensor.clone(), self.marked)

    def _rebatch(self, op: Rebatch) -> Entry:
        if op.copies:
            return self._copied()
        return UnbatchedLeaf(self.tensor, self.marked, shared=True) if op.narrows else self

    def _cut_pieces(self, cut: Cut) -> Sequence[Entry]:
        return [UnbatchedLeaf(self.tensor, self.marked, shared=True)] * len(cut.batches)

    def _join(self, parts: Sequence[Any], op: Join, batches: Sequence[Shape]) -> Entry:
        for at, part in enumerate(parts):
            if not isinstance(part, UnbatchedLeaf):
                raise disagreement(self, part, at)
            self._check_equal(
                part, "one unbatched tensor for all records", f"another in record {at}"
            )
        return self._copied() if op.copies else self

    def _check_equal(self, other: UnbatchedLeaf, expected: str, found: str, hint: str = "") -> None:
        ours, theirs = self.tensor, other.tensor
        if ours is theirs:
            return
        if is_compiling() and ours.shape == theirs.shape and ours.dtype is theirs.dtype:
            equal = (ours == theirs) | ((ours != ours) & (theirs != theirs))
            assert_in_graph(equal.all(), f"expected {expected}")
        elif not same_value(ours, theirs):
            raise mismatch(expected, found, hint)

    def _reduce(self, op: Reduction, batch: Shape) -> Entry:
        return self._with_payload(op.fn(self.tensor)) if op.dims is None else self._copied()

    def _line_up_entry(self, other: Any, batch: Shape) -> Any:
        if not isinstance(other, UnbatchedLeaf):
            raise self._unlike(describe(other))
        return other.tensor

    def _spread(self, per_row: Tensor) -> Tensor:
        raise mismatch("an operand without batch dimensions", describe(per_row))

    def _take_incoming(self, index: Index, value: Any, strict: bool) -> Entry:
        value = value.tensor if isinstance(value, UnbatchedLeaf) else unmarked(value)
        if value is self.tensor:
            return self
        return UnbatchedLeaf(conform(value, self.tensor, (), tuple(self.tensor.shape), strict))

    def _put(self, index: Index, incoming: Entry) -> list[Step] | Leaf:
        if not (index.key or self.shared):
            self._check_writable()
            return [Assignment(self.tensor, (), incoming.tensor)]
        hint = "It is unbatched, so some rows cannot have another; assign it on the whole record"
        self._check_equal(incoming, "the tensor that the batch shares", "another", hint)
        return []

    def _make_blank(self, batch: Shape, rank: int) -> Entry:
        return self._copied()

    def _to_node(self) -> Node:
        return SharedTensorNode(self.tensor, self._kind)

    @classmethod
    def _from_node(cls, node: SharedTensorNode) -> Entry:
        return cls(node.tensor)

    @classmethod
    def _from_parts(cls, parts: dict[str, Any]) -> Entry:
        return cls(parts["tensor"])
