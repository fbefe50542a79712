"""Records on a Redis server, or on another of its protocol."""

from __future__ import annotations

from typing import Any

from typing_extensions import Self

from .._io.doubts import check_trusted
from .._record import Device, Record, to_device


class StoreMethods(Record):
    """A record on a store reads and writes the server. `multiprocessing` sends it by reference."""

    __slots__ = ()

    def to_store(
        self,
        name: str,
        url: str | None = None,
        *,
        existsok: bool = False,
        prefix: str = "typedtd",
        timeout: float = 10.0,
        device: Device | None = None,
        **options: Any,
    ) -> Self:
        """Copy the record to a Redis server, and give the record that lives there.

        Args:
            name: What other processes attach by.
            url: Such as `redis://host:6379/0`, or `rediss://` for TLS. By default, localhost.
            existsok: Replace a store of that name.
            prefix: The store's key is this, a colon and the name.
            timeout: How many seconds to wait for the server each time.
            device: Where to put what is read; by default this record's device, or the CPU.
            options: For the `redis` client, such as `host`, `port`, `password` and `ssl_ca_certs`.
        """
        from .._store.server import Address
        from .._store.storage import upload

        check_trusted(self)
        place = None if device is None else to_device(device)
        return upload(self, Address(name, url, prefix, timeout, options), existsok, place)

    @classmethod
    def from_store(
        cls,
        name: str,
        url: str | None = None,
        *,
        prefix: str = "typedtd",
        timeout: float = 10.0,
        device: Device | None = None,
        **options: Any,
    ) -> Self:
        """Attach to what `to_store` made, which takes the same arguments.

        This class must agree with the stored schema. A plain record can read any store, and write
        to a plain one.
        """
        from .._store.server import Address
        from .._store.storage import attach

        place = None if device is None else to_device(device)
        return attach(cls, Address(name, url, prefix, timeout, options), place)
