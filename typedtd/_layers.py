"""Modules that are imported late: to keep `import typedtd` quick, and the one way up the layers."""

import importlib
from typing import Any, Literal


class _Unloaded:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # so that tools which inspect a package import nothing
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


def on_first_use(package: str, *names: str) -> list[Any]:
    """Stand-ins for a package's modules. Importing one puts it in its stand-in's place there."""
    return [_Unloaded(f"{package}.{name}") for name in names]


def above(layer: Literal["_data", "nn"]) -> Any:
    """A layer that stands on typed records, for the record method that is its front door.

    `load` reads other formats through `_data`, and `from_module` makes a module through `nn`.
    """
    return importlib.import_module(f"typedtd.{layer}")
