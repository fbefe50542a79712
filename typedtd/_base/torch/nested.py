"""Strided nested tensors over memory that exists, for which torch has no public call."""

from __future__ import annotations

import torch
from torch import Tensor


def nested_view(elements: Tensor, shapes: Tensor, starts: Tensor) -> Tensor:
    """A nested tensor whose rows have these shapes, and start at these places in a vector.

    torch takes the whole storage for a nested tensor's values, so the vector must fill its own.
    """
    after = torch.nn.functional.pad(shapes[:, 1:].clamp(min=1), (0, 1), value=1)
    strides = after.flip(1).cumprod(1).flip(1)
    return torch._nested_view_from_buffer(elements, shapes.contiguous(), strides, starts)


def nested_shapes(nested: Tensor) -> Tensor:
    """The shape of each row, on the CPU."""
    return nested._nested_tensor_size()
