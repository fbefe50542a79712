"""`typedtd diff`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from .._api.typed import schema_of
from .._base.errors import ValidationError, plural
from .._contract import build_class, changes, is_snapshot
from .._contract.changes import key_of
from .._io.format import Data
from .._io.formats import format_of
from .._io.spellings import plain_name
from .outcome import Exit
from .report import Finding, report
from .targets import find_class, is_target, snapshot_at


def run(arguments: argparse.Namespace) -> Exit:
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


def _declared(argument: str) -> dict[str, Any] | None:
    """The schema, unless it has to be inferred."""
    if is_snapshot(Path(argument)):
        return snapshot_at(Path(argument))
    if is_target(argument):
        return schema_of(find_class(argument)).to_dict()
    return format_of(argument).stored_schema(argument)


def _schema_beside(path: str, declared: Data | None) -> Data:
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
        return _corrected(
            declared, file_format.infer_schema(path), [fault.path for fault in error.errors]
        )
    return declared


def _corrected(declared: Data, inferred: Data, wrong: list[tuple[str, ...]]) -> Data:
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
            fields.append(field | {"schema": _corrected(field["schema"], seen["schema"], within)})
        elif seen:
            fields.append(seen | {"name": field["name"], "key": key_of(field)})
    unknown = {plain_name(path[:1]) for path in wrong}
    return declared | {"fields": fields + [f for name, f in found.items() if name in unknown]}
