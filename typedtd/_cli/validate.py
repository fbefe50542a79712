"""`typedtd validate`."""

from __future__ import annotations

import argparse
import math
from functools import partial
from pathlib import Path
from typing import Any

from .._api.collection import TensorDict
from .._base.errors import Fault, ValidationError, plural
from .._io.kinds import format_of
from .._io.paths import local
from .._io.reading import Source
from .._io.recordfile.reader import RecordFile
from .._io.validating import validate_file
from .._record import Record
from .._typed.migrations import needs_migration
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
    if format_of(path) == "safetensors":
        with RecordFile(path) as file:
            file.check_closed()
            size = (
                plural(math.prod(file.batch), "row")
                if file.batch
                else plural(file.tensor_count, "tensor")
            )
            facts = (
                f"{size}, {'checksums match' if file.has_checksums else 'no checksums to compare'}"
            )
            if not (cls._schema and needs_migration(cls._schema, file.outline(cls._schema))):
                with progress(path, 1 + 1e-9) as bar:
                    return validate_file(cls, file, bar.update), facts
    source = Source(path, cls)
    try:
        with progress(path) as bar:
            for _ in source.records(scan=True, advance=bar.update):
                pass
    except ValidationError as error:
        return error.errors, ""
    return [], plural(source.rows, "row") + ", once migrated" * (source.kind == "safetensors")


def _validate(cls: type[Record], path: str) -> Exit:
    faults, facts = faults_of(cls, path)
    if faults:
        print(f"{path}: {ValidationError(faults, cls.__name__)}")
        return Exit.PROBLEM
    verdict = f"a valid {cls.__name__}" if cls._schema else "well formed; no class was given"
    print(f"{path}: ok, {verdict} ({facts})")
    return Exit.OK
