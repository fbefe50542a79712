"""Typed records: the class builder, the code that it generates, and the base class."""

from .base import TypedTensorDict, schema_of

__all__ = ["TypedTensorDict", "schema_of"]
