"""Which peers a listening pipe takes.

From Python, UCXX can listen only on every interface. So each connection is checked once it is made,
before any message is read from it.
"""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import os
import socket
from typing import Any, NamedTuple

from .._base.errors import brief
from .addresses import Address, ends_of
from .wire import HEADER_BYTES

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

    addresses: frozenset[Address] | None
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


def _resolved(host: Any) -> frozenset[Address]:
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
