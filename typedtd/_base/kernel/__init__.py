"""The native kernel, `native.c`: one call for what would take a torch call for each tensor.

Like every fast path, it only answers yes or no. On no, which is None, nothing has changed. It takes
tensors of just the class `Tensor`, outside modes, transforms and tracing. To be copied, they must
also be on the CPU, need no gradient, and have rows that each lie in one piece.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..torch import bump_versions, empty_on_cpu
from ..torch.places import locate
from ..torch.watchers import WATCHERS
from .fields import KINDS

__all__ = [
    "IS_NATIVE",
    "STATUS",
    "Constructing",
    "bind_records",
    "copy_if_plain",
    "draw",
    "fits",
    "gather",
    "gather_runs",
    "interleave",
    "is_alone",
    "join",
    "new",
    "scatter",
    "scatter_runs",
    "set_weights",
]

_ONE = {0: None}


def _load() -> str | None:
    """Why the kernel is not in use, if it is not."""
    if os.environ.get("TYPEDTD_KERNEL") == "0":
        return "TYPEDTD_KERNEL=0 turns the kernel off"
    try:
        from . import native
    except ImportError:
        return "the kernel was not built; install typedtd again with a C compiler"
    dtypes = {kind: dtype for dtype, kind in KINDS.items()}
    if not (table := getattr(Tensor, "__dlpack_c_exchange_api__", None)):
        return f"torch {torch.__version__} lacks the kernel's DLPack table"
    places = locate() if all([*WATCHERS, bump_versions, empty_on_cpu]) else None
    is_bound = places and native.bind(
        Tensor,
        table,
        tuple(map(dtypes.get, range(max(dtypes) + 1))),
        WATCHERS,
        torch.get_num_threads,
        bump_versions,
        empty_on_cpu,
        Tensor.storage_offset,
        Tensor.dtype,
        Tensor.requires_grad,
        places,
        ("_batch", "batch_size", "_data", "__init__", "__typedtd_plan__"),
    )
    return None if is_bound else f"the kernel does not know torch {torch.__version__}"


_obstacle = _load()
IS_NATIVE = _obstacle is None
STATUS = "Path: the native kernel" if IS_NATIVE else f"Path: Python alone, as {_obstacle}"

if TYPE_CHECKING or IS_NATIVE:
    from . import native

if TYPE_CHECKING or not IS_NATIVE:
    Constructing = type
    """A metaclass whose classes are built in the kernel, if their `__typedtd_plan__` allows."""
else:
    Constructing = native.Constructing


def bind_records(base: type) -> None:
    """Name the class that all typed records extend. Until then, the kernel makes none."""
    if IS_NATIVE:
        native.bind_records(base)


def is_alone() -> bool | None:
    """Whether no mode, transform or tracer sees what this thread does with tensors."""
    if is_dynamo_compiling() or not IS_NATIVE:
        return None
    return native.is_alone()


def new(cls: type, data: Any, batch: Any, traits: Any) -> Any:
    """A record of a class that has no `__new__` of its own, with nothing checked."""
    if is_dynamo_compiling() or not IS_NATIVE:
        return None
    return native.new(cls, data, batch, traits)


def fits(plan: tuple[Any, ...], data: Any, batch: Any) -> bool | None:
    """Whether a dict's entries fit a `Plan`. They may be on any device, and need gradients."""
    if is_dynamo_compiling() or not IS_NATIVE:
        return None
    return native.fits(plan, data, batch)


def copy_if_plain(data: object) -> dict[str, Any] | None:
    """A shallow copy of a dict, if it has only dense tensors on the CPU."""
    if is_dynamo_compiling() or not IS_NATIVE:
        return None
    return native.copy_if_plain(data)


def gather(
    tensors: tuple[Any, ...], index: Any, keys: dict[Any, Any] = _ONE, fields: bytes | None = None
) -> Any:
    """A contiguous copy of each tensor's rows at a slice, a mask or int64 positions.

    The copies come in a dict like `keys`. With compiled `fields`, the one tensor is a buffer of
    packed rows, and each field is copied.
    """
    if is_dynamo_compiling() or not IS_NATIVE:
        return None
    return native.gather(tensors, fields, index, None, keys)


def scatter(
    tensors: tuple[Any, ...], index: Any, sources: tuple[Any, ...], fields: bytes | None = None
) -> bool | None:
    """`tensor[index] = source` for each pair, if no source is cast or broadcast, or overlaps.

    The index may also be an int. With `fields`, the first tensor is a buffer as for `gather`.
    Each tensor's version goes up once for each time that it is given.
    """
    if is_dynamo_compiling() or not IS_NATIVE:
        return None
    return native.scatter(tensors, fields, index, None, sources)


def gather_runs(values: Tensor, starts: Tensor, lengths: Tensor) -> Tensor | None:
    """Runs of a tensor's rows, end to end. The starts and the lengths are int64."""
    if is_dynamo_compiling() or not IS_NATIVE:
        return None
    copies = native.gather((values,), None, starts, lengths, _ONE)
    return copies[0] if copies else None


def scatter_runs(values: Tensor, starts: Tensor, lengths: Tensor, source: Tensor) -> bool | None:
    """The inverse of `gather_runs`."""
    if is_dynamo_compiling() or not IS_NATIVE:
        return None
    return native.scatter((values,), None, starts, lengths, (source,))


def join(tensors: Any, stacking: bool) -> Tensor | None:
    """`torch.stack` or `torch.cat` along dimension 0, of tensors of one dtype."""
    if is_dynamo_compiling() or not IS_NATIVE:
        return None
    return native.join(tuple(tensors), stacking)


def interleave(planes: Tensor) -> Tensor | None:
    """`planes.mT.contiguous()`, for bytes of the shape `[rows, 4, size]`."""
    if is_dynamo_compiling() or not IS_NATIVE:
        return None
    return native.interleave(planes)


def set_weights(
    sums: tuple[Tensor, ...], leasts: tuple[Tensor, ...], places: Tensor, weights: Tensor
) -> bool | None:
    """`WeightTree.set`, given its levels."""
    if is_dynamo_compiling() or not IS_NATIVE:
        return None
    return native.set_weights(sums, leasts, places, weights)


def draw(sums: tuple[Tensor, ...], fractions: Tensor) -> Tensor | None:
    """The places of a `WeightTree` in whose shares some fractions of its total lie."""
    if is_dynamo_compiling() or not IS_NATIVE:
        return None
    return native.draw(sums, fractions)
