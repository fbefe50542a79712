"""A record's fields as JSON data, which `parse` reads back."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._base.errors import gather, mismatch
from .._leaves import (
    Branch,
    Entry,
    Node,
    ObjectsNode,
    RaggedNode,
    SharedValueNode,
    as_leaf,
    describe,
)
from .._leaves.rows import map_rows, renest

TAG = "$typedtd"
"""In a JSON file, the one key of an object that stands for a value which JSON lacks."""
NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_SPELLINGS = {number: word for word, number in NOT_FINITE.items()}


def loosened(entry: Entry) -> Any:
    """Lists, dicts, numbers and text. NaN and the infinities, which JSON lacks, are strings."""
    if isinstance(entry, Branch):
        return gather(entry._data.items(), lambda _, item: loosened(item), type(entry).__name__)
    return loosen(as_leaf(entry)._to_node())


def loosen(node: Node) -> Any:
    """`loosened`, of a leaf's node."""
    if isinstance(node, SharedValueNode):
        return node.declared.loosen(node.value)
    if isinstance(node, ObjectsNode):
        return renest(map_rows(node.declared.loosen, node.values, node.batch), node.batch)
    if isinstance(node, RaggedNode):
        return renest([_numbers(row) for row in node.rows()], node.partition.batch)
    return _numbers(node.tensor)


def _numbers(tensor: Tensor) -> Any:
    if tensor.is_complex():
        raise mismatch("real numbers, as JSON has no others", describe(tensor))
    if not tensor.is_floating_point():
        return tensor.tolist()
    tensor = tensor.detach().cpu()
    if tensor.dtype is not torch.float64:  # 0.1, where tolist() gives 0.10000000149011612
        shortest = tensor.float().numpy().astype(str).astype(float)
        tensor = torch.as_tensor(shortest, device="cpu")
    return tensor.tolist() if tensor.isfinite().all() else _spelled(tensor.tolist())


def _spelled(numbers: Any) -> Any:
    if isinstance(numbers, list):
        return [_spelled(item) for item in numbers]
    return numbers if math.isfinite(numbers) else _SPELLINGS.get(numbers, "NaN")
