"""Some of a record file's windows, for another process to read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...._base.errors import FileFormatError
from ...._base.keys import Path
from ...._leaves import Tree
from ...._schema import ValidationOptions
from ...chunks import Chunk
from ...parts import Part, grouped
from ...paths import FilePath
from ...raw import stamp_of
from .reader import RecordFile
from .unpacker import RowWindow


class Stretch(NamedTuple):
    """Consecutive windows of a file that has been verified, or is remote."""

    path: FilePath
    keys: Sequence[Path] | None
    state: tuple[Any, ...]
    windows: list[RowWindow]
    rows: int
    bytes: int

    def trees(self, cls: Any) -> Iterator[tuple[RowWindow, Tree]]:
        """Each window and its entries, unless the file has changed."""
        with RecordFile(self.path) as file:
            if self.keys is not None:
                file.select(self.keys)
            if _state(file) != self.state:
                raise FileFormatError(f"{file.path}: it was changed while it was being read")
            if file.blocks is not None:
                file.verify()  # which is done as its blocks come
            for window in self.windows:
                yield window, file.read(cls._schema, window)
            if file.blocks is None and not file.is_open:
                file.local.check_unchanged()

    def part(self, cls: Any) -> Part:
        """Its windows as chunks for a class."""

        def read() -> Iterator[Chunk]:
            return (Chunk(tree, ValidationOptions()) for _, tree in self.trees(cls))

        return Part(read, self.rows, self.bytes, self.windows[0].start)


def stretches(
    path: FilePath, file: RecordFile, keys: Sequence[Path] | None = None
) -> Iterator[Stretch]:
    """All of the file that is open at a path. It must have been verified."""
    row_bytes = file.size / max(math.prod(file.batch), 1)
    for windows in grouped(file.windows(), lambda window: math.prod(window.batch) * row_bytes):
        rows = sum([math.prod(window.batch) for window in windows])
        yield Stretch(path, keys, _state(file), windows, rows, int(rows * row_bytes))


def _state(file: RecordFile) -> tuple[Any, ...]:
    is_stamped = file.blocks is None and not file.is_open
    return file.fingerprint, file.size, stamp_of(file.local.status) if is_stamped else None
