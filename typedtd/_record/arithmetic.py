"""Arithmetic, comparisons and `apply`."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor
from typing_extensions import Self

from .._errors import mismatch
from .._leaves import Entry, Index, Shape, as_leaf, describe, run
from .core import BatchSize, Core, holds_values, new, to_batch, traits_of
from .pointwise import Binary, Pointwise
from .writes import BINDING

if TYPE_CHECKING:
    from .collection import TensorCollection, TensorDict

    _Operand: TypeAlias = TensorCollection | Tensor | complex


class Arithmetic(Pointwise):
    """These methods act on every tensor, and keep the left operand's other fields.

    A typed result is checked again. Those that end in `_` write in place, to all fields or none.
    """

    __slots__ = ()

    __array_ufunc__ = None  # so that `numpy_number * record` comes here, and does not iterate

    def _binary(self, fn: Binary, other: Any) -> Self:
        return self._combine(fn, other)  # type: ignore[no-any-return]

    def _reflected(self, fn: Binary, other: Any) -> Self:
        return self._binary(lambda tensor, operand: fn(operand, tensor), other)

    def _unary(self, fn: Callable[[Tensor], Tensor]) -> Self:
        return self._binary(lambda tensor, _: fn(tensor), None)

    def _in_place(self, fn: Binary, fn_: Binary, other: Any) -> Self:
        run(self._combine_in_place(fn, fn_, other, BINDING))
        return self

    def _compared(self, fn: Binary, other: Any) -> TensorDict:
        return self._combine(fn, other, plain=True)  # type: ignore[no-any-return]

    def add(self, other: _Operand, *, alpha: complex = 1) -> Self:
        """`self + alpha * other`."""
        return self._binary(partial(torch.add, alpha=alpha), other)

    def add_(self, other: _Operand, *, alpha: complex = 1) -> Self:
        """`self += alpha * other`."""
        fn, fn_ = partial(torch.add, alpha=alpha), partial(Tensor.add_, alpha=alpha)
        return self._in_place(fn, fn_, other)

    def sub(self, other: _Operand, *, alpha: complex = 1) -> Self:
        """`self - alpha * other`."""
        return self._binary(partial(torch.sub, alpha=alpha), other)

    def sub_(self, other: _Operand, *, alpha: complex = 1) -> Self:
        """`self -= alpha * other`."""
        fn, fn_ = partial(torch.sub, alpha=alpha), partial(Tensor.sub_, alpha=alpha)
        return self._in_place(fn, fn_, other)

    def mul(self, other: _Operand) -> Self:
        """`self * other`."""
        return self._binary(operator.mul, other)

    def mul_(self, other: _Operand) -> Self:
        """`self *= other`."""
        return self._in_place(operator.mul, operator.imul, other)

    def div(self, other: _Operand) -> Self:
        """`self / other`."""
        return self._binary(operator.truediv, other)

    def div_(self, other: _Operand) -> Self:
        """`self /= other`."""
        return self._in_place(operator.truediv, operator.itruediv, other)

    def pow(self, other: _Operand) -> Self:
        """`self ** other`."""
        return self._binary(operator.pow, other)

    def pow_(self, other: _Operand) -> Self:
        """`self **= other`."""
        return self._in_place(operator.pow, operator.ipow, other)

    def neg(self) -> Self:
        """`-self`."""
        return self._unary(operator.neg)

    def abs(self) -> Self:
        """The absolute values."""
        return self._unary(torch.abs)

    def __add__(self, other: _Operand) -> Self:
        return self._binary(operator.add, other)

    def __radd__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.add, other)

    def __iadd__(self, other: _Operand) -> Self:
        return self._in_place(operator.add, operator.iadd, other)

    def __sub__(self, other: _Operand) -> Self:
        return self._binary(operator.sub, other)

    def __rsub__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.sub, other)

    def __isub__(self, other: _Operand) -> Self:
        return self._in_place(operator.sub, operator.isub, other)

    def __mul__(self, other: _Operand) -> Self:
        return self._binary(operator.mul, other)

    def __rmul__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.mul, other)

    def __imul__(self, other: _Operand) -> Self:
        return self._in_place(operator.mul, operator.imul, other)

    def __truediv__(self, other: _Operand) -> Self:
        return self._binary(operator.truediv, other)

    def __rtruediv__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.truediv, other)

    def __itruediv__(self, other: _Operand) -> Self:
        return self._in_place(operator.truediv, operator.itruediv, other)

    def __floordiv__(self, other: _Operand) -> Self:
        return self._binary(operator.floordiv, other)

    def __rfloordiv__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.floordiv, other)

    def __ifloordiv__(self, other: _Operand) -> Self:
        return self._in_place(operator.floordiv, operator.ifloordiv, other)

    def __mod__(self, other: _Operand) -> Self:
        return self._binary(operator.mod, other)

    def __rmod__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.mod, other)

    def __imod__(self, other: _Operand) -> Self:
        return self._in_place(operator.mod, operator.imod, other)

    def __pow__(self, other: _Operand) -> Self:
        return self._binary(operator.pow, other)

    def __rpow__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.pow, other)

    def __ipow__(self, other: _Operand) -> Self:
        return self._in_place(operator.pow, operator.ipow, other)

    def __and__(self, other: _Operand) -> Self:
        return self._binary(operator.and_, other)

    def __rand__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.and_, other)

    def __iand__(self, other: _Operand) -> Self:
        return self._in_place(operator.and_, operator.iand, other)

    def __or__(self, other: _Operand) -> Self:
        return self._binary(operator.or_, other)

    def __ror__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.or_, other)

    def __ior__(self, other: _Operand) -> Self:
        return self._in_place(operator.or_, operator.ior, other)

    def __xor__(self, other: _Operand) -> Self:
        return self._binary(operator.xor, other)

    def __rxor__(self, other: Tensor | complex) -> Self:
        return self._reflected(operator.xor, other)

    def __ixor__(self, other: _Operand) -> Self:
        return self._in_place(operator.xor, operator.ixor, other)

    def __neg__(self) -> Self:
        return self._unary(operator.neg)

    def __abs__(self) -> Self:
        return self._unary(torch.abs)

    def __invert__(self) -> Self:
        return self._unary(operator.invert)

    def __eq__(self, other: object) -> TensorDict:  # type: ignore[override]
        return self._compared(operator.eq, other) if _is_operand(other) else NotImplemented

    def __ne__(self, other: object) -> TensorDict:  # type: ignore[override]
        return self._compared(operator.ne, other) if _is_operand(other) else NotImplemented

    def __lt__(self, other: _Operand) -> TensorDict:
        return self._compared(operator.lt, other)

    def __le__(self, other: _Operand) -> TensorDict:
        return self._compared(operator.le, other)

    def __gt__(self, other: _Operand) -> TensorDict:
        return self._compared(operator.gt, other)

    def __ge__(self, other: _Operand) -> TensorDict:
        return self._compared(operator.ge, other)

    def __hash__(self) -> int:
        return id(self)

    def all(self) -> bool:
        """Whether every element of every tensor is true, as after `a == b`."""
        return builtins.all(tensor.all() for tensor in self._tensors())

    def any(self) -> bool:
        """Whether any element of any tensor is true."""
        return builtins.any(tensor.any() for tensor in self._tensors())

    def apply(
        self,
        fn: Callable[..., Tensor | None],
        *others: TensorCollection,
        batch_size: BatchSize | None = None,
        inplace: bool = False,
    ) -> Self:
        """A record of `fn(tensor, *the others' tensors)` for every tensor, checked again.

        Args:
            fn: Gets a ragged field as a jagged tensor. Where it returns None the key is left out.
            others: Records with the same keys.
            batch_size: That of the result, if `fn` changes it.
            inplace: Copy the results into this record instead.
        """
        if inplace:
            return self._apply_in_place(fn, others)
        batch = self._batch if batch_size is None else to_batch(batch_size)
        return self._applied(fn, others, batch)

    def apply_(self, fn: Callable[..., Tensor | None], *others: TensorCollection) -> Self:
        """Copy the results of `apply` into this record."""
        return self._apply_in_place(fn, others)

    def _apply_in_place(self, fn: Callable[..., Any], others: tuple[Any, ...]) -> Self:
        results = self._results(fn, others, None)
        run(self._put_rows(Index.whole(self._batch), results, BINDING))
        return self

    def _results(self, fn: Any, others: tuple[Any, ...], batch: Shape | None) -> dict[str, Entry]:
        """The results by key. Nested ones are records of size `batch`, or without it dicts."""
        for other in others:
            if not isinstance(other, Core):
                raise mismatch(self._describe(), describe(other))
            self._check_keys(other)

        def result(key: str, entry: Entry) -> Entry:
            if not holds_values(entry):
                return None if batch is None else entry._map(Tensor.clone)
            theirs = tuple([other._data[key] for other in others])
            if not isinstance(entry, Arithmetic):
                return as_leaf(entry)._apply(fn, theirs)
            if batch is None:
                return entry._results(fn, theirs, None)
            return entry._applied(fn, theirs, batch + entry._batch[len(self._batch) :])

        results = self._compute(result, batch)
        return {key: entry for key, entry in results.items() if entry is not None}

    def _applied(self, fn: Any, others: tuple[Any, ...], batch: Shape) -> Self:
        record = new(type(self), self._results(fn, others, batch), batch)
        data = record._rechecked()._data if self._schema else self._admit(record._data, batch)
        device = self._device
        if device is not None and builtins.any([t.device != device for t in record._tensors()]):
            device = None
        names = self._names if len(batch) == len(self._batch) else None
        return new(type(self), data, batch, traits_of(names, device))


def _is_operand(other: object) -> bool:
    return isinstance(other, (Core, Tensor, int, float, complex))
