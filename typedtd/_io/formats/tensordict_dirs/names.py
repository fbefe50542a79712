"""What the files of a save, and the members of its descriptions, are called."""

from __future__ import annotations

import re

from ...._base.dtypes import BY_NAME

META = "meta.json"
CONTENT = "_tensordict"
"""The directory that holds a tensorclass's fields."""
PICKLED_FIELDS = "other.pickle"
PICKLED_ROWS = "pickle.pkl"
PICKLED_TYPES = "json_types.json"
DATA = ".memmap"
SHAPES = ".shape.memmap"
VERSION = 1

# Our additions, which tensordict ignores

NOTE = "_typedtd"
"""A member of a record's meta.json. It is a list, as tensordict takes any object for an entry."""
ROWS = "_typedtd_rows"
"""A member of a nested tensor's description: its rows' shape, if several sizes are ragged."""
LEDGER = "typedtd.json"
EXACT = "typedtd-value.json"
OURS_ALONE = "<class 'typedtd.Value'>"
"""The `_type` of values that tensordict would pickle. It knows no such class, and says so."""
OWN_VERSION = 1
SERVICE = ".typedtd-"
"""The start of the names that are there only while a save is being written, or is mapped."""
DRAFT = SERVICE + "draft"
COMMITTED = SERVICE + "commit"

MAX_META = 1 << 30
"""Bytes. Per-row values lie in a meta.json, so it may be far larger than a header."""

OVERWRITTEN_KEYS = ("shape", "device", "_type")
"""An entry under one of these is lost, as the node's own member takes its place."""
NODE_KEYS = (*OVERWRITTEN_KEYS, "_class", "_format_version", "_names", NOTE)

# Quantized tensors are stored without their scale, and integers of under a byte not at all.
DTYPES = {
    f"torch.{name}": dtype
    for name, dtype in BY_NAME.items()
    if not re.fullmatch(r"q.*|u?int[1-7]|float8_e5m3fnu", name)
}

_UNSAFE = re.compile(r'[\x00-\x20\x7f"%*/:<>?\\|]')
_WHOLE = {"": "%", ".": "%2E", "..": "%2E%2E"}


def escaped(key: str) -> str:
    """The name of a key's directory, or the stem of its file."""
    return _WHOLE.get(key) or _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", key)


def is_one_name(name: str) -> bool:
    """Whether it names something in a directory, and no path to elsewhere."""
    return not (re.search(r"[/\\\x00]|^[A-Za-z]:", name) or name in _WHOLE)


def spellings(key: str, suffix: str) -> list[str]:
    """The names that a key's data may have. Early saves did not escape theirs."""
    return [escaped(key) + suffix, *[key + suffix] * is_one_name(key + suffix)]


def is_position(name: str) -> bool:
    """Whether it is that of a lazy stack's member."""
    return re.fullmatch(r"0|[1-9][0-9]*", name) is not None
