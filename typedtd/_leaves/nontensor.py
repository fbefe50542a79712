"""Objects in plain records, and tensordict's spellings of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, SupportsIndex, TypeVar

import torch
from torch import Tensor

from .._base.errors import brief, mismatch
from .._values import ANY, ValueType
from .base import Entry, Leaf
from .dense import describe
from .index import USE_AT, Index, superseded
from .metadata import MetaData
from .nodes import REPEATED
from .ops import Join, Rebatch, Shape
from .rows import NestedList, Rows
from .steps import Step

T = TypeVar("T")


class _Place:
    """What a `Repeated` shares with its views, and with shallow copies of its record."""

    is_superseded = False


class Repeated(MetaData[Any]):
    """A bare object in a plain record: every row's value, until some rows get another."""

    __slots__ = ("_place",)
    _kind = REPEATED

    def __init__(self, data: Any, declared: ValueType | None = None, of: Any = None) -> None:
        """`of` is the leaf that this one is a view of, which a write to this one cannot reach."""
        self._value, self._type = data, ANY if declared is None else declared
        self._in_view = of is not None
        self._place: _Place = _Place() if of is None else of._place

    def _copied(self) -> Repeated:
        return Repeated(self._own_value(), self._type)

    def _rebatch(self, op: Rebatch) -> Entry:
        return self._copied() if op.copies else Repeated(self._value, self._type, self)

    def _read_undeclared(self, batch: Shape, wrapped: bool) -> Any:
        return NonTensorData(self._value, batch) if wrapped else self._value

    def _describe(self) -> str:
        return brief(self._value)

    def _as_rows(self, batch: Shape) -> Rows[Any]:
        return Rows._repeat(self._value, batch, self._type)

    def _join(self, parts: Sequence[Any], op: Join, batches: Sequence[Shape]) -> Entry:
        if all([self._is_alike(part) for part in parts]):
            return self._copied() if op.copies else Repeated(self._value, self._type)
        return self._as_rows(batches[0])._join(parts, op, batches)

    def _take_incoming(self, index: Index, value: Any, strict: bool) -> Entry:
        if isinstance(value, Rows) or (index.shape and isinstance(value, (list, tuple))):
            return self._as_rows(index.batch)._take_incoming(index, value, strict)
        return Repeated(super()._take_incoming(index, value, strict)._value, self._type)

    def _put(self, index: Index, incoming: Entry) -> list[Step] | Leaf:
        if self._place.is_superseded:
            raise superseded("other values")
        if self._is_alike(incoming):
            return []
        if self._in_view:
            raise mismatch(f"{self._describe()} in a view", describe(incoming), USE_AT)
        if not index.key:
            return incoming._map(Tensor.clone)  # type: ignore[no-any-return]
        rows: Rows[Any] = self._as_rows(index.batch)._map(Tensor.clone)
        [write] = rows._put(index, incoming._as_rows(index.shape))  # type: ignore[misc]
        write()
        return rows

    def _supersede(self, new: Any) -> None:
        self._place.is_superseded = True

    def _make_blank(self, batch: Shape, rank: int) -> Entry:
        return Repeated(None)


class NonTensorData(Repeated):
    """One object as the value of every row, even if it is a number or a list.

    `get`, `values` and `items` of a plain record give such a value in this wrapper.
    """

    __slots__ = ("_batch",)

    def __init__(self, data: Any, batch_size: Sequence[int] = ()) -> None:
        super().__init__(data)
        self._batch = tuple(batch_size)

    @property
    def batch_size(self) -> torch.Size:
        """That of the record that it was read from. It takes that of any record it is put in."""
        return torch.Size(self._batch)

    def tolist(self) -> Any:
        """The value once for each row, in lists nested as deep as the batch."""
        return self._as_rows(self._batch).tolist()

    def __repr__(self) -> str:
        return f"NonTensorData({self._value!r}, batch_size={list(self._batch)})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return NonTensorData, (self._value, self._batch)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func not in (torch.stack, torch.cat):
            return NotImplemented
        parts, stacking = list(args[0]), func is torch.stack
        batches = [tuple(part.batch_size) for part in parts]
        dim = args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
        op = Join(range(len(batches[0]) + stacking)[dim], stacking=stacking)
        return parts[0]._as_rows(batches[0])._join(parts, op, batches)


class NonTensor(Generic[T]):
    """Annotates a field that has one `T` per row. It reads as `Rows[T]`.

    It takes lists nested as deep as the batch, and so a bare `T` at batch size `[]`.
    """

    def __init__(self) -> None:
        raise TypeError("NonTensor[T] is an annotation; give the field a list, or Rows(list)")

    # These two tell checkers what the field reads as and takes. A record never calls them.

    def __get__(self, record: object, owner: object = None, /) -> Rows[T]:
        raise NotImplementedError

    def __set__(self, record: object, value: T | NestedList[T], /) -> None:
        raise NotImplementedError


class NonTensorStack(Rows[T]):
    """`Rows`, from one argument for each row. Every `Rows` counts as an instance."""

    __slots__ = ()

    def __init__(self, *values: T | NonTensorData) -> None:
        super().__init__([v._value if isinstance(v, NonTensorData) else v for v in values])

    @staticmethod
    def from_list(values: list[Any]) -> Rows[Any]:
        """Rows from nested lists. Each level whose lists are equally long is a batch dimension."""
        batch, level = (len(values),), values
        while level and all([type(item) is list and len(item) == len(level[0]) for item in level]):
            batch, level = (*batch, len(level[0])), [inner for item in level for inner in item]  # type: ignore[assignment]
        return Rows._of([v._value if isinstance(v, NonTensorData) else v for v in level], batch)

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return Rows in other.__mro__ if cls is NonTensorStack else NotImplemented


def is_non_tensor(data: object) -> bool:
    """Whether a value is a `NonTensorData`, a `MetaData` or `Rows`."""
    return isinstance(data, (MetaData, Rows))
