"""The files of another commit."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .outcome import CannotRun


class Commit:
    """A commit's files, by the absolute paths that they would have in the working tree."""

    def __init__(self, ref: str, folder: Path, scratch: Path) -> None:
        whole, self.ref, self._scratch = folder.resolve(), ref, scratch
        start = next(path for path in (whole, *whole.parents) if path.is_dir())
        top = _git(start, f"{folder} is not in a git repository", "rev-parse", "--show-toplevel")
        self._root = Path(os.fsdecode(top.removesuffix(b"\n"))).resolve()
        unknown = f"git has no commit {ref!r}. In a shallow clone, fetch it first"
        commit = _git(
            start, unknown, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}"
        )
        listing = self._run("ls-tree", "-r", "-z", commit.decode().strip())
        lines = [os.fsdecode(line).partition("\t") for line in listing.split(b"\0")[:-1]]
        self.files = {
            self._root / path: about.split()[2]
            for about, _, path in lines
            if path.endswith((".json", ".py", ".toml")) and about.split()[1] == "blob"
        }
        """Those that a contract may lie in, with their blobs."""

    def _run(self, *arguments: str) -> bytes:
        return _git(self._root, f"git cannot read {self.ref}", *arguments)

    def copy(self, path: Path) -> Path:
        """A temporary copy of one of the files."""
        copy = self._scratch / path.relative_to(self._root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(self._run("cat-file", "blob", self.files[path]))
        return copy

    def is_tracked(self, path: Path) -> bool:
        """Whether a file of the working tree has been added to git."""
        return bool(self._run("ls-files", "--", str(path)))

    def is_ignored(self, path: Path) -> bool:
        """Whether git leaves a file of the working tree out of commits."""
        return bool(self._run("ls-files", "-oi", "--exclude-standard", "--", str(path)))


@contextlib.contextmanager
def commit_at(ref: str, folder: Path) -> Iterator[Commit]:
    """A commit of the repository that a folder is in. Errors name its files as git does."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            yield Commit(ref, folder, Path(scratch))
        except CannotRun as error:
            raise CannotRun(str(error).replace(scratch + os.sep, f"{ref}:")) from None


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
