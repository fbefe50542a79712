"""Replacing a directory so that a crash leaves the old one or the new one."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from ...atomic import flock, locked, sync_directory

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextlib.contextmanager
def replacing_directory(target: Path) -> Iterator[Path]:
    """An empty directory that takes the place of `target` once the block has ended."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # One name per target, so that the next save takes over what a killed writer left.
    digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    work = target.with_name(f".typedtd-{digest}.tmpdir")
    draft, old = work / "new", work / "old"
    with _claimed(work):
        try:
            _tidy(target, draft, old)
            draft.mkdir()
            with contextlib.suppress(OSError):
                draft.chmod(stat.S_IMODE(target.stat().st_mode) | stat.S_IRWXU)
            yield draft
            if not _exchanged(draft, target):
                with contextlib.suppress(FileNotFoundError):
                    target.rename(old)
                draft.rename(target)
            sync_directory(target.parent)
        finally:
            with contextlib.suppress(OSError):
                _tidy(target, draft, old)
                work.rmdir()


def _tidy(target: Path, draft: Path, old: Path) -> None:
    if old.exists() and draft.exists() and not target.exists():  # stopped between two renames
        old.rename(target)
    for leftover in (draft, old):
        if leftover.exists():
            shutil.rmtree(leftover)


@contextlib.contextmanager
def _claimed(work: Path) -> Iterator[None]:
    """Hold the working directory, once no other writer has it."""
    if sys.platform == "win32":
        with locked(beside := work.with_suffix(".lock")):  # it opens no directory
            work.mkdir(exist_ok=True)
            yield
        with contextlib.suppress(OSError):  # and removes no file that another writer has open
            beside.unlink()
        return
    while (descriptor := _lock(work)) is None:
        pass
    try:
        yield
    finally:
        os.close(descriptor)


if sys.platform != "win32":

    def _lock(work: Path) -> int | None:
        """None if the writer that we waited for has removed the directory."""
        with contextlib.suppress(FileExistsError):
            work.mkdir()
        try:
            descriptor = os.open(work, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except FileNotFoundError:
            return None
        flock(descriptor, "LOCK_EX")
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), work.stat()):
                return descriptor
        os.close(descriptor)
        return None


def _exchanged(first: Path, second: Path) -> bool:
    """Swap two directories in one step, where both exist and the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    arguments = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE)
    return rename is not None and rename(*arguments) == 0
