"""A remote file for one reading, which may open it many times."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Sequence

from .copies import LocalCopy
from .file import Span
from .place import Remote, Status

_KEPT_BYTES = 1 << 26
_AHEAD_BYTES = 1 << 25


class Pinned(Remote):
    """It asks for its status once, and keeps the first bytes that it fetches, such as a footer."""

    def __init__(self, file: Remote) -> None:
        super().__init__(file._access, file.path)
        self._status: Status | None = None
        self._kept: dict[Span, bytes] = {}
        self._room = _KEPT_BYTES
        self._expected: dict[Span, None] = {}
        self._ahead: dict[Span, bytes] = {}
        self.copy: LocalCopy | None = None

    @classmethod
    def of(cls, file: Remote) -> Pinned:
        """The file itself, if it is pinned already."""
        return file if isinstance(file, Pinned) else cls(file)

    def status(self) -> Status:
        """As it was at first."""
        self._status = self._status or super().status()
        return self._status

    def check_unchanged(self) -> None:
        """Refuse what has been read, if it may be parts of two files."""
        if self.status() != super().status():
            raise OSError(errno.EIO, "it was changed while it was read", str(self))

    def fetch_copy(self) -> LocalCopy:
        """All of it, on the disk."""
        self.copy = self.copy or LocalCopy(self)
        return self.copy

    def expect(self, spans: Iterable[Span]) -> None:
        """Tell which spans will be read, in about this order, so that many are fetched at once."""
        self._expected = dict.fromkeys([span for span in spans if span not in self._kept])
        self._ahead = {}

    def _take(self, span: Span) -> bytes:
        if span not in self._ahead:
            spans, room = [span], _AHEAD_BYTES
            for start, stop in self._expected if span in self._expected else ():
                if (room := room - (stop - start)) < 0:
                    break
                spans += [(start, stop)] * ((start, stop) != span)
            self._ahead.update(zip(spans, super()._fetch(spans), strict=True))
            for each in spans:
                self._expected.pop(each, None)
        return self._ahead.pop(span)

    def _fetch(self, spans: Sequence[Span] | None) -> list[bytes]:
        if spans is None or len(spans) > 1:
            return super()._fetch(spans)
        if (whole := self._kept.get((0, self.status().size or 0))) is not None:
            return [whole]
        if (data := self._kept.get(spans[0])) is None:
            data = self._take(spans[0])
            is_whole = len(data) == self.status().size  # which some servers send for any range
            if len(data) <= self._room or is_whole:
                self._kept[(0, len(data)) if is_whole else spans[0]] = data
                self._room -= len(data)
        return [data]
