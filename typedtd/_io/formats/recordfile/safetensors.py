"""The safetensors layout: a length, a JSON header, then every tensor's bytes without gaps."""

from __future__ import annotations

import abc
import contextlib
import math
import os
from collections.abc import Callable, Container, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...._base.errors import FileFormatError, brief
from ...._leaves import Shape
from ...._values import json
from ...atomic import reserve
from ...damage import LARGE, Damage, blaming, members, parse_shape
from ...raw import blocks
from .header import RECORD_KEY
from .sums import Sums, digits_for

MAX_HEADER = 100_000_000
"""Bytes. The safetensors package has the same limit."""

_LARGE_PIECE = 1 << 20  # bytes that are worth a second thread
_MANY = 1 << 16
_NOTES = "__metadata__"
_NOT_STRINGS = f"its header's {_NOTES} is not a map of strings"

_CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}
# Read but not written, as only recent readers know them.
_DTYPES = {code: dtype for dtype, code in _CODES.items()} | {
    "C64": torch.complex64,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
if hasattr(torch, "float4_e2m1fn_x2"):  # since torch 2.8
    _DTYPES["F4"] = torch.float4_e2m1fn_x2
_STRANGERS = {
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write",
    b"\x93NUMPY": "a NumPy array file",
    b"\x89HDF": "an HDF5 file, which from_h5 reads",
    b"PAR1": "a Parquet file",
    b"version ": "a Git LFS pointer; run `git lfs pull`",
}


def disguise(dtype: torch.dtype, shape: Shape) -> tuple[torch.dtype, Shape]:
    """A dtype and shape that any reader opens: complex numbers as pairs, rare dtypes as bytes."""
    if dtype in _CODES:
        return dtype, shape
    return (
        (dtype.to_real(), (*shape, 2))
        if dtype.is_complex
        else (torch.uint8, (*shape, dtype.itemsize))
    )


def write(
    file: BinaryIO,
    tensors: Mapping[str, Tensor],
    block: int,
    metadata: Callable[[dict[str, str]], dict[str, str]],
    data: Callable[[str], Iterable[Any]] | None = None,
    blank: Container[str] = (),
) -> None:
    """Write tensors. `metadata` gets their blocks' checksums, and gives text of one length for any.

    `data` gives a tensor's bytes by its name, where `tensors` only have its dtype and shape. Those
    named in `blank` are left as zeros.
    """
    # With the widest items first, every tensor is aligned although there are no gaps.
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    table, end = {}, 0
    for name in names:
        tensor = tensors[name]
        dtype, shape = disguise(tensor.dtype, tuple(tensor.shape))
        start, end = end, end + tensor.nbytes
        table[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}

    def header(checksums: dict[str, str]) -> bytes:
        text = json.compact({_NOTES: metadata(checksums), **table})
        text += " " * (-(8 + len(text)) % 64)
        if len(text) > MAX_HEADER:
            raise ValueError(
                f"the header would take {len(text):,} bytes, and the limit is {MAX_HEADER:,}; "
                "keep large values in tensors or NonTensor fields, not in metadata"
            )
        return len(text).to_bytes(8, "little") + text.encode()

    checksums = {name: "0" * digits_for(tensors[name].nbytes, block) for name in names}
    file.write(header(checksums))
    with ThreadPoolExecutor(1) as helper:
        for name in names:
            if name in blank:
                file.seek(tensors[name].nbytes, os.SEEK_CUR)
                continue
            sums = Sums(block)
            for piece in data(name) if data else blocks(tensors[name].detach()):
                _write_summing(file, piece, sums, helper)
            checksums[name] = sums.text()
    if blank:
        reserve(file, file.tell())
    file.seek(0)
    file.write(header(checksums))


def _write_summing(file: BinaryIO, piece: Any, sums: Sums, helper: ThreadPoolExecutor) -> None:
    """Write some bytes, and sum them; if they are many, both at once."""
    summing = None
    if len(piece) >= _LARGE_PIECE:
        with contextlib.suppress(RuntimeError):  # no thread starts once the interpreter is ending
            summing = helper.submit(sums.add, piece)
    file.write(piece)
    if summing is None:
        sums.add(piece)
    else:
        summing.result()


class StoredTensor(NamedTuple):
    """A tensor in a file."""

    dtype: torch.dtype
    shape: Shape
    start: int
    """In bytes from the start of the file."""
    stop: int

    @property
    def nbytes(self) -> int:
        """Its size."""
        return self.stop - self.start


Span: TypeAlias = tuple[str, int, int]
"""A tensor's name, and where some of its bytes start and stop in the file."""


class TensorFile(abc.ABC):
    """A safetensors file whose sizes and offsets have been checked."""

    def __init__(self, path: str, size: int) -> None:
        self.path, self.size = path, size
        self._copies: dict[int, torch.UntypedStorage] = {}
        """The tensors that are kept in memory, by their starts."""
        with self.explaining():
            self.metadata, self.tensors, start = self.read_header()
            self._check_coverage(start)

    @abc.abstractmethod
    def _read_bytes(self, start: int, stop: int) -> bytes:
        """Some of the header."""

    @abc.abstractmethod
    def _read_part(self, stored: StoredTensor, shape: Shape, start: int) -> Tensor:
        """Elements of a tensor that is not kept, from a place in the file on."""

    def close(self) -> None:  # noqa: B027
        """Let go of what is open."""

    def error(self, cause: str) -> FileFormatError:
        """The error that names this file and a cause."""
        return FileFormatError(f"{self.path}: {cause}")

    def explaining(self) -> contextlib.AbstractContextManager[None]:
        """Name this file in the damage that the block finds."""
        return blaming(self.path)

    def read_header(self) -> tuple[dict[str, str], dict[str, StoredTensor], int]:
        """The metadata, the tensors, and where their data starts."""
        length = self._read_header_length()
        start = 8 + length
        metadata: Any = {}
        tensors, room, empty = {}, self.size - start, 0
        for name, entry in members(self._read_bytes(8, start), "its header", _NOTES, _vet_note):
            if name == _NOTES:
                metadata = entry or {}
                if not isinstance(metadata, dict):
                    raise Damage(_NOT_STRINGS)
                continue
            tensors[name] = stored = _stored(name, entry, start)
            room -= stored.nbytes
            empty += not stored.nbytes
            if length <= LARGE:  # whose faults are named exactly, once all of it is known
                continue
            if room < 0:
                raise Damage("it is truncated, or its tensors overlap")
            if len(entry) > 3 or (empty > _MANY and RECORD_KEY not in metadata):
                raise Damage("its header is too long for what it describes")
        for at, note in enumerate(metadata.values()):
            _vet_note(at, note)
        return metadata, tensors, start

    def _read_header_length(self) -> int:
        head = self._read_bytes(0, 9)
        length = int.from_bytes(head[:8], "little")
        if len(head) < 9:
            raise Damage(f"it is truncated: {self.size} bytes are too few for a safetensors file")
        if head[8:] != b"{" or length > MAX_HEADER:
            for magic, stranger in _STRANGERS.items():
                if head.startswith(magic):
                    raise Damage(f"it is not a safetensors file, but {stranger}")
        if length > MAX_HEADER:
            raise Damage(
                f"it is not a safetensors file, or its header is over the limit of "
                f"{MAX_HEADER:,} bytes (it would have {length:,})"
            )
        if 8 + length > self.size:
            raise Damage(f"it is truncated: its header has {self.size - 8:,} of {length:,} bytes")
        return length

    def _check_coverage(self, end: int) -> None:
        for name, stored in sorted(self.tensors.items(), key=lambda item: item[1][2:]):
            if stored.start != end:
                flaw = "overlaps another tensor" if stored.start < end else "follows a gap"
                raise Damage(f"the data of {brief(name)} {flaw}")
            end = stored.stop
            if end > self.size:
                total = max(stored.stop for stored in self.tensors.values())
                raise Damage(
                    f"it is truncated: it has {self.size:,} of {total:,} bytes, "
                    f"and ends in {brief(name)}"
                )
        if end != self.size:
            raise Damage(f"it has {self.size - end:,} bytes after its last tensor")

    @property
    def is_kept(self) -> bool:
        """Whether reads give memory that does not depend on the file."""
        return bool(self._copies)

    def read(self, stored: StoredTensor, shape: Shape, first: int = 0) -> Tensor:
        """A tensor of `shape` from the elements from `first` on."""
        if 0 in shape:
            return torch.empty(shape, dtype=stored.dtype, device="cpu")
        if stored.start in self._copies:
            return tensor_in(self._copies[stored.start], stored.dtype, first, shape)
        return self._read_part(stored, shape, stored.start + first * stored.dtype.itemsize)


def tensor_in(storage: Any, dtype: torch.dtype, first: int, shape: Shape) -> Tensor:
    """A view of a storage's elements from `first` on."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, first, shape)  # type: ignore[call-overload, no-any-return]


def _vet_note(at: int, note: Any) -> None:
    if not isinstance(note, str):
        raise Damage(_NOT_STRINGS)
    if at >= _MANY:
        raise Damage(f"its header's {_NOTES} has more than {_MANY:,} members")


def _stored(name: str, entry: Any, base: int) -> StoredTensor:
    if not isinstance(entry, dict) or not {"dtype", "shape", "data_offsets"} <= entry.keys():
        raise Damage(f"the entry of {brief(name)} lacks a dtype, a shape or data_offsets")
    dtype = _DTYPES.get(entry["dtype"]) if isinstance(entry["dtype"], str) else None
    if dtype is None:
        raise Damage(f"{brief(name)} has the unsupported dtype {brief(entry['dtype'])}")
    shape, span = parse_shape(entry["shape"], "the shape", name), entry["data_offsets"]
    if dtype is _DTYPES.get("F4"):  # the file counts numbers, and torch pairs of them
        if not shape or shape[-1] % 2:
            raise Damage(f"{brief(name)} is F4 {list(shape)}, and torch needs an even last size")
        shape = (*shape[:-1], shape[-1] // 2)
    if not (
        isinstance(span, list) and len(span) == 2 and all(type(n) is int and n >= 0 for n in span)
    ):
        raise Damage(f"the data_offsets of {brief(name)} are {brief(span)}")
    needed = math.prod(shape) * dtype.itemsize
    if span[1] - span[0] != needed:
        raise Damage(
            f"{brief(name)} has {brief(span[1] - span[0])} bytes, and its dtype {entry['dtype']} "
            f"and shape {list(shape)} need {needed}"
        )
    return StoredTensor(dtype, shape, base + span[0], base + span[1])
