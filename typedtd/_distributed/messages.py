"""Records to and from messages, whatever carries those."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.dtypes import dtype_name
from .._base.errors import Fault, LockedError, MessageError, ValidationError, brief
from .._base.keys import Path
from .._base.torch import foreach
from .._io.damage import Damage, member_of, parse_json
from .._io.formats.recordfile.unpacker import Unpacker
from .._io.formats.recordfile.writer import Packer
from .._io.tree import RecordNode
from .._leaves import Branch, MetaData, Shape, Tree
from .._record import Record, new, to_names
from .._schema import Schema, ValidationOptions
from . import registry, wire
from .classes import class_for, identity_of
from .objects import restored, undeclared_objects
from .structure import IMMUTABLE, by_structure, is_uneven, parted
from .wire import Contents, Header, Plan

CPU = torch.device("cpu")

_BELIEVABLE = 1 << 40  # bytes. No sender has more, so draining them would be waiting for ever.

_copy_all = foreach("copy_")


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy values, unseen by autograd."""
    if targets:
        with torch.no_grad():
            _copy_all(targets, sources)


class Message(NamedTuple):
    """A record that is ready to go, or the reason that there is none."""

    header: Header
    descriptor: bytes
    body: Tensor
    tensors: Sequence[Tensor] = ()
    """The views of the body."""

    def frames(self, control: torch.device = CPU) -> list[Tensor]:
        """What to send to one peer, in order."""
        first = self.header.with_checksum(self.body).packed()
        header, descriptor = map(wire.as_buffer, (first, self.descriptor))
        frames = wire.frames_of(descriptor.to(control))
        return [header.to(control), *frames, *wire.frames_of(self.body)]


# Sending


class _ClassPacker(Packer):
    """Also notes the class of each typed record, unless its parent's schema tells it."""

    def __init__(self) -> None:
        super().__init__()
        self.flags = 0

    def pack(self, record: RecordNode) -> dict[str, Any]:
        node, path, declared = super().pack(record), record.path, record.schema
        if declared and not record.is_declared:
            node["class"] = identity_of(record.record._kin).data
        if declared and (declared.check_values or (path and "class" in node)):
            self.flags = wire.DOUBTFUL
        if undeclared_objects(node, declared):
            self.flags = wire.DOUBTFUL
        return node


def _describe(record: Any) -> tuple[tuple[Header, Plan], list[Tensor]]:
    """A record's header and descriptor, and the tensors for its body."""
    record = record._fetch()
    record._check_deeply()
    fingerprint, packer = identity_of(record._kin).fingerprint, _ClassPacker()
    document: dict[str, Any] = {"placed": True} if record._device else {}
    if is_uneven(record):
        if any(map(is_uneven, record._members)):
            raise ValueError("a lazy stack of uneven lazy stacks cannot be sent; send its members")
        document["stack"] = {"dim": record._data.dim, "names": record._names}
        record = parted(record)
    document["tree"] = packer.pack(RecordNode(record))
    document["tensors"] = {n: [dtype_name(t.dtype), t.shape] for n, t in packer.tensors.items()}
    plan = wire.plan_of(json.dumps(document, separators=(",", ":")).encode())
    header = Header(packer.flags, len(plan.descriptor), plan.body_bytes, plan.digest, fingerprint)
    return (header, plan), list(packer.tensors.values())


described = by_structure(_describe)


def encode(record: Any, carrier: Callable[[list[Tensor]], torch.device] | None = None) -> Message:
    """A copy of a record, in a body on the device that `carrier` picks for its tensors."""
    if not isinstance(record, Record):
        raise TypeError(f"only a record can be sent, not {brief(record)}")
    (header, plan), tensors = described(record)
    body = wire.empty_buffer(plan.body_bytes, CPU if carrier is None else carrier(tensors))
    views = plan.arrangement.views(body)
    copy_all([*views, body[-wire.DIGEST_BYTES :]], [*tensors, plan.seal])
    if not body.is_cpu:
        header = header._replace(flags=header.flags | wire.ON_DEVICE)
    return Message(header, plan.descriptor, body, views)


# Errors, which other processes must hear of

_ERRORS: list[type[Exception]] = [
    ValidationError,
    MessageError,
    LockedError,
    TypeError,
    ValueError,
    RuntimeError,
]


def failure(error: Exception) -> Message:
    """The message that takes the place of a record that could not be made."""
    kind = next((kind for kind in _ERRORS if isinstance(error, kind)), RuntimeError)
    text = str(error) if isinstance(error, kind) else f"{type(error).__name__}: {error}"
    report: dict[str, Any] = {"error": kind.__name__, "text": text}
    if isinstance(error, ValidationError):
        faults = [[f.path, f.expected, f.found, f.hint, f.count, f.rows] for f in error.errors]
        report |= {"text": error.subject, "faults": faults}
    data = json.dumps(report).encode()
    return Message(
        Header(wire.FAILED, len(data), 0, wire.digest_of(data)), data, torch.empty(0, device="cpu")
    )


def reported(descriptor: bytes, where: str) -> Exception:
    """The error that `failure` told of."""
    report = parse_json(descriptor, "its descriptor")
    name, text = member_of(report, "error", str), member_of(report, "text", str)
    if name != ValidationError.__name__:
        return next((k for k in _ERRORS if k.__name__ == name), RuntimeError)(f"{where}: {text}")
    try:
        faults = [
            Fault(tuple(path), expected, found, hint, count, tuple(rows))
            for path, expected, found, hint, count, rows in report["faults"]
        ]
    except (KeyError, TypeError, ValueError):
        raise Damage("its list of faults is damaged") from None
    return ValidationError(faults, f"{text or 'the record'}, {where}")


def refusal(damage: Damage, where: str) -> MessageError:
    """The error for a message that is refused."""
    return MessageError(f"the message {where} is refused: {damage}")


@contextlib.contextmanager
def explaining(where: str) -> Iterator[None]:
    """Say whose message is damaged."""
    try:
        yield
    except Damage as damage:
        raise refusal(damage, where) from None


def checked_limit(max_bytes: Any) -> int:
    """A user's `max_bytes`."""
    if type(max_bytes) is not int or not 0 <= max_bytes < 2**63:
        raise ValueError(f"max_bytes is a number of bytes, not {brief(max_bytes)}")
    return max_bytes


# Receiving


class _ClassUnpacker(Unpacker):
    """Makes records of the nodes that name a class, and of the outermost ones."""

    def __init__(
        self, plan: Plan, tensors: Sequence[Tensor], wanted: Any, where: str, receiver: Any
    ) -> None:
        super().__init__(Contents(plan, tensors), None)
        self._receiver = receiver
        self._wanted, self._where, self._depth = wanted, where, int(plan.stack is not None)

    def unpack_record(self, node: Any, path: Path, schema: Schema | None, parent: Shape) -> Any:
        is_outermost = len(path) == self._depth
        if not is_outermost and (schema is not None or "class" not in node or not path):
            return self._tree(node, path, schema, parent)
        cls = class_for(
            node.get("class"), self._wanted if is_outermost else Record._classes.plain, self._where
        )
        tree = self._tree(node, path, cls._schema, parent)
        return cls._adopt(tree, tree._batch, ValidationOptions())

    def _tree(self, node: Any, path: Path, schema: Schema | None, parent: Shape) -> Any:
        tree: Any = super().unpack_record(node, path, schema, parent)
        for key, child in undeclared_objects(node, schema).items():
            place = (*path, key)
            tree._data[key] = restored(
                self, child, place, tree._data[key], self._receiver, self._where
            )
        return tree


def decode(
    plan: Plan,
    tensors: Sequence[Tensor],
    wanted: Any,
    where: str,
    device: torch.device | None,
    receiver: Any = None,
) -> Any:
    """A record around a body's tensors, for a receiver of the class `wanted`.

    The `receiver` itself, if there is one, tells the types of objects that no class declares.
    """
    generation, builder = plan.builders.get(wanted, (-1, None))
    if generation == registry.generation and builder is not None:
        record = builder.build(tensors)
    else:
        generation = registry.generation
        unpacker = _ClassUnpacker(plan, tensors, wanted, where, receiver)
        with explaining(where):
            record = unpacker.unpack(plan.root, None)
            record = record if plan.stack is None else _restacked(record, plan.stack)
        places = {id(tensor): at for at, tensor in enumerate(tensors)}
        plan.builders[wanted] = generation, _Builder.of(record, plan.root, places)
    if device is None and plan.is_placed:
        device = tensors[0].device if tensors else CPU
    return record if device is None else record._moved(device)


def _restacked(tree: Tree, stack: dict[str, Any]) -> Any:
    members, dim = list(tree._data.values()), member_of(stack, "dim", int)
    if not (members and all([isinstance(member, Record) for member in members])):
        raise Damage("the members of its lazy stack are not records")
    if not 0 <= dim <= len(members[0]._batch):
        raise Damage(f"its lazy stack has no dimension {dim}")
    names = member_of(stack, "names", (list, type(None)))
    return Record._classes.lazy._from_members(
        members, dim, to_names(names, (0, *members[0]._batch))
    )


class _Builder(NamedTuple):
    """Makes a record like one that has passed its checks, around other tensors."""

    cls: Any
    batch: Shape
    traits: Any
    items: dict[str, Any]
    """A tensor's position, a builder, or metadata."""

    @staticmethod
    def of(record: Any, node: Any, places: dict[int, int]) -> _Builder | None:
        """None unless the descriptor alone settles all but the tensors' values."""
        schema, nodes, items = record._schema, node["entries"], dict[str, Any]()
        if record._members or record._data.keys() != nodes.keys():
            return None
        if schema and schema.check_values:
            return None
        for key, entry in record._data.items():
            if isinstance(entry, Branch):
                items[key] = _Builder.of(entry, nodes[key], places)
            elif isinstance(entry, MetaData) and type(entry._value) in IMMUTABLE:
                items[key] = entry
            else:
                items[key] = places.get(id(entry))
        if any([item is None for item in items.values()]):
            return None
        return _Builder(type(record), record._batch, record._traits, items)

    def build(self, tensors: Sequence[Tensor]) -> Any:
        """A record, with no checks."""
        data = {
            key: tensors[item]
            if type(item) is int
            else item.build(tensors)
            if type(item) is _Builder
            else item
            for key, item in self.items.items()
        }
        return new(self.cls, data, self.batch, self.traits)


class Reception:
    """One message from one peer. A transport fills each buffer that `frames` gives, in turn."""

    plan: Plan
    body: Tensor

    def __init__(
        self,
        where: str,
        limit: int,
        allocate: Callable[[Plan, torch.device], Tensor] | None = None,
        control: torch.device = CPU,
        accelerator: torch.device | None = None,
    ) -> None:
        self.where, self._limit, self._allocate = where, limit, allocate
        self._control, self._accelerator = control, accelerator
        self.refusal: Exception | None = None
        """Why the rest of it is being drained."""
        self.is_over = False
        """Whether all of it has been taken, so that the next message can be found."""

    def frames(self) -> Iterator[Tensor]:
        """Raises at the end for a message that is refused, which is taken but not kept."""
        with explaining(self.where):
            yield (first := wire.empty_buffer(wire.HEADER_BYTES, self._control).zero_())
            header = Header.parse(wire.as_bytes(first))
            device = self._accelerator if header.flags & wire.ON_DEVICE else self._control
            if device is None:
                raise Damage("its body is on an accelerator, which this transport cannot carry")
            pending = [(header.descriptor_bytes, self._control), (header.body_bytes, device)]
            try:
                header.check_size(wire.MAX_BYTES if header.flags & wire.FAILED else self._limit)
                text = wire.empty_buffer(*pending.pop(0)).zero_()
                yield from wire.frames_of(text)
                if header.flags & wire.FAILED:
                    header.check_descriptor(descriptor := wire.as_bytes(text))
                    raise reported(descriptor, f"nothing was sent {self.where}")
                self.plan = plan = header.plan(wire.as_bytes(text))
                if self._allocate is None:
                    self.body = wire.empty_buffer(plan.body_bytes, device)
                else:
                    self.body = self._allocate(plan, device)
            except Exception as error:
                self.refusal = refusal(error, self.where) if isinstance(error, Damage) else error
                if header.descriptor_bytes + header.body_bytes > _BELIEVABLE:
                    raise
                for nbytes, place in pending:
                    yield from _drain(nbytes, place)
                self.is_over = True
                raise
            seal = self.body[-wire.DIGEST_BYTES :].zero_()
            yield from wire.frames_of(self.body)
            self.is_over = True
            if wire.as_bytes(seal) != plan.digest:
                raise Damage(f"its body is truncated: it lacks some of {plan.body_bytes:,} bytes")
            header.check_body(self.body)


def _drain(nbytes: int, device: torch.device) -> Iterator[Tensor]:
    scratch = wire.empty_buffer(min(nbytes, wire.FRAME_BYTES), device)
    for start in range(0, nbytes, wire.FRAME_BYTES):
        yield scratch[: nbytes - start]
