"""Records between processes: messages, collectives, parallel modules, checkpoints and pipes."""

import importlib
from typing import Any, Final

MAX_BYTES: Final = 1 << 34
"""The largest message that is accepted, unless the receiver says otherwise."""


class OnDemand:
    """A module of this package, which is imported when one of its names is first used."""

    def __init__(self, name: str) -> None:
        self._name = f"{__name__}.{name}"

    def __getattr__(self, name: str) -> Any:
        found = vars(self)[name] = getattr(importlib.import_module(self._name), name)
        return found
