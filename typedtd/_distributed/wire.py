"""The wire format: a header, a descriptor and a body, in frames. It knows no record class.

docs/reference/wire-format.md describes it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import math
import struct
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from .._base.dtypes import dtype_name
from .._base.errors import Fault, LockedError, MessageError, ValidationError, brief
from .._io.damage import Damage, member_of, parse_json, parse_shape
from .._io.formats.recordfile.safetensors import MAX_HEADER, StoredTensor
from .._io.formats.recordfile.unpacker import Unpacker, parse_form
from .._leaves import Shape
from .._values import json
from . import MAX_BYTES as MAX_BYTES

MAGIC: Final = b"TTDW"
VERSION: Final = 1
FRAME_BYTES = 1 << 26
"""Between two peers, a descriptor or a body travels in pieces of this size."""

FAILED: Final = 1
"""The sender has no record, and the descriptor says why."""
ON_DEVICE: Final = 2
"""The body travels in the accelerator's memory."""
DOUBTFUL: Final = 4
"""A receiver with the sender's schema may still refuse it."""
CHECKED: Final = 8
"""The header has the body's checksum."""

DIGEST_BYTES: Final = 8
NOTHING: Final = bytes(DIGEST_BYTES)

_FIELDS = struct.Struct("<4sHHQQ8s8sI")
HEADER_BYTES: Final = _FIELDS.size + 4

_CACHED_BYTES = 1 << 18

CPU = torch.device("cpu")

_BELIEVABLE = 1 << 40  # bytes. No sender has more, so draining them would be waiting for ever.


def digest_of(data: bytes) -> bytes:
    """What two processes compare in place of the data."""
    return hashlib.blake2b(data, digest_size=DIGEST_BYTES).digest()


class Header(NamedTuple):
    """What a receiver learns first."""

    flags: int = 0
    descriptor_bytes: int = 0
    body_bytes: int = 0
    digest: bytes = NOTHING
    """Of the descriptor."""
    schema: bytes = NOTHING
    """A fingerprint; zeros for a plain record."""
    checksum: int = 0
    """The CRC-32 of the body, if it is `CHECKED`."""

    def with_checksum(self, body: Tensor) -> Header:
        """This header for a body in host memory. Reading another would stall its device."""
        if self.flags & (ON_DEVICE | FAILED):
            return self
        return self._replace(flags=self.flags | CHECKED, checksum=zlib.crc32(body.numpy().data))

    def packed(self) -> bytes:
        """As it is sent."""
        fields = _FIELDS.pack(MAGIC, VERSION, *self)
        return fields + zlib.crc32(fields).to_bytes(4, "little")

    @staticmethod
    def parse(data: bytes) -> Header:
        """The inverse of `packed`."""
        if not data.startswith(MAGIC):
            raise Damage(f"it is not a typedtd message: it starts with {brief(data[:4])}")
        fields, crc = data[: _FIELDS.size], data[_FIELDS.size :]
        if (version := int.from_bytes(data[4:6], "little")) != VERSION:
            raise Damage(
                f"its wire version is {version}, and this typedtd reads version {VERSION}; "
                "use one release on all sides"
            )
        if crc != zlib.crc32(fields).to_bytes(4, "little"):
            raise Damage("its header is truncated or damaged: it fails its checksum")
        return Header(*_FIELDS.unpack(fields)[2:])

    def check_size(self, limit: int) -> None:
        """Refuse what is too large."""
        if self.descriptor_bytes > MAX_HEADER:
            raise Damage(
                f"its descriptor has {self.descriptor_bytes:,} bytes, and the limit is "
                f"{MAX_HEADER:,}; keep large values in tensors or NonTensor fields"
            )
        if (size := self.descriptor_bytes + self.body_bytes) > limit:
            raise Damage(f"it has {size:,} bytes, and the receiver's max_bytes is {limit:,}")

    def check_descriptor(self, descriptor: bytes) -> None:
        """Refuse another descriptor than the one announced."""
        if digest_of(descriptor) != self.digest:
            raise Damage("its descriptor is truncated or damaged: it fails its checksum")

    def check_body(self, body: Tensor) -> None:
        """Refuse another body than the one announced."""
        if self.flags & CHECKED and zlib.crc32(body.numpy(force=True).data) != self.checksum:
            raise Damage("its body is damaged: it fails its checksum")

    def plan(self, descriptor: bytes) -> Plan:
        """The descriptor that follows this header, checked."""
        self.check_descriptor(descriptor)
        plan = plan_of(descriptor)
        if plan.body_bytes != self.body_bytes:
            raise Damage(
                f"its body has {self.body_bytes:,} bytes, and its tensors need {plan.body_bytes:,}"
            )
        return plan


class Arrangement:
    """Tensors end to end in one buffer. The widest items come first, so all are aligned."""

    def __init__(self, forms: Iterable[tuple[torch.dtype, Shape]]) -> None:
        self.forms = forms = tuple(forms)
        kinds = [(-d.itemsize, dtype_name(d), bool(shape), shape[1:]) for d, shape in forms]
        order = sorted(range(len(forms)), key=kinds.__getitem__)
        self._positions = sorted(range(len(forms)), key=order.__getitem__)
        self._groups: list[tuple[torch.dtype, int, Shape, list[int], bool]] = []
        self.spans = [(0, 0)] * len(forms)
        self.runs: dict[torch.dtype, slice] = {}
        """The bytes that hold each dtype."""
        end = 0
        for _, members in itertools.groupby(order, kinds.__getitem__):
            start, lengths = end, []
            for at in members:
                dtype, shape = forms[at]
                self.spans[at] = end, (end := end + math.prod(shape) * dtype.itemsize)
                lengths.append(shape[0] if shape else 1)
            whole = (sum(lengths), *shape[1:])
            parse_shape(list(whole), "the shape of its tensors together")
            self._groups.append((dtype, start // dtype.itemsize, whole, lengths, not shape))
            self.runs[dtype] = slice(self.runs.get(dtype, slice(start, end)).start, end)
        self.nbytes = end

    def views(self, buffer: Tensor) -> list[Tensor]:
        """The tensors in a buffer that starts its storage. Each has its own version counter."""
        storage, device = buffer.untyped_storage(), buffer.device
        found: list[Tensor] = []
        for dtype, offset, shape, lengths, are_scalars in self._groups:
            whole = torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, ())
            parts = whole.unsafe_split_with_sizes(lengths)
            found += [part.squeeze_() for part in parts] if are_scalars else parts
        return [found[at] for at in self._positions]


class Plan:
    """A descriptor that has been checked, without allocating anything that it asks for."""

    def __init__(self, descriptor: bytes) -> None:
        document = parse_json(descriptor, "its descriptor")
        self.descriptor, self.digest = descriptor, digest_of(descriptor)
        self.root: dict[str, Any] = member_of(document, "tree", dict)
        self.batch = parse_shape(self.root.get("batch"), "the batch size")
        self.stack: dict[str, Any] | None = member_of(document, "stack", (dict, type(None)))
        """How the entries make a lazy stack, if they are its members."""
        self.is_placed = document.get("placed") is True
        """Whether the record has a device."""
        forms = {n: parse_form(n, form) for n, form in member_of(document, "tensors", dict).items()}
        self.arrangement = Arrangement(forms.values())
        self.body_bytes = self.arrangement.nbytes + DIGEST_BYTES
        self.tensors = {
            name: StoredTensor(*form, *span)
            for (name, form), span in zip(forms.items(), self.arrangement.spans, strict=True)
        }
        self.is_cached = len(descriptor) <= _CACHED_BYTES
        self.templates: dict[Any, Any] = {}
        """For the layer above: how it has made records from this plan."""
        Unpacker(Contents(self, ()), None, hollow=True).unpack(self.root, None)

    @functools.cached_property
    def seal(self) -> Tensor:
        """What a body ends with, which shows that all of it has arrived."""
        return as_buffer(self.digest)

    @functools.cached_property
    def offsets(self) -> list[int]:
        """The positions of the tensors that divide ragged fields into rows."""
        names = {note["offsets"] for note in _leaves_in(self.root) if "axis" in note}
        return [at for at, name in enumerate(self.tensors) if name in names]

    @functools.cached_property
    def dense(self) -> Collection[str]:
        """The names of the tensors whose shapes a record to receive into already has."""
        return {note["tensor"]: None for note in _leaves_in(self.root) if "tensor" in note}


def _leaves_in(note: dict[str, Any]) -> list[dict[str, Any]]:
    leaves: list[dict[str, Any]] = []
    for child in note["entries"].values():
        leaves += _leaves_in(child) if child["kind"] == "record" else [child]
    return leaves


_cached_plan = functools.lru_cache(maxsize=64)(Plan)


def plan_of(descriptor: bytes) -> Plan:
    """One object for each descriptor that comes again."""
    return _cached_plan(descriptor) if len(descriptor) <= _CACHED_BYTES else Plan(descriptor)


class Contents:
    """A message's tensors, as the source of an `Unpacker`."""

    def __init__(self, plan: Plan, tensors: Sequence[Tensor]) -> None:
        self.path, self.batch, self.tensors = "the message", plan.batch, plan.tensors
        self.owners: dict[str, tuple[str, ...]] = {}
        self.shared_bytes: dict[str, int] = {}
        self._found = dict(zip(plan.tensors.values(), tensors, strict=False))

    def tensor(self, stored: StoredTensor, shape: Shape, first: int) -> Tensor:
        """A message is read whole, so this is all of a tensor."""
        return self._found[stored]


def as_buffer(data: bytes) -> Tensor:
    """A copy of bytes, to send."""
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else empty_buffer(0)


def empty_buffer(nbytes: int, device: torch.device | str = "cpu") -> Tensor:
    """Room to receive into."""
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def as_bytes(buffer: Tensor) -> bytes:
    """The inverse of `as_buffer`."""
    return buffer.numpy(force=True).tobytes()


def frames_of(buffer: Tensor) -> Sequence[Tensor]:
    """The pieces in which a buffer travels."""
    size = buffer.numel()
    return buffer.split(FRAME_BYTES) if size > FRAME_BYTES else [buffer] * bool(size)  # type: ignore[no-untyped-call]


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
        header, descriptor = map(as_buffer, (first, self.descriptor))
        frames = frames_of(descriptor.to(control))
        return [header.to(control), *frames, *frames_of(self.body)]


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
        Header(FAILED, len(data), 0, digest_of(data)), data, torch.empty(0, device="cpu")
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
            yield (first := empty_buffer(HEADER_BYTES, self._control).zero_())
            header = Header.parse(as_bytes(first))
            device = self._accelerator if header.flags & ON_DEVICE else self._control
            if device is None:
                raise Damage("its body is on an accelerator, which this transport cannot carry")
            pending = [(header.descriptor_bytes, self._control), (header.body_bytes, device)]
            try:
                header.check_size(MAX_BYTES if header.flags & FAILED else self._limit)
                text = empty_buffer(*pending.pop(0)).zero_()
                yield from frames_of(text)
                if header.flags & FAILED:
                    header.check_descriptor(descriptor := as_bytes(text))
                    raise reported(descriptor, f"nothing was sent {self.where}")
                self.plan = plan = header.plan(as_bytes(text))
                if self._allocate is None:
                    self.body = empty_buffer(plan.body_bytes, device)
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
            seal = self.body[-DIGEST_BYTES:].zero_()
            yield from frames_of(self.body)
            self.is_over = True
            if as_bytes(seal) != plan.digest:
                raise Damage(f"its body is truncated: it lacks some of {plan.body_bytes:,} bytes")
            header.check_body(self.body)


def _drain(nbytes: int, device: torch.device) -> Iterator[Tensor]:
    scratch = empty_buffer(min(nbytes, FRAME_BYTES), device)
    for start in range(0, nbytes, FRAME_BYTES):
        yield scratch[: nbytes - start]
