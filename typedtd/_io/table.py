"""Named columns: those that a record gives to a format, and those that a format has read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .._base.errors import brief, mismatch
from .._base.keys import Path
from .._leaves import (
    Branch,
    Node,
    RaggedNode,
    SharedTensorNode,
    SharedValueNode,
    describe,
)
from .._schema import UNSET
from .._typed.loose import loosen
from .tree import RecordNode

_T = TypeVar("_T")

CHUNK_ROWS = 8192
CHUNK_BYTES = 1 << 22

Decoder = Callable[[list[Any], Any], list[Any]]
"""Turns a column's cells into values for a `Spec`, or for None into what they look like."""


# From a file


@dataclass
class Table:
    """A bounded part of a file of rows."""

    columns: dict[Path, list[Any]]
    """`UNSET` marks a cell that is not there."""
    count: int
    lines: Sequence[int] = ()
    decode: Decoder | None = None
    dtypes: dict[Path, str] = field(default_factory=dict)
    """Where the format has them."""
    is_text: bool = False
    """Whether the cells, and the names, are as people typed them, and have no types."""


def from_rows(rows: list[dict[str, Any]]) -> dict[Path, list[Any]]:
    """Rows of dicts as columns."""
    keys = dict.fromkeys(key for row in rows for key in row)
    return {(key,): [row.get(key, UNSET) for row in rows] for key in keys}


# From a record


def columns_of(record: Branch) -> dict[str, Node]:
    """A record's leaves by dotted name, for a file that is read back by a class or by its dots."""
    return _named(_walk(RecordNode(record), lambda _, node: node, lambda _: None), ".")


def each_column(
    record: Branch, separator: str | None, column: Callable[[str, Node], _T]
) -> dict[str, _T]:
    """`column` of each leaf's name and node, for a table that gives all of the record back.

    A name is the keys, joined by the separator. One error names all that is refused.
    """
    if separator == "":
        raise ValueError("the separator cannot be empty")
    if len(record._batch) != 1:
        hint = "Call flatten() first" if record._batch else "Call unsqueeze(0) first"
        raise mismatch("one batch dimension", f"batch size {list(record._batch)}", hint)
    joint = separator or ""

    def check_key(path: Path) -> None:
        if separator is not None and separator.join(path).split(separator) != list(path):
            raise mismatch(
                f"a key without {separator!r}", brief(path[-1]), "Pass another separator"
            )

    def enter(node: RecordNode) -> None:
        if node.path:
            check_key(node.path)
            if separator is None:
                raise mismatch("a column", "a nested record", "Pass a separator, such as '.'")
            if not node.record._data:
                raise mismatch("a column", "an empty record", "Call filter_empty_() first")
        if -1 in node.record._batch:
            raise mismatch(
                "a batch of one shape", describe(node.record), "Call to_padded_tensor() first"
            )

    def make(path: Path, node: Node) -> _T:
        check_key(path)
        if isinstance(node, RaggedNode) and len(node.partition.batch) > 1:
            raise mismatch("one batch dimension", describe(node), "Pad it, or exclude() it")
        return column(joint.join(path), node)

    return _named(_walk(RecordNode(record), make, enter), joint)


def _walk(
    record: RecordNode, make: Callable[[Path, Node], _T], enter: Callable[[RecordNode], None]
) -> dict[Path, _T]:
    """`make` of each leaf at any depth. `enter` may refuse a record."""

    def step(key: str, node: Node | RecordNode) -> dict[Path, _T]:
        if isinstance(node, RecordNode):
            return _walk(node, make, enter)
        return {(*record.path, key): make((*record.path, key), node)}

    enter(record)
    return {path: made for part in record.each(step).values() for path, made in part.items()}


def _named(columns: dict[Path, _T], separator: str) -> dict[str, _T]:
    named: dict[str, _T] = {}
    for path, column in columns.items():
        if (name := separator.join(path)) in named:
            raise mismatch("a name for each column", f"two fields called {name!r}")
        named[name] = column
    return named


def loose_cells(node: Node, count: int) -> list[Any]:
    """A column's value in each row, as JSON data. What the batch shares is repeated."""
    cells: list[Any] = loosen(node)
    return [cells] * count if isinstance(node, (SharedTensorNode, SharedValueNode)) else cells


def loose_rows(record: Branch) -> Iterable[dict[str, Any]]:
    """Each row as JSON data, in which a nested record is a dict."""
    count = record._batch[0]

    def rows(node: RecordNode) -> Iterable[dict[str, Any]]:
        columns = node.each(cells)
        return ({key: column[at] for key, column in columns.items()} for at in range(count))

    def cells(_: str, node: Node | RecordNode) -> list[Any]:
        return list(rows(node)) if isinstance(node, RecordNode) else loose_cells(node, count)

    return rows(RecordNode(record))
