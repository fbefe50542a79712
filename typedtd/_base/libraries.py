"""The optional libraries, imported on first need."""

from __future__ import annotations

import importlib
from typing import Any

from .errors import missing_extra

_EXTRAS = {
    "h5py": ("h5py", ""),
    "pandas": ("pandas", ""),
    "streaming": ("mds", "mosaicml-streaming"),
}


def library(name: str) -> Any:
    """A module, or the error that says how to get it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        extra, package = _EXTRAS[name]
        raise missing_extra(extra, error, package) from error
