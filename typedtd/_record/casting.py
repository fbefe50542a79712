"""The cast primitive: changing dtypes, as far as a schema lets them change."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.dtypes import dtype_name
from .._base.errors import Fault, ValidationError, under
from .._base.keys import Path
from .._leaves import as_leaf
from .base import RecordBase
from .state import new

CastFilter: TypeAlias = Callable[[Path, Tensor], bool] | None
"""Picks, by path and tensor, the tensors to cast."""
Cast: TypeAlias = tuple[RecordBase, int, list[Fault]]
"""A result, how many fields were cast, and the fields that refused."""

# These parse their arguments quicker than `to` does.
_METHODS: dict[torch.dtype, Callable[[Tensor], Tensor]] = {
    torch.float16: Tensor.half,
    torch.bfloat16: Tensor.bfloat16,
    torch.float32: Tensor.float,
    torch.float64: Tensor.double,
}


class CastPrimitives(RecordBase):
    """The cast primitive."""

    __slots__ = ()

    def _cast_to(self, dtype: torch.dtype, only: CastFilter = None) -> Self:
        source = self if type(self._data) is dict else self._fetch_local()
        record, cast, refused = source._cast(dtype, only, (), False)
        if refused and (only or not cast):
            raise ValidationError(refused, type(self).__name__)
        if _list_shared(record, source) != _MIXED:
            return record  # type: ignore[return-value]
        return record._separate_from(source)  # type: ignore[return-value]

    def _cast(self, dtype: torch.dtype, only: CastFilter, path: Path, in_typed: bool) -> Cast:
        in_typed = in_typed or self._schema is not None
        fields = {} if self._schema is None else self._schema.fields
        cast = 0
        data: dict[str, Any] = {}
        convert = _METHODS.get(dtype) or (lambda tensor: tensor.to(dtype))
        refused: list[Fault] = []
        for key, entry in self._data.items():
            if type(entry) is Tensor and not (in_typed or only):
                data[key], cast = convert(entry), cast + 1
                continue
            leaf = as_leaf(entry)
            if isinstance(leaf, CastPrimitives):
                data[key], count, faults = leaf._cast(dtype, only, (*path, key), in_typed)
                cast, refused = cast + count, refused + under(key, faults)
                continue
            payload = leaf._payload()
            casts = payload is not None and (
                only((*path, key), payload) if only else payload.is_floating_point() or not in_typed
            )
            if casts and key in fields and not fields[key].spec.admits_dtype(dtype):
                hint = "Declare it Floating to let it be cast" * dtype.is_floating_point
                refused.append(Fault((key,), fields[key].spec.describe(), dtype_name(dtype), hint))
                casts = False
            data[key] = leaf._map(convert) if casts else entry
            cast += casts
        record = new(type(self), data, self._batch, self._traits and self._derived_traits())
        return record._recheck(), cast, refused


_MIXED = {True, False}


def _list_shared(record: RecordBase, source: RecordBase) -> set[bool]:
    """For each tensor of a result, whether it is its source's. In doubt, both."""
    if type(record._data) is not dict or type(source._data) is not dict:
        return _MIXED
    found = set()
    for entry, old in zip(record._data.values(), source._data.values(), strict=True):
        if type(entry) is Tensor:
            found.add(entry is old)
        else:
            found |= _list_shared(entry, old) if isinstance(entry, RecordBase) else _MIXED
    return found
