"""One Python object for the whole batch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from types import GenericAlias
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .._base.errors import brief, mismatch
from .._base.torch import is_compiling
from .._values import ANY, ValueType, copied, same_value, value_type
from .._values.copying import is_editable
from .base import Entry, Leaf
from .dense import describe, disagreement
from .index import Index
from .nodes import Node, SharedValueNode
from .ops import Join, Rebatch, Reduction, Shape
from .rows import Rows
from .steps import Step

T = TypeVar("T")

_IMMUTABLE = (str, int, bool, float, type(None))


class MetaData(Leaf, Generic[T]):
    """One value for the whole batch, which batch operations leave alone.

    As an annotation, `MetaData[T]` declares a field that takes a `T` or a `MetaData`, and reads as
    `T`. As a value, `MetaData[int](3)` is checked at once, and a plain `TensorDict` can hold it.
    """

    __slots__ = ("_in_view", "_type", "_value")
    _kind = "metadata"
    _form = SharedValueNode

    def __init__(self, data: T) -> None:
        self._value = data
        self._type = ANY
        self._in_view = False  # then a write would not reach the record that it came from

    # These two tell checkers what the field reads as and takes. A record never calls them.

    def __get__(self, record: object, owner: object = None, /) -> T:
        return self._value

    def __set__(self, record: object, value: T | MetaData[T], /) -> None:
        raise AttributeError("a MetaData cannot be assigned to")

    def __class_getitem__(cls, hint: Any) -> Any:
        return _TypedMetaData(cls, hint)

    @staticmethod
    def _of(value: Any, declared: ValueType) -> MetaData[Any]:
        declared.check(value)
        leaf = MetaData(value)
        leaf._type = declared
        return leaf

    @property
    def data(self) -> T:
        """The value."""
        return self._value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MetaData) and same_value(self._value, other._value)

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        return f"MetaData{'' if self._type is ANY else f'[{self._type}]'}({self._value!r})"

    def _describe(self) -> str:
        return f"metadata {brief(self._value)}"

    def _read(self) -> T:
        return self._value

    def _read_undeclared(self, batch: Shape, wrapped: bool) -> Any:
        return self._holding(self._value) if wrapped else self._value

    def _is_alike(self, other: Any) -> bool:
        return type(other) is type(self) and same_value(self._value, other._value)

    def _as_constant(self) -> Hashable:
        if type(self._value) in _IMMUTABLE:
            return self._kind, self._type.name, repr(self._value)
        return None

    def _holding(self, value: Any, in_view: bool = False) -> MetaData[Any]:
        if value is self._value and in_view is self._in_view:
            return self
        leaf = MetaData(value)
        leaf._type, leaf._in_view = self._type, in_view
        return leaf

    def _copied(self) -> MetaData[Any]:
        """A leaf that no edit of this one's value reaches."""
        return self._holding(self._own_value())

    def _own_value(self) -> Any:
        return (
            copied(self._value) if not is_compiling() and is_editable(self._value) else self._value
        )

    def _rebatch(self, op: Rebatch) -> Entry:
        if op.copies:
            return self._copied()
        return self._holding(self._value, in_view=True) if op.narrows else self

    def _map(self, fn: Callable[[Tensor], Tensor]) -> Entry:
        return self._copied()

    def _reduce(self, op: Reduction, batch: Shape) -> Entry:
        return self._copied()

    def _make_blank(self, batch: Shape, rank: int) -> Entry:
        return self._copied()

    def _join(self, parts: Sequence[Any], op: Join, batches: Sequence[Shape]) -> Entry:
        for at, part in enumerate(parts):
            if not isinstance(part, MetaData):
                raise disagreement(self, part, at)
            if not same_value(self._value, part._value):
                raise mismatch(
                    f"{brief(self._value)} as in record 0",
                    f"{brief(part._value)} in record {at}",
                    "Declare it NonTensor[...] to keep one per row, or give it field(merge=...)",
                )
        return self._copied() if op.copies else self

    def _equals(self, other: Any, batch: Shape) -> Tensor:
        if isinstance(other, Rows):
            return other._equals(self._value, batch)
        theirs = other._value if isinstance(other, MetaData) else other
        return torch.full(batch, same_value(self._value, theirs), device="cpu")

    def _take_incoming(self, index: Index, value: Any, strict: bool) -> Entry:
        if isinstance(value, Leaf) and not isinstance(value, MetaData):
            raise self._unlike(describe(value))
        if isinstance(value, MetaData) and value._type is self._type:
            return value
        return MetaData._of(value._value if isinstance(value, MetaData) else value, self._type)

    def _put(self, index: Index, incoming: Entry) -> list[Step] | Leaf:
        if same_value(self._value, incoming._value):
            return []
        if index.key or self._in_view:
            hint = "It is metadata, so some rows cannot have another; assign it on the whole record"
            raise mismatch(f"the batch's {brief(self._value)}", brief(incoming._value), hint)
        return incoming._copied()  # type: ignore[no-any-return]

    def _is_unchanged_by(self, other: Any) -> bool:
        return type(self) is MetaData and self._is_alike(other)

    def _to_node(self) -> Node:
        return SharedValueNode(self._value, self._type, self._kind)

    @classmethod
    def _from_node(cls, node: SharedValueNode) -> Entry:
        leaf = cls(node.value)
        leaf._type = node.declared
        return leaf

    def _parts(self) -> dict[str, Any]:
        return {"value": self._value}

    @classmethod
    def _from_parts(cls, parts: dict[str, Any]) -> Entry:
        return cls(parts["value"])


class _TypedMetaData(GenericAlias):
    """`MetaData[T]`: an ordinary alias, except that calling it checks the value."""

    def __call__(self, data: Any) -> MetaData[Any]:
        return MetaData._of(data, value_type(self.__args__[0]))
