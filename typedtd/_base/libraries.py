"""The optional libraries, imported on first need."""

from __future__ import annotations

import importlib
from typing import Any

_EXTRAS = {
    "ray": ("ray", '"ray[data]"'),
    "streaming": ("mds", "mosaicml-streaming"),
    "tensordict": ("torchrl", "tensordict"),
    "ucxx": ("ucxx", "ucxx-cu12"),
}
"""The extra and the distribution of each package that does not share their name."""


def library(name: str) -> Any:
    """A module, or the error that says how to get it."""
    package = name.partition(".")[0]
    try:
        importlib.import_module(package)
        return importlib.import_module(name)
    except ImportError as error:
        extra, distribution = _EXTRAS.get(package, (package, package))
        raise ImportError(
            f"this needs typedtd's `{extra}` extra: pip install {distribution} ({error})"
        ) from error
