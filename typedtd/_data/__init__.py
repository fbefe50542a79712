"""Data as people have it: text, Arrow, NumPy and torch files, as records of a class."""

from .inference import infer_schema, stored_schema
from .reading import Source, load_foreign, schema_beside
from .writing import write_chunks

__all__ = [
    "Source",
    "infer_schema",
    "load_foreign",
    "schema_beside",
    "stored_schema",
    "write_chunks",
]
