"""Bounds that differ by element: nested tuples that broadcast against trailing dimensions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .._leaves import Shape

Bound: TypeAlias = float | tuple["Bound", ...]

ORDERED = ("gt", "ge", "lt", "le")
"""The constraints that may differ by element."""

_MOST_SPELLED = 16


def to_bound(value: Any) -> Any:
    """A number, or nested tuples or lists of them, as a bound. A ValueError says why it is none."""
    if isinstance(value, (tuple, list)):
        items = tuple(map(to_bound, value))
        if len(set(map(shape_of, items))) != 1:
            raise ValueError("must have rows of one length, and no empty one")
        return items
    number = value.item() if isinstance(value, np.generic) else value
    if not isinstance(number, (int, float)) or number != number:
        hint = ". Convert it with tolist()" * hasattr(number, "tolist")
        raise ValueError(f"must be a number, or a tuple of one for each element{hint}")
    return number


def shape_of(bound: Any) -> Shape:
    """The dimensions that a bound spans; none for a number."""
    return (len(bound), *shape_of(bound[0])) if isinstance(bound, tuple) else ()


def mapped(function: Callable[[Any], Any], bound: Any, row: Callable[[Any], Any] = tuple) -> Any:
    """`function` of each number, in rows of the given type."""
    if isinstance(bound, tuple):
        return row([mapped(function, item, row) for item in bound])
    return function(bound)


def numbers_in(bound: Any) -> list[Any]:
    """Each number, in order."""
    return [n for item in bound for n in numbers_in(item)] if isinstance(bound, tuple) else [bound]


def aligned(*bounds: Any) -> tuple[Shape, list[tuple[Any, ...]]]:
    """The shape that bounds broadcast to, and their numbers at each element, or a ValueError."""
    arrays = np.broadcast_arrays(*[np.array(bound, dtype=object) for bound in bounds])
    return arrays[0].shape, list(zip(*[array.flat for array in arrays], strict=True))


def from_numbers(numbers: list[Any], shape: Shape) -> Any:
    """The inverse of `numbers_in`."""
    return to_bound(np.array(numbers, dtype=object).reshape(shape).tolist())


def number_at(bound: Any, place: Shape) -> Any:
    """The number that applies at an index of the dimensions that a bound spans."""
    for at in place:
        bound = bound[at if len(bound) > 1 else 0]
    return bound


def bound_text(bound: Any) -> str:
    """A bound in a message. A long one is summarised."""
    if not isinstance(bound, tuple) or len(numbers := numbers_in(bound)) <= _MOST_SPELLED:
        return str(bound)
    return f"({len(numbers)} bounds from {min(numbers)} to {max(numbers)})"
