"""The join primitive: `stack` and `cat`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import Fault, ValidationError, gather, mismatch
from .._leaves import Entry, Join, Shape, as_leaf, describe
from .._leaves.dense import disagreement
from .._schema import Schema, Scope, TensorSpec
from .base import RecordBase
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
            if type(part) is not cls and getattr(part, "_kin", None) is not cls:
                raise disagreement(self, part, len(stores))
            stores.append(part._data)
            batches.append(part._batch)
        batch = op.batch(batches)
        try:
            columns = _columns(list(self._data), stores)
        except KeyError:
            columns = {}
        if len(columns) != size or sum(map(len, stores)) != size * len(stores):
            raise ValidationError(_key_faults(stores), cls.__name__)
        schema = self._schema

        def join(key: str, column: Sequence[Entry]) -> Entry:
            if type(column[0]) is Tensor and (schema is None or key in schema.exact):
                try:
                    return op.fn(column)
                except (RuntimeError, TypeError):
                    pass
            return join_column(schema, key, column, op, batches)

        data = gather(columns.items(), join, cls.__name__)
        return new(cls, data, batch, joined_traits(parts, op))._recheck()


def _columns(keys: list[str], stores: list[Any]) -> dict[str, Sequence[Entry]]:
    if len(keys) < 2:  # for which itemgetter gives no tuple
        return {key: [store[key] for store in stores] for key in keys}
    return dict(zip(keys, zip(*map(itemgetter(*keys), stores), strict=True), strict=True))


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
    faults = []
    for key in dict.fromkeys(key for store in stores for key in store):
        present = [key in store for store in stores]
        if not all(present):
            expected = f"a value in every record, as in record {present.index(True)}"
            faults.append(Fault((key,), expected, f"none in record {present.index(False)}"))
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


def _joined(records: Iterable[_Record], dim: int, stacking: bool, out: Any) -> _Record:
    parts = list(records)
    if not parts:
        raise ValueError("there are no records to join")
    if not isinstance(parts[0], JoinPrimitives):
        raise TypeError(f"expected records to join, not {describe(parts[0])}")
    if not stacking and not parts[0]._batch:
        raise IndexError("records of batch size [] have no dimension to cat along; use stack")
    record = parts[0]._join(parts, Join(parts[0]._dim(dim, stacking), stacking=stacking), ())
    return record if out is None else out._receive(record, False)


def stack(input: Iterable[_Record], dim: int = 0, *, out: _Record | None = None) -> _Record:
    """Join records of one batch size along a new dimension. `torch.stack` does the same."""
    return _joined(input, dim, True, out)


def cat(input: Iterable[_Record], dim: int = 0, *, out: _Record | None = None) -> _Record:
    """Join records along one of their batch dimensions. `torch.cat` does the same."""
    return _joined(input, dim, False, out)


def lazy_stack(
    input: Iterable[_Record],
    dim: int = 0,
    *,
    stack_dim_name: str | None = None,
) -> _Record:
    """Stack records without a copy. They may differ in shapes and keys, and writes reach them.

    The result is a `LazyStackedTensorDict`, and if the records have one typed class, of that too.
    """
    members = list(input)
    if not members or not isinstance(members[0], RecordBase):
        raise TypeError("a lazy stack needs at least one record")
    record = RecordBase._classes.lazy._from_members(members, members[0]._dim(dim, 1), None)
    record._data.can_grow = True
    if stack_dim_name is not None:
        names, at = list(record._all_names()), record._data.dim
        record._name_dims([*names[:at], stack_dim_name, *names[at + 1 :]])
        record._data.names = record._names
    return record  # type: ignore[no-any-return]


def maybe_dense_stack(input: Iterable[_Record], dim: int = 0) -> _Record:
    """`stack` if the records allow it, and `lazy_stack` if not."""
    members = list(input)
    try:
        return stack(members, dim)
    except ValidationError:
        return lazy_stack(members, dim)
