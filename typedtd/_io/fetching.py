"""Any format at a URL: one that reads only local files reads a copy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from .._leaves import Shape
from .._record import Record
from .chunks import Chunk
from .format import USUAL, Data, Description, Format, ReadOptions, WriteOptions
from .paths import FilePath, resolve
from .remote.copies import LocalCopy


class Fetching(Format):
    """A format, and the copies that it has been given. Each is fetched once, and goes with this."""

    def __init__(self, inner: Format) -> None:
        super().__init__(inner.name)
        self._inner, self.is_flat, self.has_parts = inner, inner.is_flat, inner.has_parts
        self._copies: dict[Any, LocalCopy] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetching, (self._inner,)

    def _copy(
        self, path: FilePath, options: ReadOptions = USUAL
    ) -> contextlib.AbstractContextManager[Path]:
        source: Any = resolve(path)
        key = (source, options.keys, options.subpath) if self.has_parts else source
        if key not in self._copies:
            self._copies[key] = LocalCopy(source, partial(self._inner.needs_file, options))
        return self._copies[key].standing_in()

    def read(self, path: FilePath, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
        """The copy's chunks."""
        with self._copy(path, options) as copy:
            yield from self._inner.read(copy, cls, options)

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """Every format writes through `replacing`, which takes a URL."""
        self._inner.write(path, records, options)

    def stored_schema(self, path: FilePath) -> Data | None:
        """The copy's."""
        if type(self._inner).stored_schema is Format.stored_schema:
            return None
        with self._copy(path) as copy:
            return self._inner.stored_schema(copy)

    def stored_batch(self, path: FilePath) -> Shape | None:
        """The copy's."""
        if type(self._inner).stored_batch is Format.stored_batch:
            return None
        with self._copy(path) as copy:
            return self._inner.stored_batch(copy)

    def list_keys(self, path: FilePath) -> list[tuple[str, ...]]:
        """The copy's."""
        with self._copy(path) as copy:
            return self._inner.list_keys(copy)

    def load(self, path: FilePath, cls: Any, options: ReadOptions) -> Record:
        """In memory, as the copy does not stay."""
        with self._copy(path, options) as copy:
            return self._inner.load(copy, cls, options._replace(mmap=False))

    def describe(self, path: FilePath) -> Iterator[Description]:
        """The copy, under the URL's name."""
        with self._copy(path) as copy:
            for description in self._inner.describe(copy):
                yield description._replace(path=path)
