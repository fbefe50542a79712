"""Write a record class that fits some data files."""

from __future__ import annotations

import argparse
import keyword

from .._io.inference import infer_schema
from .generate import add_out, emit
from .outcome import CannotRun, Exit


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.add_argument("paths", nargs="+", metavar="DATA", help="a data file")
    parser.add_argument("--name", default="Record", help="of the class (default: Record)")
    add_out(parser)


def run(arguments: argparse.Namespace) -> Exit:
    """Write the module."""
    if not arguments.name.isidentifier() or keyword.iskeyword(arguments.name):
        raise CannotRun(f"{arguments.name!r} cannot be the name of a class")
    return emit(infer_schema(arguments.paths, arguments.name), arguments)
