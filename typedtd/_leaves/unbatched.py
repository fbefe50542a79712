"""Tensors without batch dimensions, which every row shares."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import is_compiling, shares_memory, tree_leaves, tree_map_only, without_subclasses
from .._errors import mismatch
from .._values import same_value
from .base import Entry, Leaf
from .dense import Dense, conform, describe, disagreement
from .index import Index
from .ops import Cut, Join, Rebatch, Reduction, Shape
from .steps import Assignment, Step


class UnbatchedTensor(Tensor):
    """A tensor that a plain record holds for the whole batch: batch operations leave it alone.

    It is a view of the tensor that it is given. What is computed from it stays unbatched, unless
    an ordinary tensor with dimensions took part.
    """

    def __new__(cls, data: Tensor) -> UnbatchedTensor:
        """Mark a tensor as unbatched."""
        return torch.as_tensor(data).as_subclass(cls)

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
            return tree_map_only(Tensor, lambda t: t if isinstance(t, cls) else cls(t), result)


_OWN_TENSORS = torch.overrides.get_default_nowrap_functions()  # such as `grad` and `_base`


def unmarked(value: Any) -> Any:
    """An `UnbatchedTensor` as an ordinary one."""
    return value.as_subclass(Tensor) if isinstance(value, UnbatchedTensor) else value


class UnbatchedLeaf(Dense):
    """`marked` says that no schema declares it, so that it must read as an `UnbatchedTensor`.

    `borrowed` says that the other fields are copies, so that a write must not reach this tensor.
    """

    __slots__ = ("borrowed", "marked")
    _kind = "unbatched"

    def __init__(self, tensor: Tensor, marked: bool = False, borrowed: bool = False) -> None:
        self.tensor = tensor
        self.marked, self.borrowed = marked, borrowed

    def _describe(self) -> str:
        return f"unbatched {describe(self.tensor)}"

    def _read(self) -> Tensor:
        marked = self.marked and isinstance(self.tensor, Tensor) and not is_compiling()
        return UnbatchedTensor(self.tensor) if marked else self.tensor

    def _extent(self) -> None:
        return None

    def _with_payload(self, tensor: Any) -> Entry:
        borrowed = (
            self.borrowed and isinstance(tensor, Tensor) and shares_memory(tensor, self.tensor)
        )
        return UnbatchedLeaf(unmarked(tensor), self.marked, borrowed)

    @property
    def _is_in_place(self) -> bool:
        return not self.borrowed

    def _rebatch(self, op: Rebatch) -> Entry:
        return UnbatchedLeaf(self.tensor, self.marked, borrowed=True) if op.copies else self

    def _pieces(self, cut: Cut) -> Sequence[Entry]:
        return [self] * len(cut.batches)

    def _join(self, parts: Sequence[Any], op: Join, batches: Sequence[Shape]) -> Entry:
        for at, part in enumerate(parts):
            if not isinstance(part, UnbatchedLeaf):
                raise disagreement(self, part, at)
            if not same_value(part.tensor, self.tensor):
                raise mismatch("one unbatched tensor for all records", f"another in record {at}")
        return self

    def _reduce(self, op: Reduction, batch: Shape) -> Entry:
        return self._with_payload(op.fn(self.tensor)) if op.dims is None else self

    def _operand(self, other: Any, batch: Shape) -> Any:
        if not isinstance(other, UnbatchedLeaf):
            raise self._unlike(describe(other))
        return other.tensor

    def _spread(self, per_row: Tensor) -> Tensor:
        raise mismatch("an operand without batch dimensions", describe(per_row))

    def _incoming(self, index: Index, value: Any, strict: bool) -> Entry:
        value = value.tensor if isinstance(value, UnbatchedLeaf) else unmarked(value)
        if value is self.tensor:
            return self
        return UnbatchedLeaf(conform(value, self.tensor, (), tuple(self.tensor.shape), strict))

    def _put(self, index: Index, incoming: Entry) -> list[Step] | Leaf:
        if not index.key and self.borrowed:
            return UnbatchedLeaf(incoming.tensor.clone(), self.marked)
        if not index.key:
            self._check_writable()
            return [Assignment(self.tensor, (), incoming.tensor)]
        if not same_value(incoming.tensor, self.tensor):
            hint = "It is unbatched, so some rows cannot have another; assign it on the record"
            raise mismatch("the tensor that the batch shares", "another", hint)
        return []

    def _blank(self, batch: Shape, rank: int) -> Entry:
        return self

    @classmethod
    def _from_parts(cls, parts: dict[str, Any]) -> Entry:
        return cls(parts["tensor"])
