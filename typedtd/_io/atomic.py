"""Replacing a file so that a reader, or a crash, sees the old one or the new one."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from .paths import FilePath, resolve
from .remote import Remote

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


def replacing(path: FilePath) -> contextlib.AbstractContextManager[BinaryIO]:
    """A local file that takes the place of `path` once the block has ended and it is stored."""
    found = resolve(path)
    return found.replacing() if isinstance(found, Remote) else _replacing(found)


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))  # through a link, not over it
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "a record is saved as one file; name it", str(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "only a regular file can be replaced", str(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    # One name per target, so that the next save takes over what a killed writer left.
    digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    draft, file = _claim(target.with_name(f".typedtd-{digest}.tmp"))
    with file:
        try:
            with contextlib.suppress(OSError):
                draft.chmod(stat.S_IMODE(target.stat().st_mode) | stat.S_IWUSR)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # which renames no open file
                file.close()
            draft.replace(target)
        except BaseException as error:
            # Closing ends the lock, so it comes last, but Windows removes no open file. It is here
            # so that a second failure to flush does not hide the first.
            for step in [draft.unlink, file.close][:: -1 if sys.platform == "win32" else 1]:
                with contextlib.suppress(OSError):
                    step()
            if isinstance(error, OSError) and error.filename is None:
                error.filename = os.fspath(path)
            raise
    sync_directory(target.parent)


def flock(file: Any, *flags: str) -> bool:
    """`fcntl.flock`, by its flags' names. False on Windows and some network file systems."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, sum([getattr(fcntl, flag) for flag in flags]))
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _claim(draft: Path) -> tuple[Path, BinaryIO]:
    """Open the draft, empty, once no other writer has it; or without locks, one of our own."""
    flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
    while sys.platform != "win32":
        file = os.fdopen(os.open(draft, flags, 0o666), "w+b")
        if not flock(file, "LOCK_EX"):
            file.close()
            with contextlib.suppress(OSError):
                draft.unlink()
            break
        # The writer that we waited for has renamed the file that we hold.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), draft.stat()):
                file.truncate(0)
                return draft, file
        file.close()
    draft = draft.with_suffix(f".{os.urandom(8).hex()}.tmp")
    return draft, draft.open("x+b")


def reserve(file: BinaryIO, size: int) -> None:
    """Make a file this long, with room on the disk: a mapped write that finds none is fatal."""
    file.flush()
    file.truncate(size)
    if sys.platform == "linux":
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):  # the file system cannot
                raise


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold a lock, which ends with the process. Without `wait` it may raise BlockingIOError."""
    # Not `filelock`: it polls, so a writer that commits in a loop starves the others, and in some
    # releases a fork that leaves the block ends its parent's lock.
    with os.fdopen(
        os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666), "rb"
    ) as file:
        if sys.platform == "win32":
            try:
                msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
            except PermissionError as error:
                raise BlockingIOError(*error.args) from None
            yield
        else:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB * (not wait))
            owner = os.getpid()
            try:
                yield
            finally:
                if os.getpid() == owner:  # a fork has the descriptor, and so the lock, too
                    fcntl.flock(file, fcntl.LOCK_UN)


def sync_directory(directory: Path) -> None:
    """Make the names in a directory durable."""
    with contextlib.suppress(OSError):  # not every system can
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
