"""The commands on snapshots: `check`, `lock` and `diff`."""

from __future__ import annotations

import argparse
import glob
from pathlib import Path
from typing import Any

from .._api.functions import schema_of
from .._base.errors import FileFormatError, ValidationError, plural
from .._base.folders import working_in
from .._contract import build_class, changes, is_snapshot, migrations_of, snapshot_text
from .._contract.changes import key_of
from .._io.atomic import replacing
from .._io.format import Data
from .._io.formats import format_of
from .._io.paths import FilePath, is_url, place, resolve
from .._io.spellings import plain_name
from .against import since
from .breaks import differences, finding, has_errors, has_new_version, orphan
from .data import faults_of
from .dryrun import dry_findings
from .outcome import CannotRun, Exit, Finding, report
from .project import classes_and_folder
from .settings import settings
from .stubs import stale_stubs
from .targets import find_class, is_target, snapshot_at


def check(arguments: argparse.Namespace) -> Exit:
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
        if table["dryrun"]:
            found, summary = dry_findings([root / path for path in table["dryrun"]], root, table)
            findings, done = findings + found, [*done, summary]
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


def _matches(patterns: list[str]) -> list[FilePath]:
    paths: list[FilePath] = []
    for pattern in patterns:
        if is_url(pattern):
            paths.append(resolve(pattern))  # its matches are one table, whose faults name them
            continue
        found = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
        if not found:
            raise CannotRun(f"no data file matches {pattern!r}")
        paths += found
    return paths


def _data(target: str, path: FilePath) -> list[Finding]:
    cls, name = find_class(target), str(path)
    try:
        faults, _ = faults_of(cls, path)
    except FileFormatError as error:
        return [Finding("error", name, str(error).removeprefix(f"{name}: "), name)]
    return [
        Finding("error", name, str(fault), fault.file or name, (*fault.lines, 0)[0])
        for fault in faults
    ]


def lock(arguments: argparse.Namespace) -> Exit:
    """Write the snapshots that have changed: all of them, or if one hides a break none."""
    classes, folder = classes_and_folder(arguments)
    texts = {
        folder / f"{name}.json": snapshot_text(schema_of(cls).to_dict(), migrations_of(cls))
        for name, cls in classes.items()
    }
    for path in texts:
        if path.exists() and not is_snapshot(path):
            raise CannotRun(f"{path} is not a snapshot, and is left alone. Move it, or use --dir")
    if not arguments.force and (breaks := _breaks(classes, folder)):
        report(breaks, "text", "")
        print("Nothing was written. To record these breaks as they are, pass --force")
        return Exit.PROBLEM
    for path, text in texts.items():
        print(f"{path}: {'unchanged' if _holds(path, text) else 'written'}")
        if not _holds(path, text):
            with replacing(path) as file:
                file.write(text.encode())
    return Exit.OK


def _breaks(classes: dict[str, Any], folder: Path) -> list[Finding]:
    findings: list[Finding] = []
    for name, cls in classes.items():
        path = folder / f"{name}.json"
        try:
            found = list(differences(cls, path)) if path.exists() else []
        except CannotRun as error:
            raise CannotRun(f"{error}. Restore it, or pass --force to replace it") from None
        findings += found * has_errors(found)
    return findings


def _holds(path: Path, text: str) -> bool:
    return path.exists() and path.read_text("utf-8", "replace") == text


def diff(arguments: argparse.Namespace) -> Exit:
    """List the differences."""
    subject = f"{arguments.old} -> {arguments.new}"
    old, new = _declared(arguments.old), _declared(arguments.new)
    differences = changes(
        old or _schema_beside(arguments.old, new), new or _schema_beside(arguments.new, old)
    )
    findings = []
    for change in differences:
        level: Any = "error" if change.breaks else "notice"
        findings.append(Finding(level, subject, str(change), breaks=sorted(change.breaks)))
    summary = plural(len(findings), "compatible difference") if findings else "no differences"
    return report(findings, arguments.format, f"ok: {summary}")


def _declared(argument: FilePath) -> dict[str, Any] | None:
    """The schema, unless it has to be inferred."""
    if is_snapshot(place(argument)):
        return snapshot_at(place(argument))
    if is_target(argument):
        return schema_of(find_class(argument)).to_dict()
    return format_of(argument).stored_schema(argument)


def _schema_beside(path: FilePath, declared: Data | None) -> Data:
    """The schema of a file that stores none, to be compared with a declared one.

    Data cannot tell a class's name, its bounds or its dimensions' names, and text cannot tell a
    dtype. So a field that the file fits is taken as declared, and only the others are inferred.
    """
    file_format = format_of(path)
    if declared is None:
        return file_format.infer_schema(path)
    try:
        for _ in file_format.open(path, build_class(declared)).records(scan=False):
            pass
    except ValidationError as error:
        wrong = [fault.path for fault in error.errors]
        return _corrected(declared, file_format.infer_schema(path), wrong, file_format.is_flat)
    return declared


def _corrected(declared: Data, inferred: Data, wrong: list[tuple[str, ...]], rounds: bool) -> Data:
    """`rounds`: a floating field takes the file's float64, whatever its own dtype."""
    if () in wrong:
        return declared | {"fields": inferred["fields"]}
    found = {plain_name([key_of(field)]): field for field in inferred["fields"]}
    fields = []
    for field in declared["fields"]:
        names = [key_of(field), field["name"], *field.get("was", ())]
        seen = next(filter(None, (found.pop(plain_name([name]), None) for name in names)), None)
        within = [path[1:] for path in wrong if path[0] == key_of(field)]
        if not within:
            fields.append(field)
        elif seen and "schema" in seen and "schema" in field and all(within):
            schema = _corrected(field["schema"], seen["schema"], within, rounds)
            fields.append(field | {"schema": schema})
        elif seen:
            if (
                rounds
                and seen.get("dtype") == "float64"
                and "float" in field.get("dtype", "").lower()
            ):
                seen = seen | {"dtype": field["dtype"]}
            fields.append(seen | {"name": field["name"], "key": key_of(field)})
    unknown = {plain_name(path[:1]) for path in wrong}
    return declared | {"fields": fields + [f for name, f in found.items() if name in unknown]}
