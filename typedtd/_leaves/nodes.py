"""The five plain forms in which a leaf goes to a file, a server or a process, and comes back.

A format knows these, and no class of leaf. Each node names the `kind` of leaf that it stands for.
A format that has a place for that name gets the same leaf back; any other gets the form's usual
one. A node shares its tensors and values with its leaf.
"""

from __future__ import annotations

from typing import Any, Final, NamedTuple, TypeAlias

from torch import Tensor

from .._values import ANY, ValueType
from .ops import Shape
from .partition import Partition
from .shapes import Shapes

REPEATED: Final = "repeated"
"""The kind of shared value that is every row's, until a write gives some rows another."""
STRIDED: Final = "strided"
"""The kind of rows with several ragged dimensions."""


class DenseNode(NamedTuple):
    """A tensor whose shape starts with the batch size."""

    tensor: Tensor
    kind: str = "tensor"


class RaggedNode(NamedTuple):
    """Rows that differ in the length of one axis, or of several.

    Those of several are vectors, so `axis` is 0, and their partition tells their `shapes`.
    """

    values: Tensor
    """All rows' elements, with the ragged axis first."""
    partition: Partition
    axis: int
    """Where the ragged axis stands among a row's dimensions."""
    kind: str = "ragged"

    def row_shape(self) -> tuple[int | None, ...]:
        """The shape of a row, with None for the ragged axis."""
        return self.partition.row_shape(self.values, self.axis)

    def shapes(self) -> Tensor | None:
        """If rows are vectors: the batch size, and then the shape that each stands for."""
        return self.partition.shapes() if isinstance(self.partition, Shapes) else None

    def rows(self) -> list[Tensor]:
        """Each row as a dense view, in order."""
        return self.partition.split(self.values, self.axis)


class ObjectsNode(NamedTuple):
    """One Python object for each row."""

    values: Any
    """Counting through the batch: a list, or `Encoded` values. A reader may give `Unread`."""
    batch: Shape
    declared: ValueType = ANY
    """The type that they have been checked against. A reader that has not checked leaves it."""
    kind: str = "rows"


class SharedTensorNode(NamedTuple):
    """A tensor without batch dimensions."""

    tensor: Tensor
    kind: str = "unbatched"


class SharedValueNode(NamedTuple):
    """One Python object for the whole batch."""

    value: Any
    declared: ValueType = ANY
    """The type that it has been checked against. A reader that has not checked leaves it."""
    kind: str = "metadata"


Node: TypeAlias = DenseNode | RaggedNode | ObjectsNode | SharedTensorNode | SharedValueNode
NODES: Final = (DenseNode, RaggedNode, ObjectsNode, SharedTensorNode, SharedValueNode)


class Unread(NamedTuple):
    """Stands for objects that have not been read, as a meta tensor does for numbers."""

    type_name: str
