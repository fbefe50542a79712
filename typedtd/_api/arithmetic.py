"""Arithmetic methods, and functions of each element alone."""

from __future__ import annotations

import operator
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from typing_extensions import Self

from .._record import Record
from .._record.pointwise import Function, matched

_Operand: TypeAlias = Record | Tensor | complex

_Default: TypeAlias = Tensor | float | Literal["intersection"] | None


class ArithmeticMethods(Record):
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


class ElementaryMethods(Record):
    """Each is the torch function of its name. Those that end in `_` write in place."""

    __slots__ = ()

    def abs(self) -> Self:
        """The absolute value of each element."""
        return self._computed(torch.abs)

    def abs_(self) -> Self:
        """`abs`, in place."""
        return self._updated(torch.abs)

    def acos(self) -> Self:
        """The arccosine of each element."""
        return self._computed(torch.acos)

    def acos_(self) -> Self:
        """`acos`, in place."""
        return self._updated(torch.acos)

    def asin(self) -> Self:
        """The arcsine of each element."""
        return self._computed(torch.asin)

    def asin_(self) -> Self:
        """`asin`, in place."""
        return self._updated(torch.asin)

    def atan(self) -> Self:
        """The arctangent of each element."""
        return self._computed(torch.atan)

    def atan_(self) -> Self:
        """`atan`, in place."""
        return self._updated(torch.atan)

    def ceil(self) -> Self:
        """The ceiling of each element."""
        return self._computed(torch.ceil)

    def ceil_(self) -> Self:
        """`ceil`, in place."""
        return self._updated(torch.ceil)

    def cos(self) -> Self:
        """The cosine of each element."""
        return self._computed(torch.cos)

    def cos_(self) -> Self:
        """`cos`, in place."""
        return self._updated(torch.cos)

    def cosh(self) -> Self:
        """The hyperbolic cosine of each element."""
        return self._computed(torch.cosh)

    def cosh_(self) -> Self:
        """`cosh`, in place."""
        return self._updated(torch.cosh)

    def erf(self) -> Self:
        """The error function of each element."""
        return self._computed(torch.erf)

    def erf_(self) -> Self:
        """`erf`, in place."""
        return self._updated(torch.erf)

    def erfc(self) -> Self:
        """The complementary error function of each element."""
        return self._computed(torch.erfc)

    def erfc_(self) -> Self:
        """`erfc`, in place."""
        return self._updated(torch.erfc)

    def exp(self) -> Self:
        """The exponential of each element."""
        return self._computed(torch.exp)

    def exp_(self) -> Self:
        """`exp`, in place."""
        return self._updated(torch.exp)

    def expm1(self) -> Self:
        """The exponential, less 1, of each element."""
        return self._computed(torch.expm1)

    def expm1_(self) -> Self:
        """`expm1`, in place."""
        return self._updated(torch.expm1)

    def floor(self) -> Self:
        """The floor of each element."""
        return self._computed(torch.floor)

    def floor_(self) -> Self:
        """`floor`, in place."""
        return self._updated(torch.floor)

    def frac(self) -> Self:
        """The fractional part of each element."""
        return self._computed(torch.frac)

    def frac_(self) -> Self:
        """`frac`, in place."""
        return self._updated(torch.frac)

    def lgamma(self) -> Self:
        """The log of the gamma function of each element."""
        return self._computed(torch.lgamma)

    def lgamma_(self) -> Self:
        """`lgamma`, in place."""
        return self._updated(torch.lgamma)

    def log(self) -> Self:
        """The natural logarithm of each element."""
        return self._computed(torch.log)

    def log_(self) -> Self:
        """`log`, in place."""
        return self._updated(torch.log)

    def log10(self) -> Self:
        """The logarithm to base 10 of each element."""
        return self._computed(torch.log10)

    def log10_(self) -> Self:
        """`log10`, in place."""
        return self._updated(torch.log10)

    def log1p(self) -> Self:
        """The natural logarithm of 1 plus each element."""
        return self._computed(torch.log1p)

    def log1p_(self) -> Self:
        """`log1p`, in place."""
        return self._updated(torch.log1p)

    def log2(self) -> Self:
        """The logarithm to base 2 of each element."""
        return self._computed(torch.log2)

    def log2_(self) -> Self:
        """`log2`, in place."""
        return self._updated(torch.log2)

    def neg(self) -> Self:
        """The negative of each element."""
        return self._computed(torch.neg)

    def neg_(self) -> Self:
        """`neg`, in place."""
        return self._updated(torch.neg)

    def reciprocal(self) -> Self:
        """The reciprocal of each element."""
        return self._computed(torch.reciprocal)

    def reciprocal_(self) -> Self:
        """`reciprocal`, in place."""
        return self._updated(torch.reciprocal)

    def round(self) -> Self:
        """The nearest integer to each element."""
        return self._computed(torch.round)

    def round_(self) -> Self:
        """`round`, in place."""
        return self._updated(torch.round)

    def sigmoid(self) -> Self:
        """The logistic function of each element."""
        return self._computed(torch.sigmoid)

    def sigmoid_(self) -> Self:
        """`sigmoid`, in place."""
        return self._updated(torch.sigmoid)

    def sign(self) -> Self:
        """The sign of each element."""
        return self._computed(torch.sign)

    def sign_(self) -> Self:
        """`sign`, in place."""
        return self._updated(torch.sign)

    def sin(self) -> Self:
        """The sine of each element."""
        return self._computed(torch.sin)

    def sin_(self) -> Self:
        """`sin`, in place."""
        return self._updated(torch.sin)

    def sinh(self) -> Self:
        """The hyperbolic sine of each element."""
        return self._computed(torch.sinh)

    def sinh_(self) -> Self:
        """`sinh`, in place."""
        return self._updated(torch.sinh)

    def sqrt(self) -> Self:
        """The square root of each element."""
        return self._computed(torch.sqrt)

    def sqrt_(self) -> Self:
        """`sqrt`, in place."""
        return self._updated(torch.sqrt)

    def tan(self) -> Self:
        """The tangent of each element."""
        return self._computed(torch.tan)

    def tan_(self) -> Self:
        """`tan`, in place."""
        return self._updated(torch.tan)

    def tanh(self) -> Self:
        """The hyperbolic tangent of each element."""
        return self._computed(torch.tanh)

    def tanh_(self) -> Self:
        """`tanh`, in place."""
        return self._updated(torch.tanh)

    def trunc(self) -> Self:
        """The integer part of each element."""
        return self._computed(torch.trunc)

    def trunc_(self) -> Self:
        """`trunc`, in place."""
        return self._updated(torch.trunc)
