"""Findings, and the three ways to print them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple

from .outcome import Exit


class Finding(NamedTuple):
    """One thing that a command has to say."""

    level: Literal["error", "notice"]
    subject: str
    """A class or a file."""
    message: str
    file: str = ""
    line: int = 0
    breaks: Sequence[str] = ()


def report(findings: Sequence[Finding], form: str, summary: str) -> Exit:
    """Print the findings. `summary` closes the text if none is an error."""
    failed = any(finding.level == "error" for finding in findings)
    if form == "json":
        print(json.dumps({"ok": not failed, "findings": [f._asdict() for f in findings]}, indent=2))
        return Exit(failed)
    subject = None
    for finding in findings:
        if form == "github":
            print(_annotation(finding))
            continue
        if finding.subject != subject:
            subject = finding.subject
            place = f"{finding.file}:{finding.line}" if finding.line else ""
            print(f"{subject} ({place})" if place else subject)
        print(f"  {finding.level}: {finding.message}")
    if not failed:
        print(summary)
    return Exit(failed)


def _annotation(finding: Finding) -> str:
    """A workflow command, in which users' text can neither end the line nor add a property."""

    def escaped(text: object, special: str = "") -> str:
        return "".join(
            f"%{ord(char):02X}" if char in f"%\r\n{special}" else char for char in str(text)
        )

    properties = {"file": finding.file, "line": finding.line, "title": finding.subject}
    listed = ",".join(
        f"{name}={escaped(value, ':,')}" for name, value in properties.items() if value
    )
    return f"::{finding.level} {listed}::{escaped(finding.message)}"
