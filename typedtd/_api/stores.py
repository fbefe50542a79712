"""Records on a Redis server, or on another of its protocol."""

from __future__ import annotations

import pkgutil
import uuid
from typing import TYPE_CHECKING, Any, Literal

from typing_extensions import Self

from .._base.errors import brief
from .._io.doubts import check_trusted
from .._leaves import describe
from .._record import Device, Record, to_device

if TYPE_CHECKING:
    from .._store.server import Address


class StoreMethods(Record):
    """A record on a store reads and writes the server. `multiprocessing` sends it by reference."""

    __slots__ = ()

    def to_store(
        self,
        name: str | None = None,
        url: str | None = None,
        *,
        existsok: bool = False,
        prefix: str = "typedtd",
        timeout: float = 10.0,
        device: Device | None = None,
        backend: Literal["redis", "dragonfly"] = "redis",
        host: str | None = None,
        port: int | None = None,
        db: int | None = None,
        unix_socket_path: str | None = None,
        td_id: str | None = None,
        **options: Any,
    ) -> Self:
        """Copy the record to a Redis server, and give the record that lives there.

        Args:
            name: What other processes attach by. By default a random one: see `store_name`.
            url: Such as `redis://host:6379/0`, or `rediss://` for TLS.
            existsok: Replace a store of that name.
            prefix: The store's key is this, a colon and the name.
            timeout: How many seconds to wait for the server each time.
            device: Where to put what is read; by default this record's device, or the CPU.
            backend: Both servers speak one protocol, so either is right for both.
            host: Instead of `url`. By default localhost.
            port: By default 6379.
            db: The database's number. By default 0.
            unix_socket_path: Instead of `host` and `port`.
            td_id: The same as `name`.
            options: For the `redis` client, such as `password` and `ssl_ca_certs`. `client=` takes
                them from one of your own. `cache_metadata` has no effect.
        """
        options |= {"host": host, "port": port, "db": db, "unix_socket_path": unix_socket_path}
        address = address_of(
            name, url, prefix=prefix, timeout=timeout, backend=backend, td_id=td_id, **options
        )
        stored: Self = uploaded(self, address, existsok, device)
        return stored

    @classmethod
    def from_store(
        cls,
        name: str | None = None,
        url: str | None = None,
        *,
        prefix: str = "typedtd",
        timeout: float = 10.0,
        device: Device | None = None,
        backend: Literal["redis", "dragonfly"] = "redis",
        host: str | None = None,
        port: int | None = None,
        db: int | None = None,
        unix_socket_path: str | None = None,
        td_id: str | None = None,
        tensorclass_cls: type[Any] | str | None = None,
        **options: Any,
    ) -> Self:
        """Attach to what `to_store` made, which takes the same arguments.

        This class must agree with the stored schema. A plain record can read any store, and write
        to a plain one. `tensorclass_cls`, a class or its dotted name, takes this one's place.
        """
        from .._store.storage import attach

        if name is None and td_id is None:
            raise TypeError("from_store() needs the store's name")
        wanted: Any = cls if tensorclass_cls is None else tensorclass_cls
        wanted = pkgutil.resolve_name(wanted) if isinstance(wanted, str) else wanted
        if not (isinstance(wanted, type) and issubclass(wanted, Record)):
            raise TypeError(f"tensorclass_cls is a class of records, not {brief(wanted)}")
        options |= {"host": host, "port": port, "db": db, "unix_socket_path": unix_socket_path}
        address = address_of(
            name, url, prefix=prefix, timeout=timeout, backend=backend, td_id=td_id, **options
        )
        return attach(wanted, address, None if device is None else to_device(device))  # type: ignore[return-value]

    @property
    def store_name(self) -> str | None:
        """The name of the store that the record is on, if it is on one."""
        handle = handle_of(self)
        return None if handle is None else str(handle.server.address.name)

    def to_local(self) -> Self:
        """A copy in memory, as `clone` gives."""
        local: Self = self.clone()  # type: ignore[attr-defined]
        return local

    def clear_redis(self) -> None:
        """Remove the whole store that the record is on from its server."""
        if (handle := handle_of(self)) is None:
            raise TypeError(f"expected a record on a store, not {describe(self)}")
        handle.refresh()  # so as not to remove another that has taken its name
        handle.server.delete()


def handle_of(record: object) -> Any:
    """That of the store which a record, or its first member, is on."""
    if not isinstance(record, Record) or type(record._data) is dict:
        return None
    if record._members:
        return handle_of(record._members[0])
    from .._store.storage import Stored

    return record._data.handle if isinstance(record._data, Stored) else None


def address_of(
    name: str | None = None,
    url: str | None = None,
    *,
    prefix: str = "typedtd",
    timeout: float = 10.0,
    backend: str = "redis",
    td_id: str | None = None,
    client: Any = None,
    cache_metadata: bool = True,
    **options: Any,
) -> Address:
    """That which the arguments of `to_store` spell."""
    from .._store.server import Address, options_of

    if backend not in ("redis", "dragonfly"):
        raise ValueError(f'the backend is "redis" or "dragonfly", not {brief(backend)}')
    if name is not None and td_id is not None:
        raise TypeError("td_id is another word for the store's name, so give only one of them")
    for key in ("host", "port", "db", "unix_socket_path"):
        if options.get(key) is None:
            options.pop(key, None)
    if client is not None:
        if url is not None:
            raise TypeError("give a url or a client, not both")
        options = options_of(client) | options
    name = td_id if name is None else name
    return Address(uuid.uuid4().hex if name is None else name, url, prefix, timeout, options)


def uploaded(
    record: Any, address: Address, existsok: bool, device: Device | None, lazily: bool = False
) -> Any:
    """A record on a new store. `lazily`: a lazy stack stays one, though its members are alike."""
    from .._store.storage import upload

    check_trusted(record)
    return upload(record, address, existsok, None if device is None else to_device(device), lazily)
