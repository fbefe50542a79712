"""Getting many ranges of a remote file's bytes in few requests."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from ...._base.errors import FileFormatError
from ...remote import Remote

REQUEST_BYTES = 1 << 23
"""The most that ranges are merged to. A longer one is better fetched as several at once."""

_GAP = 1 << 14  # unwanted bytes that cost less than another request
_WAVE_BYTES = 1 << 26  # that are on their way at once


class Ranges:
    """One version of a remote file."""

    def __init__(self, remote: Remote) -> None:
        self._remote, self._status = remote, remote.status()
        self._file = remote.open(size=None if self._status.is_dir else self._status.size)
        self.path, self.size = str(remote), self._file.size

    def fetch(self, spans: Iterable[tuple[int, int]]) -> Iterator[memoryview]:
        """The bytes from each start to its stop. They are in order, and do not overlap."""
        for wave in _waves(spans):
            try:
                replies = self._file.read_ranges([(each[0][0], each[-1][1]) for each in wave])
            except OSError:
                self.check_unchanged()  # which says more than a store does
                raise
            for request, reply in zip(wave, replies, strict=True):
                first, view = request[0][0], memoryview(reply)
                yield from [view[start - first : stop - first] for start, stop in request]

    def check_unchanged(self) -> None:
        """Refuse what has been fetched, if the store now has another file under this name."""
        with contextlib.suppress(FileNotFoundError):
            if self._remote.status() == self._status:
                return
        raise FileFormatError(f"{self.path}: it was changed or removed while it was being read")


def _waves(spans: Iterable[tuple[int, int]]) -> Iterator[list[list[tuple[int, int]]]]:
    """The requests to make at once, each as the spans that it covers."""
    wave: list[list[tuple[int, int]]] = []
    nbytes = 0
    for start, stop in spans:
        if not wave or start - wave[-1][-1][1] > _GAP or stop - wave[-1][0][0] > REQUEST_BYTES:
            if nbytes >= _WAVE_BYTES:
                yield wave
                wave, nbytes = [], 0
            wave.append([])
        wave[-1].append((start, stop))
        nbytes += stop - start
    if wave:
        yield wave


def takes_threads(remote: Remote) -> bool:
    """Whether its driver serves several requests at once. Others may have one connection."""
    return remote.call(lambda system, _: bool(system.async_impl))
