"""The wire format: a header, a descriptor and a body. docs/distributed.md describes it."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from .._base.dtypes import dtype_name
from .._base.errors import brief
from .._io.damage import Damage, member_of, parse_json, parse_shape
from .._io.formats.recordfile.safetensors import MAX_HEADER, StoredTensor
from .._io.formats.recordfile.unpacker import Unpacker, parse_form
from .._leaves import Shape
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
        self.builders: dict[Any, Any] = {}
        """For the layer above: how it has made records from this plan."""
        Unpacker(Contents(self, ()), None, hollow=True).unpack(self.root, None)

    @functools.cached_property
    def seal(self) -> Tensor:
        """What a body ends with, which shows that all of it has arrived."""
        return as_buffer(self.digest)

    @functools.cached_property
    def offsets(self) -> list[int]:
        """The positions of the tensors that divide ragged fields into rows."""
        names = set(_offsets_in(self.root))
        return [at for at, name in enumerate(self.tensors) if name in names]


def _offsets_in(node: dict[str, Any]) -> list[str]:
    names = []
    for child in node["entries"].values():
        if child["kind"] == "ragged":
            names.append(child["offsets"])
        elif child["kind"] == "record":
            names += _offsets_in(child)
    return names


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
