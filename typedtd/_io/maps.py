"""Writable maps of files, which cross processes by reference."""

from __future__ import annotations

import contextlib
import errno
import io
import math
import mmap
import operator
import os
import sys
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias, cast

import torch
from torch import Tensor

from .._base.errors import Fault, FileFormatError, ValidationError, brief, mismatch
from .._base.torch import has_storage, no_torch_function
from .._base.torch.backports import lasting
from .._base.torch.patches import send_storages_with
from .._leaves import Branch, as_leaf
from .paths import FilePath as FilePath
from .paths import local

Identity: TypeAlias = tuple[int, int]
"""A file's device and number, which no change of its name or contents affects."""

Mode: TypeAlias = Literal["r", "r+"]
"""Whether writes to a map stay in this process, or reach the file."""

Sizes: TypeAlias = Sequence[int] | Tensor
"""A shape; or for a nested tensor, a matrix that has each component's shape as a row."""


class Occupied(FileExistsError, RuntimeError):  # noqa: N818
    """Something is in the way of a new file, and is left alone."""


def identity_of(file: FilePath | int) -> Identity | None:
    """That of a path or a descriptor, or None if there is no such file."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except (OSError, ValueError):  # the latter of a URL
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
    place = os.path.realpath(target)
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
    operations are ordinary tensors. A matrix of shapes in place of a shape gives a jagged tensor
    whose values are mapped.
    """

    __torch_function__: ClassVar[Any] = no_torch_function

    @property
    def filename(self) -> str:
        """The file's path."""
        if (path := _file_of(self.untyped_storage())) is None:
            raise AttributeError("this tensor is not in a file")
        return path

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
        cls,
        filename: FilePath,
        dtype: torch.dtype,
        shape: Sizes,
        index: Any = None,
        mode: Mode | None = None,
    ) -> MemoryMappedTensor:
        """Map the elements at the start of a file.

        Args:
            filename: The file.
            dtype: Of its elements.
            shape: Of the whole tensor.
            index: Picks a view of it.
            mode: With "r" the file may be read-only, and writes stay in this process.
        """
        check_mode(mode)
        nbytes, size = _count(shape) * dtype.itemsize, Path(local(filename)).stat().st_size
        if size < max(nbytes, 1):
            raise FileFormatError(f"{filename}: it has {size:,} bytes, and {nbytes:,} are needed")
        if mode != "r":
            return _shaped(BareMap(filename).storage(), dtype, shape, index)
        with io.FileIO(filename) as file:
            storage: Any = private_storage(file, size)
        lasting(storage)._typedtd_source = os.path.abspath(filename)  # noqa: PTH100
        return _shaped(storage, dtype, shape, index)

    @classmethod
    def from_storage(
        cls,
        storage: torch.UntypedStorage | torch.TypedStorage,
        *,
        shape: Sizes | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        index: Any = None,
        filename: FilePath | None = None,
    ) -> MemoryMappedTensor:
        """A view of a storage: by default all of it, as `int64` unless it has a dtype.

        A `filename` must be that of the file which the storage maps.
        """
        _check_device(device or storage.device)
        if isinstance(storage, torch.TypedStorage):
            dtype = dtype or storage.dtype
        storage = cast("torch.UntypedStorage", storage.untyped())  # type: ignore[no-untyped-call]
        dtype = dtype or torch.int64
        if map_of(storage) is None and storage.filename:  # torch has mapped it
            lasting(storage)._typedtd_map = BareMap(storage.filename)
        own = _file_of(storage)
        if filename is not None and (own is None or identity_of(own) != identity_of(filename)):
            raise mismatch(f"a storage that maps {filename}", f"one of {own or 'no file'}")
        shape = (storage.nbytes() // dtype.itemsize,) if shape is None else shape
        if (nbytes := _count(shape) * dtype.itemsize) > storage.nbytes():
            raise mismatch(f"a storage of {nbytes:,} bytes", f"{storage.nbytes():,}")
        return _shaped(storage, dtype, shape, index)

    @classmethod
    def from_tensor(
        cls,
        input: Tensor,
        *,
        filename: FilePath | None = None,
        existsok: bool = False,
        copy_existing: bool = True,
        copy_data: bool = True,
        shape: Sizes | None = None,
    ) -> MemoryMappedTensor:
        """A new file with a copy of a tensor. The old file survives any failure.

        A tensor that is all of that file already is given back as it is.

        Args:
            input: The tensor.
            filename: The file. By default it is a temporary one.
            existsok: Replace a file that is there.
            copy_existing: False refuses a tensor that is mapped from another file.
            copy_data: False gives zeros.
            shape: Another shape for the same elements, or any shape without `copy_data`.
        """
        from .raw import blocks  # keeps `import typedtd` quick

        if filename is not None and (mapped := map_under(input)):
            if mapped.identity == identity_of(filename):
                if shape is None and isinstance(input, cls) and mapped.is_all(input):
                    return input
                raise Occupied(f"{filename}: this tensor is a view of it. Choose another file")
            if not copy_existing:
                check_copyable([input], filename)
        sizes = sizes_of(input) if shape is None else shape
        if not copy_data:
            return _created(sizes, input.dtype, (), filename, existsok)
        parts = input.detach().unbind() if input.is_nested else [input.detach()]
        if (count := sum([part.numel() for part in parts])) != _count(sizes):
            raise mismatch(f"a shape of {count:,} elements", brief(sizes))
        data = (block for part in parts for block in blocks(part))
        return _created(sizes, input.dtype, data, filename, existsok)

    @classmethod
    def zeros(
        cls,
        *size: int | Sizes,
        shape: Sizes | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        filename: FilePath | None = None,
        existsok: bool = False,
    ) -> MemoryMappedTensor:
        """A new file of zeros. One that is there is replaced only with `existsok`."""
        return _filled(_sizes(size, shape), None, dtype, device, filename, existsok)

    @classmethod
    def empty(
        cls,
        *size: int | Sizes,
        shape: Sizes | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        filename: FilePath | None = None,
        existsok: bool = False,
    ) -> MemoryMappedTensor:
        """Like `zeros`, but with `existsok` a file of the right size is mapped as it is."""
        return _unfilled(_sizes(size, shape), dtype, device, filename, existsok)

    @classmethod
    def ones(
        cls,
        *size: int | Sizes,
        shape: Sizes | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        filename: FilePath | None = None,
        existsok: bool = False,
    ) -> MemoryMappedTensor:
        """Like `zeros`, with ones."""
        return _filled(_sizes(size, shape), 1, dtype, device, filename, existsok)

    @classmethod
    def full(
        cls,
        *size: int | Sizes,
        fill_value: complex,
        shape: Sizes | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        filename: FilePath | None = None,
        existsok: bool = False,
    ) -> MemoryMappedTensor:
        """Like `zeros`, with any one value."""
        return _filled(_sizes(size, shape), fill_value, dtype, device, filename, existsok)

    @classmethod
    def zeros_like(
        cls, input: Tensor, *, filename: FilePath | None = None, existsok: bool = False
    ) -> MemoryMappedTensor:
        """`zeros`, with the shape and dtype of a tensor."""
        return _filled(sizes_of(input), None, input.dtype, None, filename, existsok)

    @classmethod
    def empty_like(
        cls, input: Tensor, *, filename: FilePath | None = None, existsok: bool = False
    ) -> MemoryMappedTensor:
        """`empty`, with the shape and dtype of a tensor."""
        return _unfilled(sizes_of(input), input.dtype, None, filename, existsok)

    @classmethod
    def ones_like(
        cls, input: Tensor, *, filename: FilePath | None = None, existsok: bool = False
    ) -> MemoryMappedTensor:
        """`ones`, with the shape and dtype of a tensor."""
        return _filled(sizes_of(input), 1, input.dtype, None, filename, existsok)

    @classmethod
    def full_like(
        cls,
        input: Tensor,
        fill_value: complex,
        *,
        filename: FilePath | None = None,
        existsok: bool = False,
    ) -> MemoryMappedTensor:
        """`full`, with the shape and dtype of a tensor."""
        return _filled(sizes_of(input), fill_value, input.dtype, None, filename, existsok)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def _file_of(storage: torch.UntypedStorage) -> str | None:
    mapped = map_of(storage)
    return mapped.path if mapped else getattr(storage, "_typedtd_source", None)


def _check_device(device: torch.device | str | None) -> None:
    if device is not None and torch.device(device).type != "cpu":
        raise mismatch("the CPU, where files are mapped", str(device))


def _sizes(given: tuple[Any, ...], named: Sizes | None) -> Sizes:
    if bool(given) == (named is not None):
        raise TypeError("give the shape once: as sizes, as one sequence, or as shape=")
    if named is not None:
        return named
    is_whole = isinstance(given[0], Sequence) or getattr(given[0], "ndim", 0) > 0
    return given[0] if len(given) == 1 and is_whole else given


def sizes_of(tensor: Tensor) -> Sizes:
    """What the constructors take for a tensor's shape."""
    if not tensor.is_nested:
        return tensor.shape
    return torch.tensor([part.shape for part in tensor.unbind()], device="cpu")


def is_nested(sizes: Sizes) -> bool:
    """Whether they are those of a nested tensor."""
    return isinstance(sizes, Tensor) and sizes.ndim == 2


def _count(sizes: Sizes) -> int:
    rows: Any = sizes.tolist() if isinstance(sizes, Tensor) else sizes
    shapes = rows if is_nested(sizes) else [rows]
    if any([size < 0 for shape in shapes for size in shape]):
        raise mismatch("sizes that are not negative", brief(rows))
    return sum([math.prod(map(operator.index, shape)) for shape in shapes])


def ragged_axis(shapes: Tensor) -> int:
    """The dimension in which components differ, if a jagged tensor can view them end to end."""
    axis, *others = (shapes != shapes[0]).any(0).nonzero().flatten().tolist() or [0]
    if others or (shapes[:, :axis] != 1).any():
        expected = "shapes that differ only in their first dimension of a size other than 1"
        raise mismatch(expected, brief(shapes.tolist()), "Transpose the components")
    return int(axis)


def _shaped(
    storage: torch.UntypedStorage, dtype: torch.dtype, sizes: Any, index: Any
) -> MemoryMappedTensor:
    whole: Any
    if is_nested(sizes):
        axis, shape = ragged_axis(sizes), sizes[0].tolist()
        offsets = torch.nn.functional.pad(sizes[:, axis].cumsum(0), (1, 0))
        shape[axis] = int(offsets[-1])
        values = mapped_tensor(storage, dtype, 0, tuple(shape))
        whole = torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=axis + 1)
    else:
        whole = mapped_tensor(storage, dtype, 0, tuple(map(int, sizes)))
    if index is None:
        return whole  # type: ignore[no-any-return]
    part: Tensor = whole[index]
    if part.numel() and part.untyped_storage().data_ptr() != storage.data_ptr():
        raise mismatch("an index that gives a view", brief(index), "Index the result, for a copy")
    return part.as_subclass(MemoryMappedTensor)


def _unfilled(
    sizes: Sizes,
    dtype: torch.dtype | None,
    device: torch.device | str | None,
    filename: FilePath | None,
    existsok: bool,
) -> MemoryMappedTensor:
    """A new file would lose what an earlier run has written, or what another process will."""
    _check_device(device)
    dtype = dtype or torch.get_default_dtype()
    if filename is not None:
        check_free(filename, existsok)
        path = Path(filename)
        if path.is_file() and 0 < path.stat().st_size == _count(sizes) * dtype.itemsize:
            return _shaped(BareMap(filename).storage(), dtype, sizes, None)
    return _created(sizes, dtype, (), filename, existsok)


def _filled(
    sizes: Sizes,
    value: complex | None,
    dtype: torch.dtype | None,
    device: torch.device | str | None,
    filename: FilePath | None,
    existsok: bool,
) -> MemoryMappedTensor:
    from .raw import blocks

    _check_device(device)
    one = torch.empty((), dtype=dtype, device="cpu")
    data = () if value is None else blocks(one.fill_(value).expand(_count(sizes)))
    return _created(sizes, one.dtype, data, filename, existsok)


def _created(
    sizes: Any,
    dtype: torch.dtype,
    data: Iterable[memoryview],
    filename: FilePath | None,
    existsok: bool,
) -> MemoryMappedTensor:
    from .atomic import replacing, reserve

    nbytes = _count(sizes) * dtype.itemsize
    if is_nested(sizes):
        ragged_axis(sizes)  # before the old file has gone
    if filename is not None:
        check_free(filename, existsok)
    path = temporary_path() if filename is None else filename
    with replacing(path) as file:
        file.writelines(data)
        reserve(file, max(nbytes, 1))
    mapped = BareMap(path)
    if filename is None:
        mapped.delete_when_unused()
    return _shaped(mapped.storage(), dtype, sizes, None)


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


def in_shared_memory(tensor: Tensor) -> bool:
    """As in torch, which also counts some mapped files."""
    return has_storage(tensor) and tensor.is_shared() and map_under(tensor) is None  # type: ignore[no-untyped-call]


def map_under(tensor: Tensor) -> BareMap | None:
    """The map that a tensor lies in, if any."""
    return map_of(tensor.untyped_storage()) if has_storage(tensor) else None
