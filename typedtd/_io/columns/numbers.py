"""Arrow columns of numbers, or of lists of them, as tensors, and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._base.dtypes import BY_NAME, INTEGERS
from ..._base.errors import mismatch
from ..._leaves import RaggedNode, describe
from ..._leaves.partition import Partition

_SHORT = 2**31
"""A `list` has fewer elements than this. A `large_list` may have more."""
_SHARED = INTEGERS | {torch.bool, torch.float16, torch.float32, torch.float64}
"""The dtypes that Arrow has too."""
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def is_list(kind: pa.DataType) -> bool:
    """Whether a type is one of Arrow's lists, which a map is not."""
    return isinstance(kind, _LISTS) and not pa.types.is_map(kind)


def innermost_type(kind: pa.DataType) -> pa.DataType:
    """The type inside all lists, dictionaries and tensors."""
    while True:
        if isinstance(kind, pa.BaseExtensionType) and is_list(kind.storage_type):
            kind = kind.storage_type
        if not (is_list(kind) or pa.types.is_dictionary(kind)):
            return kind
        kind = kind.value_type


def dtype_of(kind: pa.DataType) -> torch.dtype | None:
    """The dtype of a type of numbers, or of lists of them."""
    inner = innermost_type(kind)
    if pa.types.is_floating(inner):
        return BY_NAME[f"float{inner.bit_width}"]
    return BY_NAME[str(inner)] if pa.types.is_integer(inner) or inner == pa.bool_() else None


class Numbers(NamedTuple):
    """A column with its lists opened."""

    values: pa.Array
    levels: list[int | NDArray[np.int64] | None]
    """At each depth, the length of all lists or of each. None where there is no list to tell."""
    rows: int

    @classmethod
    def of(cls, array: pa.Array) -> Numbers | None:
        """None unless the column has only numbers, and no null at any depth."""
        if dtype_of(array.type) is None:
            return None
        rows = len(array)
        levels: list[int | NDArray[np.int64] | None] = []
        while not array.null_count:
            kind = array.type
            if isinstance(kind, pa.FixedShapeTensorType) and _is_permuted(kind) and len(array):
                tensors = array.to_numpy_ndarray()
                levels += tensors.shape[1:]
                array = pa.array(tensors.reshape(-1).copy())
            elif isinstance(kind, pa.FixedShapeTensorType):
                levels += kind.shape
                array = array.storage.flatten()
            elif isinstance(kind, pa.BaseExtensionType):
                array = array.storage
            elif pa.types.is_dictionary(kind):
                array = array.dictionary_decode()
            elif is_list(kind):
                levels.append(lengths_of(array))
                array = array.flatten()
            else:
                return cls(array, levels, rows)
        return None

    def sizes(self, otherwise: Sequence[Any] = ()) -> list[int | None]:
        """A row's shape, with None where lengths differ. `otherwise` tells what no list does."""
        known = otherwise if len(otherwise) == len(self.levels) else [0] * len(self.levels)
        return [
            (size if isinstance(size, int) else 0)
            if level is None
            else (level if isinstance(level, int) else None)
            for level, size in zip(self.levels, known, strict=True)
        ]

    def dense(self, otherwise: Sequence[Any] = ()) -> Tensor | None:
        """The rows as one tensor, if they have one shape."""
        sizes: list[Any] = self.sizes(otherwise)
        return None if None in sizes else _tensor(self.values).view(self.rows, *sizes)

    def ragged(self, axis: int, rank: int = 0, otherwise: Sequence[Any] = ()) -> RaggedNode | None:
        """The rows, if they differ in just one axis. The first `rank` lists count as the batch."""
        sizes: list[Any] = self.sizes(otherwise)
        at = rank + axis
        if axis < 0 or at >= len(sizes) or None in sizes[:at] or None in sizes[at + 1 :]:
            return None
        batch, before, after = (self.rows, *sizes[:rank]), sizes[rank:at], sizes[at + 1 :]
        level, width = self.levels[at], math.prod(before)
        if isinstance(level, np.ndarray):
            each = torch.from_numpy(level).view(*batch, width)
            if width > 1 and (each != each[..., :1]).any():
                return None
            lengths = each[..., 0]
        else:
            lengths = torch.full(batch, level or 0, device="cpu")
        partition = Partition.of(lengths)
        total = int(partition.offsets[-1])
        values = _tensor(self.values).view(total * width, *after)
        if width > 1:
            values = values[_places(partition, width)]
        return RaggedNode(values.view(total, *before, *after), partition, axis)


def _is_permuted(kind: pa.FixedShapeTensorType) -> bool:
    return bool(kind.permutation and kind.permutation != sorted(kind.permutation))


def lengths_of(array: pa.Array) -> int | NDArray[np.int64] | None:
    """The length of all lists, or of each. None if there is no list to tell."""
    if pa.types.is_fixed_size_list(array.type):
        return int(array.type.list_size)
    if not len(array):
        return None
    lengths: NDArray[np.int64] = _view(array.value_lengths()).astype(np.int64)
    return int(lengths[0]) if lengths.min() == lengths.max() else lengths


def _view(array: pa.Array) -> NDArray[Any]:
    """The memory of an array of numbers. It can be written only if Arrow's can."""
    kind, buffer = array.type, array.buffers()[1]
    dtype = np.dtype(str(dtype_of(kind)).removeprefix("torch."))
    if not len(array):
        return np.empty(0, dtype)
    if pa.types.is_boolean(kind):
        first, skipped = divmod(array.offset, 8)
        bits = np.frombuffer(buffer, np.uint8, offset=first)
        return np.unpackbits(bits, count=skipped + len(array), bitorder="little")[skipped:].view(
            dtype
        )
    return np.frombuffer(buffer, dtype, len(array), array.offset * dtype.itemsize)


def _tensor(array: pa.Array) -> Tensor:
    """Shares the memory, unless that is read-only or misaligned."""
    return torch.from_numpy(np.require(_view(array), requirements=["WRITEABLE", "ALIGNED"]))


def _places(partition: Partition, width: int) -> Tensor:
    """Where each element lies in lists that have `width` runs of the ragged axis in each row."""
    lengths = partition.offsets.diff().long()
    starts = partition.offsets[:-1].long().repeat_interleave(lengths)
    firsts = torch.arange(len(starts), device="cpu") + starts * (width - 1)
    runs = torch.arange(width, device="cpu") * lengths.repeat_interleave(lengths)[:, None]
    return (firsts[:, None] + runs).view(-1)


# From tensors


def dense_array(tensor: Tensor) -> pa.Array:
    """A row for each of the first dimension. It shares the memory of a contiguous tensor."""
    return in_lists(_flat_array(tensor), tuple(tensor.shape))


def tensor_array(tensor: Tensor, kind: pa.FixedShapeTensorType) -> pa.Array | None:
    """The rows in Arrow's type of tensors, if they have its shape and its order."""
    if list(tensor.shape[1:]) != kind.shape or _is_permuted(kind) or 0 in kind.shape:
        return None
    storage = in_lists(_flat_array(tensor), (len(tensor), math.prod(kind.shape)))
    return pa.ExtensionArray.from_storage(kind, storage)


def ragged_array(node: RaggedNode) -> pa.Array:
    """Lists that nest as a row's dimensions do."""
    values, partition = node.values.detach().cpu(), node.partition.on(torch.device("cpu"))
    before, after = values.shape[1 : node.axis + 1], values.shape[node.axis + 1 :]
    width, lengths = math.prod(before), partition.offsets.diff().numpy()
    values = _widened(values).reshape(len(values) * width, *after)
    if width > 1:
        values = values[_places(partition, width).argsort()]
    lists = with_lengths(dense_array(values), lengths.repeat(width))
    return in_lists(lists, (*partition.batch, *before))


def in_lists(array: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    """An array's items in a shape, as lists of fixed sizes."""
    for at in range(len(shape) - 1, 0, -1):
        if shape[at]:
            array = pa.FixedSizeListArray.from_arrays(array, shape[at])
        else:  # Parquet has no empty list of a fixed size
            array = with_lengths(array, np.zeros(math.prod(shape[:at]), np.int64))
    return array


def with_lengths(array: pa.Array, lengths: NDArray[Any]) -> pa.Array:
    """An array's items in lists of these lengths."""
    is_short = len(array) < _SHORT
    offsets = np.zeros(len(lengths) + 1, np.int32 if is_short else np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return (pa.ListArray if is_short else pa.LargeListArray).from_arrays(offsets, array)


def _widened(tensor: Tensor) -> Tensor:
    """The same numbers in a dtype that Arrow has."""
    if tensor.dtype in _SHARED:
        return tensor
    if not tensor.is_floating_point() or "x2" in str(tensor.dtype):
        hint = "Store torch.view_as_real of it" * tensor.is_complex()
        raise mismatch("real numbers, as a table has no others", describe(tensor), hint)
    return tensor.float()


def _flat_array(tensor: Tensor) -> pa.Array:
    return pa.array(_widened(tensor.detach()).contiguous().numpy(force=True).reshape(-1))
