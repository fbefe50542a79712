"""Strings or bytes as one buffer with offsets."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from .encoded import Encoded, Positions
from .types import ANY, ValueType

if TYPE_CHECKING:
    from numpy.typing import NDArray


_BLOCK = 1 << 10
"""How many rows are copied at once."""
_SHORT = 100
"""Below this many bytes in a row, an index for each byte is quicker than a copy for each row."""
_STEP = 1 << 18
"""How many bytes are checked at once."""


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

    @staticmethod
    def of(values: list[Any]) -> Strings | None:
        """The values, if all but the Nones are strings that UTF-8 can spell, or all are bytes."""
        classes, missing = set(map(type, values)), None
        if classes - {type(None)} not in ({str}, {bytes}):
            return None
        cls = str if str in classes else bytes
        if len(classes) > 1:
            missing = np.array([value is None for value in values], np.bool_)
            values = [value or cls() for value in values]
        try:
            cells = [*map(str.encode, values)] if cls is str else values
        except UnicodeEncodeError:
            return None
        data = np.frombuffer(bytearray().join(cells), np.uint8)
        return Strings(cls, data, offsets_of([*map(len, cells)]), missing)

    def check(self) -> None:
        """Raise ValueError unless a None has no bytes, and each row of text is UTF-8."""
        if self._has_filled_none():
            raise ValueError("a row that is None has bytes")
        data = self.used()
        if self.cls is bytes or data.max(initial=0) < 0x80:
            return
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            for at in range(0, len(data), _STEP):
                decoder.decode(data[at : at + _STEP].tobytes(), at + _STEP >= len(data))
        except UnicodeDecodeError as error:
            raise ValueError(f"its text is not UTF-8: {error.reason}") from None
        starts = self.offsets[: self.offsets.searchsorted(self.offsets[-1])]
        if ((self.data[starts] & 0xC0) == 0x80).any():
            raise ValueError("a row starts in the middle of a character")

    def _has_filled_none(self) -> bool:
        return self.missing is not None and bool(np.diff(self.offsets)[self.missing].any())

    def trimmed(self) -> Strings:
        """The same rows with int64 offsets, and no byte that is not part of a value."""
        if self._has_filled_none():
            return self.take(np.arange(len(self)))
        offsets = np.subtract(self.offsets, self.offsets[0], dtype=np.int64)
        return Strings(self.cls, self.used(), offsets, self.missing)

    def to_data(self) -> dict[str, Any]:
        """As builtins, for a pickle. `torch.load` refuses bytes that are empty."""
        own = self.trimmed()
        return {
            "is_text": self.cls is str,
            "data": own.data.tobytes() or None,
            "offsets": own.offsets.tobytes(),
            "missing": None if own.missing is None else own.missing.tobytes(),
        }

    @staticmethod
    def from_data(parts: dict[str, Any]) -> Strings:
        """The inverse of `to_data`."""
        return Strings(
            str if parts["is_text"] else bytes,
            np.frombuffer(parts["data"] or b"", np.uint8),
            np.frombuffer(parts["offsets"], np.int64),
            parts["missing"] and np.frombuffer(parts["missing"], np.bool_),
        )

    @property
    def is_editable(self) -> bool:
        """Never."""
        return False

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, positions: Positions) -> Strings:
        """These rows, in memory of their own."""
        starts, stops, missing = self._locate(positions)
        offsets = offsets_of(stops - starts)
        if len(starts) and (starts[1:] == stops[:-1]).all():
            return Strings(self.cls, self.data[starts[0] : stops[-1]].copy(), offsets, missing)
        data = np.empty(offsets[-1], np.uint8)
        for at in range(0, len(starts), _BLOCK):
            self._copy_rows(starts[at : at + _BLOCK], data, offsets[at : at + _BLOCK + 1])
        return Strings(self.cls, data, offsets, missing)

    def _copy_rows(self, starts: NDArray[Any], into: NDArray[Any], edges: NDArray[Any]) -> None:
        """Copy the rows that begin at `starts`, each to the room between two edges."""
        first, last = edges.item(0), edges.item(-1)
        if last - first < _SHORT * len(starts):
            sources = (starts - edges[:-1]).repeat(edges[1:] - edges[:-1])
            sources += np.arange(first, last)
            into[first:last] = self.data.take(sources)
            return
        source, target = self.data.data, into.data
        for start, (left, right) in zip(starts.tolist(), pairwise(edges.tolist()), strict=True):
            target[left:right] = source[start : start + right - left]

    def _locate(self, positions: Positions) -> tuple[Any, Any, NDArray[np.bool_] | None]:
        """Where rows start and stop, and which are None. Arrow leaves any bytes under those."""
        starts, stops = self.offsets[positions], self.offsets[1:][positions]
        if self.missing is None:
            return starts, stops, None
        missing = self.missing[positions]
        return starts, np.where(missing, starts, stops), missing

    def join(self, others: Sequence[Strings]) -> Strings | None:
        """These rows and then the others', unless some are text and some bytes."""
        parts = [self, *others]
        if any(part.cls is not self.cls for part in parts):
            return None
        data = np.concatenate([part.used() for part in parts])
        lengths = np.concatenate([part.offsets[1:] - part.offsets[:-1] for part in parts])
        if all(part.missing is None for part in parts):
            return Strings(self.cls, data, offsets_of(lengths))
        masks = [np.zeros(len(p), np.bool_) if p.missing is None else p.missing for p in parts]
        return Strings(self.cls, data, offsets_of(lengths), np.concatenate(masks))

    def used(self) -> NDArray[np.uint8]:
        """The part of `data` that the rows cover."""
        return self.data[self.offsets[0] : self.offsets[-1]]

    def decode(self) -> list[Any]:
        """Every value."""
        return self.pick(np.arange(len(self)))

    def pick(self, positions: Positions) -> list[Any]:
        """The values of these rows."""
        starts, stops, missing = self._locate(positions)
        view, edges = self.data.data, zip(starts.tolist(), stops.tolist(), strict=True)
        values: list[Any] = [view[start:stop].tobytes() for start, stop in edges]
        if self.cls is str:
            values = [*map(bytes.decode, values)]
        for at in () if missing is None else np.flatnonzero(missing).tolist():
            values[at] = None
        return values

    def is_surely(self, declared: ValueType) -> bool:
        """Whether a type takes every string, or all bytes, and None if a row is that."""
        taken = declared.builtins
        has_none = self.missing is not None
        return declared is ANY or (self.cls in taken and (not has_none or type(None) in taken))


def offsets_of(lengths: list[int] | NDArray[Any]) -> NDArray[np.int64]:
    """Where rows of these lengths start, and where the last stops."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets
