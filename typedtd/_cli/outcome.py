"""How a command ends: its findings, its exit status, and failures without a traceback."""

from __future__ import annotations

import enum
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePath
from typing import Any, Literal, NamedTuple

from tqdm import tqdm

from .._base.errors import FileFormatError, SchemaError, ValidationError
from .._io.paths import FilePath
from .._values import json

_LIBRARY = Path(__file__).parents[1]


class Exit(enum.IntEnum):
    """Exit statuses. With several files, the greatest wins."""

    OK = 0
    PROBLEM = 1
    COULD_NOT_RUN = 2


class CannotRun(Exception):  # noqa: N818
    """The command cannot do its job, for the reason given."""


def complain(reason: str) -> Exit:
    """Say why the command could not run."""
    print(f"typedtd: {reason}", file=sys.stderr)
    return Exit.COULD_NOT_RUN


def explain(error: BaseException) -> str:
    """An exception from the user's code in one line, with the last place in that code."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    frames = traceback.extract_tb(error.__traceback__)
    places = [(frame.filename, frame.lineno) for frame in frames]
    own = [
        f" ({file}, line {line})"
        for file, line in [*places, *getattr(error, "_places", ())]  # those in a Ray worker
        if not (file.startswith("<") or "-packages" in file or "importlib" in file)
        and _LIBRARY not in Path(file).parents
    ]
    place = own[-1] if own else ""
    return (
        str(error) if isinstance(error, SchemaError) else f"{type(error).__name__}: {error}"
    ) + place


def failure(error: Exception, path: FilePath = "") -> Exit:
    """Speak of an exception. Bad data is a problem that was found; the rest stopped the command."""
    if isinstance(error, (FileFormatError, ValidationError)):
        print(error)
        return Exit.PROBLEM
    if isinstance(error, OSError) and error.filename:
        return complain(f"{error.filename}: {error.strerror}")
    return complain(f"{path}{': ' * bool(path)}{explain(error)}")


def progress(path: FilePath, total: float | None = None) -> tqdm[Any]:
    """A bar of fractions of `total`, or else a count of rows. It shows only on a terminal."""
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}" if total else None
    return tqdm(
        total=total,
        desc=PurePath(str(path)).name,
        unit=" rows",
        bar_format=layout,
        disable=None,
        leave=False,
    )


def each_file(paths: Iterable[FilePath], handle: Callable[[FilePath], Exit]) -> Exit:
    """Handle every file, whatever becomes of the others."""
    worst = Exit.OK
    for path in paths:
        try:
            status = handle(path)
        except BrokenPipeError:
            raise
        except Exception as error:
            status = failure(error, path)
        worst = max(worst, status)
    return worst


class Finding(NamedTuple):
    """One thing that a command has to say."""

    level: Literal["error", "notice"]
    subject: str
    """A class or a file."""
    message: str
    file: str = ""
    line: int = 0
    breaks: Sequence[str] = ()
    column: int = 0
    """One that has a column is printed as compilers print theirs."""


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
        if finding.column:
            place = f"{finding.file}:{finding.line}:{finding.column}"
            print(_on_one_line(f"{place}: {finding.level}: {finding.message}"))
            continue
        if finding.subject != subject:
            subject = finding.subject
            place = f"{finding.file}:{finding.line}" if finding.line else ""
            print(f"{subject} ({place})" if place else subject)
        print(f"  {finding.level}: {finding.message}")
    if not failed:
        print(summary)
    return Exit(failed)


def _on_one_line(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _annotation(finding: Finding) -> str:
    """A workflow command, in which users' text can neither end the line nor add a property."""

    def escaped(text: object, special: str = "") -> str:
        return "".join(
            f"%{ord(char):02X}" if char in f"%\r\n{special}" else char for char in str(text)
        )

    properties = {"file": finding.file, "line": finding.line, "col": finding.column}
    properties["title"] = finding.subject
    listed = ",".join(
        f"{name}={escaped(value, ':,')}" for name, value in properties.items() if value
    )
    return f"::{finding.level} {listed}::{escaped(finding.message)}"
