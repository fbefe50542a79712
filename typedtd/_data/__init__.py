"""Data as people have it: text, Arrow, NumPy and torch files, as records of a class."""

from .._record.files import Files
from .inference import infer_schema, stored_schema
from .reading import Source, load_foreign, schema_beside
from .writing import write_chunks

__all__ = ["Source", "infer_schema", "schema_beside", "stored_schema", "write_chunks"]

Files._load_foreign = staticmethod(load_foreign)
