"""Whole records between ranks: from one to another, and in collectives."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._base.errors import ValidationError, brief, mismatch, plural
from .._io.damage import Damage
from .._leaves import Step, describe
from .._record import Device, R, stack, to_device
from . import wire
from .groups import KNOWN, Ballot, Group, Offer, padded, told_by, verdict, vote
from .messages import decode, encode, identity_of
from .structure import commit, differences, facts_of, overwriting
from .wire import Header, Message, Plan, Reception, checked_limit, explaining, failure, refusal

_T = TypeVar("_T")


class Work:
    """A transfer or a reduction that has been started. If it is dropped, a thread waits for it."""

    def __init__(self, finish: Callable[[], object]) -> None:
        self._finish: Callable[[], object] | None = finish
        self._error: Exception | None = None
        self._waiting = threading.Lock()
        self._is_inference = torch.is_inference_mode_enabled()
        """Whether it was started in inference mode, whose tensors can be written only there."""
        self._orphaning: weakref.finalize[Any, Any] | None = None

    def _hand_over(self, early: bool) -> list[Work] | None:
        """Wait; or if `early`, give a handle for a user, who may never wait."""
        if not early:
            self.wait()
            return None
        handle = Work(self.wait)
        handle._orphaning = weakref.finalize(handle, _adopt, self)
        handle._orphaning.atexit = False
        return [handle]

    def wait(self) -> bool:
        """Block until it is over, write what has arrived, and raise if it has failed."""
        with self._waiting:
            if self._finish is not None:
                try:
                    with torch.inference_mode() if self._is_inference else nullcontext():
                        self._finish()
                except Exception as error:
                    self._error = error
                self._finish = None  # not after an interrupt, which leaves it to be waited for
                if self._orphaning is not None:
                    self._orphaning.detach()
        if self._error is not None:
            raise self._error
        return True


def _adopt(work: Work) -> None:
    threading.Thread(target=work.wait, name="typedtd dropped work", daemon=True).start()


# From one rank to another

_lock = threading.Lock()
_latest: dict[tuple[int, int, int], Future[Reception]] = {}
"""The last receive that is under way, for a group, a peer and a tag."""


class Link:
    """The way to one other rank, under one tag."""

    def __init__(self, name: str, rank: Any, group_rank: Any, group: Any, tag: Any) -> None:
        if (rank is None) == (group_rank is None):
            raise ValueError(f"give either {name} or group_{name}")
        if group is None and rank is None:
            raise ValueError(f"group_{name} is a rank within a group; give group too")
        if type(tag) is not int or not 0 <= tag < 2**31:
            raise ValueError(f"init_tag is an integer from 0 to 2**31 - 1, not {brief(tag)}")
        self._group, self._tag = Group(group), tag
        if rank is None:
            self._peer = self._group.member(group_rank, f"group_{name}", range(self._group.size))
        else:
            self._peer = self._group.member(rank, name)
        if self._peer == self._group.rank:
            raise ValueError(f"{name} is this rank itself")
        self._where = f"from {self._group.name(self._peer)}"

    def send(self, record: Any) -> Work:
        """Start sending a copy. If none can be made, the receiver is told why."""
        group, error = self._group, None
        try:
            message = encode(record, group.carrier)
        except Exception as caught:
            message = failure(error := caught)
        frames = message.frames(group.control)
        with _lock:  # so that two threads' frames do not interleave
            works = [group.raw.send([frame], self._peer, self._tag) for frame in frames]

        def finish() -> None:
            while works:  # each just once, even after an interrupt: gloo would wait again
                works.pop(0).wait()
            if error is not None:
                raise error

        return Work(finish)

    def _start(self, limit: int, in_background: bool) -> Future[Reception]:
        """Take the next message that no earlier receive will."""
        group, key = self._group, (id(self._group.raw), self._peer, self._tag)
        limit, future = checked_limit(limit), Future[Reception]()
        reception = Reception(self._where, limit, None, group.control, group.accelerator)
        with _lock:
            earlier, _latest[key] = _latest.get(key), future

        def take() -> None:
            try:
                if earlier is not None:
                    earlier.exception()
                if in_background and group.accelerator is not None:
                    torch.accelerator.set_device_index(group.accelerator)
                for frame in reception.frames():
                    group.raw.recv([frame], self._peer, self._tag).wait()
                future.set_result(reception)
            except BaseException as error:
                future.set_exception(error)
            with _lock:
                if _latest.get(key) is future:
                    del _latest[key]

        if in_background:
            # The body can be asked for only once the header is here. Were that left to `wait`,
            # two ranks that each wait for their send first would wait for ever.
            threading.Thread(target=take, name="typedtd irecv", daemon=True).start()
        else:
            take()
        return future

    def _decode(
        self, reception: Reception, wanted: Any, device: torch.device | None, receiver: Any = None
    ) -> Any:
        tensors = reception.plan.arrangement.views(reception.body)
        return decode(reception.plan, tensors, wanted, self._where, device, receiver)

    def receive(self, wanted: type[R], device: torch.device | None, limit: int) -> R:
        """A new record."""
        received: R = self._decode(self._start(limit, False).result(), wanted, device)
        return received

    def receive_into(self, record: Any, limit: int, in_background: bool) -> Work:
        """Start receiving. The record is written when the work is waited for."""
        future = self._start(limit, in_background)

        def finish() -> None:
            source = self._decode(future.result(), record._kin, None, record)
            commit(overwriting(record, source, self._where))

        return Work(finish)


# Collectives

_recent: dict[bytes, Plan] = {}
"""The last descriptors that collectives have used. It is replaced, never changed."""


class _Collective:
    """A collective in which every rank has agreed to take part."""

    def __init__(
        self,
        name: str,
        group: Any,
        receiver: Any,
        limit: int,
        root: tuple[str, Any] | None,
        device: Device | None,
        make: Callable[[Group, bool], list[Message]],
    ) -> None:
        """`receiver` is a record or a class. `make` gives this rank's messages."""
        self.receiver = None if isinstance(receiver, type) else receiver
        wanted = receiver if isinstance(receiver, type) else receiver._kin
        self.name, self.group, self.wanted, self._known = name, Group(group), wanted, _recent

        def prepare() -> tuple[Offer, list[Message]]:
            self.root = -1 if root is None else self.group.member(root[1], root[0])
            self.device = None if device is None else to_device(device)
            if self.device is not None and self.device.type != "cpu":
                wire.empty_buffer(0, self.device)  # if this rank lacks it, the others must hear
            call = f"{name}()" if root is None else f"{name}({root[0]}={root[1]})"
            messages = make(self.group, self.root == self.group.rank)
            header = _envelope([m.header for m in messages], identity_of(wanted).fingerprint)
            return Offer(call, header, checked_limit(limit), tuple(self._known)), messages

        self.ballots, self.messages = vote(self.group, name, prepare)
        headers = [ballot.header for ballot in self.ballots]
        self.senders = [at for at, header in enumerate(headers) if header.body_bytes]
        least = min([ballot.limit for ballot in self.ballots])
        for at in self.senders:
            try:
                headers[at].check_size(least)
            except Damage as damage:
                raise refusal(damage, self.source(at)) from None
        self.size = max([header.body_bytes for header in headers])
        self.carrier = self.group.control
        if self.group.accelerator and any([h.flags & wire.ON_DEVICE for h in headers]):
            self.carrier = self.group.accelerator

    def source(self, member: int) -> str:
        """Where a message is from, for errors."""
        return f"from {self.group.name(member)}"

    def plans(self) -> dict[int, Plan]:
        """Each sender's descriptor, which travels unless every rank has it."""
        global _recent
        headers = {at: self.ballots[at].header for at in self.senders}
        digests = {header.digest for header in headers.values()}
        if all([digests.issubset(ballot.known) for ballot in self.ballots]):
            return {at: self._known[header.digest] for at, header in headers.items()}
        own = self.messages[0].descriptor if self.messages else b""
        if len(digests) == 1:
            first = self.senders[0]
            texts = [told_by(self.group, first, headers[first], own)] * self.group.size
        else:
            texts = self.group.exchange(own, max([h.descriptor_bytes for h in headers.values()]))
        plans = {}
        for at, header in headers.items():
            with explaining(self.source(at)):  # every rank reads the same, so all raise
                plans[at] = header.plan(texts[at][: header.descriptor_bytes])
        fresh = {plan.digest: plan for plan in plans.values() if plan.is_cached}
        _recent = dict(list((fresh | _recent).items())[:KNOWN])
        return plans

    def body(self) -> Tensor:
        """What this rank contributes, or room for what it gets."""
        if self.messages:
            return padded(self.messages[0].body, self.size, self.carrier)
        return wire.empty_buffer(self.size, self.carrier)

    def record(self, plan: Plan, body: Tensor, sender: int) -> Any:
        """What a sender's body stands for."""
        is_own = self.messages and body is self.messages[0].body
        tensors = self.messages[0].tensors if is_own else plan.arrangement.views(body)
        return decode(plan, tensors, self.wanted, self.source(sender), self.device, self.receiver)

    def accepted(self, step: Callable[[], _T]) -> _T:
        """The result of decoding. It takes a round if any rank could refuse what it was sent."""
        return step() if _is_safe(self.ballots) else verdict(self.group, self.name, step)


def _envelope(headers: list[Header], schema: bytes) -> Header:
    """One header for all of a rank's messages, with the schema that it receives by."""
    if len(headers) == 1 and headers[0].schema == schema:
        return headers[0]
    flags = 0
    for header in headers:
        flags |= header.flags | wire.DOUBTFUL * (header.schema != schema)
    descriptor = max([header.descriptor_bytes for header in headers], default=0)
    body = max([header.body_bytes for header in headers], default=0)
    return Header(flags, descriptor, body, headers[0].digest if headers else wire.NOTHING, schema)


def _is_safe(ballots: list[Ballot]) -> bool:
    schema = ballots[0].header.schema
    return all([b.header.schema == schema and not b.header.flags & wire.DOUBTFUL for b in ballots])


def broadcast(record: R | type[R], src: Any, group: Any, device: Device | None, limit: int) -> R:
    """The source's record, on every rank. The others may give just a class."""

    def make(group: Group, is_root: bool) -> list[Message]:
        return [encode(record, group.carrier)] if is_root else []

    collective = _Collective("broadcast", group, record, limit, ("src", src), device, make)
    plan, root = collective.plans()[collective.root], collective.root
    body = collective.group.broadcast(collective.body(), root)
    received: R = collective.accepted(lambda: collective.record(plan, body, root))
    return received


def all_gather(record: R, group: Any, limit: int) -> list[R]:
    """Every rank's record, on every rank."""

    def make(group: Group, is_root: bool) -> list[Message]:
        return [encode(record, group.carrier)]

    collective = _Collective("all_gather", group, record, limit, None, record._device, make)
    plans = collective.plans()
    bodies = collective.group.all_gather(collective.body())
    return collective.accepted(
        lambda: [collective.record(p, bodies[at], at) for at, p in plans.items()]
    )


def scatter(
    receiver: R, src: Any, records: Any, group: Any, device: Device | None, limit: int
) -> R:
    """This rank's one of the source's records."""

    def make(group: Group, is_root: bool) -> list[Message]:
        if is_root and not (isinstance(records, Sequence) and len(records) == group.size):
            found = len(records) if isinstance(records, Sequence) else brief(records)
            raise ValueError(
                f"scatter takes a list of {plural(group.size, 'record')} on src, one for each "
                f"rank, not {found}"
            )
        return [encode(record, group.carrier) for record in records] if is_root else []

    collective = _Collective("scatter", group, receiver, limit, ("src", src), device, make)
    peers, root, messages = collective.group, collective.root, collective.messages
    heads = [wire.as_buffer(message.header.packed() + message.descriptor) for message in messages]
    size = wire.HEADER_BYTES + collective.ballots[root].header.descriptor_bytes
    head = wire.as_bytes(peers.scatter(heads, size, peers.control, root))

    def read() -> Plan:
        with explaining(collective.source(root)):
            header = Header.parse(head[: wire.HEADER_BYTES])
            if header.body_bytes > collective.size:
                raise Damage(f"its body is truncated to {collective.size:,} bytes")
            return header.plan(head[wire.HEADER_BYTES :][: header.descriptor_bytes])

    plan = verdict(peers, "scatter", read)
    body = peers.scatter([m.body for m in messages], collective.size, collective.carrier, root)
    received: R = collective.accepted(lambda: collective.record(plan, body, root))
    return received


def gather_and_stack(record: R, dst: Any, group: Any, limit: int) -> R | None:
    """On the destination, its record with the others' as its rows."""

    def make(group: Group, is_root: bool) -> list[Message]:
        if is_root and record._batch[:1] != (group.size - 1,):
            expected = f"{plural(group.size - 1, 'row')} on dst, one for each other rank"
            raise mismatch(expected, describe(record))
        return [] if is_root else [encode(record, group.carrier)]

    collective = _Collective("gather_and_stack", group, record, limit, ("dst", dst), None, make)
    peers, plans = collective.group, collective.plans()
    bodies = peers.gather(collective.body(), collective.root) if plans else []

    def stage() -> list[Step]:
        if not bodies:
            return []
        parts = {at: collective.record(plan, bodies[at], at) for at, plan in plans.items()}
        whole = _stacked({peers.name(at): part for at, part in parts.items()})
        return overwriting(record, whole, "from the other ranks")

    commit(verdict(peers, "gather_and_stack", stage))
    return record if peers.rank == collective.root else None


def _stacked(parts: dict[str, Any]) -> Any:
    """The stack of some ranks' records, or an error that names those ranks."""
    (first, ours), *others = [(f"on {rank}", facts_of(part)) for rank, part in parts.items()]
    for where, theirs in others:
        if faults := differences(ours, theirs, first, where):
            raise ValidationError(faults, "the records to stack")
    try:
        return stack(list(parts.values()))
    except ValidationError as error:
        raise ValidationError(error.errors, f"the stack of {brief(list(parts))}") from None


def broadcast_own(record: Any, group: Any) -> None:
    """`broadcast` from this rank, whatever the size."""
    peers = Group(group)
    broadcast(record, peers.ranks()[peers.rank], group, None, 2**62)
