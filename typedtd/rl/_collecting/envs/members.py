"""Members of gymnasium's spaces, to and from arrays by their paths."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ...._base.errors import ValidationError, mismatch
from ...._base.keys import Path
from ...._base.libraries import library
from ...._leaves import describe, is_mapping
from ..layout import Layout
from ..values import Array, Values, copied


def as_row(space: Any, value: Any, path: Path) -> Values:
    """Copies of one environment's value, as a batch of one. Nothing is cast, or hidden so."""
    if type(value) is np.ndarray or isinstance(value, Tensor):
        return copied(value[None], path)
    parts: Any = getattr(space, "spaces", ())
    if is_mapping(value):
        parts = parts if is_mapping(parts) else {}
        rows = [as_row(parts.get(key), item, (*path, str(key))) for key, item in value.items()]
    elif isinstance(value, (tuple, list)) and parts and len(value) == len(parts):
        pairs = enumerate(zip(parts, value, strict=True))
        rows = [as_row(part, item, (*path, str(at))) for at, (part, item) in pairs]
    else:  # an int has no dtype of its own
        dtype = getattr(space, "dtype", None) if type(value) is int else None
        return copied(np.array([value], dtype), path)
    return {inner: array for row in rows for inner, array in row.items()}


def member(
    space: Any, values: Values, path: Path, layout: Layout, convert: Callable[[Tensor], Array]
) -> Any:
    """The tensors of an action, converted, in the form of its space."""
    parts, value = getattr(space, "spaces", None), values.get(layout.stored(path))
    if parts is None and isinstance(value, Tensor):
        return convert(value)
    if parts is None or value is not None:
        expected = f"a {'tensor' if parts is None else 'nested record'} for the space {space}"
        faults = mismatch(expected, "none" if value is None else describe(value)).errors
        raise ValidationError([each._move_under(path) for each in faults], "what the policy gave")
    if is_mapping(parts):
        return {k: member(part, values, (*path, k), layout, convert) for k, part in parts.items()}
    places = [((*path, str(at)), part) for at, part in enumerate(parts)]
    return tuple([member(part, values, place, layout, convert) for place, part in places])


def to_numpy(action: Tensor) -> Array:
    """A copy, as an environment may write to its action."""
    return action.numpy(force=True).copy()


def sampler(space: Any, count: int, seed: int) -> Callable[[], Any]:
    """Draws batches from a space, and leaves that space's generator alone."""
    batched = library("gymnasium.vector.utils").batch_space(copy.deepcopy(space), count)
    batched.seed(seed)
    return batched.sample  # type: ignore[no-any-return]
