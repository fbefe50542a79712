"""Changing several files of a directory as one, and leaving its other files alone.

The new files are drafted in a hidden folder. Renaming that commits them. They are then moved into
place, and whoever next finds the folder finishes the moves of a writer that was killed.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ...._base.errors import FileFormatError
from ...atomic import flock, sync_directory
from ...maps import Identity, identity_of
from .names import COMMITTED, DRAFT, META


class _Held(threading.local):
    def __init__(self) -> None:
        self.directories: list[Identity | None] = []
        self.waiting: list[Callable[[], object]] = []


_held = _Held()


@contextlib.contextmanager
def holding(directory: Path, *, alone: bool) -> Iterator[None]:
    """Lock a directory, once any commit in it has been finished. Readers need not be `alone`."""
    if identity_of(directory) in _held.directories:
        yield
        return
    _held.directories.append(None)
    try:
        with _locked(directory, alone):
            _held.directories[-1] = identity_of(directory)
            yield
    finally:
        _held.directories.pop()
        while _held.waiting and not _held.directories:
            _held.waiting.pop()()


def when_free(step: Callable[[], object]) -> None:
    """Call it once this thread holds no directory, as a finalizer would wait for itself."""
    if _held.directories:
        _held.waiting.append(step)
    else:
        step()


@contextlib.contextmanager
def _locked(directory: Path, alone: bool) -> Iterator[None]:
    if sys.platform == "win32":  # which opens no directory
        _finish(directory)
        yield
        return
    while True:
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            flock(descriptor, "LOCK_EX" if alone else "LOCK_SH")
            if identity_of(descriptor) != identity_of(directory):
                continue  # the writer that we waited for has put another in its place
            if os.path.lexists(directory / COMMITTED):
                flock(descriptor, "LOCK_EX")
                _finish(directory)
            yield
            return
        finally:
            flock(descriptor, "LOCK_UN")  # a fork has the descriptor too
            os.close(descriptor)


@contextlib.contextmanager
def committing(directory: Path, stale: Iterable[Path] = ()) -> Iterator[Path]:
    """An empty folder, whose files move into a held directory once `stale` ones have gone."""
    draft = directory / DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir()
        for name in stale:
            (draft / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / "old" / name).touch()
        (draft / "new").mkdir()
        yield draft / "new"
        sync_tree(draft)
        draft.rename(directory / COMMITTED)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    sync_directory(directory)
    _finish(directory)


def sync_tree(top: Path) -> None:
    """Make all the names under a directory durable."""
    for folder, _, _ in os.walk(top, topdown=False):
        sync_directory(Path(folder))


def _finish(directory: Path) -> None:
    """Carry out a commit. It may be stopped anywhere, and begun again."""
    commit = directory / COMMITTED
    if not os.path.lexists(commit):
        return
    old, new = _moves(directory, commit / "old"), _moves(directory, commit / "new")
    # Another program finds no save while the outermost meta.json is missing, and not a mixed one.
    for token, target in reversed(old):
        target.unlink(missing_ok=True)
        token.unlink()
    for folder in sorted({up for _, target in old for up in target.parents}, reverse=True):
        if directory in folder.parents:
            with contextlib.suppress(OSError):  # it has other files
                folder.rmdir()
    sync_tree(commit / "old")
    for source, target in new:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
    for folder in {directory, *[target.parent for _, target in new]}:
        sync_directory(folder)
    shutil.rmtree(commit)


def _moves(directory: Path, top: Path) -> list[tuple[Path, Path]]:
    """Each file and its place, the outermost meta.json last. A stranger may have made them."""
    found = [Path(folder, name) for folder, _, names in os.walk(top) for name in names]
    found.sort(key=lambda path: (-len(path.parts), path.name == META))
    moves = [(path, directory / path.relative_to(top)) for path in found]
    for path in [path for move in moves for path in move]:
        if not path.parent.resolve().is_relative_to(directory.resolve()):
            raise FileFormatError(f"{path}: it lies behind a link that leads out of the directory")
    if top.parent.is_symlink():
        raise FileFormatError(f"{top.parent}: it is a link, which no save makes")
    return moves
