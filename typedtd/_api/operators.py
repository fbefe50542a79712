"""Python's operators."""

from __future__ import annotations

import operator
from typing import Any, TypeAlias

import torch
from torch import Tensor
from typing_extensions import Self

from .._record import Record
from .._record.pointwise import Function
from .as_dataset import AsDataset

_Operand: TypeAlias = Record | Tensor | complex


class OperatorMethods(AsDataset):
    """Arithmetic keeps the class, and comparisons give a plain record."""

    __slots__ = ()

    __array_ufunc__ = None  # so that `numpy_number * record` comes here, and does not iterate

    def _calculate_reflected(self, fn: Function, other: Any) -> Self:
        return self._calculate_anew(lambda tensor, operand: fn(operand, tensor), other)

    def __add__(self, other: _Operand) -> Self:  # type: ignore[override]
        return self._calculate_anew(operator.add, other)

    def __radd__(self, other: Tensor | complex) -> Self:
        return self._calculate_reflected(operator.add, other)

    def __iadd__(self, other: _Operand) -> Self:  # type: ignore[override]
        return self._calculate_in_place(operator.add, other)

    def __sub__(self, other: _Operand) -> Self:
        return self._calculate_anew(operator.sub, other)

    def __rsub__(self, other: Tensor | complex) -> Self:
        return self._calculate_reflected(operator.sub, other)

    def __isub__(self, other: _Operand) -> Self:
        return self._calculate_in_place(operator.sub, other)

    def __mul__(self, other: _Operand) -> Self:
        return self._calculate_anew(operator.mul, other)

    def __rmul__(self, other: Tensor | complex) -> Self:
        return self._calculate_reflected(operator.mul, other)

    def __imul__(self, other: _Operand) -> Self:
        return self._calculate_in_place(operator.mul, other)

    def __truediv__(self, other: _Operand) -> Self:
        return self._calculate_anew(operator.truediv, other)

    def __rtruediv__(self, other: Tensor | complex) -> Self:
        return self._calculate_reflected(operator.truediv, other)

    def __itruediv__(self, other: _Operand) -> Self:
        return self._calculate_in_place(operator.truediv, other)

    def __floordiv__(self, other: _Operand) -> Self:
        return self._calculate_anew(operator.floordiv, other)

    def __rfloordiv__(self, other: Tensor | complex) -> Self:
        return self._calculate_reflected(operator.floordiv, other)

    def __ifloordiv__(self, other: _Operand) -> Self:
        return self._calculate_in_place(operator.floordiv, other)

    def __mod__(self, other: _Operand) -> Self:
        return self._calculate_anew(operator.mod, other)

    def __rmod__(self, other: Tensor | complex) -> Self:
        return self._calculate_reflected(operator.mod, other)

    def __imod__(self, other: _Operand) -> Self:
        return self._calculate_in_place(operator.mod, other)

    def __pow__(self, other: _Operand) -> Self:
        return self._calculate_anew(operator.pow, other)

    def __rpow__(self, other: Tensor | complex) -> Self:
        return self._calculate_reflected(operator.pow, other)

    def __ipow__(self, other: _Operand) -> Self:
        return self._calculate_in_place(operator.pow, other)

    def __and__(self, other: _Operand) -> Self:
        return self._calculate_anew(operator.and_, other)

    def __rand__(self, other: Tensor | complex) -> Self:
        return self._calculate_reflected(operator.and_, other)

    def __iand__(self, other: _Operand) -> Self:
        return self._calculate_in_place(operator.and_, other)

    def __or__(self, other: _Operand) -> Self:
        return self._calculate_anew(operator.or_, other)

    def __ror__(self, other: Tensor | complex) -> Self:
        return self._calculate_reflected(operator.or_, other)

    def __ior__(self, other: _Operand) -> Self:
        return self._calculate_in_place(operator.or_, other)

    def __xor__(self, other: _Operand) -> Self:
        return self._calculate_anew(operator.xor, other)

    def __rxor__(self, other: Tensor | complex) -> Self:
        return self._calculate_reflected(operator.xor, other)

    def __ixor__(self, other: _Operand) -> Self:
        return self._calculate_in_place(operator.xor, other)

    def __neg__(self) -> Self:
        return self._calculate_anew(torch.neg)

    def __abs__(self) -> Self:
        return self._calculate_anew(torch.abs)

    def __invert__(self) -> Self:
        return self._calculate_anew(operator.invert)
