"""Check files against a record class: checksums, structure, values and validators."""

from __future__ import annotations

import argparse
import math
from functools import partial
from pathlib import Path

from tqdm import tqdm

from .._errors import ValidationError, plural
from .._formats import RecordFile
from .._record import Core, TensorDict, validate_file
from .outcome import CannotRun, Exit, each_file
from .targets import find_class, split_target


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.usage = "%(prog)s [-h] [CLASS] FILE [FILE ...]"
    parser.epilog = (
        "CLASS is file.py:Class or package.module:Class. Without it, only the files' own "
        "integrity is checked. Files are read a window of rows at a time."
    )
    parser.add_argument("paths", nargs="+", metavar="FILE", help="a safetensors file")


def run(arguments: argparse.Namespace) -> Exit:
    """Validate each file."""
    first, *rest = paths = arguments.paths
    if not _is_target(first):
        if misplaced := next(filter(_is_target, rest), None):
            raise CannotRun(f"the class comes first: typedtd validate {misplaced} FILE")
        module, _, name = first.rpartition(".")
        if rest and name[:1].isupper() and not Path(first).exists():
            raise CannotRun(
                f"{first}: no such file. A class is written {module or 'file.py'}:{name}"
            )
        return each_file(paths, partial(_validate, TensorDict))
    cls = find_class(first)
    if not rest:
        raise CannotRun(f"name the files to check: typedtd validate {first} FILE")
    return each_file(rest, partial(_validate, cls))


def _is_target(argument: str) -> bool:
    source, name = split_target(argument)
    return source.endswith(".py") or (bool(name) and not Path(argument).exists())


def _validate(cls: type[Core], path: str) -> Exit:
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    # disable=None: only on a terminal.
    bar = tqdm(total=1 + 1e-9, desc=Path(path).name, bar_format=layout, disable=None, leave=False)
    with bar, RecordFile(path) as file:
        faults = validate_file(cls, file, bar.update)
    if faults:
        print(f"{path}: {ValidationError(faults, cls.__name__)}")
        return Exit.PROBLEM
    facts = [
        plural(math.prod(file.batch), "row") if file.batch else plural(file.tensor_count, "tensor")
    ]
    facts.append("checksums match" if file.has_checksums else "no checksums to compare")
    verdict = f"a valid {cls.__name__}" if cls._schema else "well formed; no class was given"
    print(f"{path}: ok, {verdict} ({', '.join(facts)})")
    return Exit.OK
