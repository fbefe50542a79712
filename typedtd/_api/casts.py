"""The methods that change dtypes."""

from __future__ import annotations

import torch
from torch import Tensor
from typing_extensions import Self

from .._leaves.dense import as_tensor
from .._record import Record
from .._record.casting import CastFilter


class CastMethods(Record):
    """Each is `to(dtype)`. A `cast_filter` of `(path, tensor)` picks the tensors to cast."""

    __slots__ = ()

    def type(self, dst_type: torch.dtype, *, cast_filter: CastFilter = None) -> Self:
        """`to(dst_type)`."""
        return self._cast_to(dst_type, cast_filter)

    def bfloat16(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.bfloat16)`."""
        return self._cast_to(torch.bfloat16, cast_filter)

    def bool(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.bool)`."""
        return self._cast_to(torch.bool, cast_filter)

    def complex32(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.complex32)`."""
        return self._cast_to(torch.complex32, cast_filter)

    def complex64(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.complex64)`."""
        return self._cast_to(torch.complex64, cast_filter)

    def complex128(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.complex128)`."""
        return self._cast_to(torch.complex128, cast_filter)

    def double(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.double)`."""
        return self._cast_to(torch.double, cast_filter)

    def float(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.float)`."""
        return self._cast_to(torch.float, cast_filter)

    def float16(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.float16)`."""
        return self._cast_to(torch.float16, cast_filter)

    def float32(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.float32)`."""
        return self._cast_to(torch.float32, cast_filter)

    def float64(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.float64)`."""
        return self._cast_to(torch.float64, cast_filter)

    def half(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.half)`."""
        return self._cast_to(torch.half, cast_filter)

    def int(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.int)`."""
        return self._cast_to(torch.int, cast_filter)

    def int8(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.int8)`."""
        return self._cast_to(torch.int8, cast_filter)

    def int16(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.int16)`."""
        return self._cast_to(torch.int16, cast_filter)

    def int32(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.int32)`."""
        return self._cast_to(torch.int32, cast_filter)

    def int64(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.int64)`."""
        return self._cast_to(torch.int64, cast_filter)

    def qint8(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.qint8)`."""
        return self._cast_to(torch.qint8, cast_filter)

    def qint32(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.qint32)`."""
        return self._cast_to(torch.qint32, cast_filter)

    def quint8(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.quint8)`."""
        return self._cast_to(torch.quint8, cast_filter)

    def quint4x2(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.quint4x2)`."""
        return self._cast_to(torch.quint4x2, cast_filter)

    def uint8(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.uint8)`."""
        return self._cast_to(torch.uint8, cast_filter)

    def uint16(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.uint16)`."""
        return self._cast_to(torch.uint16, cast_filter)

    def uint32(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.uint32)`."""
        return self._cast_to(torch.uint32, cast_filter)

    def uint64(self, *, cast_filter: CastFilter = None) -> Self:
        """`to(torch.uint64)`."""
        return self._cast_to(torch.uint64, cast_filter)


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
