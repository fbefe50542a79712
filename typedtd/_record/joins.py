"""The join primitive: `stack` and `cat`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any, TypeVar, overload

import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from .._base import kernel
from .._base.errors import (
    DimensionError,
    Fault,
    KeyFault,
    ValidationError,
    dotted,
    gather,
    mismatch,
    refusal,
)
from .._leaves import Entry, Join, Shape, as_leaf, describe
from .._leaves.dense import disagreement
from .._schema import Schema, Scope, TensorSpec
from .arguments import Device, to_device
from .base import RecordBase
from .forms import Form, in_form, is_asked_for
from .rebatching import RebatchPrimitives
from .state import new, read, traits_of
from .storage import Traits

_Record = TypeVar("_Record", bound="JoinPrimitives")


class JoinPrimitives(RebatchPrimitives):
    """Records join if they have one class and the same keys. Their metadata must agree."""

    __slots__ = ()

    def _join(self, parts: Sequence[Any], op: Join, batches: Sequence[Shape]) -> Self:
        if type(self._data) is not dict and (whole := self._storage.join(parts, op)) is not None:
            return whole  # type: ignore[no-any-return]
        cls, size = type(self), len(self._data)
        stores: list[Any] = []
        batches = []
        for part in parts:
            if type(part) is not cls:
                if getattr(part, "_kin", None) is not cls:
                    raise disagreement(self, part, len(stores))
                if part._is_lazy and not op.stacking:  # its members may differ
                    return part._join(parts, op, ())  # type: ignore[no-any-return]
            stores.append(part._data)
            batches.append(part._batch)
        batch = op.batch(batches)
        try:
            columns = _columns(list(self._data), stores)
        except KeyError:
            columns = {}
        if len(columns) != size or sum(map(len, stores)) != size * len(stores):
            raise refusal(_key_faults(stores), cls.__name__)
        schema = self._schema
        data = _join_tensors(schema, columns, op)
        others = [(key, columns[key]) for key, entry in data.items() if entry is None]
        gather(others, lambda k, c: join_column(schema, k, c, op, batches), cls.__name__, (), data)
        return new(cls, data, batch, joined_traits(parts, op))._recheck()


def _columns(keys: list[str], stores: list[Any]) -> dict[str, Sequence[Entry]]:
    if len(keys) < 2:  # for which itemgetter gives no tuple
        return {key: [store[key] for store in stores] for key in keys}
    return dict(zip(keys, zip(*map(itemgetter(*keys), stores), strict=True), strict=True))


def _join_tensors(schema: Schema | None, columns: dict[str, Any], op: Join) -> dict[str, Any]:
    """The join of each column of dense tensors that needs no further check, and else None."""
    data: dict[str, Any] = dict.fromkeys(columns)
    dim, join = op.dim, torch.stack if op.stacking else torch.cat
    for key, column in columns.items():
        if type(column[0]) is not Tensor:
            continue
        if not dim:
            data[key] = kernel.join(column, op.stacking)
        # torch would promote the dtypes of a field that admits several.
        if data[key] is None and (schema is None or key in schema.exact):
            try:  # noqa: SIM105 (which is quicker)
                data[key] = join(column, dim)
            except (RuntimeError, TypeError):
                pass
    return data


def join_column(
    schema: Schema | None, key: str, column: Sequence[Entry], op: Join, batches: Sequence[Shape]
) -> Entry:
    """Join the entries that records of these batch sizes have under one key."""
    first, field = as_leaf(column[0]), schema and schema.fields.get(key)
    if not field:
        return first._join(column, op, batches)
    spec = field.spec
    if field.options.merge is not None:
        return spec.admit(field.options.merge([read(entry) for entry in column]), Scope(()))
    if isinstance(spec, TensorSpec) and not isinstance(spec.dtype, torch.dtype):
        # The field admits several dtypes, and torch would promote them without a word.
        dtypes = [getattr(as_leaf(entry)._payload(), "dtype", None) for entry in column]
        for at, dtype in enumerate(dtypes):
            if dtype is not dtypes[0]:
                raise disagreement(column[0], column[at], at)
    return first._join(column, op, batches)


def _key_faults(stores: list[Any]) -> list[Fault]:
    faults: list[Fault] = []
    for key in dict.fromkeys(key for store in stores for key in store):
        present = [key in store for store in stores]
        if not all(present):
            expected = f"a value in every record, as in record {present.index(True)}"
            faults.append(KeyFault((key,), expected, f"none in record {present.index(False)}"))
    return faults


def joined_traits(parts: Sequence[RecordBase], op: Join) -> Traits | None:
    for part in parts:
        if part._traits is not None:
            break
    else:
        return None
    named = [part._names for part in parts if part._names is not None]
    for names in named:
        if names != named[0]:
            raise mismatch(
                f"the dimension names {list(named[0])} in every record", str(list(names))
            )
    device = parts[0]._device
    shared = all([part._device == device for part in parts])
    return traits_of(op.rename(named[0]) if named else None, device if shared else None)


def _listed(items: Iterable[Any]) -> list[Any]:
    if parts := list(items):
        return parts
    raise mismatch("at least one record", "no records to join")


def _are_values(parts: list[Any]) -> bool:
    """Whether they are tensors, or other values that torch's own joins take."""
    return all(
        [hasattr(part, "__torch_function__") and not isinstance(part, RecordBase) for part in parts]
    )


def _joined(records: Iterable[Any], dim: int, stacking: bool, out: Any) -> Any:
    parts = _listed(records)
    first = parts[0]
    if not isinstance(first, JoinPrimitives):
        if not _are_values(parts):
            raise TypeError(f"expected records to join, not {describe(first)}")
        join = torch.stack if stacking else torch.cat
        return join(parts, dim) if out is None else join(parts, dim, out=out)
    if not stacking and not first._batch:
        raise DimensionError("records of batch size [] have no dimension to cat along; use stack")
    record = first._join(parts, Join(first._dim(dim, stacking), stacking=stacking), ())
    return record if out is None else out._receive(record, False)


def stack(input: Iterable[_Record], dim: int = 0, *, out: _Record | None = None) -> _Record:
    """Join records of one batch size along a new dimension. `torch.stack` does the same."""
    return _joined(input, dim, True, out)  # type: ignore[no-any-return]


def cat(input: Iterable[_Record], dim: int = 0, *, out: _Record | None = None) -> _Record:
    """Join records along one of their batch dimensions. `torch.cat` does the same."""
    return _joined(input, dim, False, out)  # type: ignore[no-any-return]


@overload
def lazy_stack(
    input: Iterable[_Record],
    dim: int = 0,
    *,
    out: _Record | None = None,
    device: Device | None = None,
    stack_dim_name: str | None = None,
    strict_shape: bool = False,
) -> _Record: ...
@overload
def lazy_stack(input: Iterable[Tensor], dim: int = 0, **form: Unpack[Form]) -> Any: ...
def lazy_stack(
    input: Iterable[Any],
    dim: int = 0,
    *,
    out: Any = None,
    device: Device | None = None,
    stack_dim_name: str | None = None,
    strict_shape: bool = False,
    **form: Unpack[Form],
) -> Any:
    """Stack records without a copy. They may differ in shapes and keys, and writes reach them.

    The result is a `LazyStackedTensorDict`, and if the records have one typed class, of that too.

    Args:
        input: The records. Tensors are stacked as by `torch.stack`, or in the form that is given.
        dim: Where the new dimension goes.
        out: A record to copy the values into, and return in place of the stack.
        device: Refuse records with a tensor on another device. None is moved.
        stack_dim_name: The name of the new dimension.
        strict_shape: Refuse records whose batch sizes differ.
        form: For tensors of several shapes, `as_list` and the other keywords of `get`.
    """
    members, has_form = _listed(input), is_asked_for(form)
    if not isinstance(members[0], RecordBase):
        return in_form(members, dim, form) if has_form else stack(members, dim, out=out)
    if has_form:
        raise TypeError("as_list and its kin are for tensors; give them to the stack's get()")
    record = RecordBase._classes.lazy._from_members(members, members[0]._dim(dim, 1), None)
    if strict_shape:
        Join(record._data.dim, stacking=True).batch([member._batch for member in members])
    if device is not None:
        _check_device(record, to_device(device))
    if stack_dim_name is not None:
        names, at = list(record._all_names()), record._data.dim
        record._name_dims([*names[:at], stack_dim_name, *names[at + 1 :]])
    record._data.can_grow = True
    return record if out is None else out._receive(record, False)


def _check_device(record: RecordBase, device: torch.device) -> None:
    for tensor in record._tensors():
        if tensor.device != device:
            hint = "A lazy stack copies nothing. Call to() on it, or on the records"
            raise mismatch(f"tensors on {device}", f"one on {tensor.device}", hint)


def maybe_dense_stack(
    input: Iterable[_Record], dim: int = 0, *, out: _Record | None = None, strict: bool = False
) -> _Record:
    """`stack` where the records allow it, and `lazy_stack` where not.

    Of plain records that differ only within a nested record, that one alone is a lazy stack.
    `out` is a record to copy the values into and return. With `strict` it must have their keys,
    and no others.
    """
    members = _listed(input)
    if not isinstance(members[0], RecordBase):
        return stack(members, dim, out=out)
    record = _densest(members, members[0]._dim(dim, 1))
    if out is None:
        if record._is_lazy:
            record._data.can_grow = True
        return record  # type: ignore[no-any-return]
    if strict:
        ours, theirs = ({dotted(path) for path, _ in each._walk()} for each in (record, out))
        if ours != theirs:
            raise mismatch(f"an out with the keys {sorted(ours)}", str(sorted(theirs)))
    return out._receive(record, False)  # type: ignore[attr-defined, no-any-return]


def _densest(parts: Sequence[Any], dim: int) -> Any:
    first, lazy = parts[0], RecordBase._classes.lazy._from_members(list(parts), dim, None)
    if first._is_lazy and any(
        [len({part._has((key,)) for part in parts}) > 1 for key in lazy._data]
    ):
        return lazy
    try:
        if first._is_lazy:
            return first._stack_peers(parts, dim, _densest)
        return stack(parts, dim)
    except ValidationError:
        if first._is_lazy or lazy._schema is not None:
            return lazy
    nested = [key for key in lazy._data if lazy._is_record(key)]
    if not nested or any([part._schema for part in parts]):
        return lazy
    try:
        rest = stack([part._keep_keys(nested, False, False) for part in parts], dim)
        inner = {key: _densest([part._data[key] for part in parts], dim) for key in nested}
    except ValidationError:
        return lazy
    data = {key: inner[key] if key in inner else rest._data[key] for key in first._data}
    return new(type(rest), data, rest._batch, rest._traits)


def dense_stack_tds(td_list: Iterable[_Record], dim: int | None = None) -> _Record:
    """`maybe_dense_stack` of records, or of a lazy stack's members along its own dimension.

    Records that are lazy stacks are made dense first, if their members allow it. Any other single
    record is returned as it is.
    """
    given: Any = td_list
    if isinstance(given, RecordBase):
        if not (given._is_lazy and given._members):
            return given  # type: ignore[return-value]
        record: Any = dense_stack_tds(given._members, given._data.dim)  # type: ignore[attr-defined]
        if given._names and not record._is_lazy:
            record._name_dims(given._names)
        return record  # type: ignore[no-any-return]
    members = _listed(given)
    with contextlib.suppress(ValidationError):
        members = [m._make_dense() if getattr(m, "_is_lazy", False) else m for m in members]
    return maybe_dense_stack(members, dim or 0)  # type: ignore[no-any-return]
