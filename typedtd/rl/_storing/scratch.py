"""A replay buffer's memory, which may be a file's."""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
import weakref
from multiprocessing import reduction
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._base.processes import fork_count, keep_for_child
from ..._base.torch import shared_bytes
from ..._io.mapped_tensors import MemoryMappedTensor
from ..._io.maps import map_of, private_map
from ..._io.paths import FilePath
from ..._leaves import Shape


class Scratch:
    """A mapped file without a name, so that a kill leaves nothing. A fork maps the same file."""

    def __init__(self, directory: FilePath) -> None:
        Path(directory).mkdir(parents=True, exist_ok=True)  # a pickle may be far from home
        self._directory, self._maker = directory, os.getpid()
        self._watch_forks()

    def allocate(self, shape: Shape, dtype: torch.dtype, device: Any) -> Tensor:
        """The zeros that the file is to hold."""
        descriptor, path = tempfile.mkstemp(".rows", "typedtd-replay-", self._directory)
        os.close(descriptor)
        mapped = None
        try:
            tensor = MemoryMappedTensor.zeros(shape, dtype=dtype, filename=path, existsok=True)
            mapped = map_of(tensor.untyped_storage())
            if sys.platform != "win32":
                self._descriptor, self._form = os.open(path, os.O_RDONLY), (shape, dtype)
                weakref.finalize(self, os.close, self._descriptor)
        finally:
            if sys.platform == "win32" and mapped is not None:
                mapped.delete_when_unused()
            else:
                os.unlink(path)  # noqa: PTH108
        return tensor.as_subclass(Tensor)

    def _watch_forks(self) -> None:
        """Forks inherit the writing end, so the pipe reaches its end when the last has gone."""
        self._forks = fork_count()
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)

    def is_shared(self) -> bool:
        """Whether a write could show in a fork of this process, or in its parent."""
        if self._forks == fork_count():
            return False
        if self._maker != os.getpid() or self._writer.closed:
            return True
        self._writer.close()
        if not self._reader.poll():
            return True
        self._watch_forks()
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        """For `multiprocessing`. It arrives as the tensor."""
        return _received_scratch, (reduction.DupFd(self._descriptor), *self._form)


def _received_scratch(handle: Any, shape: Shape, dtype: torch.dtype) -> Tensor:
    descriptor = handle.detach()
    try:
        storage = private_map(descriptor, torch.Size(shape).numel() * dtype.itemsize)
    finally:
        os.close(descriptor)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(shape)


class Slab:
    """Rows of bytes, and the file that they are in, if any. Only the rows are pickled."""

    def __init__(self, rows: Tensor, scratch: Scratch | None = None) -> None:
        self.bytes, self._scratch = rows, scratch

    @classmethod
    def allocate(cls, device: torch.device, directory: FilePath | None, *shape: int) -> Slab:
        """In a file, if there is a directory. On the CPU, a row takes memory once it is written."""
        with torch.inference_mode(False):
            if directory is None:
                return cls(torch.empty(shape, dtype=torch.uint8, device=device))
            scratch = Scratch(directory)
            return cls(scratch.allocate(shape, torch.uint8, device), scratch)

    def head(self, count: int) -> Slab:
        """A view of the first rows; itself, if those are all."""
        return self if count >= len(self.bytes) else Slab(self.bytes[:count], self._scratch)

    def __reduce__(self) -> tuple[Any, ...]:
        rows = self.bytes
        rows = rows.clone() if rows.untyped_storage().nbytes() > rows.nbytes else rows
        keep_for_child(rows)
        return Slab, (rows,)

    def _reduce_for_process(self) -> tuple[Any, ...]:
        if self._scratch is not None and sys.platform != "win32":
            keep_for_child(self._scratch)
            return _received_slab, (self._scratch, len(self.bytes))
        if (rows := self.bytes).is_cpu and not rows.is_shared():  # type: ignore[no-untyped-call]
            # torch would move the rows there in place, and free them under a thread that reads.
            self.bytes = shared_bytes(rows.nbytes).view(rows.shape).copy_(rows)
        return self.__reduce__()


def _received_slab(rows: Tensor, count: int) -> Slab:
    return Slab(rows[:count])


ForkingPickler.register(Slab, Slab._reduce_for_process)
