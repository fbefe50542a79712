"""Writable maps of files, which cross processes by reference."""

from __future__ import annotations

import contextlib
import io
import math
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._compat import no_torch_function, reduce_storage
from .._errors import FileFormatError
from .atomic import flock, replacing, reserve

FilePath: TypeAlias = str | os.PathLike[str]
"""A path, as a string or a path object."""


class BareMap:
    """A whole file, mapped so that writes reach it. It lives as long as a tensor in it does."""

    def __init__(self, path: FilePath, identity: tuple[int, int] | None = None) -> None:
        self.path = os.path.abspath(path)  # noqa: PTH100
        file = open(self.path, "r+b", buffering=0)  # noqa: PTH123, SIM115
        found = os.fstat(file.fileno())
        self.identity, self._size = (found.st_dev, found.st_ino), found.st_size
        if identity not in (None, self.identity):
            file.close()
            raise FileFormatError(f"{self.path}: it has been replaced since it was mapped")
        self._opened(file)

    def _opened(self, file: io.FileIO) -> None:
        file.close()  # there may be thousands, so it keeps no descriptor

    def _mapped(self) -> Any:
        return torch.UntypedStorage.from_file(self.path, True, self._size)

    def storage(self) -> torch.UntypedStorage:
        """The file's bytes."""
        storage = self._mapped()
        storage._typedtd_map = self
        return storage  # type: ignore[no-any-return]

    def delete_when_unused(self) -> None:
        """Remove the file when this process has done with it."""
        weakref.finalize(self, _delete, self.path, os.getpid())


class Map(BareMap):
    """A map of a record file. It holds a shared lock, by which the last one knows that it is."""

    def _opened(self, file: io.FileIO) -> None:
        self.file = file
        weakref.finalize(self, file.close)
        self.hold()
        self.memory = mmap.mmap(file.fileno(), 0)

    def hold(self) -> None:
        """Count as one of the file's writers, until `release`."""
        flock(self.file, "LOCK_SH")
        self.is_released = False

    def _mapped(self) -> Any:
        return torch.frombuffer(self.memory, dtype=torch.uint8).untyped_storage()

    def release(self) -> bool:
        """Write everything to the disk. True if it is known that nobody else maps the file."""
        self.memory.flush()
        self.is_released = True
        try:
            return flock(self.file, "LOCK_EX", "LOCK_NB")
        except BlockingIOError:
            self.unlock()
            return False

    def unlock(self) -> None:
        """Let others map the file again."""
        flock(self.file, "LOCK_UN")


def _delete(path: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        with contextlib.suppress(OSError):
            Path(path).unlink()


def temporary_path() -> str:
    """The name of a new, empty file."""
    descriptor, path = tempfile.mkstemp(".safetensors", "typedtd-")
    os.close(descriptor)
    return path


def private_map(descriptor: int, nbytes: int) -> torch.UntypedStorage:
    """The start of an open file, copy-on-write. It may be larger than memory."""
    if sys.platform == "linux":  # which otherwise wants room for a copy of every page
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
        memory = mmap.mmap(descriptor, nbytes, flags=flags)
    else:
        memory = mmap.mmap(descriptor, nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def map_of(storage: torch.UntypedStorage) -> BareMap | None:
    """The map that a storage stands on, if any."""
    return getattr(storage, "_typedtd_map", None)


def is_shared_storage(storage: torch.UntypedStorage) -> bool:
    """Whether other processes can be given a storage itself."""
    return map_of(storage) is not None or storage.is_shared()


_received: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def _reopened(kind: type[BareMap], path: str, identity: tuple[int, int]) -> torch.UntypedStorage:
    storage = _received.get((os.getpid(), identity))
    if storage is None:
        storage = _received[os.getpid(), identity] = kind(path, identity).storage()
    return storage


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    """torch would move a mapped storage into shared memory, and so cut it off from its file."""
    mapped = map_of(storage)
    return (
        reduce_storage(storage)
        if mapped is None
        else (_reopened, (type(mapped), mapped.path, mapped.identity))
    )


ForkingPickler.register(torch.UntypedStorage, _reduce_storage)


class MemoryMappedTensor(Tensor):
    """A tensor whose bytes are a file's. It and its views cross processes by reference.

    The constructors make a file of bare elements; without a `filename`, a temporary one. Results of
    operations are ordinary tensors.
    """

    __torch_function__ = no_torch_function

    @property
    def filename(self) -> str:
        """The file's path."""
        mapped = map_of(self.untyped_storage())
        if mapped is None:
            raise AttributeError("this tensor is no longer in a file")
        return mapped.path

    @classmethod
    def from_filename(
        cls, filename: FilePath, dtype: torch.dtype, shape: Sequence[int]
    ) -> MemoryMappedTensor:
        """Map the elements at the start of a file."""
        nbytes, size = math.prod(shape) * dtype.itemsize, Path(filename).stat().st_size
        if size < max(nbytes, 1):
            raise FileFormatError(f"{filename}: it has {size:,} bytes, and {nbytes:,} are needed")
        return mapped_tensor(BareMap(filename).storage(), dtype, 0, tuple(shape))

    @classmethod
    def zeros(
        cls,
        *shape: int | Sequence[int],
        dtype: torch.dtype | None = None,
        filename: FilePath | None = None,
        existsok: bool = False,
    ) -> MemoryMappedTensor:
        """A new file of zeros. One that is there is replaced only with `existsok`."""
        sizes: Any = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        dtype = dtype or torch.get_default_dtype()
        if filename is not None and not existsok and os.path.lexists(filename):
            raise FileExistsError(f"{filename} exists; pass existsok=True to replace it")
        path = temporary_path() if filename is None else filename
        with replacing(path) as file:
            reserve(file, max(math.prod(sizes) * dtype.itemsize, 1))
        tensor = cls.from_filename(path, dtype, sizes)
        if filename is None and (mapped := map_of(tensor.untyped_storage())):
            mapped.delete_when_unused()
        return tensor

    @classmethod
    def empty(cls, *shape: int | Sequence[int], **options: Any) -> MemoryMappedTensor:
        """The same as `zeros`, as a new file reads as zeros."""
        return cls.zeros(*shape, **options)

    @classmethod
    def from_tensor(
        cls, input: Tensor, *, filename: FilePath | None = None, existsok: bool = False
    ) -> MemoryMappedTensor:
        """A new file with a copy of a tensor."""
        tensor = cls.zeros(input.shape, dtype=input.dtype, filename=filename, existsok=existsok)
        tensor.copy_(input.detach())
        return tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def mapped_tensor(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...] = (),
) -> MemoryMappedTensor:
    """The tensor at an offset, in elements, of a mapped storage."""
    tensor: Any = torch.empty(0, dtype=dtype, device="cpu")
    return tensor.set_(storage, offset, shape, strides).as_subclass(MemoryMappedTensor)  # type: ignore[no-any-return]


ForkingPickler.register(
    MemoryMappedTensor,
    lambda t: (
        mapped_tensor,
        (t.untyped_storage(), t.dtype, t.storage_offset(), t.shape, t.stride()),
    ),
)
