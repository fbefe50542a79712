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
from collections.abc import Iterable, Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from .._base.errors import Fault, FileFormatError, ValidationError
from .._base.torch import has_storage, no_torch_function
from .._base.torch.patches import send_storages_with
from .._leaves import Branch, as_leaf
from .paths import FilePath as FilePath
from .paths import local

Identity: TypeAlias = tuple[int, int]
"""A file's device and number, which no change of its name or contents affects."""


def identity_of(file: FilePath | int) -> Identity | None:
    """That of a path or a descriptor, or None if there is no such file."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return None
    return status.st_dev, status.st_ino


def open_same(path: str, identity: Identity | None) -> io.FileIO:
    """Open a file for writing, unless its name has gone to another."""
    file = io.FileIO(path, "r+")
    if identity not in (None, identity_of(file.fileno())):
        file.close()
        raise FileFormatError(f"{path}: it has been replaced since it was mapped")
    return file


class BareMap:
    """A whole file, mapped so that writes reach it. It lives as long as a tensor in it does."""

    def __init__(self, path: FilePath, identity: Identity | None = None) -> None:
        self.path = os.path.abspath(path)  # noqa: PTH100
        file = open_same(self.path, identity)
        found = os.fstat(file.fileno())
        self.identity, self._size = (found.st_dev, found.st_ino), found.st_size
        self._adopt_file(file)

    def _adopt_file(self, file: io.FileIO) -> None:
        file.close()  # there may be thousands, so it keeps no descriptor

    def _map(self) -> Any:
        return torch.UntypedStorage.from_file(self.path, True, self._size)

    def storage(self) -> torch.UntypedStorage:
        """The file's bytes."""
        storage = self._map()
        storage._typedtd_map = self
        return storage  # type: ignore[no-any-return]

    def lend(self, array: object) -> None:
        """Hear of a NumPy array in the map, whose writes torch does not count."""

    def delete_when_unused(self) -> None:
        """Remove the file when this process has done with it."""
        weakref.finalize(self, _delete, self.path, os.getpid())

    def sent(self) -> tuple[Any, ...]:
        """What `received` takes in another process."""
        return self.path, self.identity

    @classmethod
    def received(cls, path: str, identity: Identity, *state: Any) -> BareMap:
        """A map of the same file."""
        return cls(path, identity)


def check_free(path: FilePath, existsok: bool) -> None:
    """Refuse to make a mapped file where another is, unless allowed; or ever through a link."""
    if Path(local(path)).is_symlink():
        raise FileExistsError(
            f"{path} is a symbolic link, and is left alone. Name its target, or remove it"
        )
    if not existsok and Path(path).exists():
        raise FileExistsError(f"{path} exists; pass existsok=True to replace it")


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


def private_storage(file: io.FileIO, nbytes: int) -> torch.UntypedStorage:
    """The start of a file, copy-on-write. Mapped by its name, it holds no descriptor open."""
    with contextlib.suppress(RuntimeError, OSError, ValueError, TypeError):
        storage = torch.UntypedStorage.from_file(os.fspath(file.name), False, nbytes)
        if identity_of(file.name) == identity_of(file.fileno()):
            return storage  # type: ignore[return-value]
    return private_map(file.fileno(), nbytes)  # it is larger than memory, or has been replaced


def map_of(storage: torch.UntypedStorage) -> BareMap | None:
    """The map that a storage stands on, if any."""
    return getattr(storage, "_typedtd_map", None)


def is_shared_storage(storage: torch.UntypedStorage) -> bool:
    """Whether other processes can be given a storage itself."""
    return map_of(storage) is not None or storage.is_shared()


_received: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def _reopened(kind: type[BareMap], path: str, identity: Identity, *state: Any) -> Any:
    storage = _received.get((os.getpid(), identity))
    if storage is None:
        storage = kind.received(path, identity, *state).storage()
        _received[os.getpid(), identity] = storage
    return storage


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    """torch would move a mapped storage into shared memory, and so cut it off from its file."""
    mapped = map_of(storage)
    return None if mapped is None else (_reopened, (type(mapped), *mapped.sent()))


send_storages_with(_reduce_storage)


class MemoryMappedTensor(Tensor):
    """A tensor whose bytes are a file's. It and its views cross processes by reference.

    The constructors make a file of bare elements; without a `filename`, a temporary one. Results of
    operations are ordinary tensors.
    """

    __torch_function__: ClassVar[Any] = no_torch_function

    @property
    def filename(self) -> str:
        """The file's path."""
        mapped = map_of(self.untyped_storage())
        if mapped is None:
            raise AttributeError("this tensor is no longer in a file")
        return mapped.path

    @property
    def data(self) -> Tensor:
        """As in torch, but writes to it are counted, so that the file's checksums follow them."""
        return super().data if self.requires_grad else self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def numpy(self, *, force: bool = False) -> Any:
        """An array in the file, whose checksums follow writes to it."""
        array = super().numpy(force=force)
        if mapped := map_of(self.untyped_storage()):
            mapped.lend(array)
        return array

    @classmethod
    def from_filename(
        cls, filename: FilePath, dtype: torch.dtype, shape: Sequence[int]
    ) -> MemoryMappedTensor:
        """Map the elements at the start of a file."""
        nbytes, size = math.prod(shape) * dtype.itemsize, Path(local(filename)).stat().st_size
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
        return cls._create(sizes, dtype or torch.get_default_dtype(), (), filename, existsok)

    @classmethod
    def _create(
        cls,
        sizes: Sequence[int],
        dtype: torch.dtype,
        data: Iterable[memoryview],
        filename: FilePath | None,
        existsok: bool,
    ) -> MemoryMappedTensor:
        from .atomic import replacing, reserve

        if filename is not None:
            check_free(filename, existsok)
        path = temporary_path() if filename is None else filename
        with replacing(path) as file:
            file.writelines(data)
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
        """A new file with a copy of a tensor. The old file survives any failure."""
        from .raw import blocks  # keeps `import typedtd` quick

        return cls._create(input.shape, input.dtype, blocks(input.detach()), filename, existsok)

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


def check_mapped(record: Branch, path: FilePath) -> None:
    """A default or a migration has made tensors whose writes would be lost."""
    for member in record._members:
        check_mapped(member, path)
    entries = [] if record._members else list(record._data.items())
    for child in [entry for _, entry in entries if isinstance(entry, Branch)]:
        check_mapped(child, path)
    payloads = [((key,), as_leaf(entry)._payload()) for key, entry in entries]
    hint = "The file is of an earlier version of the class; run `typedtd migrate`"
    faults = [
        Fault(key, "a tensor in the file", "one that was made on loading", hint)
        for key, tensor in payloads
        if tensor is not None and tensor.numel() and map_under(tensor) is None
    ]
    if faults:
        raise ValidationError(faults, os.fspath(path))


def map_under(tensor: Tensor) -> BareMap | None:
    return map_of(tensor.untyped_storage()) if has_storage(tensor) else None
