"""A remote file that is open for reading."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Callable, Sequence
from typing import Any

Span = tuple[int, int]
"""The first byte, and the one after the last."""


class RemoteFile(io.RawIOBase):
    """Each read is one request for just those bytes. It holds no connection of its own."""

    def __init__(
        self, name: str, size: int | None, fetch: Callable[[Sequence[Span] | None], list[bytes]]
    ) -> None:
        self.name, self._fetch, self._at = name, fetch, 0
        self._whole = fetch(None)[0] if size is None else None
        """The contents, if the server sends nothing less."""
        self.size = len(self._whole or b"") if size is None else size

    def read_ranges(self, spans: Sequence[Span]) -> list[bytes]:
        """The bytes of each span, fetched at once. One that passes the end is cut short."""
        spans = [(min(start, self.size), min(stop, self.size)) for start, stop in spans]
        wanted = [(start, stop) for start, stop in spans if start < stop]
        found: dict[Span, bytes] = {}
        # The first reply tells whether the server knows ranges, or sends the file for each.
        is_untried = self.name.startswith("http") and not self._knows_ranges
        for some in (wanted[:1], wanted[1:]) if is_untried else (wanted,):
            if some and self._whole is None:
                found.update(zip(some, self._fetch(some), strict=True))
                self._check(some, found)
        if self._whole is not None:
            return [self._whole[start:stop] for start, stop in spans]
        return [found.get(span, b"") for span in spans]

    _knows_ranges = False

    def _check(self, spans: Sequence[Span], found: dict[Span, bytes]) -> None:
        for start, stop in spans:
            if len(data := found[start, stop]) == self.size:
                self._whole = data
            elif len(data) != stop - start:
                raise OSError(errno.EIO, "it was changed while it was read", self.name)
        self._knows_ranges = True

    def read(self, size: int | None = -1) -> bytes:
        """So many bytes, or all that are left."""
        stop = self.size if size is None or size < 0 else self._at + size
        [data] = self.read_ranges([(self._at, stop)])
        self._at += len(data)
        return data

    def readall(self) -> bytes:
        """All that is left."""
        return self.read()

    def readinto(self, buffer: Any) -> int:
        """Fill a buffer, unless the file ends."""
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """As in any file."""
        if (at := offset + (0, self._at, self.size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        self._at = at
        return at

    def readable(self) -> bool:
        """It is."""
        return True

    def seekable(self) -> bool:
        """It is."""
        return True
