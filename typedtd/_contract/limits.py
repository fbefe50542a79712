"""A snapshot's constraints: saying them, and telling whether one set is looser than another."""

from __future__ import annotations

import math
from typing import Any

from .._schema.bounds import aligned, bound_text
from .._values.codec import decode
from .build import bound_in

Data = dict[str, Any]


def limits_text(field: Data) -> str:
    """A field's constraints in one line."""
    limits = field.get("constraints", {}).items()
    texts = [k if limit is True else f"{k}={bound_text(bound_in(limit))}" for k, limit in limits]
    return ", ".join(texts) or "none"


def implies(old: Data, new: Data, integral: bool = False) -> bool:
    """Whether every value that satisfies the old constraints satisfies the new, at each element."""
    if not new:
        return True
    limits = [decode(limit, {}) for limit in (*old.values(), *new.values())]
    try:
        rows = set(aligned(*limits)[1])
    except ValueError:  # they are for different shapes
        return False
    return all(
        _implies(
            dict(zip(old, row, strict=False)),
            dict(zip(new, row[len(old) :], strict=True)),
            integral,
        )
        for row in rows
    )


def _implies(old: Data, new: Data, integral: bool) -> bool:
    def edge(limits: Data, strict: str, loose: str, sign: int) -> tuple[float, bool]:
        edges = [
            (sign * limits[name], name == strict) for name in (strict, loose) if name in limits
        ]
        limit, excluded = max(edges, default=(-math.inf, False))
        if integral and math.isfinite(limit):
            return (math.floor(limit) + 1 if excluded else math.ceil(limit)), False
        return limit, excluded

    sides = [("gt", "ge", 1), ("lt", "le", -1), ("", "min_length", 1), ("", "max_length", -1)]
    bounded = all(math.isfinite(edge(old, *side)[0]) for side in sides[:2])
    return (
        all(edge(old, *side) >= edge(new, *side) for side in sides)
        and ("multiple_of" not in new or old.get("multiple_of", math.nan) % new["multiple_of"] == 0)
        and ("finite" not in new or "finite" in old or bounded or integral)
        and ("one_hot" not in new or "one_hot" in old)
    )
