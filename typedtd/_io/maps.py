"""Writable maps of files, which cross processes by reference."""

from __future__ import annotations

import contextlib
import errno
import io
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from .._base.errors import Fault, FileFormatError, ValidationError, brief
from .._base.torch import has_storage
from .._base.torch.backports import lasting
from .._base.torch.patches import send_storages_with
from .._leaves import Branch, as_leaf
from .paths import FilePath as FilePath
from .paths import local
from .remote import NotLocal, Remote

Identity: TypeAlias = tuple[int, int]
"""A file's device and number, which no change of its name or contents affects."""

Mode: TypeAlias = Literal["r", "r+"]
"""Whether writes to a map stay in this process, or reach the file."""


class Occupied(FileExistsError, RuntimeError):  # noqa: N818
    """Something is in the way of a new file, and is left alone."""


def identity_of(file: FilePath | int) -> Identity | None:
    """That of a path or a descriptor, or None if there is no such file."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except (OSError, NotLocal):
        return None
    return status.st_dev, status.st_ino


def open_same(path: str, identity: Identity | None) -> io.FileIO:
    """Open a file for writing, unless its name has gone to another."""
    try:
        file = io.FileIO(path, "r+")
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EROFS):
            error.strerror = f'{error.strerror}, so writes would be lost; pass mode="r" to read it'
        raise
    if identity not in (None, identity_of(file.fileno())):
        file.close()
        raise FileFormatError(f"{path}: it has been replaced since it was mapped")
    return file


def _mapped_by_name(path: str, shared: bool, nbytes: int) -> torch.UntypedStorage:
    """Not `UntypedStorage.from_file`, as torch 2.7 loses the attributes of what that gives."""
    return torch.from_file(path, shared, nbytes, dtype=torch.uint8, device="cpu").untyped_storage()


class BareMap:
    """A whole file, mapped so that writes reach it. It lives as long as a tensor in it does."""

    is_temporary = False
    """Whether the file goes when this process has done with it."""
    is_given_up = False
    """Whether a `with` block on it has ended, so that its file may be replaced."""
    is_bare = True
    """Whether the file has nothing but one tensor's elements."""

    def __init__(self, path: FilePath, identity: Identity | None = None) -> None:
        self.path = os.path.abspath(path)  # noqa: PTH100
        file = open_same(self.path, identity)
        found = os.fstat(file.fileno())
        self.identity, self._size = (found.st_dev, found.st_ino), found.st_size
        self.nbytes = self._size
        """How much of the file is in use."""
        self._adopt_file(file)
        _maps.add(self)

    def _adopt_file(self, file: io.FileIO) -> None:
        file.close()  # there may be thousands, so it keeps no descriptor

    def _map(self) -> Any:
        return _mapped_by_name(self.path, True, self._size)

    def storage(self) -> torch.UntypedStorage:
        """The file's bytes."""
        storage = self._map()
        lasting(storage)._typedtd_map = self
        return storage  # type: ignore[no-any-return]

    def is_all(self, tensor: Tensor) -> bool:
        """Whether a tensor in this map is the whole file, in order."""
        is_in_order = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        return is_in_order and not tensor.storage_offset() and tensor.nbytes == self.nbytes

    def lend(self, array: object) -> None:
        """Hear of a NumPy array in the map, whose writes torch does not count."""

    def delete_when_unused(self) -> None:
        """Remove the file when this process has done with it."""
        self.is_temporary = True
        weakref.finalize(self, _delete, self.path, os.getpid())

    def sent(self) -> tuple[Any, ...]:
        """What `received` takes in another process."""
        return self.path, self.identity

    @classmethod
    def received(cls, path: str, identity: Identity, *state: Any) -> BareMap:
        """A map of the same file."""
        return cls(path, identity)


_maps: weakref.WeakSet[BareMap] = weakref.WeakSet()


def live_maps() -> list[BareMap]:
    """All of this process's."""
    return list(_maps)


def check_mode(mode: object) -> None:
    """Refuse what is no `Mode`, nor None."""
    if mode not in (None, "r", "r+"):
        raise ValueError(f'mode must be "r", "r+" or None, not {brief(mode)}')


def check_copyable(tensors: Iterable[Tensor], target: FilePath) -> None:
    """Refuse a second file for tensors that have one of their own, away from `target`."""
    place = str(target) if isinstance(target, Remote) else os.path.realpath(target)
    for mapped in filter(None, map(map_under, tensors)):
        is_there = Path(os.path.realpath(mapped.path)).is_relative_to(place)
        if mapped.is_bare and not (mapped.is_temporary or is_there):
            raise RuntimeError(
                f"{target}: a tensor is mapped from {mapped.path} already. "
                "Pass copy_existing=True to copy it"
            )


def check_free(path: FilePath, existsok: bool) -> None:
    """Refuse to make a mapped file where another is, unless allowed; or ever through a link."""
    if Path(local(path)).is_symlink():
        raise Occupied(
            f"{path} is a symbolic link, and is left alone. Name its target, or remove it"
        )
    if not existsok and Path(path).exists():
        raise Occupied(f"{path} exists; pass existsok=True to replace it")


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
        storage = _mapped_by_name(os.fspath(file.name), False, nbytes)
        if identity_of(file.name) == identity_of(file.fileno()):
            return storage
    return private_map(file.fileno(), nbytes)  # it is larger than memory, or has been replaced


def map_of(storage: torch.UntypedStorage) -> BareMap | None:
    """The map that a storage stands on, if any."""
    return getattr(storage, "_typedtd_map", None)


def is_shared_storage(storage: torch.UntypedStorage) -> bool:
    """Whether other processes can be given a storage itself."""
    return map_of(storage) is not None or storage.is_shared()


_received: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def _reopened(kind: type[BareMap], nbytes: int, path: str, identity: Identity, *state: Any) -> Any:
    storage = _received.get((os.getpid(), identity))
    if storage is None or storage.nbytes() < nbytes:  # the file has grown
        storage = kind.received(path, identity, *state).storage()
        _received[os.getpid(), identity] = storage
    return storage


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    """torch would move a mapped storage into shared memory, and so cut it off from its file."""
    mapped = map_of(storage)
    return None if mapped is None else (_reopened, (type(mapped), storage.nbytes(), *mapped.sent()))


send_storages_with(_reduce_storage)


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


def in_shared_memory(tensor: Tensor) -> bool:
    """As in torch, which also counts some mapped files."""
    return has_storage(tensor) and tensor.is_shared() and map_under(tensor) is None  # type: ignore[no-untyped-call]


def map_under(tensor: Tensor) -> BareMap | None:
    """The map that a tensor lies in, if any."""
    return map_of(tensor.untyped_storage()) if has_storage(tensor) else None
