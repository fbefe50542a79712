"""An open file, which the records on it share."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import weakref
from typing import Any

from torch import Tensor

from ..._base.errors import LockedError
from ..._base.keys import Path
from ..._leaves import Shape
from ..._leaves.ops import positions
from ..remote import NotLocal, Remote
from .backend import Backend
from .catalog import Group, Scanner

_TICK = 20_000_000  # ns. Two writes that are closer may leave a file the same time


class _File:
    """What this process's handles of one file share."""

    def __init__(self, path: str | None) -> None:
        self.changes = 0
        """How often one of them has changed more than values."""
        if path is not None:
            with contextlib.suppress(OSError):  # while it is open, no other file gets its number
                weakref.finalize(self, os.close, os.open(path, os.O_RDONLY))


_files: weakref.WeakValueDictionary[Any, _File] = weakref.WeakValueDictionary()
_handles: weakref.WeakSet[Handle] = weakref.WeakSet()
_inherited: list[Any] = []

if hasattr(os, "register_at_fork"):  # HDF5 writes what it knew of a file when it lets go of that
    os.register_at_fork(after_in_child=lambda: _inherited.extend([dict(vars(h)) for h in _handles]))


def identity_of(location: Any) -> tuple[int, int] | None:
    """What tells a file from another that has taken its name."""
    with contextlib.suppress(OSError, TypeError, NotLocal):
        found = os.stat(location)  # noqa: PTH116 (it may be no path)
        return found.st_dev, found.st_ino
    return None


class Handle:
    """Only the process that opened a file writes to it, as neither library keeps writers apart.

    Args:
        backend: Its library.
        root: The file's root group, or a group that the user has opened. Or a real path, which is
            opened for writing on first need, as that locks others out.
        path: The way from that to the record.
        as_stack: Whether another program's strings are one for each row.
        options: For new arrays.
        is_ours: Whether `close` closes the file.
    """

    def __init__(
        self,
        backend: Backend,
        root: Any,
        path: str,
        as_stack: bool,
        options: dict[str, Any],
        is_ours: bool,
    ) -> None:
        self.backend, self.path = backend, path
        self.as_stack, self.options, self._is_ours = as_stack, options, is_ours
        self.location, self.start, self.writable = root, "/", True
        if not isinstance(root, str):
            self.root = root
            self.location, self.start, self.writable = backend.locate(root)
        self.source, self.identity = str(self.location), identity_of(self.location)
        self.is_guest = self._is_closed = False
        self.classes: dict[Path, Any] = {}
        """Those of the typed records."""
        self._process = os.getpid()
        self._positions: dict[Shape, Tensor] = {}
        key = self.identity or id(self.location)
        self._file = _files.setdefault(key, _File(self.identity and self.location))
        self._stamp: tuple[int, int] | None = None
        """The process that last opened it as a guest, and when it had been written."""
        self._seen = -1
        self._top: Group | None = None
        _handles.add(self)

    @functools.cached_property
    def root(self) -> Any:
        """The open group that `path` starts from."""
        self._check_not_closed()
        self._check_in_place()
        return self.backend.open(self.location, not self._is_lent, is_guest=self._is_lent)

    @property
    def _is_lent(self) -> bool:
        return self.is_guest or self._process != os.getpid()

    def scanner(self) -> Scanner:
        """A new one for this file."""
        return Scanner(self.backend, self.source, self.as_stack)

    def positions(self, batch: Shape) -> Tensor:
        """Each row's place."""
        if batch not in self._positions:
            self._positions[batch] = positions(batch)
        return self._positions[batch]

    def group_at(self, place: Path) -> Group | None:
        """The record at some keys, if one is there."""
        if self._top is None or (self._seen != self._file.changes and self.is_open):
            self._seen, self._top = self._file.changes, self.scanner().scan(self.root, self.path)
        group: Any = self._top
        for key in place:
            if not isinstance(group := group.entries.get(key), Group):
                return None
        return group  # type: ignore[no-any-return]

    def note_change(self, is_known: bool) -> None:
        """Make other handles scan the file again; this one too, unless it knows the change."""
        self._seen += is_known
        self._file.changes += 1

    @property
    def is_open(self) -> bool:
        """Whether it can be read."""
        return not self._is_closed and ("root" not in vars(self) or self.backend.is_open(self.root))

    def check_readable(self) -> None:
        """An open file outlives its name, but a directory's files are found by theirs."""
        self._check_not_closed()
        if self.backend.is_directory:
            self._check_in_place()
        elif self._is_lent and self.identity and self.identity == identity_of(self.location):
            self._catch_up()

    def _catch_up(self) -> None:
        """Open the file again if its owner has written, as HDF5 would go on with what it cached."""
        written = os.stat(self.location).st_mtime_ns  # noqa: PTH116
        if self._stamp != (stamp := (os.getpid(), written)):
            is_settled = abs(time.time_ns() - written) > _TICK
            self.root = self.backend.open(self.location, False, is_guest=True)
            self.start, self.path = "/", f"{self.start}/{self.path}".strip("/")
            self._top, self._stamp = None, stamp if is_settled else None

    def _check_not_closed(self) -> None:
        if not self.is_open:
            raise ValueError(f"{self.source} has been closed. Open it again")

    def check_writable(self) -> None:
        """Refuse a write that would be lost, or could damage the file."""
        self._check_not_closed()
        if self._is_lent:
            raise LockedError(
                f"{self.source} can be written only by the process that opened it. Send the "
                "results to that one"
            )
        if isinstance(self.location, Remote):
            raise self.location.refusal()
        if not self.writable:
            raise LockedError(
                f'{self.source} is open for reading. Open it with mode="r+", or write to a clone()'
            )
        self._check_in_place()

    def _check_in_place(self) -> None:
        if self.identity != identity_of(self.location):
            raise OSError(f"{self.source} has been replaced, moved or removed. Open it again")

    def close(self) -> None:
        """Any number of times."""
        if "root" in vars(self) and self.is_open and self._is_ours and self._process == os.getpid():
            self.backend.close(self.root)
        self._is_closed = True
