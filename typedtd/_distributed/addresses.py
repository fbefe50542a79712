"""The addresses of a connection that a UCXX listener has accepted, which only UCX itself tells."""

from __future__ import annotations

import contextvars
import ctypes
import ipaddress
import os
import socket
import sys
from typing import Any, TypeAlias

Address: TypeAlias = ipaddress.IPv4Address | ipaddress.IPv6Address
Ends: TypeAlias = tuple[Address, Address]
"""The address that a peer has connected to, and its own."""

_SocketAddress = ctypes.c_ubyte * 128


# The start of UCX's `ucp_ep_attr_t`. `field_mask` says which members it may fill.
_MEMBERS: Any = (
    ("field_mask", ctypes.c_uint64),
    ("name", ctypes.c_char * 32),
    ("local", _SocketAddress),
    ("remote", _SocketAddress),
)
_Attributes: Any = type("_Attributes", (ctypes.Structure,), {"_fields_": _MEMBERS})

_BOTH_ADDRESSES = 0b110

_noted = contextvars.ContextVar[Ends | None]("ends", default=None)
"""UCXX greets a peer and calls the listener's function in one task."""


def note_addresses() -> None:
    """Have listeners look at each peer before they greet it, while it must still be waiting.

    One that has been greeted may send its records and go, and then has no address.
    """
    module: Any = sys.modules.get("ucxx._lib_async.listener")
    greet = getattr(module, "exchange_peer_info", None)
    if greet is None or greet.__module__ == __name__:
        return

    async def noting(endpoint: Any, *args: Any, **kwargs: Any) -> Any:
        _noted.set(_queried(endpoint.handle) if endpoint.alive else None)
        return await greet(endpoint, *args, **kwargs)

    module.exchange_peer_info = noting


def ends_of(endpoint: Any) -> Ends:
    """In a listener's function, the addresses of its endpoint."""
    ends = _noted.get() or (None if endpoint.closed else _queried(endpoint.ucp_endpoint))
    if ends is None:
        raise PermissionError("UCX cannot tell its address; give both ends a secret, and no host")
    return ends


def _queried(handle: int) -> Ends | None:
    try:  # the soname finds the copy of the library that UCXX has loaded
        query = ctypes.CDLL("libucp.so.0", os.RTLD_NOLOAD).ucp_ep_query
    except (OSError, AttributeError):
        return None
    query.restype = ctypes.c_int8
    attributes = _Attributes(_BOTH_ADDRESSES)
    if query(ctypes.c_void_p(handle), ctypes.byref(attributes)):
        return None
    return _address(bytes(attributes.local)), _address(bytes(attributes.remote))


def _address(sockaddr: bytes) -> Address:
    if ctypes.c_ushort.from_buffer_copy(sockaddr).value == socket.AF_INET:
        return ipaddress.IPv4Address(sockaddr[4:8])
    address = ipaddress.IPv6Address(sockaddr[8:24])
    return address.ipv4_mapped or address
