"""The primitives of arithmetic: combining a record with an operand, anew or in place."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._compat import is_compiling
from .._errors import Fault, ValidationError, gather, mismatch
from .._leaves import Entry, Index, Leaf, Step, as_leaf, describe, expansion
from .._leaves.dense import check_cast
from .._leaves.ops import broadcasts
from .._leaves.steps import Update
from .._storage import Changes, Mode
from .core import Core, holds_values, new
from .writes import Writable

Binary = Callable[[Any, Any], Any]


class Pointwise(Writable):
    """An operand is a number, a tensor that broadcasts to the batch size, or a record."""

    __slots__ = ()

    def _aligned(self, other: Any) -> Any:
        """The operand with this record's batch size."""
        batch = self._batch
        if isinstance(other, Core):
            if other._data.keys() != self._data.keys():
                self._check_keys(other)
            return (
                other if other._batch == batch else other._rebatch(expansion(other._batch, batch))
            )
        if isinstance(other, Tensor) and other.ndim and batch:
            if not broadcasts(tuple(other.shape), batch):
                raise mismatch(f"an operand that broadcasts to {list(batch)}", describe(other))
            return other.expand(batch)
        return other

    def _check_keys(self, other: Core) -> None:
        faults = [
            Fault((key,), "the key in both operands", f"it only in the {side}")
            for side, one, two in (("first", self, other), ("second", other, self))
            for key, entry in one._data.items()
            if key not in two._data and holds_values(entry)
        ]
        if faults:
            raise ValidationError(faults, type(self).__name__)

    def _part(self, other: Any, key: str, leaf: Leaf) -> Any:
        """What of an aligned operand goes with one leaf's payload, or with one nested record."""
        if isinstance(other, Core):
            theirs = other._data[key]
            if isinstance(leaf, Core) != isinstance(theirs, Core):
                raise mismatch(leaf._describe(), describe(theirs))
            return theirs if isinstance(leaf, Core) else leaf._operand(theirs, self._batch)
        if isinstance(other, Tensor) and other.ndim and self._batch:
            return leaf._spread(other)
        return other

    def _spread(self, per_row: Tensor) -> Tensor:
        return per_row[(..., *[None] * (len(self._batch) - per_row.ndim))]

    def _combine(self, fn: Binary, other: Any, plain: bool = False) -> Any:
        """A new record of `fn(tensor, operand)`. Other fields are this record's."""
        other = self._aligned(other)
        theirs = other._data if isinstance(other, Core) else None
        ranked = self._schema.ranked if self._schema and type(other) is type(self) else ()

        def combine(key: str, entry: Entry) -> Entry:
            try:
                if theirs is not None and isinstance(entry, Tensor):
                    operand = theirs[key]
                    if key in ranked or (
                        isinstance(operand, Tensor) and operand.ndim == entry.ndim
                    ):
                        return fn(entry, operand)
                return self._combine_leaf(fn, key, as_leaf(entry), other, plain)
            except (RuntimeError, NotImplementedError) as error:
                raise _unsupported(entry, error) from error

        data = self._compute(combine, None if plain else self._batch)
        cls = self._plain if plain else type(self)
        return new(cls, data, self._batch, self._derived_traits())._rechecked()

    def _combine_leaf(self, fn: Binary, key: str, leaf: Leaf, other: Any, plain: bool) -> Entry:
        if isinstance(leaf, Pointwise):
            return leaf._combine(fn, self._part(other, key, leaf), plain)
        if (payload := leaf._payload()) is not None:
            return leaf._with_payload(fn(payload, self._part(other, key, leaf)))
        if fn in (operator.eq, operator.ne):
            theirs = other._data.get(key) if isinstance(other, Core) else other
            equal = leaf._equals(theirs, self._batch)
            return (equal if fn is operator.eq else ~equal).to(self._device)
        return leaf._map(Tensor.clone)

    def _combine_in_place(self, fn: Binary, fn_: Binary, other: Any, mode: Mode) -> list[Step]:
        """Stage `fn_(tensor, operand)`, of which `fn` is the out-of-place form."""
        other, mode = self._aligned(other), self._passed_down(mode)
        fields = {} if self._schema is None else self._schema.fields
        # A storage may give copies, and a scan must see the values before they are written.
        # Compiled code computes out of place in any case, and a rehearsal would add to its graph.
        direct = type(self._data) is dict and not mode.scanning and not is_compiling()
        computed: Changes = {}

        def stage(key: str, entry: Entry) -> list[Step]:
            leaf = as_leaf(entry)
            if isinstance(leaf, Pointwise):
                return leaf._combine_in_place(fn, fn_, self._part(other, key, leaf), mode)
            if (payload := leaf._payload()) is None:
                return []
            operand = self._part(other, key, leaf)
            try:
                # Integers can fail on their values, as in a division by zero, so compute first.
                if direct and (payload.is_floating_point() or payload.is_complex()):
                    leaf._check_writable()
                    _rehearse(fn, payload, operand, key in fields)
                    return [Update(fn_, payload, operand)]
                computed[key] = leaf._with_payload(fn(payload, operand))
            except (RuntimeError, NotImplementedError) as error:
                raise _unsupported(entry, error) from error
            return []

        staged = gather(self._data.items(), stage, type(self).__name__)
        steps = [step for more in staged.values() for step in more]
        return (
            steps + self._put_rows(Index.whole(self._batch), computed, mode) if computed else steps
        )


def _rehearse(fn: Binary, tensor: Tensor, operand: Any, strict: bool) -> None:
    """Raise unless torch will take the operand and the result will fit."""
    sample = operand
    if isinstance(operand, Tensor):
        if not broadcasts(tuple(operand.shape), tuple(tensor.shape)):
            raise mismatch(f"an operand that broadcasts to {list(tensor.shape)}", describe(operand))
        sample = operand.new_empty(0) if operand.ndim else operand
    check_cast(fn(tensor.new_empty(0), sample).dtype, tensor.dtype, strict)


def _unsupported(entry: Entry, error: Exception) -> Exception:
    if type(error) not in (RuntimeError, NotImplementedError):  # out of memory, say
        return error
    reason = str(error).partition("\n")[0]
    return mismatch("operands that torch can combine", describe(entry), f"Why: {reason}")
