"""A record as Arrow columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..._base.dtypes import dtype_name
from ..._base.errors import gather
from ..._base.keys import Path
from ..._leaves import (
    Branch,
    DenseNode,
    Node,
    ObjectsNode,
    RaggedNode,
    SharedTensorNode,
    SharedValueNode,
)
from ..._leaves.nodes import STRIDED
from ..._leaves.rows import renest
from ..._values import ANY, ValueType
from ..._values.encoded import Decoded
from ..._values.typedata import type_data
from ..table import by_name, leaves_of
from . import notes
from .native import as_form, fixed_type, to_array
from .numbers import dense_array, dtype_of, in_lists, innermost_type, ragged_array, tensor_array
from .shaped import list_array, struct_array
from .values import recast, undecoded, without_views


class Written(NamedTuple):
    """One column of some rows."""

    field: pa.Field
    array: pa.Array
    declared: ValueType = ANY
    is_open: bool = False
    """Whether other rows may need another type."""
    sizes: tuple[int, ...] = ()
    """Those of the batch beyond the first, which are the outer lists of per-row values."""


def array_of(node: Node, count: int, like: pa.DataType | None = None) -> tuple[pa.Array, str]:
    """A leaf's value in each of `count` rows, and the encoding if its values have one.

    What the batch shares is repeated. Python values take the type `like` if they fit it.
    """
    if isinstance(node, RaggedNode):
        shapes = node.shapes()
        return ragged_array(node) if shapes is None else list_array(node, shapes), ""
    if isinstance(node, ObjectsNode):
        array, encoding = undecoded(node.values), ""
        if (form := _form_of(node)) is not None:
            array = as_form(list(node.values), form)
        if array is None:
            array, encoding = to_array(
                renest(node.values, (len(node.values),)), node.declared, like
            )
        return in_lists(array, node.batch), encoding
    if isinstance(node, SharedValueNode):
        array, encoding = to_array([node.value], node.declared, like)
    elif isinstance(node, SharedTensorNode):
        array, encoding = dense_array(node.tensor[None]), ""
    else:
        return dense_array(node.tensor), ""
    return array.take(np.zeros(count, np.int64)), encoding


def _form_of(node: ObjectsNode) -> pa.Array | None:
    """No rows of the type that the values had before they were read, unless it is the usual one."""
    form = undecoded(node.values.form) if isinstance(node.values, Decoded) else None
    return None if form is None or form.type == fixed_type(node.declared) else form


def written(
    record: Branch, like: pa.Schema | None = None, convert: Callable[..., Any] = array_of
) -> list[Written]:
    """A column for each leaf, under its dotted name, or as `like` has it where it fits that."""
    leaves = by_name({path: (path, node) for path, node in leaves_of(record).items()}, ".")
    earlier = dict(_members(like or ()))

    def write(name: str, leaf: tuple[Path, Node]) -> Written:
        path, node = leaf
        model = earlier.get(name)
        if isinstance(node, RaggedNode) and (shapes := node.shapes()) is not None:
            array, encoding, model = struct_array(node, shapes), "", None
        else:
            array, encoding = convert(node, record._batch[0], model.type if model else None)
        metadata = notes.field_metadata(_hint(record, path, node, array), encoding)
        field = pa.field(name, array.type, metadata=metadata)
        if model and not encoding and (alike := _retyped(array, model.type, node)) is not None:
            array, nullable = alike, model.nullable or alike.null_count > 0
            field = pa.field(name, alike.type, nullable, metadata)
        if not isinstance(node, ObjectsNode):
            return Written(field, array, getattr(node, "declared", ANY))
        is_fixed = array.type == fixed_type(node.declared) and field.nullable
        is_fixed = is_fixed and _form_of(node) is None
        return Written(field, array, node.declared, not is_fixed, node.batch[1:])

    columns = gather(leaves.items(), write, type(record).__name__)
    for model in like or ():
        columns = _with_struct(columns, model)
    return list(columns.values())


def _hint(record: Any, path: Path, node: Node, array: pa.Array) -> dict[str, Any]:
    """What the column's type does not tell."""
    hint: dict[str, Any] = {} if node.kind == "tensor" else {"kind": node.kind}
    if any("." in key or not key or key != key.strip() for key in path):
        hint["keys"] = path
    batches = []
    for key in path[:-1]:
        record = record._data[key]
        batches.append(record._batch[1:])
    if any(batches):
        hint["records"] = batches
    if isinstance(node, (ObjectsNode, SharedValueNode)):
        if _needs_saying(data := type_data(node.declared.hint)):
            hint["type"] = data
    else:
        tensor = node.values if isinstance(node, RaggedNode) else node.tensor
        if tensor.dtype is not dtype_of(array.type):
            hint["dtype"] = dtype_name(tensor.dtype)
    if isinstance(node, RaggedNode):
        hint |= {"shape": node.row_shape()} if node.kind == STRIDED else {"axis": node.axis}
    if isinstance(node, SharedValueNode) and not len(array):
        hint["value"] = node.declared.store(node.value)
    if isinstance(node, SharedTensorNode) and not len(array):
        hint["value"] = ANY.store(node.tensor.tolist())
    return hint


def _needs_saying(data: Any) -> bool:
    """Whether a type is made of builtins, and has one that Arrow stores as another."""
    names = list(notes.names_in(data))
    return None not in names and not notes.DISGUISED.isdisjoint(names)


# The types of the file that a record came from


def _members(fields: Any, above: str = "") -> Iterator[tuple[str, pa.Field]]:
    for field in fields:
        yield above + field.name, field
        if pa.types.is_struct(field.type):
            yield from _members(field.type, f"{above}{field.name}.")


def _retyped(array: pa.Array, kind: pa.DataType, node: Node) -> pa.Array | None:
    """The same values in a type that differs only in how it lays them out."""
    if isinstance(node, (ObjectsNode, SharedValueNode)):
        is_text = {array.type, kind} <= {pa.string(), pa.large_string()}
        is_alike = is_text or array.type in (kind, without_views(kind))
        is_alike = is_alike and not _has_coded_views(kind)
    else:
        is_alike = innermost_type(array.type) == innermost_type(kind) and not (
            isinstance(node, RaggedNode) and str(kind).startswith("fixed")
        )
    if is_alike and isinstance(kind, pa.FixedShapeTensorType):
        return tensor_array(node.tensor, kind) if isinstance(node, DenseNode) else None
    try:
        return recast(array, kind) if is_alike else None
    except pa.ArrowException:
        return None


def _has_coded_views(kind: pa.DataType) -> bool:
    """Whether a type has categories as polars gives them, which pyarrow cannot write as Parquet."""
    if pa.types.is_dictionary(kind):
        return bool(without_views(kind) != kind)
    return any(_has_coded_views(kind.field(at).type) for at in range(kind.num_fields))


def _with_struct(
    columns: dict[str, Written], model: pa.Field, above: str = ""
) -> dict[str, Written]:
    """The columns, with those that were a struct's members made one again."""
    name = above + model.name
    if not pa.types.is_struct(model.type) or name in columns:
        return columns
    nested = columns
    for member in model.type:
        nested = _with_struct(nested, member, f"{name}.")
    parts = [nested.get(f"{name}.{member.name}") for member in model.type]
    members = [part for part in parts if part and not notes.encoding_of(part.field)]
    if not members or [part.array.type for part in members] != [m.type for m in model.type]:
        return columns
    array = pa.StructArray.from_arrays([part.array for part in members], fields=list(model.type))
    whole = Written(pa.field(name, array.type, model.nullable), array, is_open=True)
    gone = {part.field.name for part in members}
    return {
        name if key in gone else key: whole if key in gone else column
        for key, column in nested.items()
    }
