"""Small operations on Arrow's arrays of text."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Mask: TypeAlias = NDArray[np.bool_]

SPACE = r"\t-\r\x1c-\x1f\x85\p{Z}"
"""For a class of characters in Arrow's patterns: what `str.strip` removes."""


def mask_of(flags: pa.Array) -> Mask:
    """Arrow's booleans as NumPy's. A null is false."""
    mask: Mask = (flags.fill_null(False) if flags.null_count else flags).to_numpy(False)
    return mask


def matches(cells: pa.Array, pattern: str) -> Mask:
    """Which cells a pattern matches whole."""
    if bytes_of(cells).max(initial=0) < 0x80:  # Unicode's classes take long to compile
        pattern = pattern.replace(r"\p{Nd}", r"\d").replace(r"\p{Z}", " ")
    return mask_of(pc.match_substring_regex(cells, f"^(?:{pattern})$"))


def is_blank(cells: pa.Array) -> Mask:
    """Which cells have nothing but spaces."""
    empty = mask_of(pc.equal(pc.binary_length(cells), 0))
    # As signed bytes, those beyond ASCII are below the space too.
    may_have_spaces = bytes_of(cells).view(np.int8).min(initial=127) <= ord(" ")
    return empty | mask_of(pc.utf8_is_space(cells)) if may_have_spaces else empty


def bytes_of(cells: pa.Array) -> NDArray[np.uint8]:
    """All the cells' text, end to end. Searching this is much quicker than searching each cell."""
    _, offsets, data = cells.buffers()
    edges = np.frombuffer(offsets, np.int64 if cells.type == pa.large_string() else np.int32)
    return np.frombuffer(data or b"", np.uint8)[
        edges[cells.offset] : edges[cells.offset + len(cells)]
    ]


def may_hold(cells: pa.Array, character: str) -> bool:
    """Whether any cell has a character's first byte."""
    data, byte = bytes_of(cells), character.encode()[0]
    return any((part == byte).any() for part in (data[:1024], data))


def edited(cells: pa.Array, mask: Mask, edit: Any) -> pa.Array:
    """The cells, with a function of an array applied to some."""
    return pc.replace_with_mask(cells, mask, edit(cells.filter(mask))) if mask.any() else cells
