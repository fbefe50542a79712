"""Calling a user's function on every tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from typing_extensions import Self

from .._base.errors import Fault, ValidationError, mismatch, under
from .._base.keys import Path, from_path
from .._base.torch import is_compiling
from .._leaves import Entry, Index, Leaf, Rows, Shape, as_leaf, describe, run
from .._schema import UNSET
from .record import BatchSize, Device, Record, holds_values, new, to_batch
from .revising import Revising
from .row_moves import keeping_rows
from .writes import BINDING

if TYPE_CHECKING:
    from .._api.collection import TensorCollection


class Call(NamedTuple):
    """A user's function, and how to call it."""

    fn: Callable[..., Any]
    key: Callable[[Path], Any] | None = None
    """What it takes before the tensors, from their path."""
    default: Any = UNSET
    on_nested: bool = False
    filter_empty: bool | None = None


class Applying(Revising):
    """`apply` and its kin."""

    __slots__ = ()

    def apply(
        self,
        fn: Callable[..., Any],
        *others: TensorCollection,
        batch_size: BatchSize | None = None,
        device: Device | EllipsisType | None = ...,
        names: Sequence[str | None] | EllipsisType | None = ...,
        inplace: bool = False,
        default: Any = UNSET,
        filter_empty: bool | None = None,
        call_on_nested: bool = False,
        out: TensorCollection | None = None,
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
                only those that were not empty before.
            call_on_nested: Give `fn` nested records, and not their tensors.
            out: A record to update with the results, and return.
        """
        call = Call(fn, None, default, call_on_nested, filter_empty)
        return self._call(call, others, batch_size, device, names, inplace, out)

    def named_apply(
        self,
        fn: Callable[..., Any],
        *others: TensorCollection,
        nested_keys: bool = False,
        batch_size: BatchSize | None = None,
        device: Device | EllipsisType | None = ...,
        names: Sequence[str | None] | EllipsisType | None = ...,
        inplace: bool = False,
        default: Any = UNSET,
        filter_empty: bool | None = None,
        call_on_nested: bool = False,
        out: TensorCollection | None = None,
    ) -> Self:
        """Like `apply`, but `fn` first gets the entry's name, or with `nested_keys` its key."""
        key = from_path if nested_keys else lambda path: path[-1]
        call = Call(fn, key, default, call_on_nested, filter_empty)
        return self._call(call, others, batch_size, device, names, inplace, out)

    def apply_(
        self, fn: Callable[..., Any], *others: TensorCollection, default: Any = UNSET
    ) -> Self:
        """Copy the results of `apply` into this record."""
        return self._call(Call(fn, None, default), others, None, ..., ..., True, None)

    def _call(
        self,
        call: Call,
        others: Sequence[Any],
        batch_size: Any,
        device: Any,
        names: Any,
        inplace: bool,
        out: Any,
    ) -> Self:
        if _has_rows(self) and not is_compiling():
            call = call._replace(fn=keeping_rows(call.fn, self._batch))
        if inplace:
            if self._scans:
                call = call._replace(fn=partial(_on_a_copy, call.fn, 1 if call.key else 0))
            run(self._apply_in_place(call, others, ()))
            return self
        batch = self._batch if batch_size is None else to_batch(batch_size)
        record = self._applied(call, others, (), batch)
        if device is not ... or names is not ...:
            record._place(
                record._device if device is ... else device,
                record._names if names is ... else names,
            )
        return record if out is None else out._update(dict(record._data), False, True)

    def _apply_in_place(self, call: Call, others: Sequence[Any], path: Path) -> list[Any]:
        return self._revised(partial(self._put_results, call, others, path))

    def _put_results(self, call: Call, others: Sequence[Any], path: Path) -> list[Any]:
        results = self._results(call, others, path, None)
        nested = [key for key, entry in results.items() if type(entry) is _Steps]
        steps = [step for key in nested for step in results.pop(key)]
        return steps + self._put_rows(Index.whole(self._batch), results, BINDING)

    def _results(
        self, call: Call, others: Sequence[Any], path: Path, batch: Shape | None
    ) -> dict[str, Entry]:
        """The results by key. Nested ones are records of size `batch`, or without it writes."""
        for other in others:
            if not isinstance(other, Record):
                raise mismatch(self._describe(), describe(other))
            if call.default is UNSET and other._data.keys() != self._data.keys():
                self._check_present_in(other)
        if self._schema is not None or others or call.key:
            results = self._compute(partial(self._result, call, others, path, batch), batch)
            return {key: entry for key, entry in results.items() if entry is not None}
        results, fn = {}, call.fn
        for key, entry in self._data.items():
            try:
                result = (
                    fn(entry)
                    if type(entry) is Tensor
                    else self._result(call, (), path, batch, key, entry)
                )
            except ValidationError as error:
                raise ValidationError(under(key, error.errors), type(self).__name__) from None
            if result is not None:
                results[key] = result
        return results

    def _check_present_in(self, other: Record) -> None:
        lacking = [k for k, e in self._data.items() if k not in other._data and holds_values(e)]
        if lacking:
            expected, found = "the key in both operands", "it only in the first"
            faults = [Fault((key,), expected, found, "Give a default") for key in lacking]
            raise ValidationError(faults, type(self).__name__)

    def _result(
        self,
        call: Call,
        others: Sequence[Any],
        path: Path,
        batch: Shape | None,
        key: str,
        entry: Entry,
    ) -> Entry:
        if type(entry) is Tensor and not (others or call.key):
            return call.fn(entry)
        here = (*path, key)
        if isinstance(entry, Applying) and not call.on_nested:
            theirs = others and [other._data.get(key, self._classes.plain()) for other in others]
            if batch is None:
                return _Steps(entry._apply_in_place(call, theirs, here))
            child = entry._applied(call, theirs, here, batch + entry._batch[len(self._batch) :])
            dropping = call.filter_empty or (call.filter_empty is None and entry._data)
            return None if dropping and not child._data else child
        if batch is None and as_leaf(entry)._is_shared:
            return None
        if not holds_values(entry):
            return None if batch is None else entry._map(Tensor.clone)
        return _called(call, here, as_leaf(entry), [o._data.get(key, UNSET) for o in others])

    def _applied(self, call: Call, others: Sequence[Any], path: Path, batch: Shape) -> Self:
        data, traits = self._results(call, others, path, batch), self._traits
        if self._schema is not None:
            record = new(type(self), data, batch)._rechecked()
        else:
            record = new(type(self), self._admit(data, batch), batch)
        if traits is not None:
            moved = traits.device and any([t.device != traits.device for t in record._tensors()])
            names = traits.names if len(batch) == len(self._batch) else None
            record._change_traits(names=names, device=None if moved else traits.device)
        return record


def _has_rows(record: Record) -> bool:
    """Whether it holds per-row values. A lazy stack gives a function one member at a time."""
    data = record._data
    for entry in data.values() if type(data) is dict or not record._members else ():
        if type(entry) is not Tensor and (
            _has_rows(entry) if isinstance(entry, Record) else isinstance(entry, Rows)
        ):
            return True
    return False


def _on_a_copy(fn: Callable[..., Any], at: int, *args: Any) -> Any:
    """What a function makes of a tensor, even in place, so that it is scanned before it lands."""
    copy = args[at].clone()
    result = fn(*args[:at], copy, *args[at + 1 :])
    return copy if result is None else result


class _Steps(list[Any]):
    """A nested record's staged writes, among the results for tensors."""


def _called(call: Call, path: Path, leaf: Leaf, theirs: list[Any]) -> Entry:
    lacking = [entry is UNSET for entry in theirs]

    def fn(tensor: Any, *present: Any) -> Any:
        rest = list(present)[::-1]
        others = [call.default if lacks else rest.pop() for lacks in lacking]
        return call.fn(*([call.key(path)] if call.key else []), tensor, *others)

    given = [entry for entry in theirs if entry is not UNSET]
    return fn(leaf, *given) if isinstance(leaf, Record) else leaf._apply(fn, given)
