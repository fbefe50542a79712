"""Strings or bytes as one buffer with offsets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .encoded import Encoded, Positions
from .types import ValueType

_BLOCK = 1 << 16
"""How many rows are handled as Python objects at once."""


class Strings(Encoded):
    """Row `i` is `data[offsets[i] : offsets[i + 1]]`, or None where `missing` says so.

    The arrays are shared, and trusted: `data` holds UTF-8 if `cls` is `str`. Offsets may be int32
    or int64, and need not start at 0.
    """

    __slots__ = ("cls", "data", "missing", "offsets")

    def __init__(
        self,
        cls: type[str] | type[bytes],
        data: NDArray[np.uint8],
        offsets: NDArray[Any],
        missing: NDArray[np.bool_] | None = None,
    ) -> None:
        self.cls, self.data, self.offsets = cls, data, offsets
        self.missing = missing if missing is not None and missing.any() else None

    @property
    def is_editable(self) -> bool:
        """Never."""
        return False

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, positions: Positions) -> Strings:
        """These rows, in memory of their own."""
        starts, stops = self.offsets[positions], self.offsets[1:][positions]
        missing = None if self.missing is None else self.missing[positions]
        return Strings(self.cls, self._gather(starts, stops), _offsets(stops - starts), missing)

    def _gather(self, starts: NDArray[Any], stops: NDArray[Any]) -> NDArray[np.uint8]:
        if len(starts) and (starts[1:] == stops[:-1]).all():
            return self.data[starts[0] : stops[-1]].copy()
        view, gathered = self.data.data, bytearray()
        for at in range(0, len(starts), _BLOCK):
            block = slice(at, at + _BLOCK)
            edges = zip(starts[block].tolist(), stops[block].tolist(), strict=True)
            gathered += b"".join([view[start:stop] for start, stop in edges])
        return np.frombuffer(gathered, np.uint8)

    def join(self, others: Sequence[Strings]) -> Strings | None:
        """These rows and then the others', unless some are text and some bytes."""
        parts = [self, *others]
        if any(part.cls is not self.cls for part in parts):
            return None
        data = np.concatenate([part.used() for part in parts])
        lengths = np.concatenate([part.offsets[1:] - part.offsets[:-1] for part in parts])
        if all(part.missing is None for part in parts):
            return Strings(self.cls, data, _offsets(lengths))
        masks = [np.zeros(len(p), np.bool_) if p.missing is None else p.missing for p in parts]
        return Strings(self.cls, data, _offsets(lengths), np.concatenate(masks))

    def used(self) -> NDArray[np.uint8]:
        """The part of `data` that the rows cover."""
        return self.data[self.offsets[0] : self.offsets[-1]]

    def decode(self) -> list[Any]:
        """Every value."""
        return self.pick(np.arange(len(self)))

    def pick(self, positions: Positions) -> list[Any]:
        """The values of these rows."""
        starts, stops = self.offsets[positions], self.offsets[1:][positions]
        absent = [] if self.missing is None else np.flatnonzero(self.missing[positions]).tolist()
        if absent:
            stops[absent] = starts[absent]  # Arrow leaves anything under a null
        view, edges = self.data.data, zip(starts.tolist(), stops.tolist(), strict=True)
        values: list[Any] = [view[start:stop].tobytes() for start, stop in edges]
        if self.cls is str:
            values = [*map(bytes.decode, values)]
        for at in absent:
            values[at] = None
        return values

    def is_surely(self, declared: ValueType) -> bool:
        """Whether a type takes every string, or all bytes, and None if a row is that."""
        taken = declared.builtins
        return self.cls in taken and (self.missing is None or type(None) in taken)


def _offsets(lengths: NDArray[Any]) -> NDArray[np.int64]:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets
