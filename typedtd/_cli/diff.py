"""`typedtd diff`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from .._api.typed import schema_of
from .._base.errors import plural
from .._contract import changes, is_snapshot
from .._io.inference import stored_schema
from .._io.reading import schema_beside
from .outcome import Exit
from .report import Finding, report
from .targets import find_class, is_target, snapshot_at


def run(arguments: argparse.Namespace) -> Exit:
    """List the differences."""
    subject = f"{arguments.old} -> {arguments.new}"
    old, new = _declared(arguments.old), _declared(arguments.new)
    differences = changes(
        old or schema_beside(arguments.old, new), new or schema_beside(arguments.new, old)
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
    return stored_schema(argument)
