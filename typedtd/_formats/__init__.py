"""Files and messages. This layer knows leaves and schemas, and not records."""

from .maps import FilePath

__all__ = ["FilePath"]
