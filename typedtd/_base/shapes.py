"""The shape language. It imports nothing heavy, so that type checkers' plugins can use it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

Dims: TypeAlias = tuple[int | str, ...]
"""A parsed shape: sizes, names, `_`, `...` and `~name`."""

_TOKEN = re.compile(r"[0-9]+|\.\.\.|~?[^\W\d]\w*")


def parse_dims(text: str, whole: bool = False) -> Dims:
    """Read a shape, which if `whole` includes the batch. Raises a ValueError that shows the fix."""
    tokens = text.split()
    for token in tokens:
        if not _TOKEN.fullmatch(token) or token == "~_":
            raise ValueError(f"the shape {text!r} cannot have {token!r}. {_remedy(text)}")
    if tokens[:1] in (["batch"], ["batch_size"]) and not whole:
        raise ValueError(f"a shape lists the dimensions after the batch: {' '.join(tokens[1:])!r}")
    if tokens.count("...") > 1:
        raise ValueError(f"the shape {text!r} has '...' twice. Keep one, and use '_' for the rest")
    return tuple(int(token) if token.isdigit() else token for token in tokens)


def _remedy(text: str) -> str:
    tokens = re.sub(r"[,()\[\]]", " ", text).split()
    if tokens and tokens[0].startswith("*") and len(tokens[0]) > 1:
        return f"Leave the batch out: {' '.join(tokens[1:])!r}"
    spelled = {"-1": "_", "?": "_", "None": "_", "*": "...", "..": "..."}
    tokens = [spelled.get(token, token) for token in tokens]
    if all(_TOKEN.fullmatch(token) and token != "~_" for token in tokens):
        return f"Write {' '.join(tokens)!r}"
    return (
        "Each dimension is a size, a name, '_' (any size), '...' (any number) or '~name' (ragged)"
    )


def spell(dims: Dims) -> str:
    """The inverse of `parse_dims`."""
    return " ".join(map(str, dims))


def is_name(dim: int | str) -> bool:
    """Whether a dimension must be equal wherever it is used."""
    return isinstance(dim, str) and dim not in ("_", "...")


def is_ragged(dim: int | str) -> bool:
    """Whether a dimension is `~name`."""
    return isinstance(dim, str) and dim.startswith("~")


def rank_of(dims: Dims | None) -> int | None:
    """How many dimensions a shape has, if it says."""
    return None if dims is None or "..." in dims else len(dims)


def align(dims: Dims, sizes: Sequence[Any]) -> list[tuple[int | str, Any]] | None:
    """Each dimension with its size; None if the number of them is wrong."""
    if "..." not in dims:
        return list(zip(dims, sizes, strict=True)) if len(dims) == len(sizes) else None
    if len(sizes) < len(dims) - 1:
        return None
    at = dims.index("...")
    return [
        *zip(dims[:at], sizes, strict=False),
        *zip(dims[at + 1 :], sizes[len(sizes) - (len(dims) - at - 1) :], strict=True),
    ]
