"""The one way up the layers."""

import importlib
from typing import Any, Literal


def above(layer: Literal["_data", "nn"]) -> Any:
    """A layer that stands on typed records, for the record method that is its front door.

    `load` reads other formats through `_data`, and `from_module` makes a module through `nn`.
    """
    return importlib.import_module(f"typedtd.{layer}")
