"""How the ranks of a collective come to one decision, so that all go on or all raise."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from .._io.damage import Damage
from . import wire
from .groups import Group
from .messages import explaining, failure, refusal, reported
from .wire import DIGEST_BYTES, Header

_T = TypeVar("_T")

KNOWN = 4
"""How many descriptors a rank can say that it has."""

_TERMS = struct.Struct(f"<{DIGEST_BYTES}sQ{KNOWN * DIGEST_BYTES}s")
BALLOT_BYTES = wire.HEADER_BYTES + _TERMS.size


class Ballot(NamedTuple):
    """What each rank tells all others at the start of a collective."""

    header: Header
    call: bytes
    """A digest of the operation and of the arguments that must be equal."""
    limit: int
    known: tuple[bytes, ...]
    """The digests of descriptors that it need not be sent."""


def _pack(header: Header, call: str, limit: int, known: tuple[bytes, ...]) -> bytes:
    return header.packed() + _TERMS.pack(wire.digest_of(call.encode()), limit, b"".join(known))


def _parse(data: bytes) -> Ballot:
    call, limit, known = _TERMS.unpack(data[wire.HEADER_BYTES :])
    digests = [known[at : at + DIGEST_BYTES] for at in range(0, len(known), DIGEST_BYTES)]
    return Ballot(Header.parse(data[: wire.HEADER_BYTES]), call, limit, tuple(digests))


_packed = functools.lru_cache(maxsize=256)(_pack)
_parsed = functools.lru_cache(maxsize=256)(_parse)


class Offer(NamedTuple):
    """A rank's part in a collective, once it has passed its own checks."""

    call: str
    header: Header = Header()
    limit: int = wire.MAX_BYTES
    known: tuple[bytes, ...] = ()


def vote(
    group: Group, name: str, prepare: Callable[[], tuple[Offer, _T]]
) -> tuple[list[Ballot], _T]:
    """Every rank's ballot. If `prepare` raises on any rank, or the calls differ, all raise."""
    error, report = None, b""
    try:
        offer, prepared = prepare()
    except Exception as caught:
        header, report, *_ = failure(error := caught)
        offer = Offer(name, header)
    own, ballots = _packed(offer.header, offer.call, offer.limit, offer.known), list[Ballot]()
    try:
        for data in group.exchange(own, BALLOT_BYTES):
            ballots.append(_parsed(data))
    except Damage as damage:
        raise refusal(damage, f"from {group.name(len(ballots))}") from None
    for at, ballot in enumerate(ballots):
        if ballot.header.flags & wire.FAILED:
            report = told_by(group, at, ballot.header, report)
            with explaining(f"from {group.name(at)}"):
                raise error or reported(report, f"{name} failed on {group.name(at)}")
    for at, ballot in enumerate(ballots):
        if ballot.call != ballots[0].call:
            first, other = compared(group, at, offer.call.encode())
            raise ValueError(
                f"the ranks are out of step: {group.name(0)} called {first.decode()}, "
                f"and {group.name(at)} called {other.decode()}"
            )
    return ballots, prepared


def verdict(group: Group, name: str, step: Callable[[], _T]) -> _T:
    """The result of a step, once every rank has taken its own without an error."""
    return vote(group, name, lambda: (Offer(name), step()))[1]


def told_by(group: Group, root: int, header: Header, own: bytes) -> bytes:
    """The descriptor of one rank, whose header all have."""
    with explaining(f"from {group.name(root)}"):
        header.check_size(2**64)
        if group.rank == root:
            buffer = wire.as_buffer(own).to(group.control)
        else:
            buffer = wire.empty_buffer(header.descriptor_bytes, group.control)
        header.check_descriptor(data := wire.as_bytes(group.broadcast(buffer, root)))
    return data


def compared(group: Group, other: int, own: bytes) -> Sequence[bytes]:
    """What the first rank and another have to say, to explain how they differ."""
    header = Header(0, len(own), 0, wire.digest_of(own))
    ballots, _ = vote(group, "explaining", lambda: (Offer("explaining", header), None))
    return [told_by(group, at, ballots[at].header, own) for at in (0, other)]
