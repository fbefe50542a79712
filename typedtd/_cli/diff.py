"""Compare any two of a class, a snapshot and a data file, the old one first."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from .._contract import changes, is_snapshot, read_snapshot
from .._data import infer_schema, stored_schema
from .._errors import plural
from .._typed import schema_of
from .outcome import Exit
from .report import Finding, add_format, report
from .targets import find_class, is_target


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.epilog = "It exits 1 if a difference breaks code or stored data."
    parser.add_argument("old", metavar="A", help="file.py:Class, module:Class, a snapshot or data")
    parser.add_argument("new", metavar="B", help="likewise")
    add_format(parser)


def run(arguments: argparse.Namespace) -> Exit:
    """List the differences."""
    subject = f"{arguments.old} -> {arguments.new}"
    findings = [
        Finding(
            "error" if change.breaks else "notice",
            subject,
            str(change),
            breaks=sorted(change.breaks),
        )
        for change in changes(_schema(arguments.old), _schema(arguments.new))
    ]
    return report(
        findings,
        arguments.format,
        f"ok: {plural(len(findings), 'compatible difference')}"
        if findings
        else "ok: no differences",
    )


def _schema(argument: str) -> dict[str, Any]:
    if is_snapshot(Path(argument)):
        return read_snapshot(Path(argument))
    if is_target(argument):
        return schema_of(find_class(argument)).to_dict()
    return stored_schema(argument) or infer_schema([argument])
