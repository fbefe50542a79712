"""`typedtd infer`."""

from __future__ import annotations

import argparse
import keyword

from .._api.collection import TensorDict
from .._io.format import ReadOptions
from .._io.formats import format_of
from .._io.inference import infer_schema
from .generate import emit
from .outcome import CannotRun, Exit


def run(arguments: argparse.Namespace) -> Exit:
    """Write the module."""
    if not arguments.name.isidentifier() or keyword.iskeyword(arguments.name):
        raise CannotRun(f"{arguments.name!r} cannot be the name of a class")
    files = (
        (path, format_of(path).read(path, TensorDict, ReadOptions())) for path in arguments.paths
    )
    return emit(infer_schema(files, arguments.name), arguments)
