"""Files that fsspec reaches. It is imported when the first of them is used."""

from .file import RemoteFile
from .place import Remote, Status

__all__ = ["Remote", "RemoteFile", "Status"]
