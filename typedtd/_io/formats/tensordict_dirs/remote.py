"""A save in a folder at a URL, which is read and written through a local copy."""

from __future__ import annotations

import contextlib
import errno
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import unquote

from ...format import ReadOptions
from ...maps import Occupied
from ...remote import Remote, folders
from .names import DATA, LEDGER, META, SHAPES


def is_needed(options: ReadOptions, name: Path) -> bool:
    """Whether a reading may look into a file. It errs towards yes."""
    if not name.name.endswith(DATA):
        return True
    stem = name.name.removesuffix(SHAPES if name.name.endswith(SHAPES) else DATA)
    parts = [*name.parts[:-1], stem]
    if "%" in str(name) or name.name.endswith(SHAPES):  # its keys are spelled another way
        parts += [unquote(part) for part in parts] + [name.name.removesuffix(DATA), "", "%"]
    wanted = [(*options.subpath, *key) for key in options.keys or [()]]
    return any([{*key} <= {*parts} for key in wanted])


@contextlib.contextmanager
def uploading(folder: Remote, listed_files: Callable[[Path], set[Path]]) -> Iterator[Path]:
    """A local place for a save, which takes that of the one in a folder. Other files stay."""
    folder.check_writable()
    if folder.is_file():
        raise Occupied(errno.EEXIST, "only a tensordict save is replaced", str(folder))
    with tempfile.TemporaryDirectory(prefix="typedtd-") as scratch:
        yield (new := Path(scratch, "new"))
        there, outline = folders.files_under(folder), Path(scratch, "old")
        for name in there:
            (outline / name).parent.mkdir(parents=True, exist_ok=True)
            (outline / name).write_bytes((folder / name).read_bytes() if _is_meta(name) else b"")
        old = {path.as_posix() for path in listed_files(outline)} if META in there else set()
        old |= folders.leftovers(folder, there)
        for name in sorted(there.keys() - old - {LEDGER}):
            if (new / name).exists():
                cause = "only a tensordict save is replaced, and this is in the way of the new one"
                raise Occupied(errno.EEXIST, cause, str(folder / name))
        folders.upload(new, folder, META, old)


def _is_meta(name: str) -> bool:
    return name.rpartition("/")[2] == META
