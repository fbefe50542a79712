"""Writable maps of record files, whose checksums lag behind for as long as any map is open.

An open map holds a shared lock on its file, which ends with its process. The header counts the maps
that were opened and not closed. So a count without a lock means that a process was killed, and the
tensors' checksums then tell whether anything had been written.
"""

from __future__ import annotations

import contextlib
import gc
import io
import mmap
import os
import random
import sys
import time
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...._base.errors import FileFormatError
from ...._base.torch import version_of
from ...._values import json
from ...atomic import flock
from ...ending import at_exit
from ...maps import BareMap, Identity, identity_of, open_same
from ...paths import FilePath
from ...raw import stamp_of
from .checksums import Checksums, checksum_of, checksums_text, open_mark, owners_in
from .header import CHECKSUMS_KEY, RECORD_KEY
from .local import LocalFile

_START = f'"{CHECKSUMS_KEY}":"{{\\"record\\":\\"'.encode()
_jitter = random.SystemRandom()


class NotClosed(FileFormatError):  # noqa: N818
    """A file's data differs from its checksums, as a map that could write to it was not closed."""


def not_closed(path: str) -> NotClosed:
    """The error for such a file."""
    return NotClosed(
        f"{path}: it was mapped for writing, changed and not closed, so rows may be "
        "half written. Pass verify=False to open it anyway; load_memmap(path, "
        "verify=False) accepts what it holds, and closes it again"
    )


class Map(BareMap):
    """A map of a record file. It closes the file when it is dropped, if nothing did before."""

    is_bare = False
    seal: Seal | None = None
    """None if the file's checksums are left as they are."""

    def _adopt_file(self, file: io.FileIO) -> None:
        with file:
            self._memory = mmap.mmap(file.fileno(), 0)

    def _map(self) -> Any:
        return torch.frombuffer(self._memory, dtype=torch.uint8).untyped_storage()

    def keep_checksums(self, tensors: Iterable[Tensor], *, verify: bool, is_owner: bool) -> None:
        """Open the file for writes to these tensors. Owners are counted, and their workers not."""
        seal = Seal(self.path, self.identity, self._memory, tensors, is_owner)
        try:
            seal.lift(verify=verify)
        except BaseException:
            seal.forget()
            raise
        self.seal = seal
        weakref.finalize(self, seal.end).atexit = False

    def begin(self) -> None:
        """Make ready for more writes, if the file has been closed."""
        if self.seal is not None:
            self.seal.lift(verify=True)

    def sync(self) -> None:
        """Write everything to the disk, with checksums for it, and stay as open as before."""
        self._memory.flush()
        if self.seal is not None:
            self.seal.sync()

    def lend(self, array: object) -> None:
        if self.seal is not None:
            self.seal.lend(array)

    def close(self) -> None:
        """Write everything to the disk; and the checksums, if no other map is open."""
        self._memory.flush()
        if self.seal is not None:
            self.seal.close()

    def delete_when_unused(self) -> None:
        if self.seal is not None:
            self.seal.is_temporary = True
        super().delete_when_unused()

    def sent(self) -> tuple[Any, ...]:
        if self.seal is not None and self.seal.is_owner:  # the receiver may write at any time
            self.begin()
        return (*super().sent(), self.seal is not None)

    @classmethod
    def received(cls, path: str, identity: Identity, *state: Any) -> BareMap:
        mapped = cls(path, identity)
        if state == (True,):
            mapped.keep_checksums((), verify=True, is_owner=False)
        return mapped


class Seal:
    """One map's part in keeping its file's checksums true. It outlives the map."""

    def __init__(
        self,
        path: str,
        identity: Identity,
        memory: mmap.mmap,
        tensors: Iterable[Tensor],
        is_owner: bool,
    ) -> None:
        self._path, self.identity, self._memory = path, identity, memory
        # Quotes in users' text are escaped once more, so this is the header's own.
        at = memory.find(_START, 8, 8 + int.from_bytes(memory[:8], "little"))
        if at < 0:
            raise FileFormatError(f"{path}: another program wrote its header; load and save it")
        self._at = at + len(_START)
        self._form = len(memory), zlib.crc32(memory[: self._at])
        self._descriptor: io.FileIO | None = None
        self._witnesses = list(map(witness_of, tensors))
        self._arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stamp: tuple[int, ...] | None = None
        """The file's, when this map last closed it."""
        self.is_owner, self.is_lifted, self.is_temporary = is_owner, False, False
        self.note_versions()
        _seals.add(self)

    @property
    def _file(self) -> io.FileIO:
        """It holds the lock. The header is written through it, as that cannot end in SIGBUS."""
        if self._descriptor is None:
            self._descriptor = open_same(self._path, self.identity)
        return self._descriptor

    def note_versions(self) -> None:
        """Take the writes so far as dealt with."""
        self._versions = list(map(version_of, self._witnesses))
        self._was_lent = bool(self._arrays)

    def lend(self, array: object) -> None:
        """Take an array, whose writes nothing counts, as written to for as long as it lives."""
        self._arrays[id(array)], self._was_lent = array, True

    def _has_new_versions(self) -> bool:
        return self._versions != list(map(version_of, self._witnesses))

    def _is_written(self) -> bool:
        return self._was_lent or self._has_new_versions()

    def lift(self, *, verify: bool) -> None:
        """Have the file say that it is open. Without `verify`, what it holds is accepted."""
        if self.is_lifted:
            return
        with self._reading() as file:
            checksums = Checksums(file)
            checksums.names()
            if self.is_owner:
                self._take_over(file, checksums, verify=verify)
            try:
                flock(self._file, "LOCK_SH")
                checksums.reread()
                if verify and checksums.are_present and not self._is_written():
                    checksums.check_header()
                    checksums.check_data(file.checksums(checksums.block))
                self._count(int(self.is_owner))
            except BaseException:
                flock(self._file, "LOCK_UN")
                raise
        self.is_lifted = True

    def _take_over(self, file: LocalFile, checksums: Checksums, *, verify: bool) -> None:
        """Stop counting the maps of killed processes, if they wrote nothing or that is accepted."""
        note_abandoned(file, checksums)
        if not checksums.is_abandoned:
            return
        if verify:
            checksums.check_header()
            check_data(file, checksums, file.checksums(checksums.block))
        if _is_abandoned(file, checksums):
            self._write(open_mark(0, self._read_mark()))
        checksums.is_abandoned = False

    def sync(self) -> None:
        """Have the checksums cover the writes so far, unless another map may have made some."""
        if not self.is_lifted:
            self.close()
        elif self.is_owner and self._is_in_place() and owners_in(self._read_mark()) == 1:
            self._write_checksums(closing=False)

    def close(self) -> None:
        """Write the checksums, unless the file is open elsewhere, or a map of it was killed."""
        is_written = self._has_new_versions()
        if self.is_temporary or not (self.is_lifted or self._is_written()):
            return
        was_counted, self.is_lifted = self.is_lifted and self.is_owner, False
        self.note_versions()
        try:
            if self._is_in_place():
                flock(self._file, "LOCK_SH")
                self._count(-was_counted)
                with contextlib.suppress(BlockingIOError):
                    flock(self._file, "LOCK_EX", "LOCK_NB")
                    if not owners_in(self._read_mark()):
                        self._write_checksums(closing=True)
                        self._stamp = stamp_of(os.fstat(self._file.fileno()))
            elif is_written and Path(self._path).exists():
                raise FileFormatError(
                    f"{self._path}: it was replaced while it was mapped, so writes to the map "
                    "have not reached it. Call load_memmap() again"
                )
        finally:
            if self._descriptor is not None:
                flock(self._descriptor, "LOCK_UN")

    def end(self) -> None:
        """Close the file for good."""
        try:
            if self in _seals:
                self.close()
                self._mark_unseen_writes()
        finally:
            self.forget()

    def note_damage(self) -> None:
        """Take any change since the file was closed for damage, which must stay known as that."""
        self._stamp = None

    def _mark_unseen_writes(self) -> None:
        """Reopen a file that has changed since it was closed, by a raw pointer or by a stranger."""
        if self._stamp is None or self.is_temporary or not self._is_in_place():
            return
        if stamp_of(os.fstat(self._file.fileno())) == self._stamp:
            return
        with self._reading() as file:
            checksums = Checksums(file)
            found = file.checksums(checksums.block) if checksums.are_present else {}
            if found and checksums.differing(found) and not checksums.reread():
                self._count(1)

    def forget(self) -> None:
        """Leave the file as it is."""
        _seals.discard(self)
        self.disown()

    def disown(self) -> None:
        """Be a bystander, as a fork is until it writes. Its parent keeps the lock."""
        if self._descriptor is not None:
            self._descriptor.close()
        self._descriptor, self._stamp, self.is_owner, self.is_lifted = None, None, False, False
        self.note_versions()

    def _is_in_place(self) -> bool:
        """Whether the file still has a name, and nothing has been copied over it."""
        try:
            status = os.fstat(self._file.fileno())
        except (OSError, FileFormatError):
            return False
        self._file.seek(0)
        form = status.st_size, zlib.crc32(self._file.read(self._at))
        return bool(status.st_nlink) and form == self._form

    @contextlib.contextmanager
    def _reading(self) -> Iterator[LocalFile]:
        file = LocalFile(self._path, self._file.fileno())
        with contextlib.closing(file), file.explaining():
            yield file

    def _read_mark(self) -> str:
        self._file.seek(self._at)
        return self._file.read(8).decode("ascii", errors="ignore").ljust(8, "0")

    def _count(self, change: int) -> None:
        with _turn_in(Path(self._path).parent):
            before = owners_in(mark := self._read_mark())
            self._write(open_mark(max((before or 0) + change, 0), mark))
        if before is None:  # the mark must reach the disk before any data does
            os.fsync(self._file.fileno())

    def _write(self, text: str, offset: int = 0) -> None:
        self._file.seek(self._at + offset)
        self._file.write(text.encode())

    def _write_checksums(self, *, closing: bool) -> None:
        """The header's own comes last, so that a kill leaves the file open, and not damaged."""
        self._memory.flush()
        with self._reading() as file:
            stated, own = Checksums(file), checksum_of(file.metadata[RECORD_KEY])
            found = file.checksums(stated.block)
            text = checksums_text(own, {name: found[name] for name in stated.names()}, stated.block)
        self._write(json.dumps(text).partition(own)[2], len(own))
        os.fsync(self._file.fileno())
        if closing:
            self._write(own)
            os.fsync(self._file.fileno())


def witness_of(tensor: Tensor) -> Tensor:
    """A tensor that shares another's version counter, and does not keep its memory alive."""
    witness = tensor.detach()
    witness.data = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return witness


def _try_lock(file: Any, attempts: int) -> bool | None:
    """Lock it alone, waiting out those that hold it for a moment. None if there are no locks."""
    for _ in range(attempts):
        with contextlib.suppress(BlockingIOError):
            return flock(file, "LOCK_EX", "LOCK_NB") or None
        time.sleep(_jitter.uniform(0, 0.002))
    return False


@contextlib.contextmanager
def _turn_in(folder: Path) -> Iterator[None]:
    """Count one process at a time. The file's own lock is taken, so this is its folder's."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # not every system opens a folder
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            stack.callback(flock, descriptor, "LOCK_UN")
            _try_lock(descriptor, 1000)
        yield


def _is_abandoned(file: LocalFile, checksums: Checksums) -> bool:
    """Whether it is open, and no map of it is alive. If it is, the caller has its lock."""
    if any([seal.is_lifted for seal in _seals_of(file.identity)]):
        return False
    if _try_lock(file.fileno(), 8) is False:
        return False
    checksums.reread()
    return checksums.is_open


def note_abandoned(file: LocalFile, checksums: Checksums) -> None:
    """Find out whether a map was left open on a file by a process that has ended."""
    if checksums.is_open:
        try:
            checksums.is_abandoned = _is_abandoned(file, checksums)
        finally:
            flock(file.fileno(), "LOCK_UN")


def check_data(
    file: LocalFile,
    checksums: Checksums,
    found: Mapping[str, str],
    field_of: Callable[[str], str] = str,
) -> None:
    """Refuse data that differs from its checksums: as not closed if it was not, or as damaged."""
    if checksums.is_abandoned and checksums.differing(found):
        note_abandoned(file, checksums)  # another process may have mapped it meanwhile
        if checksums.is_abandoned:
            raise not_closed(file.path)
    elif checksums.are_present:
        checksums.check_data(found, field_of)


_seals: set[Seal] = set()


def _seals_of(identity: Identity | None) -> list[Seal]:
    return [seal for seal in list(_seals) if seal.identity == identity]


def catch_up(path: FilePath) -> None:
    """Give a file checksums for what this process has written to it since it closed it."""
    for seal in seals_on(path):
        if not seal.is_lifted:
            seal.close()


def seals_on(path: FilePath) -> list[Seal]:
    """Those of this process's maps of a file."""
    return _seals_of(identity_of(path)) if _seals else []


def check_not_open(path: FilePath) -> None:
    """Refuse to replace a file that this process has open, as its map would keep the old one."""

    def is_open() -> bool:
        return any([seal.is_lifted for seal in seals_on(path)])

    if is_open():
        gc.collect()  # the map may be garbage
    if is_open():
        raise ValueError(
            f"{path}: this process has it mapped for writing, and replacing it would lose later "
            "writes to the map. Save elsewhere, or close the map first: end a with block on the "
            "record, or drop the record and its tensors"
        )


def _end_all() -> None:
    for seal in list(_seals):
        try:
            seal.end()
        except (OSError, FileFormatError):
            traceback.print_exc()


def _disown_all() -> None:
    for seal in list(_seals):
        seal.disown()


at_exit(_end_all)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_all)
