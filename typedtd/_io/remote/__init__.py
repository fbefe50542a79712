"""Files that fsspec reaches. It is imported when the first of them is used."""

from .access import is_from_store
from .file import RemoteFile
from .place import NotLocal, Remote, Status

__all__ = ["NotLocal", "Remote", "RemoteFile", "Status", "is_from_store"]
