"""What the writers of other formats ask of a record's entries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from .._base.errors import brief, gather, mismatch
from .._base.keys import MAX_DEPTH, Path
from .._leaves import Branch, as_leaf, describe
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


def each_column(
    record: Branch, separator: str | None, column: Callable[[str, Any], _T], path: Path = ()
) -> dict[str, _T]:
    """`column` of each leaf at any depth, under its keys joined by the separator."""
    if separator == "":
        raise ValueError("the separator cannot be empty")
    if not path and len(record._batch) != 1:
        hint = "Call flatten() first" if record._batch else "Call unsqueeze(0) first"
        raise mismatch("one batch dimension", f"batch size {list(record._batch)}", hint)
    if -1 in record._batch:
        raise mismatch("a batch of one shape", describe(record), "Call to_padded_tensor() first")

    def step(key: str, leaf: Any) -> dict[str, _T]:
        name = (separator or "").join((*path, key))
        if separator is not None and name.split(separator) != [*path, key]:
            raise mismatch(f"a key without {separator!r}", brief(key), "Pass another separator")
        if not isinstance(leaf, Branch):
            return {name: column(name, leaf)}
        if separator is None:
            raise mismatch("a column", "a nested record", "Pass a separator, such as '.'")
        if not leaf._data:
            raise mismatch("a column", "an empty record", "Call filter_empty_() first")
        return each_column(leaf, separator, column, (*path, key))

    parts = each_leaf(record, step, len(path))
    return {name: made for part in parts.values() for name, made in part.items()}


def storable(tensor: Tensor) -> Tensor:
    """The tensor without its gradient, if its bytes are all there is to it."""
    return check_storable(tensor).detach()
