"""Where two words of a tensor lie in memory, so that the kernel can read them.

Its dispatch keys say whether it is more than its bytes: a negated or conjugated view, a wrapper, or
one from inference mode. The other word is null until autograd has a record of it. The DLPack table
leaves these out, and asking torch takes longer than all the rest of a small copy. No place is
assumed: each is found by trial, against torch's own answers.
"""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from . import empty_on_cpu, find, without_modes

__all__ = ["Places", "locate"]

_WORD = 8
_IMPL_BYTES = 26 * _WORD  # the most that torch's own static assertion allows


class Places(NamedTuple):
    """Three offsets, and the keys of the CPU tensors whose bytes say all about them."""

    impl_at: int
    """Where a `Tensor` has the address of its `TensorImpl`."""
    keys_at: int
    """Where that has the keys."""
    autograd_at: int
    """Where it has the address of autograd's record."""
    plain_keys: int
    inference_keys: int


def locate() -> Places | None:
    """None, unless one place has the keys of each kind of tensor, and they tell the kinds apart."""
    keys_of, *marks = map(find, ["_C._dispatch_keys", "_C._set_neg", "_C._set_conj"])
    try:
        with without_modes():
            probes = [_make_probe(inference) for inference in (False, True, False, False)]
            for mark, probe in zip(marks, probes[2:], strict=True):
                mark(probe, True)
            impls = [probe._cdata for probe in probes]
            keys = [keys_of(probe).raw_repr() for probe in probes]
    except (AttributeError, TypeError, RuntimeError):
        return None
    impl_at = _find_word([*map(id, probes)], impls, Tensor.__basicsize__)
    if impl_at is None or len(set(keys)) < len(keys):
        return None
    keys_at = _find_word(impls, keys, _IMPL_BYTES)
    if keys_at is None or (autograd_at := _find_autograd(probes[0], impls[0], keys_at)) is None:
        return None
    return Places(impl_at, keys_at, autograd_at, *keys[:2])


def _make_probe(inference: bool) -> Tensor:
    with torch.inference_mode(inference):
        return empty_on_cpu((1,), (1,), torch.complex64)  # type: ignore[no-any-return]


def _read_word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _find_autograd(probe: Tensor, impl: int, size: int) -> int | None:
    """The one word that changes, from null, when a new tensor comes to need a gradient."""
    before = {offset: _read_word(impl + offset) for offset in range(0, size, _WORD)}
    with without_modes():
        probe.requires_grad = True
    changed = [offset for offset, word in before.items() if _read_word(impl + offset) != word]
    return changed[0] if len(changed) == 1 and not before[changed[0]] else None


def _find_word(addresses: list[int], words: list[int], size: int) -> int | None:
    """The first offset at which each of some objects has its word."""
    for offset in range(0, size, _WORD):
        if [_read_word(at + offset) for at in addresses] == words:
            return offset
    return None
