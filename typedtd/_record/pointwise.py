"""The primitives of arithmetic: combining a record with operands, anew or in place."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import KeyFault, gather, mismatch, refusal
from .._base.torch import can_fuse, foreach, is_compiling
from .._leaves import Entry, Index, Leaf, Rows, Step, as_leaf, describe, expansion
from .._leaves.casting import check_cast
from .._leaves.dense import from_number
from .._leaves.ops import broadcasts
from .._leaves.steps import Update
from .base import RecordBase
from .rebatching import RebatchPrimitives
from .state import holds_values, new, unsupported
from .storage import Changes, Mode
from .writes import BINDING, WritePrimitives

UNARY = """
    abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 neg
    reciprocal round sigmoid sign sin sinh sqrt tan tanh trunc
""".split()  # noqa: SIM905
OTHERS = "add addcdiv addcmul clamp clamp_max clamp_min div lerp mul pow sub".split()  # noqa: SIM905


class Forms(NamedTuple):
    """What else does the work of a function. The fused ones take lists of tensors."""

    in_place: Callable[..., Any]
    fused: Callable[..., Any] | None
    fused_in_place: Callable[..., Any] | None


def _forms(name: str) -> Forms:
    return Forms(getattr(Tensor, f"{name}_"), foreach(name), foreach(f"{name}_"))


FORMS: dict[Any, Forms] = {
    **{getattr(torch, name): _forms(name) for name in UNARY + OTHERS},
    operator.add: _forms("add"),
    operator.sub: _forms("sub"),
    operator.mul: _forms("mul"),
    operator.truediv: _forms("div"),
    operator.pow: _forms("pow"),
    operator.mod: _forms("remainder"),
    operator.floordiv: _forms("floor_divide"),
}


Function: TypeAlias = Callable[..., Any]
Options: TypeAlias = Mapping[str, Any]

_NUMBERS = (int, float, bool)


class PointwisePrimitives(WritePrimitives, RebatchPrimitives):
    """An operand is a number, a tensor that broadcasts with the batch size, or a record."""

    __slots__ = ()

    def _calculate_anew(self, fn: Function, *operands: Any, **options: Any) -> Self:
        """A record of this class, of `fn(tensor, *operands, **options)`."""
        return self._widen_batch(operands)._combine(fn, operands, options, False)  # type: ignore[no-any-return]

    def _calculate_in_place(self, fn: Function, *operands: Any, **options: Any) -> Self:
        """`fn` of each tensor, written into this record."""
        self._run_exclusively(partial(self._combine_in_place, fn, operands, options, BINDING))
        return self

    # Lining operands up

    def _widen_batch(self, operands: Sequence[Any]) -> Self:
        """This record, broadcast if an operand has more rows."""
        record = self
        for other in operands:
            # Against a tensor, a typed record keeps its batch: [B] with [B, 1] is a mistake.
            if isinstance(other, RecordBase):
                shape = other._batch
            elif isinstance(other, Tensor) and self._schema is None and not other.is_nested:
                shape = tuple(other.shape) if self._batch else ()
            else:
                continue
            batch = record._batch
            if shape != batch and _is_unbatched_twin(record, other):
                record = record._resize_batch(shape)
            elif shape != batch and not broadcasts(shape, batch):
                pairs = zip((1,) * len(shape) + batch, (1,) * len(batch) + shape, strict=True)
                sizes = [theirs if ours == 1 else ours for ours, theirs in pairs]
                common = tuple(sizes[min(len(batch), len(shape)) :])
                if broadcasts(shape, common):
                    record = record._rebatch(expansion(batch, common))
        return record

    def _align_operand(self, other: Any) -> Any:
        """An operand with this record's batch size."""
        batch = self._batch
        if isinstance(other, RecordBase):
            if other._batch == batch:
                return other
            if _is_unbatched_twin(other, self):
                return other._resize_batch(batch)
            return other._rebatch(expansion(other._batch, batch))
        if isinstance(other, Tensor) and other.ndim and batch:
            if not broadcasts(tuple(other.shape), batch):
                raise mismatch(f"an operand that broadcasts to {list(batch)}", describe(other))
            return other.expand(batch)
        return other

    def _line_up(self, operands: Sequence[Any]) -> list[Any]:
        for other in operands:
            if isinstance(other, RecordBase) and other._data.keys() != self._data.keys():
                self._check_keys(other)
        return [self._align_operand(other) for other in operands]

    def _check_keys(self, other: RecordBase) -> None:
        faults = [
            KeyFault((key,), "the key in both operands", f"it only in the {side}")
            for side, one, two in (("first", self, other), ("second", other, self))
            for key, entry in one._data.items()
            if key not in two._data and holds_values(entry)
        ]
        if faults:
            raise refusal(faults, type(self).__name__)

    def _line_up_part(self, other: Any, key: str, leaf: Leaf) -> Any:
        """What of an aligned operand goes with one leaf's payload, or with one nested record."""
        if isinstance(other, RecordBase):
            theirs = other._data[key]
            if isinstance(leaf, RecordBase) != isinstance(theirs, RecordBase):
                raise mismatch(leaf._describe(), describe(theirs))
            return (
                theirs if isinstance(leaf, RecordBase) else leaf._line_up_entry(theirs, self._batch)
            )
        if isinstance(other, Tensor) and other.ndim and self._batch:
            return leaf._spread(other)
        return other

    def _spread(self, per_row: Tensor) -> Tensor:
        return per_row[(..., *[None] * (len(self._batch) - per_row.ndim))]

    # Anew

    def _combine(self, fn: Function, operands: Sequence[Any], options: Options, plain: bool) -> Any:
        """A new record of `fn` of each tensor. Other fields are this record's."""
        data = {} if is_compiling() else self._fuse_kernels(fn, operands, options)
        if not data or len(data) < len(self._data):
            fused, operands = data, self._line_up(operands)

            def combine(key: str, entry: Entry) -> Entry:
                if key in fused:
                    return fused[key]
                try:
                    return self._combine_leaf(fn, key, as_leaf(entry), operands, options, plain)
                except RuntimeError as error:
                    raise unsupported(entry, error) from error

            data = self._compute(combine, None if plain else self._batch)
        traits = None if self._traits is None else self._derived_traits()
        return new(
            RecordBase._classes.plain if plain else type(self), data, self._batch, traits
        )._recheck()

    def _fuse_kernels(
        self, fn: Function, operands: Sequence[Any], options: Options
    ) -> dict[str, Entry]:
        """The results that fused kernels give. Where they fail, the loop explains."""
        forms, data, schema = FORMS.get(fn), self._data, self._schema
        if forms is None or forms.fused is None or type(data) is not dict:
            return {}
        is_flat = schema is not None and schema.flat_size == len(data)
        dense = data if is_flat else {key: e for key, e in data.items() if type(e) is Tensor}
        tensors = involved = [*dense.values()]
        columns = []
        try:
            for other in operands:
                if type(other) not in _NUMBERS:
                    other = self._line_up_tensors(
                        other, dense, is_flat and type(other) is type(self)
                    )
                    involved = involved + other
                columns.append(other)
            if not can_fuse(involved):
                return {}
            found = forms.fused(tensors, *columns, **options) if tensors else ()
            results = dict(zip(dense, found))  # noqa: B905 (strict takes time)
            if len(dense) == len(data):
                return results
            results = data | results
            for key, entry in data.items():
                if type(entry) is not Tensor:
                    parts = [o if type(o) in _NUMBERS else o._data[key] for o in operands]
                    inner = (
                        entry._fuse_kernels(fn, parts, options)
                        if type(entry) is RecordBase._classes.plain
                        else {}
                    )
                    if inner and len(inner) == len(entry._data):
                        results[key] = new(
                            RecordBase._classes.plain, inner, entry._batch, entry._derived_traits()
                        )
                    else:
                        del results[key]
        except (RuntimeError, TypeError, KeyError, AttributeError):
            return {}
        return results

    def _line_up_tensors(self, other: Any, tensors: dict[str, Tensor], alike: bool) -> list[Tensor]:
        """Another record's tensors under the same keys. Raises unless they line up as they are."""
        theirs = other._data
        if (
            other._batch != self._batch
            or type(theirs) is not dict
            or len(theirs) != len(self._data)
        ):
            raise TypeError
        column = [theirs[key] for key in tensors]
        for ours, tensor in () if alike else zip(tensors.values(), column):  # noqa: B905
            if type(tensor) is not Tensor or tensor.ndim != ours.ndim:
                raise TypeError
        return column

    def _combine_leaf(
        self, fn: Function, key: str, leaf: Leaf, operands: list[Any], options: Options, plain: bool
    ) -> Entry:
        if fn in (operator.eq, operator.ne) and isinstance(operands[0], RecordBase):
            objects = leaf
            theirs: Any = operands[0]._data.get(key)
            if leaf._numeric and not holds_values(theirs) and isinstance(self._data[key], Tensor):
                objects, theirs = theirs, self._data[key]
            if not objects._numeric:
                if isinstance(theirs, Tensor):  # each row's number, or list of them
                    rows = theirs.reshape(self._count(), *theirs.shape[len(self._batch) :])
                    theirs = Rows._of(rows.tolist(), self._batch)
                equal = objects._equals(theirs, self._batch)
                return (equal if fn is operator.eq else ~equal).to(self._device)
        if leaf._numeric:
            parts = [self._line_up_part(other, key, leaf) for other in operands]
            if isinstance(leaf, PointwisePrimitives):
                return leaf._combine(fn, parts, options, plain)
            return leaf._with_payload(fn(leaf._payload(), *parts, **options))
        return leaf._map(Tensor.clone)

    # In place

    def _combine_in_place(
        self, fn: Function, operands: Sequence[Any], options: Options, mode: Mode
    ) -> list[Step]:
        """Stage writing `fn` of each tensor into that tensor."""
        return self._stage_revisable(partial(self._stage_combination, fn, operands, options, mode))

    def _stage_combination(
        self, fn: Function, operands: Sequence[Any], options: Options, mode: Mode
    ) -> list[Step]:
        if self._scans and not mode.scanning:
            again = partial(self._stage_combination, fn, operands, options)
            return self._stage_screened(again, mode)
        operands = self._line_up(operands)
        fields = {} if self._schema is None else self._schema.fields
        # A storage may give copies, and a scan must see the values before they are written.
        # Compiled code computes out of place in any case, and a rehearsal would add to its graph.
        direct = type(self._data) is dict and not mode.scanning and not is_compiling()
        forms = FORMS.get(fn) if direct else None
        rehearsal = _Rehearsal(partial(fn, **options) if options else fn)
        computed: Changes = {}

        def stage(key: str, entry: Entry) -> list[Step]:
            leaf = as_leaf(entry)
            if not holds_values(leaf) or leaf._is_shared:
                return []
            parts = [self._line_up_part(other, key, leaf) for other in operands]
            if isinstance(leaf, PointwisePrimitives):
                return leaf._combine_in_place(fn, parts, options, mode)
            payload: Any = leaf._payload()
            try:
                # Integers can fail on their values, as in a division by zero, so compute first.
                is_inexact = payload.is_floating_point() or payload.is_complex()
                if forms and is_inexact:
                    leaf._check_writable()
                    rehearsal.check(payload, parts, key in fields)
                    return [Update(forms.in_place, forms.fused_in_place, payload, parts, options)]
                computed[key] = leaf._with_payload(fn(payload, *parts, **options))
            except RuntimeError as error:
                raise unsupported(entry, error) from error
            return []

        staged = gather(self._data.items(), stage, type(self).__name__)
        steps = [step for more in staged.values() for step in more]
        if computed:
            steps += self._put_rows(Index.whole(self._batch), computed, mode)
        return steps


def _is_unbatched_twin(record: RecordBase, other: Any) -> bool:
    """Whether a plain record has no batch size, and yet tensors of just another's shapes."""
    if record._batch or record._schema is not None or not isinstance(other, RecordBase):
        return False
    pairs = list(zip(record._tensors(), record._pair_tensors(other), strict=True))
    return bool(pairs) and all([b is not None and a.shape == b.shape for a, b in pairs])


class _Rehearsal:
    """Raises unless torch will take the operands and the result will fit."""

    def __init__(self, fn: Function) -> None:
        self._fn = fn
        self._dtypes: dict[Any, torch.dtype] = {}

    def check(self, tensor: Tensor, operands: list[Any], strict: bool) -> None:
        sort: tuple[Any, ...] = (tensor.dtype, tensor.device)
        for other in operands:
            if isinstance(other, Tensor):
                shape = tensor.shape
                if other.shape != shape and not broadcasts(tuple(other.shape), tuple(shape)):
                    raise mismatch(f"an operand that broadcasts to {list(shape)}", describe(other))
                sort += (other.dtype, other.device, other.ndim == 0)
        if sort not in self._dtypes:
            samples = [o.new_empty(0) if isinstance(o, Tensor) and o.ndim else o for o in operands]
            self._dtypes[sort] = self._fn(tensor.new_empty(0), *samples).dtype
        check_cast(self._dtypes[sort], tensor.dtype, strict)


def matched(record: Any, other: RecordBase, default: Any, promoting: bool = True) -> Any:
    """A record, not yet checked, with the keys that it and another have between them.

    Without `promoting`, `default` has to fit the dtype of the tensor that it stands in for.
    """

    def stand_in(tensor: Tensor) -> Tensor:
        if promoting or isinstance(default, Tensor):
            return torch.zeros_like(tensor) + default  # type: ignore[no-any-return]
        return from_number(default, tensor.dtype, tensor.device, tuple(tensor.shape))

    record, data = record._make_dense(), {}
    for key, entry in record._data.items():
        if isinstance(entry, RecordBase) and isinstance(other._data.get(key), RecordBase):
            data[key] = matched(entry, other._data[key], default, promoting)
        elif key in other._data or not (isinstance(default, str) and holds_values(entry)):
            data[key] = entry
    for key, entry in () if isinstance(default, str) else other._data.items():
        if key not in data and holds_values(entry):
            data[key] = as_leaf(entry)._map(stand_in)
    return new(type(record), data, record._batch, record._derived_traits())
