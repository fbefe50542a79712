"""Write a record class as Python, from a snapshot, a dataclass, a TypedDict or a model."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from .._contract import is_snapshot, read_snapshot, source_of, unheld
from .._formats.atomic import replacing
from .._typed import schema_of
from .outcome import CannotRun, Exit
from .targets import find_class


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.add_argument(
        "source", metavar="SOURCE", help="file.py:Class, module:Class or a snapshot"
    )
    add_out(parser)


def add_out(parser: argparse.ArgumentParser) -> None:
    """Declare where the code goes."""
    parser.add_argument(
        "-o", "--out", metavar="FILE", help="write here, and not to standard output"
    )
    parser.add_argument("--force", action="store_true", help="replace that file if it exists")


def run(arguments: argparse.Namespace) -> Exit:
    """Write the module."""
    path = Path(arguments.source)
    if is_snapshot(path):
        return emit(read_snapshot(path), arguments)
    return emit(schema_of(find_class(arguments.source)).to_dict(), arguments)


def emit(schema: dict[str, Any], arguments: argparse.Namespace) -> Exit:
    """Write a schema's module, and say what it lacks."""
    text = source_of(schema)
    if arguments.out is None:
        print(text, end="")
    elif Path(arguments.out).exists() and not arguments.force:
        raise CannotRun(f"{arguments.out} exists; pass --force to replace it")
    else:
        with replacing(arguments.out) as file:
            file.write(text.encode())
    for lack in unheld(schema):
        print(f"typedtd: to be written by hand: {lack}", file=sys.stderr)
    return Exit.OK
