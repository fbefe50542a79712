"""The record: a few primitives, and families of methods built on them."""

from . import jagged, lazy, torch_functions  # noqa: F401 (they register themselves)
from .collection import TensorCollection, TensorDict
from .core import Core
from .functions import load
from .joins import cat, stack
from .views import Live

__all__ = [
    "Core",
    "Live",
    "TensorCollection",
    "TensorDict",
    "cat",
    "load",
    "stack",
]
