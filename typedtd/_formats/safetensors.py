"""The safetensors layout: a length, a JSON header, then every tensor's bytes without gaps."""

from __future__ import annotations

import errno
import json
import math
import os
import stat
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from .._errors import FileFormatError, brief
from .._keys import MAX_DEPTH
from .._leaves import Shape
from .atomic import reserve
from .maps import FilePath as FilePath
from .maps import Map, mapped_tensor, private_map

MAX_HEADER = 100_000_000
"""Bytes. The safetensors package has the same limit."""

_BLOCK = 1 << 24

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
    metadata: Callable[[dict[str, int]], dict[str, str]],
    data: Callable[[str], Iterable[Any]] | None = None,
    blank: Container[str] = (),
) -> None:
    """Write tensors. `metadata` gets their checksums, and gives text of one length for any.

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

    def header(checksums: dict[str, int]) -> bytes:
        text = json.dumps({"__metadata__": metadata(checksums), **table}, separators=(",", ":"))
        text += " " * (-(8 + len(text)) % 64)
        if len(text) > MAX_HEADER:
            raise ValueError(
                f"the header would take {len(text):,} bytes, and the limit is {MAX_HEADER:,}; "
                "keep large values in tensors or NonTensor fields, not in metadata"
            )
        return len(text).to_bytes(8, "little") + text.encode()

    checksums = dict.fromkeys(names, 0)
    file.write(header(checksums))
    with ThreadPoolExecutor(1) as helper:
        for name in names:
            if name in blank:
                file.seek(tensors[name].nbytes, os.SEEK_CUR)
                continue
            for block in data(name) if data else blocks(tensors[name].detach()):
                checksums[name] = _write_summing(file, block, checksums[name], helper)
    if blank:
        reserve(file, file.tell())
    file.seek(0)
    file.write(header(checksums))


def _write_summing(file: BinaryIO, block: Any, checksum: int, helper: ThreadPoolExecutor) -> int:
    """Write a block, and carry a checksum over it; for a large one, both at once."""
    if len(block) < _BLOCK // 16:
        file.write(block)
        return zlib.crc32(block, checksum)
    summing = helper.submit(zlib.crc32, block, checksum)
    file.write(block)
    return summing.result()


def blocks(tensor: Tensor) -> Iterator[memoryview]:
    """A tensor's bytes in row order, never copying more than a block of them at a time."""
    if tensor.nbytes > _BLOCK:
        rows = _BLOCK * len(tensor) // tensor.nbytes
        for part in tensor.split_with_sizes(_sizes(len(tensor), rows)) if rows else tensor.unbind():
            yield from blocks(part)
    elif tensor.nbytes:
        tensor = tensor.resolve_conj().resolve_neg()
        if not tensor.is_complex():  # some dtypes cannot even be copied, but integers can
            tensor = tensor.view(_INTEGERS[tensor.itemsize])
        flat = tensor.cpu().contiguous().as_strided((tensor.numel(),), (1,))
        yield flat.view(torch.uint8).numpy().data


_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _sizes(total: int, step: int) -> list[int]:
    return [min(step, total - start) for start in range(0, total, step)]


class Stored(NamedTuple):
    """A tensor in a file."""

    dtype: torch.dtype
    shape: Shape
    start: int
    """In bytes from the start of the file."""
    stop: int


class Damage(Exception):  # noqa: N818
    """Becomes a FileFormatError once the file's name is known."""


def parse_json(text: str | bytes, what: str) -> Any:
    """JSON in which no key is repeated."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members:
                raise Damage(f"{what} has the key {brief(key)} twice")
            members[key] = value
        return members

    try:
        return json.loads(
            text if isinstance(text, str) else text.decode(), object_pairs_hook=unique
        )
    except RecursionError:
        raise Damage(f"{what} nests more than {MAX_DEPTH} levels deep") from None
    except ValueError as error:
        raise Damage(f"{what} is not JSON ({error})") from None


def parse_shape(value: Any, what: str) -> Shape:
    """A list of sizes that torch can make a tensor of."""
    if not (
        isinstance(value, list)
        and len(value) <= MAX_DEPTH
        and all(type(size) is int and size >= 0 for size in value)
        and math.prod(size or 1 for size in value) < 2**59
    ):
        raise Damage(f"{what} is {brief(value)}, which is not a possible shape")
    return tuple(value)


class TensorFile:
    """A safetensors file whose sizes and offsets have been checked."""

    def __init__(self, path: FilePath) -> None:
        self.path = os.fspath(path)
        mode = os.stat(self.path).st_mode  # noqa: PTH116
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.path)
        if not stat.S_ISREG(mode):
            raise self.error("it is not a regular file")
        self._file = open(self.path, "rb")  # noqa: PTH123, SIM115
        self._stat = os.fstat(self._file.fileno())
        self._map: torch.UntypedStorage | None = None
        self._shared: torch.UntypedStorage | None = None
        self._allowance = 0
        self.size = self._stat.st_size
        self.metadata: dict[str, str] = {}
        self.tensors: dict[str, Stored] = {}
        try:
            self._read_header()
        except Damage as damage:
            self.close()
            raise self.error(str(damage)) from None

    def close(self) -> None:
        """Tensors that were read stay valid."""
        self._file.close()

    def error(self, cause: str) -> FileFormatError:
        """The error that names this file and a cause."""
        return FileFormatError(f"{self.path}: {cause}")

    def _read_header(self) -> None:
        head = self._file.read(9)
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
        self._file.seek(8)
        header = parse_json(self._file.read(length), "its header")
        if not isinstance(header, dict):
            raise Damage("its header is not a JSON object")
        self.metadata = header.pop("__metadata__", None) or {}
        if not isinstance(self.metadata, dict) or not all(
            isinstance(v, str) for v in self.metadata.values()
        ):
            raise Damage("its header's __metadata__ is not a map of strings")
        self.tensors = {name: _stored(name, entry, 8 + length) for name, entry in header.items()}
        self._check_coverage(8 + length)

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

    def share(self) -> Map:
        """Have writes to the tensors that are read from now on reach the file."""
        mapped = Map(self.path, (self._stat.st_dev, self._stat.st_ino))
        self._shared = mapped.storage()
        return mapped

    def allow(self, nbytes: int) -> None:
        """Have the next reads copy this many bytes at most. Past that, they map the file."""
        self._allowance, self._map = nbytes, None

    def read(self, stored: Stored, shape: Shape, first: int = 0) -> Tensor:
        """A tensor of `shape` from the elements from `first` on. Unless shared, it is private."""
        dtype = stored.dtype
        start, nbytes = stored.start + first * dtype.itemsize, math.prod(shape) * dtype.itemsize
        if nbytes == 0:
            return torch.empty(shape, dtype=dtype, device="cpu")
        if self._shared is not None:
            if start % dtype.itemsize:
                raise self.error(
                    "its tensors are not aligned, and cannot be mapped; load and save it"
                )
            return mapped_tensor(self._shared, dtype, start // dtype.itemsize, shape)
        if nbytes <= self._allowance or start % dtype.itemsize:
            self._allowance = max(self._allowance - nbytes, 0)
            data = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            self._fill(data.numpy().data, start)
            storage = data.untyped_storage()
        else:
            storage = self._mapped()[start : start + nbytes]
        tensor: Any = torch.empty(0, dtype=dtype, device="cpu")
        return tensor.set_(storage, 0, shape)  # type: ignore[no-any-return]

    def checksum(self, stored: Stored, advance: Callable[[int], object]) -> int:
        """The CRC-32 of a tensor's bytes. `advance` hears how many have been read."""
        total, buffer = 0, memoryview(bytearray(min(1 << 20, stored.stop - stored.start)))
        for start in range(stored.start, stored.stop, 1 << 20):
            block = buffer[: stored.stop - start]
            self._fill(block, start)
            total = zlib.crc32(block, total)
            advance(len(block))
        return total

    def _fill(self, buffer: memoryview, start: int) -> None:
        self._file.seek(start)
        if self._file.readinto(buffer) != len(buffer):
            raise self.error("it was truncated while it was being read")

    def _mapped(self) -> torch.UntypedStorage:
        if self._map is None:
            # The latter is for a file that a save has just replaced, or that is larger than memory.
            self._map = self._map_by_name() or private_map(self._file.fileno(), self.size)
        return self._map

    def _map_by_name(self) -> torch.UntypedStorage | None:
        """Preferred, as this map holds no file descriptor open."""
        try:
            storage = torch.UntypedStorage.from_file(self.path, False, self.size)
            unchanged = os.path.samestat(os.stat(self.path), self._stat)  # noqa: PTH116
        except (RuntimeError, OSError, ValueError):
            return None
        return storage if unchanged else None  # type: ignore[return-value]


def _stored(name: str, entry: Any, base: int) -> Stored:
    if not isinstance(entry, dict) or not {"dtype", "shape", "data_offsets"} <= entry.keys():
        raise Damage(f"the entry of {brief(name)} lacks a dtype, a shape or data_offsets")
    dtype = _DTYPES.get(entry["dtype"]) if isinstance(entry["dtype"], str) else None
    if dtype is None:
        raise Damage(f"{brief(name)} has the unsupported dtype {brief(entry['dtype'])}")
    shape, span = parse_shape(entry["shape"], f"the shape of {brief(name)}"), entry["data_offsets"]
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
    return Stored(dtype, shape, base + span[0], base + span[1])
