"""Making a record of zeros from its repr."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

import torch

from .collection import TensorDict

_KEY = r"""(?:(?P<key>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s:]+):\s+)?"""
_PIECES = {
    "long": _KEY + r"\w+\(shape=torch\.Size\((?P<shape>\[[\d, ]*\])\), device=(?P<device>[\w:]+), "
    r"dtype=torch\.(?P<dtype>\w+)[^)]*\)",
    "brief": _KEY + r"(?P<dtype>\w+) (?P<shape>\[[\d, ]*\])(?: on (?P<device>[\w:]+))?(?: shared)?",
    "open": _KEY + r"\w+\((?=\s|batch_size)",
    "close": r"\)(?: <[^>\n]*>)?",
    "batch_size": r"batch_size=(?:torch\.Size\((?P<long>\[[\d, ]*\])\)|(?P<brief>\[[\d, ]*\]))",
    "names": r"names=(?P<names>\[[^\]]*\])",
    "device": r"device=(?P<device>[\w:]+)",
    "filler": r"[\s,}]+|fields=\{|(?:is_shared|locked|stack_dim)=\w+",
}


def parse_tensor_dict_string(s: str) -> TensorDict:
    """A record of zeros with the keys, shapes, dtypes and devices of a printed one.

    It reads either form that `set_printoptions` offers, of a record that holds only dense tensors
    and such records.
    """
    pieces = _split(s.strip())
    if next(pieces, ("", None))[0] != "open":
        raise ValueError("expected a record's repr, which starts with its class's name")
    record = _record(pieces)
    if next(pieces, None):
        raise ValueError("the text goes on after the record's repr")
    return record


def _split(text: str) -> Iterator[tuple[str, Any]]:
    patterns, at = {kind: re.compile(pattern) for kind, pattern in _PIECES.items()}, 0
    while at < len(text):
        matches = ((kind, pattern.match(text, at)) for kind, pattern in patterns.items())
        kind, match = next((pair for pair in matches if pair[1]), ("", None))
        if match is None:
            line = text[at : at + 80].partition("\n")[0]
            raise ValueError(f"expected the repr of a dense tensor or a record, found {line!r}")
        at = match.end()
        if kind != "filler":
            yield kind, match


def _record(pieces: Iterator[tuple[str, Any]]) -> TensorDict:
    values: dict[str, Any] = {}
    frame: dict[str, Any] = {}
    for kind, match in pieces:
        if kind == "close":
            return TensorDict(values, **frame)
        if kind == "batch_size":
            frame[kind] = ast.literal_eval(match["long"] or match["brief"])
        elif kind == "names":
            frame[kind] = ast.literal_eval(match[kind])
        elif kind == "device":
            frame[kind] = None if match[kind] == "None" else match[kind]
        elif (key := match["key"]) is None:
            raise ValueError(f"expected a key before {match[0]!r}")
        else:
            key = ast.literal_eval(key) if key[0] in "'\"" else key
            values[key] = _record(pieces) if kind == "open" else _zeros(match)
    raise ValueError("the repr is cut short")


def _zeros(match: re.Match[str]) -> torch.Tensor:
    if not isinstance(dtype := getattr(torch, match["dtype"], None), torch.dtype):
        raise ValueError(f"expected a dense tensor, found {match[0]!r}")
    shape = ast.literal_eval(match["shape"])
    return torch.zeros(shape, dtype=dtype, device=match["device"] or "cpu")
