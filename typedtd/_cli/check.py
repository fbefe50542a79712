"""`typedtd check`."""

from __future__ import annotations

import argparse
import glob
from pathlib import Path
from typing import Any

from .._api.typed import schema_of
from .._base.errors import FileFormatError, plural
from .._contract import is_snapshot
from .against import since
from .breaks import differences, finding, has_errors, has_new_version, orphan
from .outcome import CannotRun, Exit
from .project import classes_and_folder, settings, working_in
from .report import Finding, report
from .stubs import stale_stubs
from .targets import find_class, snapshot_at
from .validate import faults_of


def run(arguments: argparse.Namespace) -> Exit:
    """Check, and report."""
    classes, folder = classes_and_folder(arguments)
    project = None if arguments.targets else settings()
    has_all = bool(project and project[1]["targets"])
    findings = [f for name, cls in classes.items() for f in _class(cls, folder / f"{name}.json")]
    findings += _orphans(folder, classes) * has_all
    done = [plural(len(classes), "snapshot")]
    if (ref := arguments.against) is not None:
        earlier, count = since(ref, classes, folder, is_given=bool(arguments.dir), has_all=has_all)
        findings = earlier + [each for each in findings if each not in earlier]
        subjects = [each.subject for each in findings]
        findings.sort(key=lambda each: subjects.index(each.subject))
        done[0] += f", {'also' if count == len(classes) else f'{count} of them'} against {ref}"
    if project:
        root, table = project
        with working_in(root):
            findings += _stubs(table)
            files = [
                (target, path)
                for target, patterns in table["data"].items()
                for path in _matches(patterns)
            ]
            findings += [each for target, path in files for each in _data(target, path)]
        done += ["stubs"] * bool(table["stubs"]) + [plural(len(files), "data file")] * bool(files)
    return report(findings, arguments.format, f"ok: {', '.join(done)}")


def _class(cls: Any, snapshot: Path) -> list[Finding]:
    if not snapshot.exists():
        return [finding(cls, "error", f"there is no snapshot {snapshot}. Run `typedtd lock`")]
    found = list(differences(cls, snapshot))
    if not found or has_errors(found):
        return found
    if has_new_version(snapshot_at(snapshot), schema_of(cls).to_dict()):
        message = "its new version is not locked, and so would cover any break. Run `typedtd lock`"
        return [*found, finding(cls, "error", message)]
    return [*found, finding(cls, "notice", "Run `typedtd lock` to record this")]


def _orphans(folder: Path, classes: dict[str, Any]) -> list[Finding]:
    return [
        orphan(path, "If that is meant, delete it")
        for path in sorted(folder.glob("*.json"))
        if path.stem not in classes and is_snapshot(path)
    ]


def _stubs(table: dict[str, Any]) -> list[Finding]:
    out = None if table["stubs-dir"] == "beside" else Path(table["stubs-dir"])
    command = f"typedtd stubs {' '.join(table['stubs'])} " + (f"--out {out}" if out else "--beside")
    return [
        Finding("error", str(path), f"the stub is {state}. Run `{command}`", str(path))
        for path, (state, _) in stale_stubs(table["stubs"], out)[0].items()
    ]


def _matches(patterns: list[str]) -> list[str]:
    paths = []
    for pattern in patterns:
        found = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
        if not found:
            raise CannotRun(f"no data file matches {pattern!r}")
        paths += found
    return paths


def _data(target: str, path: str) -> list[Finding]:
    cls = find_class(target)
    try:
        faults, _ = faults_of(cls, path)
    except FileFormatError as error:
        return [Finding("error", path, str(error).removeprefix(f"{path}: "), path)]
    return [Finding("error", path, str(fault), path, (*fault.lines, 0)[0]) for fault in faults]
