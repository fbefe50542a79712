"""A field's bounds to and from the arrays in which other libraries keep them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._base.dtypes import INTEGERS, dtype_name
from .._base.errors import mismatch
from .._schema import TensorSpec
from .._schema.bounds import to_bound
from .._schema.constraints import Constraints


def compact(array: NDArray[Any]) -> Any:
    """The smallest bound that broadcasts to an array; None for an empty one."""
    if not array.size:
        return None
    for axis in range(array.ndim):
        if (array == (first := array.take([0], axis))).all():
            array = first
    while array.shape[:1] == (1,):
        array = array.reshape(array.shape[1:])
    if array.dtype == np.float32:
        # A bound is rounded to its field's dtype, so 4.8 says what 4.800000190734863 does.
        short = array.astype(str).astype(np.float64)
        same = (short.astype(np.float32) == array) & (abs(array) < np.finfo(np.float32).max)
        array = np.where(same, short, array)
    return to_bound((array.astype(int) if array.dtype == bool else array).tolist())


class Ranges(NamedTuple):
    """Arrays of Python values that broadcast against a field's last dimensions."""

    low: NDArray[Any]
    """The least valid value. It is infinite only for a float that may be."""
    high: NDArray[Any]
    has_low: NDArray[Any]
    has_high: NDArray[Any]


def ranges_of(spec: TensorSpec) -> Ranges:
    """The closed range of each element of an outline's tensor."""
    dtype, elements = spec.made_dtype(), (spec.constraints or Constraints()).by_element()
    table = np.array([_range(each, dtype) for each in elements.distinct], dtype=object)
    return Ranges(*[column[list(elements.which)].reshape(elements.shape) for column in table.T])


def _range(limits: Constraints, dtype: torch.dtype) -> tuple[Any, Any, bool, bool]:
    (low, high), (has_low, has_high) = limits.closed_range(dtype), limits.bounded_sides()
    if low > high:
        raise mismatch(f"bounds that some {dtype_name(dtype)} lies within", str(limits.to_dict()))
    if dtype.is_floating_point and not limits.finite:
        low = low if has_low or limits.gt is not None else -math.inf
        high = high if has_high or limits.lt is not None else math.inf
    return low, high, has_low, has_high


def is_categorical(spec: TensorSpec, ranges: Ranges) -> bool:
    """Whether a field is a choice, which integers in a half-open range say, and not a quantity."""
    limits = spec.constraints or Constraints()
    closed = bool(ranges.has_low.all() and ranges.has_high.all())
    return spec.dtype in INTEGERS and limits.lt is not None and limits.le is None and closed


def is_binary(spec: TensorSpec) -> bool:
    """Whether a field is flags, which gymnasium and TorchRL both keep as int8."""
    return spec.dtype is torch.int8 and bool(spec.shape) and spec.constraints == BINARY


BINARY = Constraints(ge=0, lt=2)
