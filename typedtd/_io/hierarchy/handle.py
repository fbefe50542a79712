"""An open file, which the records on it share."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from typing import Any

from torch import Tensor

from ..._base.errors import LockedError
from ..._base.keys import Path
from ..._leaves import Shape
from ..._leaves.ops import positions
from .backend import Backend
from .catalog import Group, Scanner


class _File:
    """What this process's handles of one file share."""

    def __init__(self, path: str | None) -> None:
        self.changes = 0
        """How often one of them has changed more than values."""
        self.writer: int | None = None
        """The process that has opened it for writing, if this one or its parent has."""
        self._descriptor: int | None = None
        if path is not None:
            with contextlib.suppress(OSError):  # while it is open, no other file gets its number
                self._descriptor = os.open(path, os.O_RDONLY)
                weakref.finalize(self, os.close, self._descriptor)
        self.stamp = self.modified()
        """When it was last written before it came to this process."""

    def modified(self) -> int | None:
        return None if self._descriptor is None else os.fstat(self._descriptor).st_mtime_ns


_files: weakref.WeakValueDictionary[Any, _File] = weakref.WeakValueDictionary()
_handles: weakref.WeakSet[Handle] = weakref.WeakSet()
_inherited: list[Any] = []


def _before_fork() -> None:
    for file in list(_files.values()):
        if file.writer == os.getpid():
            file.stamp = file.modified()


def _after_fork() -> None:
    # HDF5 writes what it knew of a file when it lets go of that, so a fork never does.
    _inherited.extend([vars(handle).get("root") for handle in _handles])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def identity_of(location: Any) -> tuple[int, int] | None:
    """What tells a file from another that has taken its name."""
    with contextlib.suppress(OSError, TypeError):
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
        if self.writable:
            self._file.writer = self._process
        self._seen = -1
        self._top: Group | None = None
        _handles.add(self)

    @functools.cached_property
    def root(self) -> Any:
        """The open group that `path` starts from."""
        self.check_readable()
        self._check_in_place()
        is_owner = self._process == os.getpid()
        return self.backend.open(self.location, writable=is_owner, is_guest=not is_owner)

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
        if not self.is_open:
            raise ValueError(f"{self.source} has been closed. Open it again")
        if self.backend.is_directory:
            self._check_in_place()
        elif self._is_outdated():
            raise OSError(
                f"{self.source} has been written since it came to this process, whose cache may "
                "still have the old values. Start the readers after writing"
            )

    def _is_outdated(self) -> bool:
        file, process = self._file, os.getpid()
        is_lent = self.is_guest or self._process != process
        return is_lent and file.writer != process and file.modified() != file.stamp

    def check_writable(self) -> None:
        """Refuse a write that would be lost, or could damage the file."""
        self.check_readable()
        if self.is_guest or self._process != os.getpid():
            raise LockedError(
                f"{self.source} can be written only by the process that opened it. Send the "
                "results to that one"
            )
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
