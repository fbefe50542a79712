"""Python's operators."""

from __future__ import annotations

import operator
from typing import Any, TypeAlias

import torch
from torch import Tensor
from typing_extensions import Self

from .._record import Record
from .._record.pointwise import Function

_Operand: TypeAlias = Record | Tensor | complex


class OperatorMethods(Record):
    """Arithmetic keeps the class, and comparisons give a plain record."""

    __slots__ = ()

    __array_ufunc__ = None  # so that `numpy_number * record` comes here, and does not iterate

    def _reflected(self, fn: Function, other: Any) -> Self:
        return self._computed(lambda tensor, operand: fn(operand, tensor), other)

    def __add__(self, other: _Operand) -> Self:
        return self._computed(operator.add, other)

    def __radd__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.add, other)

    def __iadd__(self, other: _Operand) -> Self:
        return self._updated(operator.add, other)

    def __sub__(self, other: _Operand) -> Self:
        return self._computed(operator.sub, other)

    def __rsub__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.sub, other)

    def __isub__(self, other: _Operand) -> Self:
        return self._updated(operator.sub, other)

    def __mul__(self, other: _Operand) -> Self:
        return self._computed(operator.mul, other)

    def __rmul__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.mul, other)

    def __imul__(self, other: _Operand) -> Self:
        return self._updated(operator.mul, other)

    def __truediv__(self, other: _Operand) -> Self:
        return self._computed(operator.truediv, other)

    def __rtruediv__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.truediv, other)

    def __itruediv__(self, other: _Operand) -> Self:
        return self._updated(operator.truediv, other)

    def __floordiv__(self, other: _Operand) -> Self:
        return self._computed(operator.floordiv, other)

    def __rfloordiv__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.floordiv, other)

    def __ifloordiv__(self, other: _Operand) -> Self:
        return self._updated(operator.floordiv, other)

    def __mod__(self, other: _Operand) -> Self:
        return self._computed(operator.mod, other)

    def __rmod__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.mod, other)

    def __imod__(self, other: _Operand) -> Self:
        return self._updated(operator.mod, other)

    def __pow__(self, other: _Operand) -> Self:
        return self._computed(operator.pow, other)

    def __rpow__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.pow, other)

    def __ipow__(self, other: _Operand) -> Self:
        return self._updated(operator.pow, other)

    def __and__(self, other: _Operand) -> Self:
        return self._computed(operator.and_, other)

    def __rand__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.and_, other)

    def __iand__(self, other: _Operand) -> Self:
        return self._updated(operator.and_, other)

    def __or__(self, other: _Operand) -> Self:
        return self._computed(operator.or_, other)

    def __ror__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.or_, other)

    def __ior__(self, other: _Operand) -> Self:
        return self._updated(operator.or_, other)

    def __xor__(self, other: _Operand) -> Self:
        return self._computed(operator.xor, other)

    def __rxor__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.xor, other)

    def __ixor__(self, other: _Operand) -> Self:
        return self._updated(operator.xor, other)

    def __neg__(self) -> Self:
        return self._computed(torch.neg)

    def __abs__(self) -> Self:
        return self._computed(torch.abs)

    def __invert__(self) -> Self:
        return self._computed(operator.invert)
