"""Files and messages. This layer knows leaves and schemas, and not records."""

from .paths import FilePath

__all__ = ["FilePath"]
