"""JSON Lines, which streams, and JSON: a list of rows, or an object of columns."""

from .format import Json, JsonLines, tables_of
from .syntax import loosely

__all__ = ["Json", "JsonLines", "loosely", "tables_of"]
