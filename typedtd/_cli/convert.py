"""`typedtd convert`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from .._api.collection import TensorDict
from .._base.errors import ValidationError, plural
from .._io import formats
from .._io.format import WriteOptions
from .._io.paths import local
from .outcome import CannotRun, Exit, progress
from .targets import find_class


def run(arguments: argparse.Namespace) -> Exit:
    """Convert the file."""
    cls = find_class(arguments.schema) if arguments.schema else TensorDict
    return rewrite(arguments, cls, converting=True)


def rewrite(arguments: argparse.Namespace, cls: Any, *, converting: bool) -> Exit:
    """Stream SRC to DST as records of a class. If any row is wrong, nothing is written."""
    origin, destination = Path(local(arguments.source)), Path(local(arguments.destination))
    target, dataset = formats.by_suffix(destination), formats.named("dataset")
    if not destination.suffix and (dataset.detect(origin) or arguments.destination.endswith("/")):
        target = dataset
        if destination.exists():
            raise CannotRun(
                f"{destination} exists, and a dataset is written only to a new directory"
            )
    if origin.is_dir() and destination.resolve().is_relative_to(origin.resolve()):
        raise CannotRun(f"{destination} is in the source, which is never changed")
    if target is None:
        raise CannotRun(
            f"{destination}: its suffix must be one of {formats.suffixes()}, or / for a dataset"
        )
    if destination.exists() and origin.exists() and destination.samefile(origin):
        raise CannotRun(f"{destination} is the source, which is never changed")
    if destination.exists() and not arguments.force:
        raise CannotRun(f"{destination} exists; pass --force to replace it")
    try:
        found = formats.format_of(origin)
        source = found.open(origin, cls, converting=converting)
        if target is dataset and found is not dataset and len(source.batch or ()) > 1:
            raise CannotRun(
                f"{origin} has several batch dimensions; append it with writer() instead"
            )
        with progress(origin) as bar:
            records = source.records(scan=cls is not TensorDict, advance=bar.update)
            target.write(destination, records, WriteOptions(batch=source.batch))
    except ValidationError as error:
        print(f"{origin}: {error}\nNothing was written.")
        return Exit.PROBLEM
    flattened = target.is_flat and source.rank != 1
    print(
        f"{destination}: {plural(source.rows, 'row')} written"
        + "; this format has one batch dimension" * flattened
    )
    return Exit.OK
