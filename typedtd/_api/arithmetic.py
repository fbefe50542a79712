"""Arithmetic methods that take operands."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch
from torch import Tensor
from typing_extensions import Self

from .._leaves import as_leaf
from .._leaves.dense import from_number
from .._record import Record, new
from .._record.pointwise import Function, Pointwise
from .._record.record import holds_values

if TYPE_CHECKING:
    from .collection import TensorCollection

    _Operand: TypeAlias = TensorCollection | Tensor | complex

_Default: TypeAlias = Tensor | float | Literal["intersection"] | None


class Arithmetic(Pointwise):
    """These methods act on every tensor, and keep the left operand's other fields.

    A typed result is checked again. Those that end in `_` write in place, to all fields or none.
    `default` stands in for a tensor that only one record has; "intersection" drops such tensors.
    """

    __slots__ = ()

    def _binary(self, fn: Function, other: Any, default: Any, **options: Any) -> Self:
        if default is None or not isinstance(other, Record):
            return self._computed(fn, other, **options)
        ours, theirs = matched(self, other, default), matched(other, self, default)
        return ours._computed(fn, theirs, **options)  # type: ignore[no-any-return]

    def add(
        self, other: _Operand, *, alpha: complex | None = None, default: _Default = None
    ) -> Self:
        """`self + alpha * other`."""
        return self._binary(torch.add, other, default, **_scaled(alpha))

    def add_(self, other: _Operand, *, alpha: complex | None = None) -> Self:
        """`self += alpha * other`."""
        return self._updated(torch.add, other, **_scaled(alpha))

    def sub(
        self, other: _Operand, *, alpha: complex | None = None, default: _Default = None
    ) -> Self:
        """`self - alpha * other`."""
        return self._binary(torch.sub, other, default, **_scaled(alpha))

    def sub_(self, other: _Operand, *, alpha: complex | None = None) -> Self:
        """`self -= alpha * other`."""
        return self._updated(torch.sub, other, **_scaled(alpha))

    def rsub(
        self, other: _Operand, *, alpha: complex | None = None, default: _Default = None
    ) -> Self:
        """`other - alpha * self`."""
        return self._binary(torch.rsub, other, default, **_scaled(alpha))

    def mul(self, other: _Operand, *, default: _Default = None) -> Self:
        """`self * other`."""
        return self._binary(torch.mul, other, default)

    def mul_(self, other: _Operand) -> Self:
        """`self *= other`."""
        return self._updated(torch.mul, other)

    def div(self, other: _Operand, *, default: _Default = None) -> Self:
        """`self / other`."""
        return self._binary(torch.div, other, default)

    def div_(self, other: _Operand) -> Self:
        """`self /= other`."""
        return self._updated(torch.div, other)

    def pow(self, other: _Operand, *, default: _Default = None) -> Self:
        """`self ** other`."""
        return self._binary(torch.pow, other, default)

    def pow_(self, other: _Operand) -> Self:
        """`self **= other`."""
        return self._updated(torch.pow, other)

    def maximum(self, other: _Operand, *, default: _Default = None) -> Self:
        """The greater of each element and the operand."""
        return self._binary(torch.clamp_min, other, default)

    def maximum_(self, other: _Operand) -> Self:
        """`maximum`, in place."""
        return self._updated(torch.clamp_min, other)

    def minimum(self, other: _Operand, *, default: _Default = None) -> Self:
        """The lesser of each element and the operand."""
        return self._binary(torch.clamp_max, other, default)

    def minimum_(self, other: _Operand) -> Self:
        """`minimum`, in place."""
        return self._updated(torch.clamp_max, other)

    def clamp_min(self, other: _Operand, *, default: _Default = None) -> Self:
        """The same as `maximum`."""
        return self._binary(torch.clamp_min, other, default)

    def clamp_min_(self, other: _Operand) -> Self:
        """`clamp_min`, in place."""
        return self._updated(torch.clamp_min, other)

    def clamp_max(self, other: _Operand, *, default: _Default = None) -> Self:
        """The same as `minimum`."""
        return self._binary(torch.clamp_max, other, default)

    def clamp_max_(self, other: _Operand) -> Self:
        """`clamp_max`, in place."""
        return self._updated(torch.clamp_max, other)

    def mod(self, other: _Operand) -> Self:
        """`self % other`."""
        return self._computed(operator.mod, other)

    def bitwise_and(self, other: _Operand, *, default: _Default = None) -> Self:
        """`self & other`."""
        return self._binary(operator.and_, other, default)

    def logical_and(self, other: _Operand, *, default: _Default = None) -> Self:
        """Whether each element and the operand are both other than zero."""
        return self._binary(
            lambda t, o: t.logical_and(torch.as_tensor(o, device=t.device)), other, default
        )

    def clamp(self, min: _Operand | None = None, max: _Operand | None = None) -> Self:
        """Each element, brought within the bounds that are given."""
        if min is None and max is None:
            raise ValueError("clamp needs min, max or both")
        record = self if min is None else self._computed(torch.clamp_min, min)
        return record if max is None else record._computed(torch.clamp_max, max)

    def lerp(self, end: _Operand, weight: _Operand) -> Self:
        """`self + weight * (end - self)`."""
        return self._computed(torch.lerp, self._as_tensor(end), weight)

    def lerp_(self, end: _Operand, weight: _Operand) -> Self:
        """`lerp`, in place."""
        return self._updated(torch.lerp, self._as_tensor(end), weight)

    def addcmul(self, other1: _Operand, other2: _Operand, *, value: complex = 1) -> Self:
        """`self + value * other1 * other2`."""
        operands = self._as_tensor(other1), self._as_tensor(other2)
        return self._computed(torch.addcmul, *operands, value=value)

    def addcmul_(self, other1: _Operand, other2: _Operand, *, value: complex = 1) -> Self:
        """`self += value * other1 * other2`."""
        operands = self._as_tensor(other1), self._as_tensor(other2)
        return self._updated(torch.addcmul, *operands, value=value)

    def addcdiv(self, other1: _Operand, other2: _Operand, *, value: complex = 1) -> Self:
        """`self + value * other1 / other2`."""
        operands = self._as_tensor(other1), self._as_tensor(other2)
        return self._computed(torch.addcdiv, *operands, value=value)

    def addcdiv_(self, other1: _Operand, other2: _Operand, *, value: complex = 1) -> Self:
        """`self += value * other1 / other2`."""
        operands = self._as_tensor(other1), self._as_tensor(other2)
        return self._updated(torch.addcdiv, *operands, value=value)

    def _as_tensor(self, other: Any) -> Any:
        """An operand for a function that takes no number."""
        if isinstance(other, (Record, Tensor)):
            return other
        return self._map(lambda tensor: tensor.new_full((), other).expand_as(tensor))


def _scaled(alpha: complex | None) -> dict[str, Any]:
    return {} if alpha is None else {"alpha": alpha}


def matched(record: Any, other: Record, default: Any, promoting: bool = True) -> Any:
    """A record, not yet checked, with the keys that it and another have between them.

    Without `promoting`, `default` has to fit the dtype of the tensor that it stands in for.
    """

    def stand_in(tensor: Tensor) -> Tensor:
        if promoting or isinstance(default, Tensor):
            return torch.zeros_like(tensor) + default  # type: ignore[no-any-return]
        return from_number(default, tensor.dtype, tensor.device, tuple(tensor.shape))

    record, data = record._dense(), {}
    for key, entry in record._data.items():
        if isinstance(entry, Record) and isinstance(other._data.get(key), Record):
            data[key] = matched(entry, other._data[key], default, promoting)
        elif key in other._data or not (isinstance(default, str) and holds_values(entry)):
            data[key] = entry
    for key, entry in () if isinstance(default, str) else other._data.items():
        if key not in data and holds_values(entry):
            data[key] = as_leaf(entry)._map(stand_in)
    return new(type(record), data, record._batch, record._derived_traits())
