"""A safetensors file on a disk, which is read or mapped."""

from __future__ import annotations

import errno
import io
import math
import os
import stat
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ...._base.errors import FileFormatError
from ...._leaves import Shape
from ...mapped_tensors import mapped_tensor
from ...maps import private_storage
from ...paths import FilePath, local
from ...raw import check_room, fill, new_bytes, stamp_of
from .safetensors import StoredTensor, TensorFile, tensor_in
from .sums import WHOLE, Sums

_STEP = 1 << 20  # bytes that are read at a time, and summed while they are in the processor's cache


class LocalFile(TensorFile):
    """It is open until it is closed."""

    def __init__(self, path: FilePath, descriptor: int | None = None) -> None:
        """`descriptor` is the file, if it is open already."""
        path = local(path)
        mode = os.stat(path if descriptor is None else descriptor).st_mode  # noqa: PTH116
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if not stat.S_ISREG(mode):
            raise FileFormatError(f"{path}: it is not a regular file")
        self._file = io.FileIO(path if descriptor is None else os.dup(descriptor))
        self.status = os.fstat(self.fileno())
        self.identity = self.status.st_dev, self.status.st_ino
        self._map: torch.UntypedStorage | None = None
        self._shared: torch.UntypedStorage | None = None
        self._allowance = 0
        try:
            super().__init__(path, self.status.st_size)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Tensors that were read stay valid."""
        self._file.close()

    def fileno(self) -> int:
        """Its descriptor."""
        return self._file.fileno()

    def _read_bytes(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)

    def check_unchanged(self) -> None:
        """Refuse what has been read, if the file has been written to since it was opened."""
        if stamp_of(os.fstat(self.fileno())) != stamp_of(self.status):
            raise self.error("it was changed while it was being read")

    def share(self, storage: torch.UntypedStorage) -> None:
        """Have the next reads give views of a writable map of the file."""
        self._shared = storage
        self._copies.clear()

    def allow(self, nbytes: int) -> None:
        """Have the next reads copy this many bytes at most. Past that, they map the file."""
        self._allowance, self._map = nbytes, None

    def _read_part(self, stored: StoredTensor, shape: Shape, start: int) -> Tensor:
        dtype = stored.dtype
        nbytes = math.prod(shape) * dtype.itemsize
        if self._shared is not None:
            if start % dtype.itemsize:
                raise self.error(
                    "its tensors are not aligned, and cannot be mapped; load and save it"
                )
            return mapped_tensor(self._shared, dtype, start // dtype.itemsize, shape)
        if nbytes <= self._allowance or start % dtype.itemsize:
            self._allowance = max(self._allowance - nbytes, 0)
            data = new_bytes(nbytes)
            fill(self._file, data.numpy().data, start)
            return tensor_in(data.untyped_storage(), dtype, 0, shape)
        self._map = self._map or private_storage(self._file, self.size)
        return tensor_in(self._map[start : start + nbytes], dtype, 0, shape)

    def keep(self, names: Iterable[str]) -> None:
        """Read whole tensors into memory, for the next reads to give."""
        self.checksums(WHOLE, names, keep=True)

    def checksums(
        self,
        block: int,
        names: Iterable[str] | None = None,
        advance: Callable[[int], object] = int,
        *,
        keep: bool = False,
    ) -> dict[str, str]:
        """Those of the blocks of some tensors, or all. `advance` hears how many bytes were read.

        With `keep`, the next reads give the very bytes that were summed.
        """
        tensors = self.tensors if names is None else {name: self.tensors[name] for name in names}
        if keep:
            check_room(self.path, sum([stored.nbytes for stored in tensors.values()]))
        found, passing = {}, memoryview(bytearray(0 if keep else min(_STEP, self.size)))
        for name, stored in sorted(tensors.items(), key=lambda item: item[1].start):
            sums, nbytes = Sums(block), stored.nbytes
            if keep and nbytes:
                data = new_bytes(nbytes)
                self._copies[stored.start], room = data.untyped_storage(), data.numpy().data
            for at in range(0, nbytes, _STEP):
                piece = room[at : at + _STEP] if keep else passing[: nbytes - at]
                fill(self._file, piece, stored.start + at)
                sums.add(piece)
                advance(len(piece))
            found[name] = sums.text()
        return found
