"""Compare classes with their snapshots; with no TARGET, also check stubs and data files."""

from __future__ import annotations

import argparse
import glob
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._contract import Change, changes, is_snapshot, locked_migrations, migrations_of
from .._contract.changes import key_of, pairs_of
from .._errors import FileFormatError, plural
from .._schema import RecordSpec, Schema
from .._typed import schema_of
from .outcome import CannotRun, Exit
from .project import add_targets, classes_and_folder, settings, working_in
from .report import Finding, add_format, report
from .stubs import stale_stubs
from .targets import find_class, snapshot_at
from .validate import faults_of


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    add_targets(parser)
    add_format(parser)


def run(arguments: argparse.Namespace) -> Exit:
    """Check, and report."""
    classes, folder = classes_and_folder(arguments)
    findings = [
        finding for name, cls in classes.items() for finding in _class(cls, folder / f"{name}.json")
    ]
    done = [plural(len(classes), "snapshot")]
    if not arguments.targets and (project := settings()):
        root, table = project
        if table["targets"]:
            findings += _orphans(folder, classes)
        with working_in(root):
            findings += _stubs(table)
            files = [
                (target, path)
                for target, patterns in table["data"].items()
                for path in _matches(patterns)
            ]
            findings += [finding for target, path in files for finding in _data(target, path)]
        done += ["stubs"] * bool(table["stubs"]) + [plural(len(files), "data file")] * bool(files)
    return report(findings, arguments.format, f"ok: {', '.join(done)}")


def _orphans(folder: Path, classes: dict[str, Any]) -> list[Finding]:
    message = "its class is gone (breaks code and stored data). If that is meant, delete it"
    return [
        Finding("error", str(path), message, str(path), 0, ("code", "data"))
        for path in sorted(folder.glob("*.json"))
        if path.stem not in classes and is_snapshot(path)
    ]


def _class(cls: Any, snapshot: Path) -> Iterator[Finding]:
    file, line = _place(cls)

    def finding(level: Any, message: str, breaks: Any = ()) -> Finding:
        return Finding(level, cls.__name__, message, file, line, sorted(breaks))

    if not snapshot.exists():
        yield finding("error", f"there is no snapshot {snapshot}. Run `typedtd lock`")
        return
    old, new = snapshot_at(snapshot), schema_of(cls).to_dict()
    found, remedies = list(changes(old, new)), []
    for change in found:
        owner = change.path[: change.depth]
        remedy = _remedy(change, old, new, cls._schema, owner) if change.breaks else None
        if remedy and remedy not in remedies:
            remedies.append(remedy)
        yield finding("error" if remedy else "notice", str(change), change.breaks)
    for remedy in remedies:
        # The remedy for stored data includes the one for code.
        if sum(other.startswith(remedy) for other in remedies) == 1:
            yield finding("notice", f"To go ahead, {remedy}; then run `typedtd lock`")
    if remedies and all(any(f": {w}" in str(c) for c in found) for w in ("removed", "added")):
        yield finding("notice", 'If a field was renamed, give it field(was="old name") instead')
    if found and not remedies:
        yield finding("notice", "Run `typedtd lock` to record this")
    for message in _lost_migrations(cls, snapshot):
        yield finding("error", message, ["data"])


def _lost_migrations(cls: Any, snapshot: Path) -> Iterator[str]:
    """Without its function, a version's files would load as they are."""
    current = migrations_of(cls)
    for name, versions in locked_migrations(snapshot).items():
        for version in versions:
            if name in current and version not in current[name]:
                yield (
                    f"{name}'s migration from version {version} was removed (breaks stored data). "
                    "Restore it, or run `typedtd lock` if no such data is left"
                )


def _remedy(
    change: Change, old: Any, new: Any, schema: Schema, path: tuple[str, ...]
) -> str | None:
    """What is missing, unless a class around the change has a new version and migrates to it."""
    lacking = [v for v in range(old["version"], new["version"]) if v not in schema.migrations]
    bumped, of_data = new["version"] > old["version"], "data" in change.breaks
    if bumped and not (of_data and lacking):
        return None
    for was, now in pairs_of(old, new) if path else ():
        if was and now and key_of(now) == path[0] and "schema" in was and "schema" in now:
            spec = schema.fields[path[0]].spec
            assert isinstance(spec, RecordSpec)
            return _remedy(change, was["schema"], now["schema"], spec.cls._schema, path[1:])
    steps = [f"give {schema.name} version={max(old['version'] + 1, new['version'])}"] * (not bumped)
    if of_data:
        first = lacking[0] if lacking else old["version"]
        steps.append(f"add to {schema.name} a @typedtd.migration(from_version={first})")
    return ", and ".join(steps)


def _place(cls: type) -> tuple[str, int]:
    try:
        return os.path.relpath(inspect.getfile(cls)), inspect.getsourcelines(cls)[1]
    except (OSError, TypeError, ValueError):
        return "", 0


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
