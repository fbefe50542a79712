"""Writable maps of a directory, whose checksums lag behind for as long as any map is open.

Each process that has it mapped keeps a locked, empty file in it. The last to leave writes the
checksums. Such a file without a lock is a killed process's, and the checksums then tell whether
anything had been written.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
import weakref
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ...._base.errors import FileFormatError
from ...._base.torch import version_of
from ...atomic import flock, replacing, sync_directory
from ...ending import at_exit
from ...maps import BareMap, Identity, identity_of
from ..recordfile.seal import witness_of
from .journal import holding, when_free
from .ledger import Sum, file_blocks, ledger_text, read_ledger, sum_of
from .names import DATA, LEDGER, SERVICE

_OWNER = SERVICE + "open-"
_WORKER = SERVICE + "sent-"
"""A process that was sent a map is often terminated, and its sender answers for its writes."""


def is_open(top: Path) -> bool:
    """Whether a live process has a directory mapped for writing."""
    return any(map(_is_alive, _marks(top)))


def abandoned_marks(top: Path) -> list[Path]:
    """Those of the processes that mapped a directory, and were killed."""
    return [mark for mark in _marks(top) if mark.name.startswith(_OWNER) and not _is_alive(mark)]


def forget_killed(top: Path) -> None:
    """Take what killed processes have written as meant."""
    for mark in _marks(top):
        if not _is_alive(mark):
            mark.unlink(missing_ok=True)


def _marks(top: Path) -> list[Path]:
    return [path for path in top.iterdir() if path.name.startswith((_OWNER, _WORKER))]


def _is_alive(path: Path) -> bool:
    if any([mark.name == path.name and mark.place() == path.parent for mark in list(_open)]):
        return True
    try:
        with contextlib.ExitStack() as stack:
            flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)
            stack.callback(os.close, descriptor := os.open(path, flags))
            flock(descriptor, "LOCK_SH", "LOCK_NB")
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class _Mark:
    """This process's file in a directory."""

    def __init__(self, top: Path, is_owner: bool) -> None:
        self._top, self._process = top, os.getpid()
        self.name = (_OWNER if is_owner else _WORKER) + os.urandom(8).hex()
        try:
            self._file = (top / self.name).open("xb")
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EROFS):
                cause = f'{error.strerror}, so writes would be lost; pass mode="r" to read it'
                raise OSError(error.errno, cause, str(top)) from None
            raise
        flock(self._file, "LOCK_EX")
        _open.add(self)
        sync_directory(top)  # it must reach the disk before any data does

    def place(self) -> Path | None:
        """Its directory, which may have been renamed. None if that has gone, or in a fork."""
        if self._file.closed or self._process != os.getpid():
            return None
        paths = [self._top / self.name]
        with contextlib.suppress(OSError):
            paths.append(Path(f"/proc/self/fd/{self._file.fileno()}").readlink())
        own = identity_of(self._file.fileno())
        return next((path.parent for path in paths if identity_of(path) == own), None)

    def sync(self, *, leaving: bool) -> None:
        """Write the checksums, unless the directory is open elsewhere, or a map was killed."""
        try:
            if (top := self.place()) is not None:
                with contextlib.suppress(FileNotFoundError), holding(top, alone=True):
                    self._sync_held(top, leaving)
        finally:
            if leaving:
                _open.discard(self)
                self._file.close()

    def _sync_held(self, top: Path, leaving: bool) -> None:
        others = [mark for mark in _marks(top) if mark.name != self.name]
        if not (any(map(_is_alive, others)) or abandoned_marks(top)):
            forget_killed(top)
            _renew_checksums(top)
        if leaving:
            if sys.platform == "win32":  # which removes no open file
                self._file.close()
            (top / self.name).unlink(missing_ok=True)


def _renew_checksums(top: Path) -> None:
    before = read_ledger(top) or {}
    after = dict(before)
    for name, (nbytes, _) in before.items():
        path = top / name
        if name.name.endswith(DATA) and path.is_file() and path.resolve().is_relative_to(top):
            with path.open("r+b" if sys.platform == "win32" else "rb") as file:
                os.fsync(file.fileno())
            after[name] = Sum(nbytes, sum_of(file_blocks(path, nbytes)).crc)
    if after != before:
        write_ledger(top, after)


def write_ledger(top: Path, sums: dict[Path, Sum]) -> None:
    """Replace the checksums of a directory that is held."""
    with replacing(top / LEDGER) as file:
        file.write(ledger_text(sums))


class Seal:
    """Keeps a directory open for as long as a map of any of its files lives."""

    def __init__(self, top: Path, is_owner: bool) -> None:
        self.mark = mark = _Mark(top, is_owner)
        weakref.finalize(self, when_free, partial(mark.sync, leaving=True)).atexit = False

    @staticmethod
    def on(top: Path, *, is_owner: bool = True) -> Seal:
        """This process's. The directory must be held."""
        seal = _seals.get(identity := identity_of(top))
        if seal is None or seal.mark.place() != top:
            seal = _seals[identity] = Seal(top, is_owner)
        return seal


class DirectoryMap(BareMap):
    """A map of one of a directory's files."""

    seal: Seal | None = None
    """None if the directory has no checksums."""
    watch: _Watch | None = None
    keeps: object = None
    """What removes a temporary directory once no map holds it."""

    def hold(self, tensor: Tensor) -> None:
        """Take the tensor that stands for the file."""
        self.nbytes = tensor.nbytes
        self.watch = _Watch(self.path, self.identity, tensor)
        weakref.finalize(self, self.watch.check)

    def sent(self) -> tuple[Any, ...]:
        return (*super().sent(), self.seal and self.seal.mark.place())

    @classmethod
    def received(cls, path: str, identity: Identity, *state: Any) -> BareMap:
        mapped, (top,) = cls(path, identity), state
        if top is not None:
            with holding(top, alone=False):
                mapped.seal = Seal.on(top, is_owner=False)
        return mapped


class _Watch:
    """Tells of writes to a file that another has replaced. It outlives the map."""

    def __init__(self, path: str, identity: Identity, tensor: Tensor) -> None:
        self._path, self._identity, self._witness = path, identity, witness_of(tensor)
        self._version = version_of(self._witness)

    def check(self) -> None:
        before, self._version = self._version, version_of(self._witness)
        if before != self._version and identity_of(self._path) not in (None, self._identity):
            raise FileFormatError(
                f"{self._path}: it was replaced while it was mapped, so writes to the map have "
                "not reached it. Call load_memmap() again"
            )


class Maps:
    """Those of one record, as a `with` block on it sees them."""

    def __init__(self, maps: Iterable[DirectoryMap], directory: Path) -> None:
        # Weak, so that an entry which the record has dropped does not keep its file mapped.
        self._maps, self.directory = weakref.WeakSet(maps), directory
        self.keeps: object = None

    def add(self, maps: Iterable[Any]) -> None:
        """Take those of a new entry."""
        self._maps.update(maps)
        if self.keeps is not None:
            self.keep(self.keeps)

    def begin(self) -> None:
        """Have the files kept from being replaced."""
        for mapped in self._maps:
            mapped.is_given_up = False

    def close(self) -> None:
        """Write everything to the disk, with checksums for it."""
        for seal in {mapped.seal for mapped in self._maps if mapped.seal}:
            seal.mark.sync(leaving=False)
        for mapped in self._maps:
            mapped.is_given_up = True
        for watch in [mapped.watch for mapped in self._maps if mapped.watch]:
            watch.check()

    def delete_when_unused(self) -> None:
        """Remove the directory when this process has done with it, and write no checksums."""
        self.keep(_Temporary(self.directory))

    def keep(self, keeper: object) -> None:
        """Hold what removes a temporary directory, for as long as any of the maps lives."""
        self.keeps = keeper
        for mapped in self._maps:
            mapped.keeps, mapped.is_temporary = keeper, True


class _Temporary:
    def __init__(self, directory: Path) -> None:
        (directory / LEDGER).unlink()
        weakref.finalize(self, _remove, directory, os.getpid())


def _remove(directory: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(directory, ignore_errors=True)


_seals: weakref.WeakValueDictionary[Identity | None, Seal] = weakref.WeakValueDictionary()
_open: set[_Mark] = set()


def _leave_all() -> None:
    for mark in list(_open):
        mark.sync(leaving=True)


at_exit(_leave_all)
