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

    def _calculate_with_default(
        self, fn: Function, other: Any, default: Any, **options: Any
    ) -> Self:
        if default is None or not isinstance(other, Record):
            return self._calculate_anew(fn, other, **options)
        ours, theirs = matched(self, other, default), matched(other, self, default)
        return ours._calculate_anew(fn, theirs, **options)  # type: ignore[no-any-return]

    def add(
        self, other: _Operand, *, alpha: complex | None = None, default: _Default = None
    ) -> Self:
        """`self + alpha * other`."""
        return self._calculate_with_default(torch.add, other, default, **_scaled(alpha))

    def add_(self, other: _Operand, *, alpha: complex | None = None) -> Self:
        """`self += alpha * other`."""
        return self._calculate_in_place(torch.add, other, **_scaled(alpha))

    def sub(
        self, other: _Operand, *, alpha: complex | None = None, default: _Default = None
    ) -> Self:
        """`self - alpha * other`."""
        return self._calculate_with_default(torch.sub, other, default, **_scaled(alpha))

    def sub_(self, other: _Operand, alpha: complex | None = None) -> Self:
        """`self -= alpha * other`."""
        return self._calculate_in_place(torch.sub, other, **_scaled(alpha))

    def rsub(
        self, other: _Operand, *, alpha: complex | None = None, default: _Default = None
    ) -> Self:
        """`other - alpha * self`."""
        return self._calculate_with_default(torch.rsub, other, default, **_scaled(alpha))

    def mul(self, other: _Operand, *, default: _Default = None) -> Self:
        """`self * other`."""
        return self._calculate_with_default(torch.mul, other, default)

    def mul_(self, other: _Operand) -> Self:
        """`self *= other`."""
        return self._calculate_in_place(torch.mul, other)

    def div(self, other: _Operand, *, default: _Default = None) -> Self:
        """`self / other`."""
        return self._calculate_with_default(torch.div, other, default)

    def div_(self, other: _Operand) -> Self:
        """`self /= other`."""
        return self._calculate_in_place(torch.div, other)

    def pow(self, other: _Operand, *, default: _Default = None) -> Self:
        """`self ** other`."""
        return self._calculate_with_default(torch.pow, other, default)

    def pow_(self, other: _Operand) -> Self:
        """`self **= other`."""
        return self._calculate_in_place(torch.pow, other)

    def maximum(self, other: _Operand, *, default: _Default = None) -> Self:
        """The greater of each element and the operand."""
        return self._calculate_with_default(torch.clamp_min, other, default)

    def maximum_(self, other: _Operand) -> Self:
        """`maximum`, in place."""
        return self._calculate_in_place(torch.clamp_min, other)

    def minimum(self, other: _Operand, *, default: _Default = None) -> Self:
        """The lesser of each element and the operand."""
        return self._calculate_with_default(torch.clamp_max, other, default)

    def minimum_(self, other: _Operand) -> Self:
        """`minimum`, in place."""
        return self._calculate_in_place(torch.clamp_max, other)

    def clamp_min(self, other: _Operand, default: _Default = None) -> Self:
        """The same as `maximum`."""
        return self._calculate_with_default(torch.clamp_min, other, default)

    def clamp_min_(self, other: _Operand) -> Self:
        """`clamp_min`, in place."""
        return self._calculate_in_place(torch.clamp_min, other)

    def clamp_max(self, other: _Operand, *, default: _Default = None) -> Self:
        """The same as `minimum`."""
        return self._calculate_with_default(torch.clamp_max, other, default)

    def clamp_max_(self, other: _Operand) -> Self:
        """`clamp_max`, in place."""
        return self._calculate_in_place(torch.clamp_max, other)

    def mod(self, other: _Operand) -> Self:
        """`self % other`."""
        return self._calculate_anew(operator.mod, other)

    def bitwise_and(self, other: _Operand, *, default: _Default = None) -> Self:
        """`self & other`."""
        return self._calculate_with_default(operator.and_, other, default)

    def logical_and(self, other: _Operand, *, default: _Default = None) -> Self:
        """Whether each element and the operand are both other than zero."""
        return self._calculate_with_default(
            lambda t, o: t.logical_and(torch.as_tensor(o, device=t.device)), other, default
        )

    def clamp(
        self, min: _Operand | None = None, max: _Operand | None = None, *, out: Record | None = None
    ) -> Self:
        """Each element, brought within the bounds that are given."""
        if min is None and max is None:
            raise ValueError("clamp needs min, max or both")
        record = self if min is None else self._calculate_anew(torch.clamp_min, min)
        record = record if max is None else record._calculate_anew(torch.clamp_max, max)
        return self._deliver(record, out=out)

    def lerp(self, end: _Operand, weight: _Operand) -> Self:
        """`self + weight * (end - self)`."""
        return self._calculate_anew(torch.lerp, self._as_tensor(end), weight)

    def lerp_(self, end: _Operand, weight: _Operand) -> Self:
        """`lerp`, in place."""
        return self._calculate_in_place(torch.lerp, self._as_tensor(end), weight)

    def addcmul(self, other1: _Operand, other2: _Operand, *, value: complex = 1) -> Self:
        """`self + value * other1 * other2`."""
        operands = self._as_tensor(other1), self._as_tensor(other2)
        return self._calculate_anew(torch.addcmul, *operands, value=value)

    def addcmul_(self, other1: _Operand, other2: _Operand, *, value: complex = 1) -> Self:
        """`self += value * other1 * other2`."""
        operands = self._as_tensor(other1), self._as_tensor(other2)
        return self._calculate_in_place(torch.addcmul, *operands, value=value)

    def addcdiv(self, other1: _Operand, other2: _Operand, value: complex = 1) -> Self:
        """`self + value * other1 / other2`."""
        operands = self._as_tensor(other1), self._as_tensor(other2)
        return self._calculate_anew(torch.addcdiv, *operands, value=value)

    def addcdiv_(self, other1: _Operand, other2: _Operand, *, value: complex = 1) -> Self:
        """`self += value * other1 / other2`."""
        operands = self._as_tensor(other1), self._as_tensor(other2)
        return self._calculate_in_place(torch.addcdiv, *operands, value=value)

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
        return self._calculate_anew(torch.abs)

    def abs_(self) -> Self:
        """`abs`, in place."""
        return self._calculate_in_place(torch.abs)

    def acos(self) -> Self:
        """The arccosine of each element."""
        return self._calculate_anew(torch.acos)

    def acos_(self) -> Self:
        """`acos`, in place."""
        return self._calculate_in_place(torch.acos)

    def asin(self) -> Self:
        """The arcsine of each element."""
        return self._calculate_anew(torch.asin)

    def asin_(self) -> Self:
        """`asin`, in place."""
        return self._calculate_in_place(torch.asin)

    def atan(self) -> Self:
        """The arctangent of each element."""
        return self._calculate_anew(torch.atan)

    def atan_(self) -> Self:
        """`atan`, in place."""
        return self._calculate_in_place(torch.atan)

    def ceil(self) -> Self:
        """The ceiling of each element."""
        return self._calculate_anew(torch.ceil)

    def ceil_(self) -> Self:
        """`ceil`, in place."""
        return self._calculate_in_place(torch.ceil)

    def cos(self) -> Self:
        """The cosine of each element."""
        return self._calculate_anew(torch.cos)

    def cos_(self) -> Self:
        """`cos`, in place."""
        return self._calculate_in_place(torch.cos)

    def cosh(self) -> Self:
        """The hyperbolic cosine of each element."""
        return self._calculate_anew(torch.cosh)

    def cosh_(self) -> Self:
        """`cosh`, in place."""
        return self._calculate_in_place(torch.cosh)

    def erf(self) -> Self:
        """The error function of each element."""
        return self._calculate_anew(torch.erf)

    def erf_(self) -> Self:
        """`erf`, in place."""
        return self._calculate_in_place(torch.erf)

    def erfc(self) -> Self:
        """The complementary error function of each element."""
        return self._calculate_anew(torch.erfc)

    def erfc_(self) -> Self:
        """`erfc`, in place."""
        return self._calculate_in_place(torch.erfc)

    def exp(self) -> Self:
        """The exponential of each element."""
        return self._calculate_anew(torch.exp)

    def exp_(self) -> Self:
        """`exp`, in place."""
        return self._calculate_in_place(torch.exp)

    def expm1(self) -> Self:
        """The exponential, less 1, of each element."""
        return self._calculate_anew(torch.expm1)

    def expm1_(self) -> Self:
        """`expm1`, in place."""
        return self._calculate_in_place(torch.expm1)

    def floor(self) -> Self:
        """The floor of each element."""
        return self._calculate_anew(torch.floor)

    def floor_(self) -> Self:
        """`floor`, in place."""
        return self._calculate_in_place(torch.floor)

    def frac(self) -> Self:
        """The fractional part of each element."""
        return self._calculate_anew(torch.frac)

    def frac_(self) -> Self:
        """`frac`, in place."""
        return self._calculate_in_place(torch.frac)

    def lgamma(self) -> Self:
        """The log of the gamma function of each element."""
        return self._calculate_anew(torch.lgamma)

    def lgamma_(self) -> Self:
        """`lgamma`, in place."""
        return self._calculate_in_place(torch.lgamma)

    def log(self) -> Self:
        """The natural logarithm of each element."""
        return self._calculate_anew(torch.log)

    def log_(self) -> Self:
        """`log`, in place."""
        return self._calculate_in_place(torch.log)

    def log10(self) -> Self:
        """The logarithm to base 10 of each element."""
        return self._calculate_anew(torch.log10)

    def log10_(self) -> Self:
        """`log10`, in place."""
        return self._calculate_in_place(torch.log10)

    def log1p(self) -> Self:
        """The natural logarithm of 1 plus each element."""
        return self._calculate_anew(torch.log1p)

    def log1p_(self) -> Self:
        """`log1p`, in place."""
        return self._calculate_in_place(torch.log1p)

    def log2(self) -> Self:
        """The logarithm to base 2 of each element."""
        return self._calculate_anew(torch.log2)

    def log2_(self) -> Self:
        """`log2`, in place."""
        return self._calculate_in_place(torch.log2)

    def neg(self) -> Self:
        """The negative of each element."""
        return self._calculate_anew(torch.neg)

    def neg_(self) -> Self:
        """`neg`, in place."""
        return self._calculate_in_place(torch.neg)

    def reciprocal(self) -> Self:
        """The reciprocal of each element."""
        return self._calculate_anew(torch.reciprocal)

    def reciprocal_(self) -> Self:
        """`reciprocal`, in place."""
        return self._calculate_in_place(torch.reciprocal)

    def round(self) -> Self:
        """The nearest integer to each element."""
        return self._calculate_anew(torch.round)

    def round_(self) -> Self:
        """`round`, in place."""
        return self._calculate_in_place(torch.round)

    def sigmoid(self) -> Self:
        """The logistic function of each element."""
        return self._calculate_anew(torch.sigmoid)

    def sigmoid_(self) -> Self:
        """`sigmoid`, in place."""
        return self._calculate_in_place(torch.sigmoid)

    def sign(self) -> Self:
        """The sign of each element."""
        return self._calculate_anew(torch.sign)

    def sign_(self) -> Self:
        """`sign`, in place."""
        return self._calculate_in_place(torch.sign)

    def sin(self) -> Self:
        """The sine of each element."""
        return self._calculate_anew(torch.sin)

    def sin_(self) -> Self:
        """`sin`, in place."""
        return self._calculate_in_place(torch.sin)

    def sinh(self) -> Self:
        """The hyperbolic sine of each element."""
        return self._calculate_anew(torch.sinh)

    def sinh_(self) -> Self:
        """`sinh`, in place."""
        return self._calculate_in_place(torch.sinh)

    def sqrt(self) -> Self:
        """The square root of each element."""
        return self._calculate_anew(torch.sqrt)

    def sqrt_(self) -> Self:
        """`sqrt`, in place."""
        return self._calculate_in_place(torch.sqrt)

    def tan(self) -> Self:
        """The tangent of each element."""
        return self._calculate_anew(torch.tan)

    def tan_(self) -> Self:
        """`tan`, in place."""
        return self._calculate_in_place(torch.tan)

    def tanh(self) -> Self:
        """The hyperbolic tangent of each element."""
        return self._calculate_anew(torch.tanh)

    def tanh_(self) -> Self:
        """`tanh`, in place."""
        return self._calculate_in_place(torch.tanh)

    def trunc(self) -> Self:
        """The integer part of each element."""
        return self._calculate_anew(torch.trunc)

    def trunc_(self) -> Self:
        """`trunc`, in place."""
        return self._calculate_in_place(torch.trunc)
