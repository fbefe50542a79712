"""`typedtd validate`."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from .._api.collection import TensorDict
from .._base.errors import Fault, ValidationError
from .._io.formats import format_of
from .._io.paths import local
from .._record import Record
from .outcome import CannotRun, Exit, each_file, progress
from .targets import find_class, is_target


def run(arguments: argparse.Namespace) -> Exit:
    """Validate each file."""
    first, *rest = paths = list(map(local, arguments.paths))
    if not is_target(first):
        if misplaced := next(filter(is_target, rest), None):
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


def faults_of(cls: Any, path: str) -> tuple[list[Fault], str]:
    """Every way in which a file does not fit a class, and what was checked."""
    return format_of(path).validate(path, cls, partial(progress, path))


def _validate(cls: type[Record], path: str) -> Exit:
    faults, facts = faults_of(cls, path)
    if faults:
        print(f"{path}: {ValidationError(faults, cls.__name__)}")
        return Exit.PROBLEM
    verdict = f"a valid {cls.__name__}" if cls._schema else "well formed; no class was given"
    print(f"{path}: ok, {verdict} ({facts})")
    return Exit.OK
