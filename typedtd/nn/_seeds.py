"""Sampling from a generator other than torch's own, which a record may hold or have a seed for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._base.errors import Fault, ValidationError
from .._base.keys import NestedKey, to_path
from .._base.processes import fork_safe_lock
from .._leaves import describe
from .._schema import UNSET
from ._access import read

_lending = fork_safe_lock()
"""Held while torch's generator has the state of another."""


@contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Distributions take no generator, so lend its state to the one that they use."""
    device, default = generator.device, torch.default_generator
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        index = backend.current_device() if device.index is None else device.index
        default = backend.default_generators[index]
    with _lending:
        before = default.get_state()
        default.set_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(default.get_state())
            default.set_state(before)


def _next_seed(seed: int, bits: int) -> int:
    """A step of Knuth's linear congruential generator, which visits every seed before it repeats.

    The CPU's generator uses 32 bits of a seed, so seeds drawn from it would soon run in a circle.
    """
    return (seed * 6364136223846793005 + 1442695040888963407) % (1 << bits)


def read_seed(record: Any, key: NestedKey) -> tuple[int, Any]:
    """The seed at a key, and the next one in the same form."""
    value = read(record, key)
    if type(value) is int:
        seed, following = value, _next_seed(value, 63)
    elif isinstance(value, Tensor) and value.numel() == 1 and value.dtype in _BITS:
        seed = int(value)
        following = torch.full_like(value, _next_seed(seed, _BITS[value.dtype]))  # type: ignore[assignment]
    else:
        expected = "a torch.Generator, an int, or one number in an int32 or int64 tensor"
        raise ValidationError([Fault(to_path(key), expected, describe(value))], "the generator")
    wrapped = record._get(to_path(key), UNSET)
    return seed, following if type(wrapped) is type(value) else type(wrapped)(following)


_BITS = {torch.int32: 31, torch.int64: 63}
