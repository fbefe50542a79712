"""Record classes to and from TorchRL's specs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._api.typed import TypedTensorDict
from .._base.errors import brief, gather, mismatch
from .._base.libraries import library
from .._base.shapes import Dims
from .._leaves import Shape
from .._record import BatchSize, Device, to_batch
from .._schema import TensorSpec
from .._schema.bounds import shape_of, to_bound
from .._schema.constraints import Constraints
from ..rl._outlines import (
    Objects,
    Outline,
    Part,
    compact,
    is_binary,
    is_categorical,
    nested_name,
    outline_of,
    ranges_of,
    record_class,
)

_SUPPORTED = (
    "a Composite, Bounded, Unbounded, Categorical, MultiCategorical, OneHot, Binary or NonTensor"
)


def to_spec(
    cls: type[TypedTensorDict],
    batch_size: BatchSize = (),
    *,
    dims: Mapping[Any, int] | None = None,
    device: Device | None = None,
) -> Any:
    """A record class as a TorchRL `Composite`.

    A dtype family gives torch's default for it, and an optional field is included. Validators and
    `Finite` are not carried over, and a field that no spec can describe is an error.

    Args:
        cls: The class.
        batch_size: The shape of the `Composite`.
        dims: The sizes of named dimensions; those of a nested record go under nested keys. `_`,
            and a ragged dimension that is not given, become -1.
        device: The spec's device.
    """
    return _spec(outline_of(cls, dims), to_batch(batch_size), device)


def _spec(part: Part, batch: Shape, device: Any) -> Any:
    specs = library("torchrl.data")
    if isinstance(part, Objects):
        return specs.NonTensor(batch, device=device, feature_dims=0)
    shape = (*batch, *[dim if isinstance(dim, int) else -1 for dim in part.shape or ()])
    if isinstance(part, TensorSpec):
        return _tensor_spec(
            part, {"shape": torch.Size(shape), "dtype": part.dtype, "device": device}
        )
    members = gather(part.fields, lambda _, item: _spec(item, shape, device), part.name)
    return specs.Composite(members, shape=shape, device=device)


def _tensor_spec(part: TensorSpec, form: dict[str, Any]) -> Any:
    specs, limits, dtype = (
        library("torchrl.data"),
        part.constraints or Constraints(),
        part.made_dtype(),
    )
    if limits.one_hot:
        if form["shape"][-1] < 0:
            raise mismatch("a fixed number of classes", "'_'")
        return specs.OneHot(form["shape"][-1], **form)
    if is_binary(part):
        return specs.Binary(**form)
    if dtype is torch.bool and part.constraints is None:
        return specs.Categorical(2, **form)
    if not any(any(each.bounded_sides()) for each in limits.by_element().distinct):
        return specs.Unbounded(**form)
    ranges = ranges_of(part)
    if is_categorical(part, ranges) and not ranges.low.any():
        counts = torch.tensor(np.array(ranges.high + 1).tolist())
        if not counts.ndim:
            return specs.Categorical(int(counts), **form)
        counts = counts.expand(form["shape"][-counts.ndim :])
        return specs.MultiCategorical(counts, remove_singleton=False, **form)
    sizes = [1 if size < 0 else size for size in form["shape"]]
    low, high = (
        torch.tensor(edges.tolist(), dtype=dtype).expand(sizes)
        for edges in (ranges.low, ranges.high)
    )
    return specs.Bounded(low.clone(), high.clone(), **form)


def from_spec(spec: object, name: str = "Spec", *, key: str = "value") -> type[TypedTensorDict]:
    """The record class that declares what a TorchRL spec does.

    A `Composite`'s own shape is the batch size, which a class leaves open. Devices and action masks
    are not part of a schema. Equal specs give the same class under one name.

    Args:
        spec: A `Composite` of `Bounded`, `Unbounded`, `Categorical`, `MultiCategorical`, `OneHot`,
            `Binary`, `NonTensor` and other `Composite` specs, or one of these.
        name: The class's name.
        key: The one field, if the spec is not a `Composite`. Its whole shape is that of a row.
    """
    if isinstance(spec, library("torchrl.data").Composite):
        composite: Any = spec
        return record_class(_outline(composite, len(composite.shape), name))
    return record_class(_outline({key: spec}, 0, name))


def _outline(members: Any, rank: int, name: str, shape: Dims = ()) -> Outline:
    parts = gather(
        members.items(), lambda key, item: _part(item, rank, nested_name(name, key)), name
    )
    return Outline(name, tuple(parts.items()), shape)


def _part(spec: Any, rank: int, name: str) -> Part:
    """`rank` is the number of batch dimensions."""
    specs = library("torchrl.data")
    if isinstance(spec, specs.NonTensor):
        return Objects(Any)
    if not isinstance(spec, specs.TensorSpec):
        raise mismatch(_SUPPORTED, brief(spec))
    shape = tuple(["_" if size < 0 else size for size in spec.shape[rank:]])
    if isinstance(spec, specs.Composite):
        return _outline(spec, len(spec.shape), name, shape)
    limits = _constraints(spec)
    if limits and any(len(shape_of(bound)) > len(shape) for bound in limits.to_dict().values()):
        raise mismatch("bounds that all rows share", "ones that differ along the batch")
    if limits and limits.one_hot and not shape:
        raise mismatch("a dimension of classes after the batch", "none")
    return TensorSpec(spec.dtype, shape, limits)


def _constraints(spec: Any) -> Constraints | None:
    specs = library("torchrl.data")
    whole = 1 if spec.dtype is not None and spec.dtype.is_floating_point else None
    if isinstance(spec, specs.Unbounded):
        return None
    if isinstance(spec, specs.Bounded):
        return Constraints(ge=_bound(spec.low), le=_bound(spec.high))
    if isinstance(spec, specs.OneHot) and not isinstance(spec, specs.MultiOneHot):
        return Constraints(one_hot=True)
    if isinstance(spec, specs.MultiCategorical):
        counts = _bound(spec.nvec)
        # A tuple even if they are equal, which tells it from a Categorical.
        stop = counts if shape_of(counts) else to_bound([counts] * spec.shape[-1])
        return Constraints(ge=0, lt=stop, multiple_of=whole)
    if isinstance(spec, specs.Categorical):  # and Binary
        if spec.dtype is torch.bool and spec.n == 2:
            return None
        return Constraints(ge=0, lt=int(spec.n) if spec.n >= 0 else math.inf, multiple_of=whole)
    raise mismatch(_SUPPORTED, type(spec).__name__)


def _bound(edges: Tensor) -> Any:
    is_narrow = edges.is_floating_point() and edges.itemsize < 4  # NumPy has no bfloat16
    return compact((edges.float() if is_narrow else edges).numpy(force=True))
