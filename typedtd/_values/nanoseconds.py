"""Times that have nanoseconds as ISO 8601 text, and back. pydantic would cut them off."""

from __future__ import annotations

import datetime as dt
import re
from typing import Any

import numpy as np

from .._base.errors import brief, mismatch
from .._base.libraries import library

_FRACTION = r"\.\d{6}(?!0*\b|0*[ZS])\d{1,3}"
_MOMENT = re.compile(rf"\d{{4}}-\d\d-\d\d[T ]\d\d:\d\d:\d\d{_FRACTION}(Z|[+-]\d\d:?\d\d)?")
_SPAN = re.compile(rf"(-?)PT(\d+)({_FRACTION})S")


def spelled(value: Any, classes: tuple[type, ...]) -> str | None:
    """The text of a time that has nanoseconds, among Python's times; None for any other value."""
    if {dt.datetime, dt.time, dt.timedelta}.isdisjoint(classes):
        return None
    if isinstance(value, dt.datetime) and getattr(value, "nanosecond", None):
        return value.isoformat()
    if isinstance(value, dt.timedelta) and getattr(value, "nanoseconds", None):
        value = value.to_timedelta64()  # type: ignore[attr-defined]
    if isinstance(value, np.timedelta64) and value.dtype == "m8[ns]":
        ticks = int(value.astype(np.int64))
        return f"{'-' * (ticks < 0)}PT{abs(ticks) // 10**9}.{abs(ticks) % 10**9:09}S"
    return str(value) if isinstance(value, np.datetime64) and value.dtype == "M8[ns]" else None


def parsed(text: str, classes: tuple[type, ...]) -> Any:
    """The time, as one of these classes, if a text has nanoseconds; else None."""
    try:
        if span := _SPAN.fullmatch(text):
            exact = np.timedelta64(int(f"{span[1]}{span[2]}{span[3][1:]:0<9}"), "ns")
            if np.timedelta64 in classes:
                return exact
            return library("pandas").Timedelta(exact) if dt.timedelta in classes else None
        if moment := _MOMENT.fullmatch(text):
            if np.datetime64 in classes and not moment[1] and "1678" <= text < "2262":
                return np.datetime64(text, "ns")
            return library("pandas").Timestamp(text) if dt.datetime in classes else None
    except (ImportError, OverflowError, ValueError) as error:
        raise mismatch("a time that keeps its nanoseconds", brief(text), f"Why: {error}") from None
    return None
