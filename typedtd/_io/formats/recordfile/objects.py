"""Per-row values as bytes with offsets, and a tag for each row that says how to read its bytes."""

from __future__ import annotations

from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...._base.errors import FileFormatError
from ...._leaves import ObjectsNode
from ...._leaves.cells import Values
from ...._leaves.rows import check_rows, map_rows
from ...._values import ANY, ValueType, json
from ...._values.codec import encode
from ...._values.strings import Strings, offsets_of
from ...tree import is_text, to_tagged_json

JSON: Final = 0
TEXT: Final = 1
BYTES: Final = 2
NONE: Final = 3


class TaggedRows(NamedTuple):
    """Row `i` is `data[offsets[i] : offsets[i + 1]]`. Bytes that do not fit raise ValueError."""

    data: NDArray[np.uint8]
    offsets: NDArray[np.int64]
    """In order, from 0 to the length of `data`."""
    tags: NDArray[np.uint8] | None
    """None if every row is JSON."""

    def decode(self, declared: ValueType) -> tuple[Values, ValueType]:
        """Every value, and the type that they are known to have."""
        strings = self.as_strings()
        if strings is not None and (
            strings.is_surely(declared) or all(map(declared.accepts, set(strings)))
        ):
            return strings, declared
        return [self.decode_row(row, declared) for row in range(len(self.offsets) - 1)], ANY

    def as_strings(self) -> Strings | None:
        """The rows without a copy, if all but the Nones are text, or all are bytes."""
        if self.tags is None:
            return None
        missing = self.tags == NONE
        for tag, cls in ((TEXT, str), (BYTES, bytes)):
            if ((self.tags == tag) | missing).all():
                strings = Strings(cls, self.data, self.offsets, missing)
                strings.check()
                return strings
        return None

    def decode_row(self, row: int, declared: ValueType) -> Any:
        """One value. If it does not fit its type, that is left for a check to report."""
        cell = self.data.data[self.offsets.item(row) : self.offsets.item(row + 1)]
        tag = JSON if self.tags is None else self.tags.item(row)
        if tag == JSON:
            return declared.restore(json.load_row(cell))
        if tag > NONE or (tag == NONE and cell):
            raise ValueError(f"a row of {len(cell)} bytes has the tag {tag}")
        value = str(cell, "utf-8") if tag == TEXT else bytes(cell) if tag == BYTES else None
        return value if declared.accepts(value) else declared.restore(encode(value))


class LazyRows:
    """Stands for the list of a per-row field's values, and decodes one when it is asked for."""

    def __init__(self, rows: TaggedRows, declared: ValueType, where: str) -> None:
        self._rows, self._declared, self._where = rows, declared, where

    def __len__(self) -> int:
        return len(self._rows.offsets) - 1

    def __getitem__(self, row: int) -> Any:
        try:
            value = self._rows.decode_row(row, self._declared)
            self._declared.check(value)
        except ValueError as error:
            raise FileFormatError(
                f"{self._where} cannot be decoded in row {row}: {error}"
            ) from None
        return value


def json_rows(node: ObjectsNode) -> TaggedRows:
    """A line of JSON for each row."""
    lines = map_rows(lambda value: _line(value, node.declared), node.values, node.batch)
    return _joined(lines, None)


def tagged_rows(node: ObjectsNode) -> TaggedRows:
    """Strings and bytes as they are, and JSON for the rest."""
    values, batch, declared, _ = node
    if not isinstance(values, Strings):
        values = list(values)
        if {str, bytes}.isdisjoint(map(type, values)):
            return json_rows(node._replace(values=values))
        values = Strings.of(values) or values
    if isinstance(values, Strings):
        check_rows(values, batch, declared)
        strings = values.trimmed()
        tags = np.full(len(strings), TEXT if strings.cls is str else BYTES, np.uint8)
        if strings.missing is not None:
            tags[strings.missing] = NONE
        return TaggedRows(strings.data, strings.offsets, tags if len(tags) else None)
    cells = map_rows(lambda value: _cell(value, declared), values, batch)
    tags = np.array([tag for tag, _ in cells], np.uint8)
    return _joined([data for _, data in cells], tags if tags.any() else None)


def _cell(value: Any, declared: ValueType) -> tuple[int, bytes]:
    if not (type(value) is bytes or is_text(value)):
        return JSON, _line(value, declared)
    declared.check(value)
    return (BYTES, value) if type(value) is bytes else (TEXT, value.encode())


def _line(value: Any, declared: ValueType) -> bytes:
    return json.dump_row(to_tagged_json(value, declared)) + b"\n"


def _joined(cells: list[bytes], tags: NDArray[np.uint8] | None) -> TaggedRows:
    data = np.frombuffer(bytearray().join(cells), np.uint8)
    return TaggedRows(data, offsets_of([*map(len, cells)]), tags)
