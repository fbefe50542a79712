"""Writing one row of dense tensors to a store, without staging. It only answers yes or no."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from .._base.dtypes import BY_NAME
from .._record import Record
from .columns import PART, Node, leaves_of, prefixes_of
from .handle import Handle, Place
from .server import Cells, Changed, Cursor, Span

_form = attrgetter("dtype", "shape")


class RowPlan(NamedTuple):
    """How a header lays out a record whose rows are each one whole cell."""

    node: Node
    forms: list[tuple[Any, ...]]
    order: list[int]
    """Its tensors, by their offsets."""
    prefix: str
    width: int

    @staticmethod
    def of(handle: Handle, place: Place, node: Node) -> RowPlan | None:
        """None unless the record is so simple, and a write to it needs no scan."""
        leaves = list(leaves_of(node))
        if len(node["batch"]) != 1 or not leaves or not _is_simple(handle, place, node):
            return None
        forms = [(BY_NAME[leaf["dtype"]], tuple(leaf["shape"])) for leaf in leaves]
        if len({leaf["segment"] for leaf in leaves}) > 1 or not 0 < leaves[0]["width"] <= PART:
            return None
        order = sorted(range(len(leaves)), key=lambda at: leaves[at]["offset"])
        return RowPlan(node, forms, order, prefixes_of(leaves[0])[0], leaves[0]["width"])

    def put(self, handle: Handle, token: bytes, index: int, row: Record) -> bool:
        """Write a row whose tensors are just like the stored ones."""
        tensors: list[Tensor] = []
        if not _collect(self.node, row, tensors) or [*map(_form, tensors)] != self.forms:
            return False
        try:
            data = b"".join([tensors[at].numpy().tobytes() for at in self.order])
        except (TypeError, RuntimeError):  # not on the CPU, not a dtype of NumPy's, or tracked
            return False
        if len(data) != self.width:  # the cell also holds what has been removed, or is another's
            return False
        cells = Cells(Span(self.prefix, 0, self.width, self.width, [index]), data)
        try:
            handle.server.write(token, [cells], Cursor())
        except Changed:
            return False
        return True


def _is_simple(handle: Handle, place: Place, node: Node) -> bool:
    schema = handle.class_at(place)._schema
    if (schema and schema.check_values) or (node["schema"] and not schema):
        return False
    return all(
        [
            child["kind"] == "tensor"
            or (child.get("batch") == node["batch"] and _is_simple(handle, (*place, key), child))
            for key, child in node["entries"].items()
        ]
    )


def _collect(node: Node, row: Any, tensors: list[Tensor]) -> bool:
    if not isinstance(row, Record) or type(row._data) is not dict or row._batch:
        return False
    for key, child in node["entries"].items():
        entry = row._data.get(key)
        if "entries" not in child and type(entry) is Tensor and not entry.is_nested:
            tensors.append(entry)
        elif "entries" not in child or not _collect(child, entry, tensors):
            return False
    return len(row._data) == len(node["entries"])
