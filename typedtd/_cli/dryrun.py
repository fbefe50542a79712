"""The command `dryrun`."""

from __future__ import annotations

import argparse
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._base.errors import plural
from .._base.folders import python_files
from .._base.text import read_source
from .._dryrun import Job, Outcome, dry_run
from .outcome import CannotRun, Exit, Finding, report
from .settings import DEFAULTS, settings


def dryrun(arguments: argparse.Namespace) -> Exit:
    """Run, and report."""
    root, table = settings() or (Path.cwd(), DEFAULTS)
    paths = [*map(Path, arguments.paths)] or [root / path for path in table["dryrun"]]
    if not paths:
        raise CannotRun("name a PATH, or list `dryrun` under [tool.typedtd] in pyproject.toml")
    findings, summary = dry_findings(paths, root, table)
    return report(findings, arguments.format, f"ok: {summary}")


def job_for(path: Path, source: str, root: Path, table: dict[str, Any]) -> Job:
    """The dry run of a file, under a project's settings."""
    examples = tuple((root / name).resolve() for name in table["dryrun-examples"])
    for missing in [each for each in examples if not each.is_file()]:
        raise CannotRun(f"dryrun-examples names {missing}, which is not a file")
    limits = table["dryrun-seconds"], table["dryrun-megabytes"]
    return Job(path.resolve(), source, root.resolve(), examples, *limits)


def dry_findings(
    paths: Sequence[Path], root: Path, table: dict[str, Any]
) -> tuple[list[Finding], str]:
    """Each error, and each function that was skipped; and a count of the functions."""
    findings: list[Finding] = []
    counts: Counter[str] = Counter()
    for path in dict.fromkeys(file for given in paths for file in _files(given)):
        for outcome in _outcomes(path, root, table, is_named=path in paths):
            counts[outcome.status if outcome.function else "statement"] += 1
            findings += [_finding(path, outcome)] * (outcome.status != "passed")
    if not counts:
        raise CannotRun(f"no function in {', '.join(map(str, paths))} is marked @typedtd.checked")
    skipped = f", {counts['skipped']} skipped" * bool(counts["skipped"])
    return findings, f"{plural(counts['passed'], 'function')} passed{skipped}"


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise CannotRun(f"{path}: no such file or folder")
    yield from python_files(path)


def _outcomes(path: Path, root: Path, table: dict[str, Any], is_named: bool) -> list[Outcome]:
    if not (is_named or b"checked" in path.read_bytes().replace(b"\0", b"")):
        return []
    try:
        source = read_source(path)
    except (SyntaxError, UnicodeDecodeError) as error:
        return [Outcome("error", "", 1, 1, f"Python cannot read it: {error}. Save it as UTF-8")]
    return dry_run(job_for(path, source, root, table)).outcomes


def _finding(path: Path, outcome: Outcome) -> Finding:
    file = os.path.relpath(path) if path.is_absolute() and path.is_relative_to(Path.cwd()) else path
    is_error, subject = outcome.status == "error", outcome.function or path.name
    message = outcome.message
    if outcome.function and not is_error:
        message = f"skipped `{subject}`: {outcome.message}"
    level: Any = "error" if is_error else "notice"
    return Finding(level, subject, message, str(file), outcome.line, column=outcome.column)
