"""A plan of every group and array that a write will make. Making the plan may refuse."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._base.dtypes import dtype_name
from ..._base.errors import ValidationError, brief, mismatch
from ..._leaves import DenseNode, Node, ObjectsNode, RaggedNode, Shape, SharedTensorNode
from ..._leaves.rows import map_rows
from ..._record import Record
from ..._values import ValueType, json
from ..doubts import check_trusted
from ..tree import RecordNode, is_text, to_array, to_tagged_json
from . import BITS


class Item(NamedTuple):
    """A group or an array that is yet to be written."""

    note: dict[str, Any]
    content: Any
    """An array, whose strings are Python objects; or a group's items by key."""

    def keyed(self, key: str) -> Item:
        """The same under a name that is not its key."""
        return Item(self.note | {"key": key}, self.content)

    def nbytes(self) -> int:
        """About how much room it takes."""
        if isinstance(self.content, dict):
            return sum([item.nbytes() for item in self.content.values()])
        return int(self.content.nbytes)


def plan_record(record: Record) -> Item:
    """The root group of a file."""
    check_trusted(record)
    record._check_deeply()
    return plan_entry("", RecordNode(record))


def plan_entry(key: str, node: Node | RecordNode) -> Item:
    """The item for an entry."""
    if not is_text(key):
        raise mismatch("a key that UTF-8 can spell", brief(key))
    if isinstance(node, RecordNode):
        return Item(node.note(), node.each(plan_entry))
    if isinstance(node, (DenseNode, SharedTensorNode)):
        return plan_tensor(node)
    if isinstance(node, RaggedNode):
        parts = {"values": node.values, "offsets": node.partition.offsets.long()}
        note = {"kind": node.kind, "batch": node.partition.batch, "axis": node.axis}
        if (shapes := node.shapes()) is not None:
            parts["shapes"], note["shape"] = shapes, node.row_shape()
        return Item(note, {name: plan_tensor(DenseNode(part)) for name, part in parts.items()})
    if isinstance(node, ObjectsNode):
        return plan_strings(*node)
    return plan_strings([node.value], (), node.declared, node.kind)


def plan_tensor(node: DenseNode | SharedTensorNode) -> Item:
    """An array of a tensor's numbers, or else of its bits."""
    tensor = node.tensor.detach()
    try:
        return Item({"kind": node.kind}, to_array(tensor))
    except ValidationError:
        bits = tensor.resolve_conj().resolve_neg().view(BITS[tensor.itemsize])
        return Item({"kind": node.kind, "dtype": dtype_name(tensor.dtype)}, to_array(bits))


def plan_strings(
    values: list[Any], shape: Shape, declared: ValueType, kind: str, as_json: bool = False
) -> Item:
    """An array of the values themselves if all are plain text, and of their JSON if not."""
    plain = not as_json and all(is_text(value) and "\0" not in value for value in values)

    def text(value: Any) -> Any:
        data = to_tagged_json(value, declared)  # which is the value, if that is plain text
        return data if plain else json.compact(data)

    strings = np.array(map_rows(text, values, shape), object)
    return Item({"kind": kind, "encoding": "text" if plain else "json"}, strings.reshape(shape))


def chunks_for(data: NDArray[Any], nbytes: int) -> Shape:
    """Chunks of about this size that cut as few rows as they can, as an index reads whole ones."""
    shape, chunks = [max(size, 1) for size in data.shape], []
    for dim, size in enumerate(shape):
        step = math.prod(shape[dim + 1 :]) * data.itemsize
        chunks.append(min(size, max(1, nbytes // step)))
    return tuple(chunks)
