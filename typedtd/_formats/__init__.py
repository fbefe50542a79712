"""Files. This layer knows leaves and schemas, and not records."""

from .reader import RecordFile, Window
from .safetensors import FilePath
from .writer import write_record

__all__ = ["FilePath", "RecordFile", "Window", "write_record"]
