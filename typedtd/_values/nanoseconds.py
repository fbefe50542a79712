"""Times that pydantic would change: it cuts off nanoseconds, and guesses a number's unit."""

from __future__ import annotations

import datetime as dt
import re
from typing import Any

import numpy as np

from .._base.errors import brief, mismatch
from .._base.libraries import library

_FRACTION = r"\.\d{6}(?!0*\b|0*[ZS])\d{1,3}"
_MOMENT = rf"\d{{4}}-\d\d-\d\d[T ]\d\d:\d\d:\d\d{_FRACTION}(Z|[+-]\d\d:?\d\d)?"
_SPAN = rf"(-?)PT(\d+)({_FRACTION})S"
_CLOCK = rf"\d\d:\d\d:\d\d{_FRACTION}"
_COUNT = r"[+-]?\d+(\.\d*)?"
NUMPY_TIMES = (np.datetime64, np.timedelta64)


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
        if span := re.fullmatch(_SPAN, text):
            exact = np.timedelta64(int(f"{span[1]}{span[2]}{span[3][1:]:0<9}"), "ns")
            if np.timedelta64 in classes:
                return exact
            return library("pandas").Timedelta(exact) if dt.timedelta in classes else None
        if moment := re.fullmatch(_MOMENT, text):
            if np.datetime64 in classes and not moment[1] and "1678" <= text < "2262":
                return np.datetime64(text, "ns")
            return library("pandas").Timestamp(text) if dt.datetime in classes else None
    except (ImportError, OverflowError, ValueError) as error:
        raise mismatch("a time that keeps its nanoseconds", brief(text), f"Why: {error}") from None
    return None


def exactly(value: Any, kind: str) -> Any:
    """What a kind of pydantic's scalars may be given for a value. ValueError if it would change."""
    if kind in ("datetime", "date"):
        _check_count(value)
    if type(value) is str:
        if kind == "time" and re.match(_CLOCK, value):
            raise ValueError("a time has no nanoseconds")
        classes = {"datetime": (dt.datetime,), "timedelta": (dt.timedelta,)}.get(kind)
        exact = parsed(value, classes) if classes else None
        return value if exact is None else exact
    if isinstance(value, NUMPY_TIMES):
        is_moment = isinstance(value, np.datetime64)
        if kind not in (("datetime", "date") if is_moment else ("timedelta",)):
            raise ValueError(f"no {kind} holds it exactly; declare numpy.{type(value).__name__}")
        value = _from_numpy(value)
    if kind == "date" and getattr(value, "nanosecond", None):
        raise ValueError("a date has no nanoseconds")
    return value


def _check_count(value: Any) -> None:
    """pydantic takes a number for seconds since 1970, or from 2e10 on for milliseconds."""
    if type(value) in (int, float) or (type(value) is str and re.fullmatch(_COUNT, value)):
        count = abs(float(value)) if len(str(value)) < 20 else 0
        if 0 < count < 1e8 or 4.2e9 < count <= 2e10:  # as seconds, not from 1973 to 2103
            raise ValueError("it may be seconds, milliseconds or a date's digits; write ISO text")


def _from_numpy(value: Any) -> Any:
    """Python's time, or pandas' subclass for nanoseconds."""
    code, unit = value.dtype.char, np.datetime_data(value.dtype)[0]
    if unit in ("ns", "ps", "fs", "as"):
        coarse, fine = value.astype(f"{code}8[us]"), value.astype(f"{code}8[ns]")
        if coarse == value:
            return coarse.item()
        if fine == value:
            try:
                pandas = library("pandas")
            except ImportError as error:
                raise ValueError(f"its nanoseconds need pandas: {error}") from None
            return pandas.Timestamp(fine) if code == "M" else pandas.Timedelta(fine)
    elif isinstance(item := value.item(), (dt.date, dt.timedelta)):
        return item
    raise ValueError(f"Python has no such time; declare numpy.{type(value).__name__}")


def listed(array: Any) -> Any:
    """`tolist`, but with NumPy's own times where that would give their counts of ticks."""
    if not isinstance(array, (np.ndarray, np.generic)) or array.dtype.kind not in "mM":
        return array.tolist()
    times = np.asarray(array)
    if times.ndim:
        return list(map(listed, times))
    return times[()] if type(item := times.item()) is int else item
