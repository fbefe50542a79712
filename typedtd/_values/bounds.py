"""The markers of `annotated_types`, which is slow to import. Whoever has one has imported it."""

from __future__ import annotations

import sys
from typing import Any, Final

CLASS_NAMES: Final = {
    "gt": "Gt",
    "ge": "Ge",
    "lt": "Lt",
    "le": "Le",
    "multiple_of": "MultipleOf",
    "min_length": "MinLen",
    "max_length": "MaxLen",
}
"""By the attribute that holds the limit."""


def _is(extra: object, class_name: str) -> bool:
    return isinstance(extra, getattr(sys.modules.get("annotated_types"), class_name, ()))


def is_marker(extra: object) -> bool:
    """Whether an annotation's extra is a single marker."""
    return _is(extra, "BaseMetadata")


def is_group(extra: object) -> bool:
    """Whether it stands for several, as `Interval` does."""
    return _is(extra, "GroupedMetadata")


def bound_name(extra: object) -> str | None:
    """Which bound it is, if any."""
    names = [name for name, cls in CLASS_NAMES.items() if type(extra).__name__ == cls]
    return names[0] if names and is_marker(extra) else None


def bound_marker(name: str, limit: Any) -> Any:
    """The marker of a bound."""
    import annotated_types

    return getattr(annotated_types, CLASS_NAMES[name])(limit)
