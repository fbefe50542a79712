"""Holding classes to the snapshots of another commit, wherever it has them."""

from __future__ import annotations

import inspect
import os
import re
from pathlib import Path
from typing import Any

from .._contract import is_snapshot
from .breaks import differences, finding, orphan
from .history import Commit, commit_at
from .outcome import CannotRun
from .project import folder_in
from .report import Finding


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
