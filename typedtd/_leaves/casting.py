"""Changing a tensor's dtype without changing its numbers, beyond a float's rounding."""

from __future__ import annotations

import torch
from torch import Tensor

from .._base.dtypes import dtype_name, integer_range
from .._base.errors import ValidationError, brief, mismatch
from .._base.torch import assert_in_graph, is_compiling, run_while_tracing, unwrapped
from .ops import bad_rows

_CASTS = {
    torch.float32: ".float()",
    torch.float64: ".double()",
    torch.int64: ".long()",
    torch.bool: ".bool()",
}


def wrong_dtype(expected: torch.dtype, found: torch.dtype) -> ValidationError:
    """The error for a tensor that a typed field will not convert."""
    cast = _CASTS.get(expected, f".to({expected})")
    return mismatch(dtype_name(expected), dtype_name(found), f"Convert it with {cast}")


def check_cast(found: torch.dtype, target: torch.dtype, strict: bool) -> None:
    """Typed fields take their own dtype. Others take what torch calls a safe cast."""
    if found is not target and (strict or not _can_cast(found, target)):
        raise wrong_dtype(target, found)


def cast_for_write(tensor: Tensor, dtype: torch.dtype, strict: bool, rank: int) -> Tensor:
    """A tensor in the dtype of the field that it is written to. It never waits for a device."""
    check_cast(tensor.dtype, dtype, strict)
    rounds = _rounds_integers(tensor.dtype, dtype)
    if not (rounds or _narrows(tensor.dtype, dtype)):
        return tensor.to(dtype)
    plain = tensor if is_compiling() else unwrapped(tensor)
    lost = plain.to(dtype).to(plain.dtype) != plain if rounds else _lost(plain, dtype)
    if plain.is_cpu and not is_compiling():
        _refuse(lost, plain, dtype, rank)
    else:
        assert_in_graph(~lost.any(), f"expected {_fitting(dtype)}")
    return tensor.to(dtype)


def check_fits(tensor: Tensor, dtype: torch.dtype, rank: int) -> None:
    """Raise for the rows, in the first `rank` dimensions, that a cast would change."""
    if _narrows(tensor.dtype, dtype):
        _refuse(_lost(tensor, dtype), tensor, dtype, rank)


def _refuse(lost: Tensor, tensor: Tensor, dtype: torch.dtype, rank: int) -> None:
    if lost.any():
        rows = lost.reshape(*lost.shape[:rank], -1).any(-1)
        found = brief(tensor.reshape(-1)[int(lost.reshape(-1).byte().argmax())].item())
        raise bad_rows(rows, _fitting(dtype), found)


def comparable(tensor: Tensor) -> Tensor:
    """The same values in a dtype that torch can compare and reduce, uint64 aside."""
    if tensor.dtype in (torch.bool, torch.uint16, torch.uint32):
        return tensor.long()
    if tensor.dtype is torch.complex32:
        return tensor.to(torch.complex64)
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


@run_while_tracing
def _can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    return torch.can_cast(source, target)


@run_while_tracing
def _fitting(dtype: torch.dtype) -> str:
    return f"values that {dtype_name(dtype)} can hold"


@run_while_tracing
def _narrows(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether some value of one dtype is lost in another."""
    if _is_inexact(source) and not _is_inexact(target):
        return True
    (least, most), (low, high) = _range(source), _range(target)
    return least < low or most > high


@run_while_tracing
def _rounds_integers(source: torch.dtype, target: torch.dtype) -> bool:
    if _is_inexact(source) or not target.is_floating_point:
        return False
    return _range(source)[1] > 2 / torch.finfo(target).eps


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _range(dtype: torch.dtype) -> tuple[float, float]:
    if _is_inexact(dtype):
        return torch.finfo(dtype).min, torch.finfo(dtype).max
    return integer_range(dtype)


def _lost(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Which elements a narrowing cast changes. It uses no float64, which some devices lack."""
    source = comparable(tensor.detach())
    if _is_inexact(dtype):
        real = source if _is_inexact(source.dtype) else source.float()
        if dtype.itemsize == 1:  # such a dtype may saturate, and have no infinity
            return real.isfinite() & (real.abs() > torch.finfo(dtype).max)
        return real.isfinite() & ~comparable(real.to(dtype)).isfinite()
    low, high = integer_range(dtype)
    if source.is_floating_point():
        real = source.float() if source.itemsize < 4 else source  # which holds both powers of two
        return ~((real >= float(low)) & (real < float(high + 1)) & (real == real.floor()))
    if source.dtype is torch.uint64:  # which torch cannot order
        source, low = source.view(torch.int64), 0
    least, most = integer_range(source.dtype)  # torch would wrap a bound that lies outside these
    return (source < max(low, least)) | (source > min(high, most))
