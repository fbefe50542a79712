"""Local copies of remote files, for the code that needs a file of the operating system's."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from ..._base.errors import ValidationError
from . import folders
from .place import Remote


class LocalCopy:
    """A file or a folder under its own name in a temporary folder, while this object lives."""

    def __init__(self, source: Remote, is_wanted: Callable[[Path], bool] = bool) -> None:
        scratch = os.path.realpath(tempfile.mkdtemp(prefix="typedtd-"))
        self.remove = weakref.finalize(self, _remove, scratch, os.getpid())
        name = source.name if source.name.strip(".") else "copy"
        self.path, self._url = Path(scratch, re.sub(r"[/\\]", "_", name)), str(source).rstrip("/")
        try:
            if source.is_dir():
                folders.download(source, self.path, is_wanted)
            else:
                source.download(self.path)
        except BaseException:
            self.remove()
            raise

    def renamed(self, text: object) -> str:
        """A text that speaks of the URL in place of the copy."""
        return str(text).replace(str(self.path), self._url)

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[Path]:
        """The copy. An error of the block names the URL."""
        try:
            yield self.path
        except Exception as error:
            if isinstance(error, ValidationError):
                error.subject = self.renamed(error.subject)
            elif isinstance(error, OSError) and error.filename:
                error.filename = self.renamed(error.filename)
            error.args = tuple([self.renamed(a) if type(a) is str else a for a in error.args])
            raise


@contextlib.contextmanager
def on_disk(path: str | Remote) -> Iterator[str]:
    """A local path as it is, or a copy of a remote one for the time of the block."""
    if isinstance(path, str):
        yield path
        return
    copy = LocalCopy(path)
    try:
        with copy.standing_in() as local:
            yield str(local)
    finally:
        copy.remove()


def _remove(scratch: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(scratch, ignore_errors=True)
