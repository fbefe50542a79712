"""A folder at a URL as a store that zarr reads. zarr's own would put credentials in pickles."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from ..remote import Remote
from ..remote.folders import current, files_under


class RemoteStore(Store):
    """It is never written."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, folder: Remote) -> None:
        super().__init__(read_only=True)
        self.folder, self._source = folder, current(folder)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteStore) and self.folder == other.folder

    def __hash__(self) -> int:
        return hash(self.folder)

    def _read(self, key: str, part: Any) -> bytes:
        if part is None:
            return (self._source / key).read_bytes()
        file = (self._source / key).open()
        if isinstance(part, RangeByteRequest):
            return file.read_ranges([(part.start, part.end)])[0]
        start = part.offset if isinstance(part, OffsetByteRequest) else file.size - part.suffix
        return file.read_ranges([(max(start, 0), file.size)])[0]

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        """A file or a part of it, or None if it is not there."""
        try:
            return prototype.buffer.from_bytes(await asyncio.to_thread(self._read, key, byte_range))
        except (FileNotFoundError, NotADirectoryError):
            return None

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> Any:
        """`get` of each."""
        return await asyncio.gather(*[self.get(key, prototype, part) for key, part in key_ranges])

    async def exists(self, key: str) -> bool:
        """Whether there is such a file."""
        return await asyncio.to_thread((self._source / key).is_file)

    async def set(self, key: str, value: Any) -> None:
        """Refused."""
        self._check_writable()

    async def delete(self, key: str) -> None:
        """Refused."""
        self._check_writable()

    def list(self) -> AsyncIterator[str]:
        """Every file."""
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        """The files whose keys start so."""
        for key in await asyncio.to_thread(files_under, self._source):
            if key.startswith(prefix):
                yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """The names in a folder."""
        for name in await asyncio.to_thread((self._source / prefix).listing):
            yield name
