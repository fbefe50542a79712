"""Making a file only if its name is free, so that of many writers exactly one succeeds."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
from pathlib import Path
from typing import Any

from .atomic import sync_directory
from .paths import Place
from .remote import Remote

_CONDITIONAL = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory")
"""Their drivers leave the condition to the store. Others look first, and then write."""
_PAUSES = (0.0, 0.1, 0.3, 1.0, 3.0)  # seconds before each try
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
_in_memory = threading.Lock()


def contents(path: Place) -> bytes | None:
    """What a file holds now, whatever a cache says. None if there is no such file."""
    try:
        return path.read_bytes(fresh=True) if isinstance(path, Remote) else path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def create(path: Place, data: bytes, drafts: Path) -> bool:
    """Make a file that appears whole and durable. False if another has taken its name.

    A file that holds these bytes counts as made, as a reply may have been lost. After an error it
    may exist, or appear later. `drafts` is a local folder; for a local file, on the same disk.
    """
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            _put(path, data, drafts)
        except OSError as error:
            if (found := contents(path)) is not None:
                return found == data
            if isinstance(path, Path) or isinstance(error, PermissionError):
                raise
            failure = error
        else:
            return True
    raise failure


def check_creates(folder: Place, drafts: Path) -> None:
    """Refuse a store in which two writers could both believe that they had made a file."""
    if isinstance(folder, Path):
        trial = drafts / "trial"
        trial.touch()
        try:
            os.link(trial, drafts / "linked")
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            raise _refusal(folder, "its file system has no hard links") from None
        return
    folder.check_writable()
    if folder.scheme not in _CONDITIONAL:
        raise _refusal(folder, f"{folder.scheme}:// has no such write")
    probe = folder / f".trial-{os.urandom(8).hex()}"
    try:
        create(probe, b"first", drafts)
        if create(probe, b"second", drafts):
            raise _refusal(folder, "its server or its driver ignores the condition")
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
        raise _refusal(folder, "its server has no conditional writes") from None
    finally:
        with contextlib.suppress(OSError):
            probe.unlink()


def _refusal(folder: Place, reason: str) -> OSError:
    return OSError(
        errno.EOPNOTSUPP,
        f"this store cannot create a file atomically, only if it is absent: {reason}. Writers "
        "would lose each other's commits. Write the dataset elsewhere, and copy it here",
        str(folder),
    )


def _put(path: Place, data: bytes, drafts: Path) -> None:
    if isinstance(path, Path):
        _link(path, data, drafts)
        return

    def put(system: Any, name: str) -> None:
        with _in_memory if path.scheme == "memory" else contextlib.nullcontext():
            system.pipe_file(name, data, mode="create")

    path.change(put)


def _link(path: Path, data: bytes, drafts: Path) -> None:
    """A rename would replace a file, and `open("x")` would show one that is half written."""
    draft = drafts / os.urandom(8).hex()
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)
        sync_directory(path.parent)
