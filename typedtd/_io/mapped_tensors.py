"""Tensors whose bytes are a file's, and the making of such files."""

from __future__ import annotations

import io
import math
import operator
import os
from collections.abc import Iterable, Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, ClassVar, TypeAlias, cast

import torch
from torch import Tensor

from .._base.errors import FileFormatError, brief, mismatch
from .._base.torch import no_torch_function
from .._base.torch.backports import lasting
from .maps import (
    BareMap,
    Mode,
    Occupied,
    check_copyable,
    check_free,
    check_mode,
    identity_of,
    map_of,
    map_under,
    private_storage,
    temporary_path,
)
from .paths import FilePath, local

Sizes: TypeAlias = Sequence[int] | Tensor
"""A shape; or for a nested tensor, a matrix that has each component's shape as a row."""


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
            copy_data: False gives what `empty` does.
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
            return _unfilled(sizes, input.dtype, None, filename, existsok)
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
        """Like `zeros`, but with `existsok` a file keeps its bytes, and grows if it must."""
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
    from .atomic import reserve

    _check_device(device)
    dtype = dtype or torch.get_default_dtype()
    if filename is None or not Path(local(filename)).is_file():
        return _created(sizes, dtype, (), filename, existsok)
    check_free(filename, existsok)
    nbytes = _file_size(sizes, dtype)
    with Path(filename).open("r+b") as file:
        if file.seek(0, os.SEEK_END) < nbytes:
            reserve(file, nbytes)
    return _shaped(BareMap(filename).storage(), dtype, sizes, None)


def _file_size(sizes: Any, dtype: torch.dtype) -> int:
    """What a tensor needs. Sizes that cannot be mapped are refused before a file is touched."""
    if is_nested(sizes):
        ragged_axis(sizes)
    return max(_count(sizes) * dtype.itemsize, 1)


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

    nbytes = _file_size(sizes, dtype)
    if filename is not None:
        check_free(filename, existsok)
    path = temporary_path() if filename is None else filename
    with replacing(path) as file:
        file.writelines(data)
        reserve(file, nbytes)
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
