"""Which peers a listening pipe takes.

From Python, UCXX can listen only on every interface. So each connection is checked once it is made,
before any message is read from it.
"""

from __future__ import annotations

import asyncio
import contextvars
import ctypes
import hmac
import ipaddress
import os
import socket
import sys
from typing import Any, NamedTuple, TypeAlias

from .._base.errors import brief
from .wire import HEADER_BYTES

# The addresses of a connection that a listener has accepted, which only UCX itself tells

IPAddress: TypeAlias = ipaddress.IPv4Address | ipaddress.IPv6Address
Ends: TypeAlias = tuple[IPAddress, IPAddress]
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


def _address(sockaddr: bytes) -> IPAddress:
    if ctypes.c_ushort.from_buffer_copy(sockaddr).value == socket.AF_INET:
        return ipaddress.IPv4Address(sockaddr[4:8])
    address = ipaddress.IPv6Address(sockaddr[8:24])
    return address.ipv4_mapped or address


# The checks

PATIENCE = 10.0
"""Seconds for both ends to show that they have the secret."""

_GREETING = b"TTDS\x01".ljust(HEADER_BYTES, b"\0")  # as long as a header, so either is recognised
_NONCE_BYTES = _PROOF_BYTES = 32


def checked_secret(secret: Any) -> bytes | None:
    """A user's `secret`."""
    if secret is None:
        return None
    if not isinstance(secret, (str, bytes)):
        raise TypeError(f"secret is a str or bytes, not a {type(secret).__name__}")
    if not secret:
        raise ValueError("secret is empty; make one with secrets.token_hex()")
    return secret.encode() if isinstance(secret, str) else secret


class Gate(NamedTuple):
    """What a listener asks of a peer."""

    addresses: frozenset[IPAddress] | None
    """Those that it may connect to. None stands for any."""
    is_local: bool
    """Whether it must also come from this machine."""
    secret: bytes | None

    @staticmethod
    def of(host: Any, secret: Any) -> Gate:
        """The gate for the arguments of `listen`."""
        key = checked_secret(secret)
        if host is None:
            return Gate(None, key is None, key)
        addresses = _resolved(host)
        if any([address.is_unspecified for address in addresses]):
            return Gate(None, False, key)
        return Gate(addresses, all([address.is_loopback for address in addresses]), key)

    async def check(self, endpoint: Any) -> None:
        """Raise `PermissionError`, with the reason, for a peer that is not to be taken."""
        if self.is_local or self.addresses is not None:
            ours, theirs = ends_of(endpoint)
            if self.is_local and not (ours.is_loopback and theirs.is_loopback):
                raise PermissionError(
                    f"it came from {theirs}, and only connections to localhost are taken; "
                    "give listen() a secret, or the host to listen on"
                )
            if self.addresses is not None and ours not in self.addresses:
                raise PermissionError(f"it came to {ours}, which is not the host to listen on")
        if self.secret is not None:
            await _in_time(_challenge(endpoint, self.secret))


def _resolved(host: Any) -> frozenset[IPAddress]:
    """The addresses of a host, which must be this machine."""
    if not (isinstance(host, str) and host):
        raise ValueError(f"host is a name or an address of this machine, not {brief(host)}")
    addresses = set()
    for family, *_, place in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
        try:
            with socket.socket(family) as probe:
                probe.bind(place)
        except OSError:
            continue
        addresses.add(ipaddress.ip_address(place[0]))
    if not addresses:
        raise ValueError(f"host is the address to listen on, and {host!r} is not this machine's")
    return frozenset(addresses)


async def introduce(endpoint: Any, secret: bytes) -> None:
    """The connecting end's part of `Gate.check`."""
    await _in_time(_answer(endpoint, secret))


async def _in_time(exchange: Any) -> None:
    try:
        await asyncio.wait_for(exchange, PATIENCE)
    except asyncio.TimeoutError:
        raise PermissionError("the other end has not shown the secret in time") from None


# Each end proves that it has the secret, for nonces of both. The one that connects goes first, so
# a stranger gets nothing to test guesses against.


async def _challenge(endpoint: Any, secret: bytes) -> None:
    if await _take(endpoint, HEADER_BYTES) != _GREETING:
        raise PermissionError("it has given no secret; pass connect() the one that listen() has")
    await endpoint.send(ours := os.urandom(_NONCE_BYTES))
    theirs, proof = await _take(endpoint, _NONCE_BYTES), await _take(endpoint, _PROOF_BYTES)
    is_right = hmac.compare_digest(proof, _proof(secret, b"connect", ours + theirs))
    await endpoint.send(_proof(secret, b"listen", ours + theirs) if is_right else bytes(len(proof)))
    if not is_right:
        raise PermissionError("it has another secret")


async def _answer(endpoint: Any, secret: bytes) -> None:
    await endpoint.send(_GREETING)
    theirs, ours = await _take(endpoint, _NONCE_BYTES), os.urandom(_NONCE_BYTES)
    await endpoint.send(ours)
    await endpoint.send(_proof(secret, b"connect", theirs + ours))
    proof = await _take(endpoint, _PROOF_BYTES)
    if not hmac.compare_digest(proof, _proof(secret, b"listen", theirs + ours)):
        raise PermissionError("the listener has another secret")


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")


async def _take(endpoint: Any, count: int) -> bytes:
    await endpoint.recv(buffer := bytearray(count))
    return bytes(buffer)
