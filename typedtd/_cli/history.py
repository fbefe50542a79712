"""The snapshots of another commit."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .outcome import CannotRun


@contextlib.contextmanager
def folder_at(ref: str, folder: Path) -> Iterator[Path]:
    """A temporary copy of the JSON files that a folder has at a git ref."""
    whole = folder.resolve()
    start = next(path for path in (whole, *whole.parents) if path.is_dir())
    _git(start, f"{folder} is not in a git repository", "rev-parse", "--show-toplevel")
    unknown = f"git has no commit {ref!r}. In a shallow clone, fetch it first"
    commit = _git(start, unknown, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    unreadable, inside = f"git cannot read {ref}", f"{whole.relative_to(start).as_posix()}/"
    listing = _git(start, unreadable, "ls-tree", "-z", commit.decode().strip(), "--", inside)
    with tempfile.TemporaryDirectory() as copy:
        for line in listing.split(b"\0")[:-1]:
            _, kind, blob, path = os.fsdecode(line).split(maxsplit=3)
            if kind == "blob" and path.endswith(".json"):
                data = _git(start, unreadable, "cat-file", "blob", blob)
                Path(copy, Path(path).name).write_bytes(data)
        try:
            yield Path(copy)
        except CannotRun as error:
            raise CannotRun(str(error).replace(copy, f"{ref}:{folder}")) from None


def _git(folder: Path, failure: str, *arguments: str) -> bytes:
    environment = dict(os.environ)
    if "GIT_WORK_TREE" not in environment:  # a hook's GIT_DIR would make any folder the root
        environment.pop("GIT_DIR", None)
    command = ["git", "--literal-pathspecs", *arguments]
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, check=False
        )
    except FileNotFoundError:
        raise CannotRun("--against needs git, which is not on PATH") from None
    if done.returncode:
        reason = done.stderr.decode(errors="replace").partition("\n")[0]
        raise CannotRun(f"{failure} ({reason})")
    return done.stdout
