"""A column as the value of a field.

The conversions of Arrow arrays only answer yes or no. On no, the cells become Python values, which
`parse`'s own conversion takes or explains.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from ..._base.shapes import rank_of
from ..._leaves import ObjectsNode, Rows, SharedTensorNode, SharedValueNode, from_node
from ..._leaves.nodes import REPEATED, STRIDED
from ..._leaves.ops import bad_rows
from ..._schema import UNSET, MetaSpec, RaggedSpec, RowsSpec, StridedSpec, TensorSpec
from ..._schema.parsing import GAP, Column, convert, dtype_for, other_shape
from ..._values import ANY, ValueType, same_value
from ..spellings import Target
from ..table import Cells, Hint
from .looks import saved_dtype, saved_rows
from .numbers import Numbers
from .shaped import shaped_node
from .values import encoded, is_repeated, to_subclasses, to_values


def is_absent(cells: Cells, target: Target) -> bool:
    """Whether no row has a value, not even a None that the field would take."""
    if isinstance(cells, list):
        return bool(cells) and all(cell is UNSET for cell in cells)
    is_none = _takes_none(target) and not target.field.optional
    return 0 < cells.null_count == len(cells) and not is_none


def field_value(cells: Cells, target: Target, has_dtypes: bool) -> Any:
    """What the field converts and checks. Without `has_dtypes`, numbers are like Python's."""
    spec, value = target.field.spec, None
    if isinstance(cells, list):
        pass
    elif isinstance(spec, TensorSpec):
        value = _tensors(cells, spec, target.depth, has_dtypes)
    elif isinstance(spec, MetaSpec) and is_repeated(cells):
        cells = cells[:1]
    elif isinstance(spec, RowsSpec) and target.depth == 0:
        values = encoded(cells)
        if values.is_surely(spec.type):
            value = from_node(ObjectsNode(values, (len(cells),), spec.type))
    return _listed(cells, target) if value is None else value


def undeclared_value(cells: Cells, hint: Hint) -> Any:
    """The value of a column that no field stands for: of the kind that it was, if it still fits."""
    kind, rank = hint.get("kind"), len((hint.get("records") or [()])[-1])
    if kind in ("metadata", REPEATED) and len(cells):
        values = cells if isinstance(cells, list) else to_values(cells)
        if all(same_value(value, values[0]) for value in values):
            return from_node(SharedValueNode(values[0], kind=kind))
    if isinstance(cells, list):
        return (
            from_node(ObjectsNode(cells, (len(cells),))) if kind else Column(cells, (len(cells),))
        )
    if kind == STRIDED and (node := saved_rows(cells, hint, rank)):
        return from_node(node)
    numbers = None if kind == "rows" else Numbers.of(cells)
    if numbers is not None:
        dtype = saved_dtype(numbers, hint)
        tensor = None if kind == "ragged" else numbers.dense()
        if tensor is not None and kind == "unbatched" and len(cells) and is_repeated(cells):
            return from_node(SharedTensorNode(tensor[0].to(dtype, copy=True)))
        if tensor is not None:
            return tensor.to(dtype)
        if node := numbers.ragged(hint.get("axis", 0), rank):
            return from_node(node._replace(values=node.values.to(dtype)))
    if rank:
        return Rows._nested(to_values(cells), (len(cells), *hint["records"][-1]))
    return from_node(ObjectsNode(encoded(cells), (len(cells),)))


def vector_value(parts: Sequence[Cells], target: Target, has_dtypes: bool) -> Any:
    """The value of a field that has a column for each element."""
    spec: Any = target.field.spec
    found = [None if isinstance(part, list) else Numbers.of(part) for part in parts]
    tensors: list[Any] = [numbers and numbers.dense() for numbers in found]
    if spec.kind == "tensor" and all(tensor is not None for tensor in tensors):
        dtypes = {dtype_for(tensor, spec.dtype, chosen=has_dtypes) for tensor in tensors}
        if len(dtypes) == len({tensor.shape for tensor in tensors}) == 1:
            dtype = dtypes.pop()
            return torch.stack([convert(tensor, dtype, (len(tensor),)) for tensor in tensors], 1)
    rows = zip(*[_listed(part, target).cells for part in parts], strict=True)
    return _listed(list(map(_vector, rows)), target)


def _vector(cells: tuple[Any, ...]) -> Any:
    """One that has only some of its elements is left for its field to refuse."""
    if all(cell is UNSET for cell in cells):
        return UNSET
    return [None if cell is UNSET else cell for cell in cells]


def _takes_none(target: Target) -> bool:
    spec = target.field.spec
    return isinstance(spec, (MetaSpec, RowsSpec)) and spec.type.accepts(None)


def _is_temporal(declared: ValueType) -> bool:
    """Whether a type takes Python's times, and not NumPy's."""
    members = (declared.hint, *get_args(declared.hint))
    has_numpy = np.datetime64 in members or np.timedelta64 in members
    return (datetime in members or timedelta in members) and not has_numpy


def _listed(cells: Cells, target: Target) -> Column:
    if not isinstance(cells, list):
        declared = getattr(target.field.spec, "type", ANY)
        decode = to_subclasses if _is_temporal(declared) else to_values
        has_gaps, cells = cells.null_count and not _takes_none(target), decode(cells)
        if has_gaps:
            cells = [UNSET if cell is None else cell for cell in cells]
    if target.has_row_default:
        options = target.field.options
        default = options.factory or (lambda: options.default)
        cells = [default() if cell is UNSET else cell for cell in cells]
    return Column(cells, (len(cells),))


def _tensors(array: Any, spec: TensorSpec, depth: int | None, has_dtypes: bool) -> Any:
    if array.null_count:
        raise bad_rows(torch.from_numpy(array.is_null().to_numpy(zero_copy_only=False)), *GAP)

    def typed(tensor: Tensor) -> Tensor:
        dtype = dtype_for(tensor, spec.dtype, chosen=has_dtypes)
        if isinstance(spec.dtype, torch.dtype) or tensor.dtype is dtype:
            return tensor
        return convert(tensor, dtype, () if spec.kind == "ragged" else (len(tensor),))

    if isinstance(spec, StridedSpec):
        node = None if depth is None else shaped_node(array, depth)
        if node is None or len(node.row_shape()) < len(spec.shape) - ("..." in spec.shape):
            return None  # empty lists have lost their inner dimensions
        return from_node(node._replace(values=typed(node.values)))
    numbers = Numbers.of(array)
    if numbers is None or depth is None:
        return None
    declared = [None] * depth * spec.is_batched + list(spec.shape or ())
    if rank_of(spec.shape) is not None and len(numbers.levels) < len(declared):
        return None  # empty lists have lost their inner dimensions

    if isinstance(spec, RaggedSpec):
        node = numbers.ragged(spec.axis(len(numbers.levels) - depth), depth, declared)
        return node and from_node(node._replace(values=typed(node.values)))
    tensor = numbers.dense(declared)
    if tensor is None:
        _blame_lengths(numbers)
    elif spec.is_batched:
        return typed(tensor)
    elif is_repeated(array):
        return typed(tensor[:1])[0].clone()
    return None


def _blame_lengths(numbers: Numbers) -> None:
    """Raise for the commonest fault without making a Python value of every number."""
    lengths, (_, *rest) = numbers.levels[0], numbers.sizes()
    if isinstance(lengths, np.ndarray) and None not in rest:
        others = lengths != lengths[0]
        first, other = (int(lengths[0]), *rest), (int(lengths[others.argmax()]), *rest)
        raise bad_rows(torch.from_numpy(others), *other_shape(first, other))
