"""`typedtd infer`."""

from __future__ import annotations

import argparse
import keyword

from .._io.inference import infer_schema
from .generate import emit
from .outcome import CannotRun, Exit


def run(arguments: argparse.Namespace) -> Exit:
    """Write the module."""
    if not arguments.name.isidentifier() or keyword.iskeyword(arguments.name):
        raise CannotRun(f"{arguments.name!r} cannot be the name of a class")
    return emit(infer_schema(arguments.paths, arguments.name), arguments)
