"""gymnasium's spaces to and from record classes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._api.typed import TypedTensorDict
from .._base.dtypes import BY_NAME, dtype_name
from .._base.errors import brief, gather, mismatch
from .._base.keys import NestedKey, to_path
from .._base.libraries import library
from .._base.shapes import Dims
from .._schema import TensorSpec
from .._schema.bounds import to_bound
from .._schema.constraints import Constraints
from ._outlines import (
    BINARY,
    Outline,
    Part,
    check_keys,
    compact,
    is_binary,
    is_categorical,
    nested_name,
    outline_of,
    ranges_of,
    record_class,
)

_SUPPORTED = "a Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple space"

# gymnasium holds MultiBinary([3]) unequal to MultiBinary(3), so the first has its own spelling.
_LISTED_BINARY = Constraints(ge=(0,), lt=2)


def from_space(space: object, name: str = "Space", *, key: str = "value") -> type[TypedTensorDict]:
    """The record class whose valid rows are the members of a gymnasium space.

    `Dict` and `Tuple` become records; a `Tuple`'s keys are "0", "1"..., and its attributes
    `item_0`, `item_1`... Equal spaces give the same class under one name.

    Args:
        space: A `Box`, `Discrete`, `MultiDiscrete`, `MultiBinary`, `Dict` or `Tuple`, or a mapping
            of keys to these.
        name: The class's name.
        key: The one field, if the space is not a `Dict`, a `Tuple` or a mapping.
    """
    is_composite = isinstance(space, (Mapping, library("gymnasium.spaces").Tuple))
    return record_class(_outline(space if is_composite else {key: space}, name))


def step_class(env: Any, name: str = "Step") -> type[TypedTensorDict]:
    """The record class of one transition of a gymnasium environment, single or vector.

    Its fields are `obs`, `action`, `traj_ids` (int64), and `next`, which has `obs`, `reward`
    (finite float32), `terminated` and `truncated` (bool). All but the spaces are scalars.
    """
    prefix = "single_" * hasattr(env, "single_observation_space")
    try:
        obs, action = [getattr(env, f"{prefix}{of}_space") for of in ("observation", "action")]
    except AttributeError:
        raise TypeError(f"expected a gymnasium environment, not {brief(env)}") from None
    given = _outline({"obs": obs, "action": action}, name).fields
    outcome = (
        given[0],
        ("reward", TensorSpec(torch.float32, (), Constraints(finite=True))),
        ("terminated", TensorSpec(torch.bool, ())),
        ("truncated", TensorSpec(torch.bool, ())),
    )
    following = Outline(nested_name(name, "next"), outcome)
    ids = TensorSpec(torch.int64, ())
    return record_class(Outline(name, (*given, ("next", following), ("traj_ids", ids))))


def _outline(space: Any, name: str) -> Outline:
    positional = isinstance(space, library("gymnasium.spaces").Tuple)
    members = {str(at): item for at, item in enumerate(space)} if positional else space
    if positional and not members:
        raise mismatch("a Tuple of some spaces", "an empty one")
    check_keys(members.keys())
    parts = gather(members.items(), lambda key, item: _part(item, nested_name(name, key)), name)
    return Outline(name, tuple(parts.items()), positional=positional)


def _part(space: Any, name: str) -> Part:
    spaces = library("gymnasium.spaces")
    if isinstance(space, (Mapping, spaces.Tuple)):
        return _outline(space, name)
    if not isinstance(
        space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    ):
        raise mismatch(_SUPPORTED, brief(space))
    if space.dtype.name not in BY_NAME:
        raise mismatch("a dtype that torch has", space.dtype.name)
    if isinstance(space, spaces.Box):
        limits = Constraints(
            ge=_side(space.low, space.bounded_below, -math.inf),
            le=_side(space.high, space.bounded_above, math.inf),
        )
    elif isinstance(space, spaces.Discrete):
        limits = Constraints(ge=int(space.start), lt=int(space.start) + int(space.n))
    elif isinstance(space, spaces.MultiDiscrete):
        stops = np.array(space.start.astype(object) + space.nvec.astype(object), dtype=object)
        # Always a tuple, which tells it from a MultiBinary.
        stop = to_bound(stops.tolist()) if stops.size else None
        limits = Constraints(ge=compact(space.start), lt=stop)
    else:
        limits = _LISTED_BINARY if np.shape(space.n) == (1,) else BINARY
    return TensorSpec(BY_NAME[space.dtype.name], tuple(map(int, space.shape)), limits)


def _side(edges: Any, bounded: Any, infinity: float) -> Any:
    """An infinite bound is kept, as it refuses NaN just as a Box does."""
    exact = edges.dtype.kind == "f" or np.all(bounded)
    return compact(
        np.asarray(edges) if exact else np.where(bounded, edges.astype(object), infinity)
    )


def to_space(
    cls: type[TypedTensorDict],
    key: NestedKey | None = None,
    *,
    dims: Mapping[Any, int] | None = None,
) -> Any:
    """The gymnasium space of one row of a record class. It undoes `from_space`.

    Integers in a half-open range, as in `Interval(ge=0, lt=4)`, give a `Discrete` or a
    `MultiDiscrete`, and other tensors a `Box`. A dtype family gives torch's default for it, and an
    optional field is included. Validators are not carried over, and a field that no space can
    describe is an error.

    Args:
        cls: The class.
        key: A field, perhaps nested, to give the space of. By default, the whole record.
        dims: The sizes of named dimensions; those of a nested record go under nested keys.
    """
    path = () if key is None else to_path(key)
    return _space(outline_of(cls, dims, path), (), len(path))


def _space(part: Part, outer: Dims, depth: int = 0) -> Any:
    """`outer`: the dimensions that enclosing records add. `depth`: how many of them to open."""
    spaces = library("gymnasium.spaces")
    if isinstance(part, TensorSpec):
        return _leaf_space(TensorSpec(part.dtype, outer + (part.shape or ()), part.constraints))
    if not isinstance(part, Outline):
        raise mismatch("a tensor or a record", "Python objects", "Pass the key of another field")
    inner = outer + part.shape
    members = gather(part.fields, lambda _, item: _space(item, inner, max(depth - 1, 0)), part.name)
    if depth:
        return members.popitem()[1]
    return spaces.Tuple(members.values()) if part.positional else spaces.Dict(list(members.items()))


def _leaf_space(spec: TensorSpec) -> Any:
    spaces, shape, name = (
        library("gymnasium.spaces"),
        spec.shape or (),
        dtype_name(spec.made_dtype()),
    )
    if "_" in shape:
        raise mismatch("dimensions of fixed sizes", "one that varies", "Give it a size in dims=")
    if spec.constraints and spec.constraints.one_hot:
        raise mismatch("constraints that are bounds", "OneHot")
    if "complex" in name or not hasattr(np, name):  # ml_dtypes adds to the names of np.dtype
        raise mismatch("a dtype that a Box can have", name)
    if is_binary(spec):
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    if spec.dtype is torch.int8 and spec.constraints == _LISTED_BINARY:
        return spaces.MultiBinary(shape)
    ranges, dtype = ranges_of(spec), np.dtype(name)

    def spread(values: Any, dtype: Any = dtype) -> Any:
        return np.broadcast_to(np.array(values, dtype), shape).copy()  # type: ignore[arg-type]

    counts = ranges.high - ranges.low + 1 if is_categorical(spec, ranges) else None
    if counts is not None and np.max(counts) <= np.iinfo(dtype).max:
        if shape:
            return spaces.MultiDiscrete(spread(counts), dtype, start=spread(ranges.low))
        narrow = {} if dtype == np.int64 else {"dtype": dtype}  # older versions take none
        return spaces.Discrete(int(counts), start=int(ranges.low), **narrow)
    box = spaces.Box(spread(ranges.low), spread(ranges.high), shape, dtype)
    if dtype.kind == "i":  # an array of integers cannot say infinity
        box.bounded_below = spread(ranges.has_low, bool)
        box.bounded_above = spread(ranges.has_high, bool)
    return box
