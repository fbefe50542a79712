"""pandas frames: a row per row, and a column per field."""

from .reader import from_frame
from .writer import to_frame

__all__ = ["from_frame", "to_frame"]
