"""A safetensors file at a URL, of which only what is read is fetched."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ...._leaves import Shape
from ...raw import check_room, new_bytes
from ...remote import Remote
from .blocks import Blocks, Cache, Expected
from .ranges import Ranges
from .safetensors import Span, StoredTensor, TensorFile, tensor_in
from .sums import SMALL_FILE, block_size, digits_for

_USUAL_HEADER = 1 << 13  # bytes, without the checksums of blocks
_CACHE_BYTES = 1 << 27


class FetchedFile(TensorFile):
    """Opening it fetches its header. It holds no connection."""

    def __init__(self, remote: Remote) -> None:
        self._ranges = ranges = Ranges(remote)
        size = ranges.size
        guess = size if size <= SMALL_FILE else _USUAL_HEADER + digits_for(size, block_size(size))
        [self._head] = ranges.fetch([(0, guess)])
        super().__init__(ranges.path, size)
        self._names = {each.start: name for name, each in self.tensors.items() if each.nbytes}
        self.expect(None)

    def _read_bytes(self, start: int, stop: int) -> bytes:
        if stop > len(self._head):
            [rest] = self._ranges.fetch([(len(self._head), stop)])
            self._head = memoryview(b"".join([self._head, rest]))
        return bytes(self._head[start:stop])

    def expect(self, expected: Expected | None) -> None:
        """Have all that is fetched from now on compared with these checksums."""
        self.blocks, self._cache = Blocks(self._ranges, self.tensors, expected), Cache(_CACHE_BYTES)
        self._copies.clear()

    def keep(self, names: Iterable[str]) -> None:
        """Fetch whole tensors into memory, for the next reads to give."""
        sizes = {name: self.tensors[name].nbytes for name in names}
        check_room(self.path, sum(sizes.values()))
        copies = {name: new_bytes(nbytes) for name, nbytes in sizes.items() if nbytes}
        for name, at, piece in self.blocks.stream(sizes):
            copies[name].numpy().data[at : at + len(piece)] = piece
        for name, copy in copies.items():
            self._copies[self.tensors[name].start] = copy.untyped_storage()

    def prefetch(self, spans: Sequence[Span]) -> None:
        """Fetch at once what the next reads would fetch one after another."""
        nbytes = sum([stop - start for _, start, stop in spans])
        check_room(self.path, 2 * nbytes)
        self._cache.capacity = max(self._cache.capacity, 2 * nbytes)
        self.blocks.gather(spans, self._cache)

    def _read_part(self, stored: StoredTensor, shape: Shape, start: int) -> Tensor:
        span = self._names[stored.start], start, start + math.prod(shape) * stored.dtype.itemsize
        [data] = self.blocks.read([span], self._cache)
        storage = torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
        return tensor_in(storage, stored.dtype, 0, shape)
