"""One Python object for the whole batch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from types import GenericAlias
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import brief, mismatch
from .._base.torch import is_compiling
from .._values import ANY, ValueType, copied, same_value, value_type
from .._values.copying import is_editable
from .base import Entry, Leaf
from .dense import describe, disagreement
from .index import Index
from .nodes import Node, SharedValueNode
from .objects import UNFRAMED, Frame, Objects, bare
from .ops import Join, Rebatch, Reduction, Shape, probe
from .rows import Rows
from .steps import Step

T = TypeVar("T")

_IMMUTABLE = (str, int, bool, float, type(None))


class NonTensorDataBase(Objects):
    """One object that stands in every row: a `NonTensorData` or a `MetaData`.

    It has the batch size, device and names that it was given, or those of the record that it was
    read from. It takes those of any record that it is put in.
    """

    __slots__ = ("_framing", "_value")

    _value: Any
    _framing: Frame

    @property
    def data(self) -> Any:
        """The value."""
        return self._value

    @property
    def _frame(self) -> Frame:
        return self._framing

    def _as_value(self) -> Any:
        return self._value

    def _spread_out(self) -> Rows[Any]:
        return Rows._repeat(self._value, self._framing.batch)

    def _listed(self) -> Any:
        return self._spread_out()._listed()

    def _follow(self, op: Rebatch) -> Self:
        frame = self._framing.after(op, tuple(op.fn(probe(self._framing.batch)).shape))
        return self._around(self._as_entry()._rebatch(op), frame)

    def to_dict(
        self,
        *,
        retain_none: bool = True,
        convert_tensors: bool | Literal["numpy"] = False,
        tolist_first: bool = False,
    ) -> Any:
        """What a record's `to_dict` has for it: the value, which no keyword changes."""
        return self._value

    def __len__(self) -> int:
        return self._framing.batch[0] if self._framing.batch else 0

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Self:
        return self._follow(Index.parse(index, self._framing.batch).rebatch())

    def __iter__(self) -> Iterator[Self]:
        if not self._framing.batch:
            raise TypeError("a single row has no rows to iterate over; its value is .data")
        return iter(self.unbind(0))

    def __eq__(self, other: object) -> Any:
        """Against a bare value, a bool. Against a wrapper, a mask of the rows.

        That has no dimensions if both hold one value, and differ in batch size.
        """
        if not isinstance(other, Objects):
            return same_value(self._value, other)
        if isinstance(other, Rows) and other.shape:
            return other._equals(self._value, ())
        batch = self._framing.batch if self.shape == other.shape else ()
        return torch.full(batch, same_value(self._value, bare(other)), device="cpu")

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return ~equal if isinstance(equal, Tensor) else not equal

    def __hash__(self) -> int:
        return hash(self._value)


class MetaData(NonTensorDataBase, Generic[T]):
    """One value for the whole batch, which batch operations leave alone.

    As an annotation, `MetaData[T]` declares a field that takes a `T` or a `MetaData`, and reads as
    `T`. As a value, `MetaData[int](3)` is checked at once, and a plain `TensorDict` can hold it.
    """

    __slots__ = ("_in_view", "_type")
    _kind = "metadata"
    _form = SharedValueNode

    _value: T

    def __init__(
        self,
        data: T,
        batch_size: Sequence[int] | int | None = None,
        device: torch.device | str | int | None = None,
        names: Sequence[str | None] | None = None,
    ) -> None:
        self._value = data._as_value() if isinstance(data, Objects) else data
        is_bare = batch_size is None and device is None and names is None
        self._framing = UNFRAMED if is_bare else Frame.given(batch_size, names, device)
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
        leaf = MetaData(value)
        declared.check(leaf._value)
        leaf._type = declared
        return leaf

    @property
    def data(self) -> T:
        """The value."""
        return self._value

    def __repr__(self) -> str:
        batch = f", batch_size={list(self.shape)}" if self.shape else ""
        return f"MetaData{'' if self._type is ANY else f'[{self._type}]'}({self._value!r}{batch})"

    def _around(self, entry: Entry, frame: Frame) -> Any:
        leaf = MetaData(entry._value)
        leaf._type, leaf._framing = entry._type, frame
        return leaf

    def _as_entry(self) -> Entry:
        return self if self._framing is UNFRAMED else self._around(self, UNFRAMED)

    def _own_rows(self) -> Entry:
        return self

    def _describe(self) -> str:
        return f"metadata {brief(self._value)}"

    def _read(self) -> T:
        return self._value

    def _read_undeclared(self, batch: Shape, wrapped: bool) -> Any:
        return self._around(self, Frame(batch)) if wrapped else self._value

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
        frame = {} if self._framing is UNFRAMED else {"frame": tuple(self._framing)}
        return {"value": self._value, **frame}

    @classmethod
    def _from_parts(cls, parts: dict[str, Any]) -> Entry:
        leaf = cls(parts["value"])
        if "frame" in parts:
            leaf._framing = Frame(*parts["frame"])
        return leaf


class _TypedMetaData(GenericAlias):
    """`MetaData[T]`: an ordinary alias, except that calling it checks the value."""

    def __call__(self, data: Any, *args: Any, **kwargs: Any) -> MetaData[Any]:
        leaf = MetaData(data, *args, **kwargs)
        leaf._type = value_type(self.__args__[0])
        leaf._type.check(leaf._value)
        return leaf

    def __getattribute__(self, name: str) -> Any:
        # `issubclass` asks for the bases, and an alias would give those of `MetaData`.
        return (MetaData,) if name == "__bases__" else super().__getattribute__(name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, MetaData) and value._type.hint == self.__args__[0]
