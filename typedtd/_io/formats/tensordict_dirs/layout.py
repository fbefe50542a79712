"""The names that tensordict gives to files, nodes and dtypes."""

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
MAX_META = 1 << 30
"""Bytes. Per-row values lie in a meta.json, so it may be far larger than a header."""

OVERWRITTEN_KEYS = ("shape", "device", "_type")
"""An entry under one of these is lost, as the node's own member takes its place."""
NODE_KEYS = (*OVERWRITTEN_KEYS, "_class", "_format_version", "_names")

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


def spellings(key: str, suffix: str) -> list[str]:
    """The names that a key's data may have. Early saves did not escape theirs."""
    leaves = re.search(r"[/\\\x00]|^[A-Za-z]:", key) or key + suffix in _WHOLE
    return [escaped(key) + suffix, *[key + suffix] * (not leaves)]
