"""What the writers of other formats ask of a record's entries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from .._base.errors import gather, mismatch
from .._base.keys import MAX_DEPTH
from .._leaves import Branch, as_leaf
from .tree import check_storable

_T = TypeVar("_T")


def each_leaf(record: Branch, step: Callable[[str, Any], _T], depth: int) -> dict[str, _T]:
    """`step` of each key and entry, the entry as a leaf. One error names all that it refuses."""
    if depth >= MAX_DEPTH:
        raise mismatch(f"at most {MAX_DEPTH} levels of nested records", "more")

    def checked(key: str, entry: Any) -> _T:
        leaf = as_leaf(entry)
        leaf._extent()  # raises for an entry that a lazy stack cannot put together
        return step(key, leaf)

    return gather(record._data.items(), checked, type(record).__name__)


def storable(tensor: Tensor) -> Tensor:
    """The tensor without its gradient, if its bytes are all there is to it."""
    return check_storable(tensor).detach()
