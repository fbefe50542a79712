"""A file for HDF5 to write to, which never fails under it."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

_PAGE = 1 << 12


class Spilling(io.RawIOBase):
    """A new file whose writes go to memory once one has failed, so that HDF5 can read them back.

    HDF5 crashes if a write fails while it closes a dataset. The owner calls `check` wherever an
    error is safe.
    """

    def __init__(self, descriptor: int) -> None:
        self._file = io.FileIO(descriptor, "r+", closefd=False)
        self._at = self._size = 0
        self._error: BaseException | None = None
        self._pages: dict[int, bytearray] = {}

    @contextlib.contextmanager
    def holding_errors(self) -> Iterator[Spilling]:
        """Also hold back what signal handlers raise, as for Ctrl-C. The block ends with `check`."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(ValueError):  # only the main thread handles signals
                for number in signal.valid_signals():
                    if callable(handler := signal.getsignal(number)):
                        signal.signal(number, functools.partial(self._handle, handler))
                        stack.callback(signal.signal, number, handler)
            yield self
        self.check()

    def _handle(self, handler: Callable[..., object], *arguments: object) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            self._error = error.with_traceback(None)

    def check(self) -> None:
        """Raise the error that has been held back, if any."""
        if self._error is not None:
            raise self._error

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def truncate(self, size: int | None = None) -> int:
        self._size = self._at if size is None else size
        try:
            if self._error is None:
                self._file.truncate(self._size)
        except OSError as error:
            self._error = error.with_traceback(None)
        return self._size

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and self._error is None:
                self._file.seek(self._at)
                count = self._file.write(rest)
                rest, self._at = rest[count:], self._at + count
        except OSError as error:
            self._error = error.with_traceback(None)  # whose frames point into HDF5's memory
        for number, span, part in self._advance(rest):
            page = self._pages[number] = self._load_page(number)
            page[span] = part
        self._size = max(self._size, self._at)
        return len(whole)

    def readinto(self, buffer: Any) -> int:
        whole = memoryview(buffer).cast("B")
        for number, span, part in self._advance(whole):
            part[:] = self._load_page(number)[span]
        return len(whole)

    def _advance(self, data: memoryview) -> Iterator[tuple[int, slice, memoryview]]:
        """Move on over some bytes, and give each page that they touch with its part of them."""
        while data:
            number, start = divmod(self._at, _PAGE)
            part, data = data[: _PAGE - start], data[_PAGE - start :]
            self._at += len(part)
            yield number, slice(start, start + len(part)), part

    def _load_page(self, number: int) -> bytearray:
        if (page := self._pages.get(number)) is None:
            self._file.seek(number * _PAGE)
            self._file.readinto(page := bytearray(_PAGE))
        return page
