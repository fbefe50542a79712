"""Whether code is being traced or recorded, so that it cannot read a tensor's values."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.compiler import is_compiling

from .torch import _unwrapped as unwrapped

__all__ = ["can_read", "in_compiled_call", "stated_longest", "unwrapped"]

_frame_hook = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)


def in_compiled_call() -> bool:
    """Whether a compiled function is running. Its parts between two graphs count too."""
    return is_compiling() or bool(_frame_hook())


def can_read(tensor: Tensor) -> bool:
    """Whether a tensor has values that the host may wait for."""
    if is_compiling() or tensor.is_meta or isinstance(tensor, FakeTensor):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def stated_longest(jagged: Tensor) -> int | None:
    """The length of a jagged tensor's longest row, if it has been told that."""
    return jagged._maybe_max_seqlen  # type: ignore[attr-defined, no-any-return]
