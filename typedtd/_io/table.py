"""Named columns: those that a record gives to a format, and those that a format has read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from .._base.errors import brief, mismatch
from .._base.keys import Path
from .._leaves import (
    Branch,
    Node,
    ObjectsNode,
    RaggedNode,
    SharedTensorNode,
    SharedValueNode,
    describe,
)
from .._schema import UNSET
from .tree import RecordNode

_T = TypeVar("_T")

CHUNK_ROWS = 8192
CHUNK_BYTES = 1 << 22
LOAD_BYTES = 1 << 28
"""The size of a chunk when the whole file is kept, as joining chunks costs a copy."""
_CELL_BYTES = 64
_MEASURED_ROWS = 1 << 18

Cells: TypeAlias = Any
"""A column: a `pyarrow.Array`, in which a null is a cell that is not there.

For what Arrow has no type for it is a list, in which that is `UNSET`.
"""
Hint: TypeAlias = Mapping[str, Any]
"""What a column of ours says about the field that it was."""
Decoder = Callable[[Cells, Any], Cells]
"""Turns a column's cells into values for a `Spec`, or for None into what they look like."""


# From a file


@dataclass
class Table:
    """A bounded part of a file of rows."""

    columns: dict[Path, Cells]
    count: int
    lines: Sequence[int] = ()
    """The line of each row. It is read only for an error, so it may be lazy."""
    decode: Decoder | None = None
    is_text: bool = False
    """Whether the cells are as people typed them, so that one word makes a column text."""
    has_dtypes: bool = False
    """Whether the types of numbers are the file's own, and not a parser's."""
    hints: Mapping[Path, Hint] = field(default_factory=dict)


class Unconverted(NamedTuple):
    """A column in a chunk that no class has arranged, for inference to look at."""

    cells: Cells
    hint: Hint
    has_dtypes: bool


def from_rows(rows: list[dict[str, Any]]) -> dict[Path, list[Any]]:
    """Rows of dicts as columns."""
    keys = dict.fromkeys(key for row in rows for key in row)
    return {(key,): [row.get(key, UNSET) for row in rows] for key in keys}


# From a record


def leaves_of(record: Branch) -> dict[Path, Node]:
    """A record's leaves at any depth."""
    return _walk(RecordNode(record), lambda _, node: node, lambda _: None)


def columns_of(record: Branch) -> dict[str, Node]:
    """A record's leaves by dotted name, for a file that is read back by a class or by its dots."""
    return by_name(leaves_of(record), ".")


def slices_of(records: Iterable[Any], size: int = CHUNK_BYTES) -> Iterator[Any]:
    """The rows in records of one batch dimension, on the CPU, of about `size` bytes each."""
    for record in records:
        for rows in _flattened(record, size):
            ends = np.cumsum(_row_bytes(rows)) // size
            edges = [0, *(np.flatnonzero(np.diff(ends)) + 1).tolist(), len(ends)]
            for start, stop in itertools.pairwise(edges):
                part = rows if len(edges) == 2 else rows[start:stop]
                yield part._map_aliasing(lambda tensor: tensor.detach().cpu())


def _flattened(record: Any, size: int) -> Iterator[Any]:
    """The rows in one batch dimension, in parts, as flattening may copy and measuring is by row."""
    batch = record._batch
    if len(batch) == 1 and batch[0] <= _MEASURED_ROWS:
        yield record
    elif math.prod(batch) <= 1:
        yield record._flatten_batch()
    else:
        each = _row_bytes(record[(0,) * len(batch)]._flatten_batch())[0] * math.prod(batch[1:])
        step = _MEASURED_ROWS if len(batch) == 1 else size // int(each)
        for start in range(0, batch[0], step or 1):
            if step:
                yield record[start : start + step]._flatten_batch()
            else:
                yield from _flattened(record[start], size)


def _row_bytes(record: Any) -> Any:
    """About how much each row takes, with what the batch shares repeated in it."""
    count = record._batch[0]
    even, uneven = _CELL_BYTES, 0
    for node in leaves_of(record).values() if count else ():
        if isinstance(node, RaggedNode):
            lengths = node.partition.lengths().view(count, -1).sum(1).numpy(force=True)
            uneven += lengths * (node.values.nbytes // max(len(node.values), 1))
        elif isinstance(node, ObjectsNode):
            sample = [node.values[at] for at in range(0, len(node.values), count // 16 + 1)]
            even += _CELL_BYTES + len(repr(sample)) * len(node.values) // (len(sample) * count or 1)
        elif isinstance(node, SharedValueNode):
            even += len(repr(node.value))
        else:
            even += node.tensor.nbytes // (1 if isinstance(node, SharedTensorNode) else count)
    return np.full(count, even) + uneven


def check_flat(record: Branch) -> None:
    """Raise unless a record has one batch dimension."""
    if len(record._batch) != 1:
        hint = "Call flatten() first" if record._batch else "Call unsqueeze(0) first"
        raise mismatch("one batch dimension", f"batch size {list(record._batch)}", hint)


def each_column(
    record: Branch, separator: str | None, column: Callable[[str, Node], _T]
) -> dict[str, _T]:
    """`column` of each leaf's name and node, for a table that gives all of the record back.

    A name is the keys, joined by the separator. One error names all that is refused.
    """
    if separator == "":
        raise ValueError("the separator cannot be empty")
    check_flat(record)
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

    return by_name(_walk(RecordNode(record), make, enter), joint)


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


def by_name(columns: dict[Path, _T], separator: str) -> dict[str, _T]:
    """The columns under their joined keys, which must differ."""
    named: dict[str, _T] = {}
    for path, column in columns.items():
        if (name := separator.join(path)) in named:
            raise mismatch("a name for each column", f"two fields called {name!r}")
        named[name] = column
    return named
