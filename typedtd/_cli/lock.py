"""Write a JSON snapshot of each record class, for `typedtd check` to hold it to."""

from __future__ import annotations

import argparse
from pathlib import Path

from .._contract import is_snapshot, migrations_of, snapshot_text
from .._formats.atomic import replacing
from .._typed import schema_of
from .outcome import CannotRun, Exit
from .project import add_targets, classes_and_folder


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    add_targets(parser)


def run(arguments: argparse.Namespace) -> Exit:
    """Write the snapshots that have changed."""
    classes, folder = classes_and_folder(arguments)
    texts = {
        folder / f"{name}.json": snapshot_text(schema_of(cls).to_dict(), migrations_of(cls))
        for name, cls in classes.items()
    }
    for path in texts:
        if path.exists() and not is_snapshot(path):
            raise CannotRun(f"{path} is not a snapshot, and is left alone. Move it, or use --dir")
    for path, text in texts.items():
        print(f"{path}: {'unchanged' if _holds(path, text) else 'written'}")
        if not _holds(path, text):
            with replacing(path) as file:
                file.write(text.encode())
    return Exit.OK


def _holds(path: Path, text: str) -> bool:
    return path.exists() and path.read_text("utf-8", "replace") == text
