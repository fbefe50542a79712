"""Changing dtypes."""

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
from .._leaves.dense import as_tensor
from .record import Record, new

CastFilter: TypeAlias = Callable[[Path, Tensor], bool] | None
"""Picks, by path and tensor, the tensors to cast."""
Cast: TypeAlias = tuple[Record, int, list[Fault]]
"""A result, how many fields were cast, and the fields that refused."""

# These parse their arguments quicker than `to` does.
_METHODS: dict[torch.dtype, Callable[[Tensor], Tensor]] = {
    torch.float16: Tensor.half,
    torch.bfloat16: Tensor.bfloat16,
    torch.float32: Tensor.float,
    torch.float64: Tensor.double,
}


class Casting(Record):
    """The cast primitive."""

    __slots__ = ()

    def _as_dtype(self, dtype: torch.dtype, only: CastFilter = None) -> Self:
        record, cast, refused = self._cast(dtype, only, (), False)
        if refused and (only or not cast):
            raise ValidationError(refused, type(self).__name__)
        if _is_all_new(record, self):
            return record  # type: ignore[return-value]
        return record._apart_from(self)  # type: ignore[return-value]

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
            if isinstance(leaf, Casting):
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
        return record._rechecked(), cast, refused


def _is_all_new(record: Record, source: Record) -> bool:
    """A quick yes for the commonest result, which shares nothing."""
    if type(record._data) is not dict or type(source._data) is not dict:
        return False
    for entry, old in zip(record._data.values(), source._data.values(), strict=True):
        if entry is old or not (
            type(entry) is Tensor or (isinstance(entry, Record) and _is_all_new(entry, old))
        ):
            return False
    return True


class Casts(Casting):
    """Each is `to(dtype)`. A `cast_filter` of `(path, tensor)` picks the tensors to cast."""

    __slots__ = ()

    def type(self, dst_type: torch.dtype, *, cast_filter: CastFilter = None) -> Self:
        """`to(dst_type)`."""
        return self._as_dtype(dst_type, cast_filter)

    def bfloat16(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.bfloat16)`."""
        return self._as_dtype(torch.bfloat16, cast_filter)

    def bool(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.bool)`."""
        return self._as_dtype(torch.bool, cast_filter)

    def complex32(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.complex32)`."""
        return self._as_dtype(torch.complex32, cast_filter)

    def complex64(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.complex64)`."""
        return self._as_dtype(torch.complex64, cast_filter)

    def complex128(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.complex128)`."""
        return self._as_dtype(torch.complex128, cast_filter)

    def double(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.double)`."""
        return self._as_dtype(torch.double, cast_filter)

    def float(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.float)`."""
        return self._as_dtype(torch.float, cast_filter)

    def float16(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.float16)`."""
        return self._as_dtype(torch.float16, cast_filter)

    def float32(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.float32)`."""
        return self._as_dtype(torch.float32, cast_filter)

    def float64(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.float64)`."""
        return self._as_dtype(torch.float64, cast_filter)

    def half(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.half)`."""
        return self._as_dtype(torch.half, cast_filter)

    def int(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.int)`."""
        return self._as_dtype(torch.int, cast_filter)

    def int8(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.int8)`."""
        return self._as_dtype(torch.int8, cast_filter)

    def int16(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.int16)`."""
        return self._as_dtype(torch.int16, cast_filter)

    def int32(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.int32)`."""
        return self._as_dtype(torch.int32, cast_filter)

    def int64(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.int64)`."""
        return self._as_dtype(torch.int64, cast_filter)

    def uint8(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.uint8)`."""
        return self._as_dtype(torch.uint8, cast_filter)

    def uint16(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.uint16)`."""
        return self._as_dtype(torch.uint16, cast_filter)

    def uint32(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.uint32)`."""
        return self._as_dtype(torch.uint32, cast_filter)

    def uint64(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.uint64)`."""
        return self._as_dtype(torch.uint64, cast_filter)


def is_floating(*args: object) -> bool:
    """A `cast_filter` for floating tensors."""
    return _tensor(args).is_floating_point()


def is_inexact(*args: object) -> bool:
    """A `cast_filter` for floating and complex tensors."""
    return _tensor(args).is_floating_point() or _tensor(args).is_complex()


def is_integer(*args: object) -> bool:
    """A `cast_filter` for integer tensors."""
    return not (is_inexact(*args) or is_bool(*args))


def is_bool(*args: object) -> bool:
    """A `cast_filter` for boolean tensors."""
    return _tensor(args).dtype is torch.bool


def _tensor(args: tuple[object, ...]) -> Tensor:
    """The filters take a tensor, with or without its path before it."""
    return as_tensor(args[-1])
