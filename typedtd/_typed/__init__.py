"""Typed records: the class builder, the code that it generates, and the base class."""

from .base import TypedTensorDict, schema_of
from .deriving import derive

__all__ = ["TypedTensorDict", "derive", "schema_of"]
