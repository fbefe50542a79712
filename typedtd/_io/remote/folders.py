"""Folders at a URL, which a store cannot rename, and which are still replaced all at once.

A replacement first uploads the new files as one archive. While that is there, readers use it.
"""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
import zipfile
from collections.abc import Callable, Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from .place import Remote, Status

T = TypeVar("T")

PENDING = ".typedtd-pending.zip"
DRAFT = ".typedtd-upload"
"""Lists the files of a first upload, while that lasts."""
_THREADS = 8
_ATTEMPTS = 3


def files_under(folder: Remote) -> dict[str, Status]:
    """The files at any depth, by their paths from the folder. There may be no such folder."""
    found: dict[str, Status] = {}
    with contextlib.suppress(FileNotFoundError):
        for name, status in folder.listing().items():
            if name in (".", "..") or "\\" in name:  # a copy of it would lie elsewhere
                continue
            inner = files_under(folder / name) if status.is_dir else {"": status}
            found |= {f"{name}/{path}".rstrip("/"): each for path, each in inner.items()}
    return found


def current(folder: Remote) -> Remote:
    """Where a folder's files are to be read."""
    if not (folder / PENDING).exists():
        return folder
    url, options = (folder / PENDING).reveal()
    return Remote.parse(f"zip://::{url}", options)


def leftovers(folder: Remote, there: Container[str]) -> set[str]:
    """Those of a folder's files that are from an upload which has not ended."""
    names = set(files_under(current(folder))) if PENDING in there else set()
    names.update((folder / DRAFT).read_bytes().decode().split("\0") if DRAFT in there else ())
    return {name for name in names if name in there}


def download(folder: Remote, target: Path, is_wanted: Callable[[Path], bool]) -> None:
    """Copy one state of a folder. A file that is not wanted is left empty."""
    for _ in range(_ATTEMPTS):
        if not (before := files_under(folder)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(folder))
        with tempfile.TemporaryDirectory(dir=target.parent) as draft:
            try:
                source = current(folder) if PENDING in before else folder
                names = before if source is folder else files_under(source)
                _each(partial(_fetch, source, Path(draft, "copy"), is_wanted), names)
            except OSError:
                if files_under(folder) == before:
                    raise
            if files_under(folder) == before:
                Path(draft, "copy").rename(target)
                return
    raise OSError(errno.EBUSY, "it keeps changing while it is read", str(folder))


def _fetch(source: Remote, target: Path, is_wanted: Callable[[Path], bool], name: str) -> None:
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    (target / name).touch()
    if is_wanted(Path(name)):
        (source / name).download(target / name)


def upload(source: Path, folder: Remote, last: str, old: set[str]) -> None:
    """Put a local folder's files in place of the `old` ones. Readers go by the one named `last`."""
    names = [path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()]
    is_replacing = bool(old) or (folder / PENDING).exists()
    with (folder / (PENDING if is_replacing else DRAFT)).replacing() as file:
        if is_replacing:
            with zipfile.ZipFile(file, "w") as archive:
                for name in names:
                    archive.write(source / name, name)
        else:
            file.write("\0".join(names).encode())
    try:
        # What lists others goes after them, so that the next writer finds what a killed one left.
        for name in sorted(old - {*names}, key=lambda n: (-n.count("/"), n.endswith(last))):
            (folder / name).unlink(missing_ok=True)
        _each(lambda name: (folder / name).upload(source / name), {*names} - {last})
        (folder / last).upload(source / last)
    except BaseException:
        with contextlib.suppress(OSError):
            for name in () if is_replacing else (last, *names, DRAFT):
                (folder / name).unlink(missing_ok=True)
        raise
    for mark in (DRAFT, PENDING):
        (folder / mark).unlink(missing_ok=True)


def _each(action: Callable[[T], object], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(action, items))
