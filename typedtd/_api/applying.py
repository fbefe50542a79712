"""Calling a user's function on every tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import EllipsisType
from typing import Any

from torch import Tensor
from typing_extensions import Self

from .._base.keys import from_path
from .._base.torch import is_compiling
from .._leaves import run
from .._leaves.base import holds_row_objects
from .._record import BatchSize, Device, Record, to_batch
from .._record.applying import Call
from .._record.entries import IsLeaf
from .._record.row_moves import keeping_rows
from .._schema import UNSET


class ApplyMethods(Record):
    """`apply` and its kin."""

    __slots__ = ()

    def apply(
        self,
        fn: Callable[..., Any],
        *others: Record,
        batch_size: BatchSize | None = None,
        device: Device | EllipsisType | None = ...,
        names: Sequence[str | None] | EllipsisType | None = ...,
        inplace: bool = False,
        default: Any = UNSET,
        filter_empty: bool | None = None,
        propagate_lock: bool = False,
        call_on_nested: bool = False,
        is_leaf: IsLeaf = None,
        out: Record | None = None,
    ) -> Self:
        """A record of `fn(tensor, *the others' tensors)` for every tensor, checked again.

        Args:
            fn: Gets a ragged field as a jagged tensor. Where it returns None the key is left out.
            others: Records with these keys. Any further keys of theirs are not used.
            batch_size: That of the result, if `fn` changes it.
            device: That of the result, if not this record's.
            names: Those of the result, if not this record's.
            inplace: Copy the results into this record instead.
            default: What `fn` gets for a key that one of `others` lacks.
            filter_empty: Whether to leave out nested records in which nothing is left. By default
                only those that were not empty before. With True, a plain record in which nothing
                is left gives None.
            propagate_lock: Lock the result if this record is locked.
            call_on_nested: Give `fn` nested records, and not their tensors.
            is_leaf: Picks by their class the values that `fn` gets, in place of the tensors.
            out: A record to update with the results, and return.
        """
        call = Call(fn, None, default, call_on_nested, filter_empty, is_leaf)
        return self._call(call, others, batch_size, device, names, inplace, out, propagate_lock)

    def named_apply(
        self,
        fn: Callable[..., Any],
        *others: Record,
        nested_keys: bool = False,
        batch_size: BatchSize | None = None,
        device: Device | EllipsisType | None = ...,
        names: Sequence[str | None] | EllipsisType | None = ...,
        inplace: bool = False,
        default: Any = UNSET,
        filter_empty: bool | None = None,
        propagate_lock: bool = False,
        call_on_nested: bool = False,
        is_leaf: IsLeaf = None,
        out: Record | None = None,
    ) -> Self:
        """Like `apply`, but `fn` first gets the entry's name, or with `nested_keys` its key."""
        key = from_path if nested_keys else lambda path: path[-1]
        call = Call(fn, key, default, call_on_nested, filter_empty, is_leaf)
        return self._call(call, others, batch_size, device, names, inplace, out, propagate_lock)

    def apply_(self, fn: Callable[..., Any], *others: Record, **options: Any) -> Self:
        """Copy the results of `apply`, whose options these are, into this record."""
        return ApplyMethods.apply(self, fn, *others, inplace=True, **options)

    def _call(
        self,
        call: Call,
        others: Sequence[Any],
        batch_size: Any,
        device: Any,
        names: Any,
        inplace: bool,
        out: Any,
        propagate_lock: bool,
    ) -> Self:
        if _holds_objects(self) and not is_compiling():
            call = call._replace(fn=keeping_rows(call.fn, self._batch))
        if inplace:
            if self._scans:
                call = call._replace(fn=partial(_on_a_copy, call.fn, 0 if call.key is None else 1))
            run(self._apply_in_place(call, others, ()))
            return self
        batch = self._batch if batch_size is None else to_batch(batch_size)
        record = self._apply_call(call, others, (), batch)
        if device is not ... or names is not ...:
            record._place(
                record._device if device is ... else device,
                record._names if names is ... else names,
            )
        if out is not None:
            return out._update(dict(record._data), False, True)  # type: ignore[no-any-return]
        if propagate_lock and self._locked:
            record._lock()
        is_nothing = call.filter_empty and record._schema is None and not record._data
        return None if is_nothing else record  # type: ignore[return-value]


def _holds_objects(record: Record) -> bool:
    """Whether it holds per-row values. A lazy stack gives a function one member at a time."""
    data = record._data
    for entry in data.values() if type(data) is dict or not record._members else ():
        if type(entry) is not Tensor and (
            _holds_objects(entry) if isinstance(entry, Record) else holds_row_objects(entry)
        ):
            return True
    return False


def _on_a_copy(fn: Callable[..., Any], at: int, *args: Any) -> Any:
    """What a function makes of a tensor, even in place, so that it is scanned before it lands."""
    copy = args[at].clone()
    result = fn(*args[:at], copy, *args[at + 1 :])
    return copy if result is None else result
