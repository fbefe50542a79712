"""Parts of a remote file's tensors, which are fetched and verified a block at a time."""

from __future__ import annotations

import zlib
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

from ...._base.errors import FileFormatError
from ...._base.processes import fork_safe_lock
from .ranges import REQUEST_BYTES, Ranges
from .safetensors import Span, StoredTensor
from .seal import not_closed
from .sums import DIGITS, WHOLE, Sums, block_size


class Cache:
    """The blocks that were used last, of any number of files. Threads may share it."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._nbytes = capacity, 0
        self._blocks: OrderedDict[Hashable, bytes] = OrderedDict()
        self._lock = fork_safe_lock()

    def get(self, key: Hashable) -> bytes | None:
        """A block, if it is still here."""
        with self._lock:
            if key in self._blocks:
                self._blocks.move_to_end(key)
            return self._blocks.get(key)

    def put(self, key: Hashable, block: bytes) -> None:
        """Keep a block, in place of the oldest if there is no room."""
        with self._lock:
            self._nbytes += len(block) - len(self._blocks.pop(key, b""))
            self._blocks[key] = block
            while self._nbytes > self.capacity:
                self._nbytes -= len(self._blocks.popitem(last=False)[1])


class Expected(NamedTuple):
    """What a file's header says of its data."""

    block: int
    sums: Mapping[str, str]
    """By tensor."""
    fields: Mapping[str, str]
    """What an error calls each tensor."""
    is_open: bool
    """Whether the file was copied while it was mapped for writing."""


class Blocks:
    """Gives no byte before it has passed its checksum; or without any, if the file has changed.

    A tensor of an old version has one checksum. It is fetched whole at its first use, and the
    checksums of its blocks are learnt from that.
    """

    def __init__(
        self, ranges: Ranges, tensors: Mapping[str, StoredTensor], expected: Expected | None
    ) -> None:
        self._ranges, self._tensors, self._expected = ranges, tensors, expected
        self._block, self._sums = min(block_size(ranges.size), REQUEST_BYTES), dict[str, str]()
        if expected and expected.block != WHOLE:
            self._block, self._sums = expected.block, dict(expected.sums)
        self._token = object()  # for the cache, which must not keep this alive

    def stream(self, names: Iterable[str]) -> Iterator[tuple[str, int, memoryview]]:
        """Whole tensors in pieces, each with its place in its tensor. Use none before the end."""
        tensors = sorted([(self._tensors[name][2:], name) for name in names])
        pieces = [
            (name, at, min(at + REQUEST_BYTES, stop))
            for (start, stop), name in tensors
            for at in range(start, stop, REQUEST_BYTES)
        ]
        expected, replies = self._expected, self._ranges.fetch([piece[1:] for piece in pieces])
        sums = {name: Sums(expected.block) for _, name in tensors} if expected else {}
        for (name, start, _), data in zip(pieces, replies, strict=True):
            if expected:
                sums[name].add(data)
            yield name, start - self._tensors[name].start, data
        if expected is None:
            self._ranges.check_unchanged()
        elif damaged := [name for name in sums if sums[name].text() != expected.sums[name]]:
            self._refuse(expected, damaged)

    def read(self, spans: Sequence[Span], cache: Cache) -> list[bytearray]:
        """The bytes of each span."""
        found, block = self.gather(spans, cache), self._block
        return [
            bytearray().join(
                [
                    memoryview(found[at])[max(start - at, 0) : min(stop - at, block)]
                    for at in self._blocks_in(name, start, stop)
                ]
            )
            for name, start, stop in spans
        ]

    def gather(self, spans: Sequence[Span], cache: Cache) -> dict[int, bytes]:
        """The blocks that some spans touch, by where they start. The cache gets them too."""
        owners = {at: span[0] for span in spans for at in self._blocks_in(*span)}
        if self._expected and (unknown := set(owners.values()) - self._sums.keys()):
            self._learn(unknown, cache)
        found = {at: block for at in owners if (block := cache.get((self._token, at)))}
        missing = sorted(owners.keys() - found.keys())
        stops = [min(at + self._block, self._tensors[owners[at]].stop) for at in missing]
        replies = self._ranges.fetch(zip(missing, stops, strict=True))
        fetched = dict(zip(missing, map(bytes, replies), strict=True))
        if self._expected:
            damaged = [owners[at] for at in missing if not self._fits(owners[at], at, fetched[at])]
            if damaged:
                self._refuse(self._expected, damaged)
        elif fetched:
            self._ranges.check_unchanged()
        for at, block in fetched.items():
            cache.put((self._token, at), block)
        return found | fetched

    def _blocks_in(self, name: str, start: int, stop: int) -> range:
        first = start - (start - self._tensors[name].start) % self._block
        return range(first if start < stop else stop, stop, self._block)

    def _fits(self, name: str, start: int, block: bytes) -> bool:
        at = (start - self._tensors[name].start) // self._block * DIGITS
        return self._sums[name][at : at + DIGITS] == f"{zlib.crc32(block):08x}"

    def _learn(self, names: set[str], cache: Cache) -> None:
        """Verify whole tensors. The cache gets as much of them as it can hold."""
        sums, room = {name: Sums(self._block) for name in names}, cache.capacity
        held: dict[int, bytes] = {}
        for name, offset, data in self.stream(names):
            sums[name].add(data)
            if (room := room - len(data)) >= 0:
                start = self._tensors[name].start + offset
                for at in range(0, len(data), self._block):
                    held[start + at] = bytes(data[at : at + self._block])
        self._sums |= {name: sums[name].text() for name in names}
        for at, block in held.items():
            cache.put((self._token, at), block)

    def _refuse(self, expected: Expected, damaged: list[str]) -> NoReturn:
        self._ranges.check_unchanged()
        if expected.is_open:
            raise not_closed(self._ranges.path)
        fields = ", ".join(dict.fromkeys([expected.fields[name] for name in damaged]))
        raise FileFormatError(f"{self._ranges.path}: the data of {fields} fails its checksum")
