"""All JSON. Bytes and values are the same whether or not orjson is installed.

Documents have the standard library's spelling, which checksums and digests cover. Per-row values,
of which there are millions, have pydantic's. orjson reads both quickest, but it rounds integers
beyond 64 bits and overlooks a repeated key, so its reading counts only if it spells the text again.
"""

from __future__ import annotations

import functools
import importlib
import json
import math
import re
from collections.abc import Callable
from json import JSONDecodeError, dumps, loads
from typing import Any

from .._base.errors import brief

__all__ = [
    "HugeNumber",
    "JSONDecodeError",
    "RepeatedKey",
    "compact",
    "dump_plain",
    "dump_row",
    "dumps",
    "load_at",
    "load_data",
    "load_header",
    "load_row",
    "load_unique",
    "loads",
]

_SHORT = 2048  # characters of a header that is not worth importing orjson for


class RepeatedKey(ValueError):  # noqa: N818
    """An object has a key twice, and nothing says which value is meant."""

    def __init__(self, key: str) -> None:
        super().__init__(f"the key {brief(key)} twice")


class HugeNumber(ValueError):  # noqa: N818
    """A number is beyond float64, and would be read as an infinity."""


def _finite(text: str) -> float:
    """A whole number that a float would round, such as `9007199254740993.0`, stays whole."""
    if math.isinf(number := float(text)):
        raise HugeNumber(f"the number {text[:40]}, which float64 cannot hold")
    whole = _LONG_WHOLE.fullmatch(text)
    return int(whole[1]) if whole and int(whole[1]) != number else number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise RepeatedKey(key)
            seen.add(key)
    return members


_STRICT = json.JSONDecoder(object_pairs_hook=_unique)
_FINITE = json.JSONDecoder(object_pairs_hook=_unique, parse_float=_finite)
_LONG_WHOLE = re.compile(r"(-?[0-9]{16,20})\.0+")
_MAY_BE_LONG = re.compile(r"[eE]\+?[0-9]{3}|\.0(?<=[0-9]{16}\.0)")
_COMPACT = json.JSONEncoder(separators=(",", ":"))


def _import(name: str) -> Any:
    """A module, or None. Free-threaded Python has no orjson."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


_library: Callable[[str], Any] = functools.cache(_import)


def _load_exactly(text: bytes | memoryview) -> Any:
    """orjson's reading if it is beyond doubt, or else None."""
    if (orjson := _library("orjson")) is None:
        return None
    try:
        data = orjson.loads(text)
        return data if type(data) is str or orjson.dumps(data) == text else None
    except (ValueError, TypeError):  # TypeError: too deep to spell
        return None


def compact(data: Any) -> str:
    """`dumps`, without spaces."""
    return _COMPACT.encode(data)


def load_unique(text: str) -> Any:
    """`loads`, which raises `RepeatedKey`."""
    return _STRICT.decode(text)


def load_data(text: str) -> Any:
    """`load_unique` for what other programs wrote, which also raises `HugeNumber`."""
    return (_FINITE if _MAY_BE_LONG.search(text) else _STRICT).decode(text)


def load_at(text: str, start: int = 0) -> tuple[Any, int]:
    """`load_unique` of the value that starts at a place, and the place where it ends."""
    return _STRICT.raw_decode(text, start)


def load_header(text: str | bytes) -> Any:
    """`load_unique`, quicker for a long text that `compact` wrote. Bytes are UTF-8."""
    if len(text) > _SHORT and text.isascii():
        data = _load_exactly(text.encode() if isinstance(text, str) else text)
        if data is not None:
            return data
    return _STRICT.decode(text if isinstance(text, str) else text.decode())


def dump_row(data: Any) -> bytes:
    """One row's value, which the codec has encoded, as compact UTF-8."""
    # Each of orjson's results holds on to 4 KB, and its versions spell floats differently.
    text: bytes = _library("pydantic_core").to_json(data)
    return text


def dump_plain(value: Any) -> bytes | None:
    """`dump_row` of any value, if reading that gives an equal one, or else None."""
    try:
        text = dump_row(value)
        return text if (load_row(text) == value) is True else None
    except (TypeError, ValueError):
        return None


def load_row(text: str | bytes | memoryview) -> Any:
    """One row's data, quickly. The last of a repeated key wins. Raises `ValueError`."""
    if not isinstance(text, str):
        if (data := _load_exactly(text)) is not None:
            return data
        text = bytes(text)
    return _library("pydantic_core").from_json(text)
