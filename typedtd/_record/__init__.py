"""The record: a few primitives in `core` and `writes`, and families of methods built on them."""

from .collection import TensorCollection, TensorDict, load
from .core import Core
from .files import validate_file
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
    "validate_file",
]
