"""Scanning many fields' values with one wait for the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from .._base.errors import ValidationError
from .._base.torch import is_compiling

Verdicts: TypeAlias = list[Tensor] | None
"""Where a scan leaves flags that say if all is well. Given None, it reads them, and explains."""

T = TypeVar("T")


def screened(check: Callable[[Verdicts], T]) -> T:
    """The result of a check that changes nothing. It runs again, to explain, if a value is bad."""
    if is_compiling():
        return check(None)
    verdicts: list[Tensor] = []
    try:
        result = check(verdicts)
    except ValidationError:
        if _all_hold(verdicts):
            raise
    else:
        if _all_hold(verdicts):
            return result
    return check(None)


def _all_hold(verdicts: list[Tensor]) -> bool:
    devices = {verdict.device for verdict in verdicts}
    return all([torch.stack([v for v in verdicts if v.device == d]).all() for d in devices])
