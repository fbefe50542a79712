"""Facts about dtypes, and the families that a field may declare instead of one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Final

import torch

BY_NAME: Final = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
SIGNED: Final = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
"""For the dtypes that torch supports only in part, the signed one with the same bits."""
INTEGERS: Final = frozenset(
    BY_NAME[f"{sign}int{bits}"] for sign in ("", "u") for bits in (8, 16, 32, 64)
)


@dataclass(frozen=True, repr=False)
class Family:
    """Any dtype of one sort."""

    name: str
    members: frozenset[torch.dtype]

    def __repr__(self) -> str:
        return self.name

    @property
    def default(self) -> torch.dtype:
        """The member that torch picks for a Python number of this sort."""
        real = torch.get_default_dtype()
        if real in self.members:
            return real
        return torch.int64 if torch.int64 in self.members else real.to_complex()


Floating: Final[Family] = Family(
    "Floating", frozenset(dtype for dtype in BY_NAME.values() if dtype.is_floating_point)
)
"""In an annotation, any floating dtype."""
Integer: Final[Family] = Family("Integer", INTEGERS)
"""In an annotation, any integer dtype, which `bool` is not."""
Complex: Final[Family] = Family(
    "Complex", frozenset(dtype for dtype in BY_NAME.values() if dtype.is_complex)
)
"""In an annotation, any complex dtype."""


def dtype_name(dtype: torch.dtype | Family) -> str:
    """`float32` or `Floating`."""
    return str(dtype).removeprefix("torch.")


def integer_range(dtype: torch.dtype) -> tuple[int, int]:
    """The least and the greatest value of an integer or boolean dtype."""
    if dtype is torch.bool:
        return 0, 1
    info = torch.iinfo(dtype)
    return info.min, info.max


def holds(dtype: torch.dtype, number: complex) -> bool:
    """Whether a Python number survives in `dtype`, rounding of fractions aside."""
    if isinstance(number, complex):
        return dtype.is_complex
    if isinstance(number, float) and not math.isfinite(number):
        return dtype.is_floating_point or dtype.is_complex
    if dtype.is_floating_point or dtype.is_complex:
        return abs(number) <= torch.finfo(dtype).max
    low, high = integer_range(dtype)
    return number == int(number) and low <= number <= high
