"""Bare objects in plain records, and the annotation for an object in each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from .._base.errors import brief, mismatch
from .._values import ANY, ValueType, copied, copied_each, same_value
from .base import Entry, Leaf
from .dense import describe
from .index import USE_AT, Index, superseded
from .metadata import MetaData
from .nodes import REPEATED
from .objects import UNFRAMED, Objects
from .ops import Join, Rebatch, Shape
from .rows import NestedList, Rows, is_array_of_objects
from .steps import Step

T = TypeVar("T")


class _Place:
    """What a `Repeated` shares with its views, and with shallow copies of its record."""

    is_superseded = False
    is_fixed = False


class Repeated(MetaData[Any]):
    """A bare object in a plain record: every row's value, until some rows get another."""

    __slots__ = ("_place",)
    _kind = REPEATED

    def __init__(self, data: Any, declared: ValueType | None = None, of: Any = None) -> None:
        """`of` is the leaf that this one is a view of, which a write to this one cannot reach."""
        self._value, self._type = data, ANY if declared is None else declared
        self._framing = UNFRAMED
        self._in_view = of is not None
        self._place: _Place = _Place() if of is None else of._place

    def _copied(self) -> Repeated:
        return Repeated(self._own_value(), self._type)

    def _own_rows(self) -> Repeated:
        return Repeated(self._value, self._type)

    def _replace_value(self, value: Any) -> None:
        """Give every row another value, in each record that holds this very leaf."""
        if self._place.is_superseded:
            raise superseded("other values")
        if same_value(self._value, value, exact=True):
            return
        if self._in_view:
            raise mismatch(f"{self._describe()} in a view", describe(value), USE_AT)
        if self._place.is_fixed:
            hint = "Only tensors can be written in a memory map or in shared memory"
            raise mismatch(self._describe(), describe(value), hint)
        self._type.check(value)
        self._place.is_superseded = True  # for the views, which keep the old value
        self._value, self._place = copied(value), _Place()

    def _fix(self) -> None:
        self._place.is_fixed = True

    def _rebatch(self, op: Rebatch) -> Entry:
        return self._copied() if op.copies else Repeated(self._value, self._type, self)

    def _read_undeclared(self, batch: Shape, wrapped: bool) -> Any:
        return self if wrapped else self._value

    def _describe(self) -> str:
        return brief(self._value)

    def _as_rows(self, batch: Shape) -> Rows[Any]:
        return Rows._repeat(self._value, batch, self._type)

    def _join(self, parts: Sequence[Any], op: Join, batches: Sequence[Shape]) -> Entry:
        if op.stacking and not any(batches) and all([type(part) is Repeated for part in parts]):
            values = [part._value for part in parts]
            declared = self._type if all([part._type is self._type for part in parts]) else ANY
            return Rows._of(copied_each(values) if op.copies else values, (len(parts),), declared)
        # A stack has a value for each row, whether or not they happen to be equal.
        if not op.stacking and all([self._is_alike(part) for part in parts]):
            return self._copied() if op.copies else Repeated(self._value, self._type)
        return self._as_rows(batches[0])._join(parts, op, batches)

    def _take_incoming(self, index: Index, value: Any, strict: bool) -> Entry:
        is_listed = isinstance(value, (list, tuple)) or is_array_of_objects(value)
        if isinstance(value, Rows) or (index.shape and is_listed):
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
        [write] = rows._put(index, incoming._as_rows(index.shape))
        write()
        return rows

    def _is_replaced_in_place(self) -> bool:
        return not self._place.is_fixed

    def _supersede(self, new: Any) -> None:
        self._place.is_superseded = True

    def _make_blank(self, batch: Shape, rank: int) -> Entry:
        return Repeated(None)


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


def is_non_tensor(data: object) -> bool:
    """Whether a value is a `NonTensorData`, a `MetaData` or `Rows`."""
    return isinstance(data, Objects)
