"""Many tensors in one buffer, field by field."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.torch import shared_bytes
from .._leaves import Shape

_ALIGNMENT = 16
_CACHE_LINES = 128  # the bytes that memory gives at once, so a row should not straddle them
_LARGE_PAGES = 1 << 22  # the bytes from which NumPy asks for them


class Place(NamedTuple):
    """Where a tensor lies in a storage."""

    dtype: torch.dtype
    offset: int
    """In elements."""
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, tensor: Tensor) -> Place:
        """Where it lies now."""
        return cls(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        """The tensor that lies here. Unlike a view, it has a version counter of its own."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, *self[1:])


def zeroed(
    shape: Shape,
    dtype: torch.dtype,
    device: torch.device,
    *,
    shared: bool = False,
    pinned: bool = False,
) -> Tensor:
    """Zeros, in shared or pinned memory if asked and on the CPU."""
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    if shared and device.type == "cpu" and nbytes:
        return shared_bytes(nbytes).view(dtype).view(shape)
    return torch.zeros(
        shape, dtype=dtype, device=device, pin_memory=pinned and device.type == "cpu"
    )


def on_large_pages(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros for rows that are read at random, which takes half as long where pages are large.

    NumPy asks the system for those, and torch does not.
    """
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    if device.type != "cpu" or nbytes < _LARGE_PAGES:
        return zeroed(shape, dtype, device)
    memory = np.empty(nbytes + _CACHE_LINES, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINES
    return torch.from_numpy(memory[start : start + nbytes]).zero_().view(dtype).view(shape)


def gathered(
    tensors: Sequence[Tensor], device: torch.device, *, shared: bool = False, pinned: bool = False
) -> list[Tensor]:
    """Contiguous copies that lie one after another in one storage."""
    starts, end = [], 0
    for tensor in tensors:
        starts.append(end)
        end += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    storage = zeroed((end,), torch.uint8, device, shared=shared, pinned=pinned).untyped_storage()
    return [
        Place(t.dtype, start // t.itemsize, tuple(t.shape), ()).on(storage).copy_(t)
        for start, t in zip(starts, tensors, strict=True)
    ]
