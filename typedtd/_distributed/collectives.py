"""The collectives that move whole records."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.errors import ValidationError, brief, mismatch, plural
from .._io.damage import Damage
from .._leaves import Step, describe, run
from .._record import Device, stack, to_device
from . import wire
from .classes import identity_of
from .groups import Group, padded
from .messages import Message, checked_limit, decode, encode, explaining, refusal
from .rounds import KNOWN, Ballot, Offer, told_by, verdict, vote
from .structure import differences, facts_of, overwriting
from .wire import Header, Plan

_recent: dict[bytes, Plan] = {}
"""The last descriptors that collectives have used. It is replaced, never changed."""


class _Transfer:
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

    def accepted(self, step: Callable[[], Any]) -> Any:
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


def broadcast(record: Any, src: Any, group: Any, device: Device | None, limit: int) -> Any:
    """The source's record, on every rank. The others may give just a class."""

    def make(group: Group, is_root: bool) -> list[Message]:
        return [encode(record, group.carrier)] if is_root else []

    transfer = _Transfer("broadcast", group, record, limit, ("src", src), device, make)
    plan, root = transfer.plans()[transfer.root], transfer.root
    body = transfer.group.broadcast(transfer.body(), root)
    return transfer.accepted(lambda: transfer.record(plan, body, root))


def all_gather(record: Any, group: Any, limit: int) -> Any:
    """Every rank's record, on every rank."""

    def make(group: Group, is_root: bool) -> list[Message]:
        return [encode(record, group.carrier)]

    transfer = _Transfer("all_gather", group, record, limit, None, record._device, make)
    plans = transfer.plans()
    bodies = transfer.group.all_gather(transfer.body())
    return transfer.accepted(
        lambda: [transfer.record(p, bodies[at], at) for at, p in plans.items()]
    )


def scatter(
    receiver: Any, src: Any, records: Any, group: Any, device: Device | None, limit: int
) -> Any:
    """This rank's one of the source's records."""

    def make(group: Group, is_root: bool) -> list[Message]:
        if is_root and not (isinstance(records, Sequence) and len(records) == group.size):
            found = len(records) if isinstance(records, Sequence) else brief(records)
            raise ValueError(
                f"scatter takes a list of {plural(group.size, 'record')} on src, one for each "
                f"rank, not {found}"
            )
        return [encode(record, group.carrier) for record in records] if is_root else []

    transfer = _Transfer("scatter", group, receiver, limit, ("src", src), device, make)
    peers, root, messages = transfer.group, transfer.root, transfer.messages
    heads = [wire.as_buffer(message.header.packed() + message.descriptor) for message in messages]
    size = wire.HEADER_BYTES + transfer.ballots[root].header.descriptor_bytes
    head = wire.as_bytes(peers.scatter(heads, size, peers.control, root))

    def read() -> Plan:
        with explaining(transfer.source(root)):
            header = Header.parse(head[: wire.HEADER_BYTES])
            if header.body_bytes > transfer.size:
                raise Damage(f"its body is truncated to {transfer.size:,} bytes")
            return header.plan(head[wire.HEADER_BYTES :][: header.descriptor_bytes])

    plan = verdict(peers, "scatter", read)
    body = peers.scatter([m.body for m in messages], transfer.size, transfer.carrier, root)
    return transfer.accepted(lambda: transfer.record(plan, body, root))


def gather_and_stack(record: Any, dst: Any, group: Any, limit: int) -> Any:
    """On the destination, its record with the others' as its rows."""

    def make(group: Group, is_root: bool) -> list[Message]:
        if is_root and record._batch[:1] != (group.size - 1,):
            expected = f"{plural(group.size - 1, 'row')} on dst, one for each other rank"
            raise mismatch(expected, describe(record))
        return [] if is_root else [encode(record, group.carrier)]

    transfer = _Transfer("gather_and_stack", group, record, limit, ("dst", dst), None, make)
    peers, plans = transfer.group, transfer.plans()
    bodies = peers.gather(transfer.body(), transfer.root) if plans else []

    def stage() -> list[Step]:
        if not bodies:
            return []
        parts = {at: transfer.record(plan, bodies[at], at) for at, plan in plans.items()}
        whole = _stacked({peers.name(at): part for at, part in parts.items()})
        return overwriting(record, whole, "from the other ranks")

    steps = verdict(peers, "gather_and_stack", stage)
    with torch.no_grad():
        run(steps)
    return record if peers.rank == transfer.root else None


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
