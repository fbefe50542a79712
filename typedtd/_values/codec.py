"""Python values as JSON, without loss and without naming code to import.

What JSON lacks is written as `{"$tag": payload}`. An instance is written with its class's name,
which the reader looks up only among the classes that it was given.
"""

from __future__ import annotations

import base64
import dataclasses
import datetime as dt
import enum
import math
import pathlib
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import torch

from .._base.dtypes import BY_NAME, dtype_name
from .._base.errors import brief
from .._base.keys import MAX_DEPTH
from .._base.libraries import library
from . import moments
from .equality import fields_of, hidden_state


class Unstorable(ValueError):  # noqa: N818
    """A value has no stored form."""


class _Encoding(NamedTuple):
    """How one type is written as simpler values, and read back."""

    tag: str
    split: Callable[[Any], Any]
    build: Callable[[Any], Any]


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _data(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _pairs(mapping: Mapping[Any, Any]) -> list[list[Any]]:
    return [[key, value] for key, value in mapping.items()]


def _sorted(members: set[Any]) -> list[Any]:
    return sorted(members, key=repr)


def _split_array(array: Any) -> list[Any]:
    if array.dtype.kind not in "biufcSUmM":
        raise Unstorable(f"NumPy values of dtype {array.dtype} have no stored form")
    return [array.dtype.str, list(array.shape), _text(array.tobytes())]


def _build_array(parts: list[Any]) -> Any:
    dtype, shape, data = parts
    return np.frombuffer(_data(data), np.dtype(str(dtype))).reshape(shape).copy()


_FORMS: dict[type, _Encoding] = {
    int: _Encoding("$int", hex, lambda text: int(text, 16)),
    float: _Encoding("$float", repr, float),
    str: _Encoding(
        "$str",
        lambda text: _text(text.encode(errors="surrogatepass")),
        lambda text: _data(text).decode(errors="surrogatepass"),
    ),
    dict: _Encoding("$dict", _pairs, dict),
    OrderedDict: _Encoding("$ordered", _pairs, OrderedDict),
    tuple: _Encoding("$tuple", list, tuple),
    set: _Encoding("$set", _sorted, set),
    frozenset: _Encoding("$frozenset", _sorted, frozenset),
    deque: _Encoding(
        "$deque", lambda queue: [list(queue), queue.maxlen], lambda args: deque(*args)
    ),
    bytes: _Encoding("$bytes", _text, _data),
    complex: _Encoding("$complex", lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    Decimal: _Encoding("$decimal", str, Decimal),
    UUID: _Encoding("$uuid", str, UUID),
    dt.datetime: _Encoding("$datetime", dt.datetime.isoformat, dt.datetime.fromisoformat),
    dt.date: _Encoding("$date", dt.date.isoformat, dt.date.fromisoformat),
    dt.time: _Encoding("$time", dt.time.isoformat, dt.time.fromisoformat),
    dt.timedelta: _Encoding(
        "$timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: dt.timedelta(*parts),
    ),
    type(pathlib.Path()): _Encoding("$path", pathlib.Path.as_posix, pathlib.Path),
    torch.Size: _Encoding("$size", list, torch.Size),
    torch.dtype: _Encoding("$dtype", dtype_name, BY_NAME.__getitem__),
    torch.device: _Encoding("$device", str, lambda text: torch.device(str(text))),
    np.ndarray: _Encoding("$array", _split_array, _build_array),
    np.generic: _Encoding("$scalar", _split_array, lambda parts: _build_array(parts)[()]),
}
_ZONED = _Encoding("$zoned", moments.split_zoned, moments.build_zoned)
_TIMESTAMP = _Encoding("$timestamp", moments.split_timestamp, moments.build_timestamp)
_FOREIGN_FORMS = {  # by package and class, so that neither package is imported to look
    ("pandas", "Timestamp"): _TIMESTAMP,
    ("pandas", "NaTType"): _TIMESTAMP,
    ("pandas", "Timedelta"): _Encoding(
        "$duration",
        lambda span: span.to_timedelta64(),
        lambda span: library("pandas").Timedelta(span),
    ),
    ("builtins", "MonthDayNano"): _Encoding(  # pyarrow gives it no module
        "$interval", list, lambda parts: library("pyarrow").MonthDayNano(parts)
    ),
}
_LATER_FORMS = (_ZONED, *_FOREIGN_FORMS.values())
_BUILDERS = {form.tag: form.build for form in (*_FORMS.values(), *_LATER_FORMS)}

LATER_TAGS = frozenset([form.tag for form in _LATER_FORMS])
"""Those that a reader of version 1 of the record file does not know."""


def _form_of(value: Any) -> _Encoding | None:
    cls = type(value)
    if cls is dt.datetime or cls is dt.time:
        zone = value.tzinfo
        if moments.zone_name(zone):
            return _ZONED
        if zone is not None and zone.utcoffset(None) is None:
            raise Unstorable(f"the time zone {zone} has no name; use zoneinfo, or convert to UTC")
        return _ZONED if value.fold else _FORMS[cls]
    form = _FORMS.get(np.generic if isinstance(value, np.generic) else cls)
    return form or _FOREIGN_FORMS.get((cls.__module__.partition(".")[0], cls.__name__))


def _is_utf8(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)


def encode(value: Any, depth: int = 0) -> Any:
    """The value as JSON data."""
    cls = type(value)
    if (
        value is None
        or cls is bool
        or (cls is str and _is_utf8(value))
        or (cls is int and abs(value) <= 2**53)
        or (cls is float and math.isfinite(value))
    ):
        return value
    if depth >= MAX_DEPTH:
        raise Unstorable(f"it nests more than {MAX_DEPTH} levels deep")
    if cls is list:
        return [encode(item, depth + 1) for item in value]
    if cls is dict and all(type(key) is str and key[:1] != "$" and _is_utf8(key) for key in value):
        return {key: encode(item, depth + 1) for key, item in value.items()}
    if form := _form_of(value):
        return {form.tag: encode(form.split(value), depth + 1)}
    state = value.value if isinstance(value, enum.Enum) else fields_of(value)
    if state is None and not isinstance(value, enum.Enum):
        hint = "; declare it Annotated[Tensor, Unbatched]" * isinstance(value, torch.Tensor)
        raise Unstorable(f"values of type {cls.__qualname__} have no stored form{hint}")
    hidden = {} if isinstance(value, enum.Enum) else hidden_state(value)
    return {"$object": encode([cls.__qualname__, state, *[hidden] * bool(hidden)], depth + 1)}


def decode(data: Any, classes: Mapping[str, type], depth: int = 0) -> Any:
    """The value that `encode` wrote. An instance of an unknown class comes back as its state."""
    if not isinstance(data, (list, dict)):
        return data
    if depth >= MAX_DEPTH:
        raise ValueError(f"a value nests more than {MAX_DEPTH} levels deep")
    if isinstance(data, list):
        return [decode(item, classes, depth + 1) for item in data]
    decoded = {key: decode(item, classes, depth + 1) for key, item in data.items()}
    tag = next((key for key in decoded if key[:1] == "$"), None)
    if tag is None:
        return decoded
    try:
        [payload] = decoded.values()
        if tag != "$object":
            return _BUILDERS[tag](payload)
        name, state, *hidden = payload
        instance = _instance(classes.get(name), state)
        for attribute, value in hidden[0].items() if hidden and instance is not state else ():
            if attribute.startswith("__") and not attribute.startswith("__pydantic_"):
                raise ValueError(attribute)
            object.__setattr__(instance, attribute, value)
        return instance
    except moments.UnknownZone:
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        raise ValueError(f"the stored value {brief(data)} is malformed") from None


def _instance(cls: Any, state: Any) -> Any:
    """Rebuild an instance without running its hooks again, if its class still fits the state."""
    if cls is None:
        return state
    if issubclass(cls, enum.Enum):
        try:
            return cls(state)
        except ValueError:
            return state
    if dataclasses.is_dataclass(cls):
        if state.keys() != {field.name for field in dataclasses.fields(cls)}:
            return state
        instance = object.__new__(cls)  # type: ignore[arg-type]
        for name, value in state.items():
            object.__setattr__(instance, name, value)
        return instance
    if hasattr(cls, "__pydantic_fields__"):
        declared = cls.__pydantic_fields__.keys()
        extensible = cls.model_config.get("extra") == "allow"
        fits = declared <= state.keys() if extensible else declared == state.keys()
        return cls.model_construct(**state) if fits else state
    return cls._make(state.values()) if tuple(state) == getattr(cls, "_fields", None) else state
