"""`typedtd lock`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from .._api.typed import schema_of
from .._contract import is_snapshot, migrations_of, snapshot_text
from .._io.atomic import replacing
from .breaks import differences, has_errors
from .outcome import CannotRun, Exit
from .project import classes_and_folder
from .report import Finding, report


def run(arguments: argparse.Namespace) -> Exit:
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
