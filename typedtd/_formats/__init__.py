"""Files. This layer knows leaves and schemas, and not records."""

from .reader import RecordFile
from .safetensors import FilePath
from .unpacker import Window
from .writer import write_record

__all__ = ["FilePath", "RecordFile", "Window", "write_record"]
