"""Holding classes to the snapshots of another commit, wherever it has them."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._contract import is_snapshot
from .breaks import differences, finding, orphan
from .outcome import CannotRun, Finding
from .settings import folder_in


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


def since(
    ref: str, classes: dict[str, Any], folder: Path, *, is_given: bool, has_all: bool
) -> tuple[list[Finding], int]:
    """What has changed, whatever has been locked meanwhile, and how many classes were compared.

    `is_given` says that the folder is from `--dir`, and `has_all` that no other class has a
    snapshot there.
    """
    with commit_at(ref, folder) as commit:
        now = folder.resolve()
        then = now if is_given else _folder_of(commit) or now
        found = {n: path for n in classes if (path := _snapshot(commit, f"{n}.json", then, now))}
        findings: list[Finding] = []
        for name, cls in classes.items():
            if name in found:
                findings += differences(cls, commit.copy(found[name]))
            else:
                findings.append(_uncompared(commit, cls, folder / f"{name}.json"))
        homes = {path.parent for path in found.values()}
        findings += [
            orphan(Path(os.path.relpath(path)), f"It is there at {ref}")
            for path in commit.files
            if has_all and path.suffix == ".json" and path.stem not in classes
            if path.parent == then or (path.parent in homes and not path.exists())
            if is_snapshot(commit.copy(path))
        ]
        return findings, len(found)


def _folder_of(commit: Commit) -> Path | None:
    """The one that the commit's own settings name."""
    for root in [here := Path.cwd().resolve(), *here.parents]:
        path = root / "pyproject.toml"
        if path in commit.files and (folder := folder_in(commit.copy(path))) is not None:
            return (root / folder).resolve()
    return None


def _snapshot(commit: Commit, name: str, *folders: Path) -> Path | None:
    """The one in these folders, or else the one that has since been moved from another."""
    for folder in folders:
        if folder / name in commit.files:
            return folder / name
    gone = [path for path in commit.files if path.name == name and not path.exists()]
    moved = [path for path in gone if is_snapshot(commit.copy(path))]
    if len(moved) > 1:
        paths = ", ".join(map(str, moved))
        raise CannotRun(f"{name} may be any of {paths} at {commit.ref}. Move one at a time")
    return moved[0] if moved else None


def _uncompared(commit: Commit, cls: Any, snapshot: Path) -> Finding:
    if commit.is_ignored(snapshot.resolve()):
        message = f"git ignores {snapshot}, so no commit has it to compare with. Commit it"
        return finding(cls, "error", message)
    if not _declares(commit, cls):
        return finding(cls, "notice", f"it is new: {snapshot.parent} lacks it at {commit.ref}")
    message = f"it was not compared: {commit.ref} has the class, but no snapshot of it"
    if commit.is_tracked(snapshot.resolve()):  # this change is its first lock
        return finding(cls, "notice", message)
    return finding(cls, "error", f"{message}. Add {snapshot} to git")


def _declares(commit: Commit, cls: Any) -> bool:
    """Whether the class's file had a class of its name."""
    try:
        path = Path(inspect.getfile(cls)).resolve()
    except (OSError, TypeError):
        return False
    source = commit.copy(path).read_text("utf-8", "replace") if path in commit.files else ""
    return re.search(rf"^\s*class {re.escape(cls.__name__)}\b", source, re.MULTILINE) is not None
