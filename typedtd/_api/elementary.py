"""Functions of each element alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from typing_extensions import Self

from .._record.pointwise import Pointwise

if TYPE_CHECKING:
    from .collection import TensorDict


class Elementary(Pointwise):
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

    def isfinite(self) -> TensorDict:
        """Whether each element is finite."""
        return self._tested(torch.isfinite)

    def isnan(self) -> TensorDict:
        """Whether each element is NaN."""
        return self._tested(torch.isnan)

    def isneginf(self) -> TensorDict:
        """Whether each element is negative infinity."""
        return self._tested(torch.isneginf)

    def isposinf(self) -> TensorDict:
        """Whether each element is positive infinity."""
        return self._tested(torch.isposinf)

    def isreal(self) -> TensorDict:
        """Whether each element is real."""
        return self._tested(torch.isreal)
