"""The shards of mosaicml-streaming: a sample per row, and a column per field."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.dtypes import BY_NAME, INTEGERS, dtype_name
from ..._base.errors import Fault, ValidationError, mismatch, suggest
from ..._base.libraries import library
from ..._leaves import (
    DenseNode,
    Node,
    ObjectsNode,
    RaggedNode,
    SharedTensorNode,
    describe,
)
from ..._leaves.ops import bad_rows
from ..._leaves.rows import map_rows, renest
from ..._record import Record
from ..._schema.parsing import convert
from ..doubts import check_trusted
from ..table import each_column
from ..tree import is_text, to_array, to_json

_DTYPES = INTEGERS | {torch.float16, torch.float32, torch.float64}
_AS_JSON = "Ask for 'json' in `columns`"
_HOLDS: dict[str, Callable[[Any], bool]] = {
    "str": is_text,
    "bytes": lambda value: type(value) is bytes,
    "int": lambda value: type(value) is int and -(2**63) <= value < 2**63,
    "float64": lambda value: type(value) is float,
}


class _Encoded(NamedTuple):
    encoding: str
    cell: Callable[[int], Any]


def write(
    record: Record,
    separator: str,
    encodings: Mapping[str, str] | None,
    writer: Any,
    options: dict[str, Any],
) -> Any:
    """Write every row, to a new writer unless one is given, and return that writer unfinished."""
    streaming = library("streaming")
    if (writer is None) == (options["out"] is None):
        raise TypeError("to_mds takes either `out` or `writer`")
    if writer is not None and encodings is not None and dict(encodings) != writer.columns:
        raise ValueError("`columns` differs from the writer's columns")
    asked = dict(encodings or {}) if writer is None else writer.columns
    check_trusted(record)
    record._check_deeply()
    columns = each_column(record, separator, lambda name, node: _column(node, asked.get(name)))
    _check_names(columns, asked, complete=writer is not None)
    if writer is None:
        out = options["out"]
        options = options | {"out": os.fspath(out) if isinstance(out, os.PathLike) else out}
        writer = streaming.MDSWriter(columns={n: c.encoding for n, c in columns.items()}, **options)
    for row in range(record._batch[0]):
        writer.write({name: column.cell(row) for name, column in columns.items()})
    return writer


def _check_names(columns: dict[str, _Encoded], asked: Mapping[str, str], *, complete: bool) -> None:
    faults = [
        Fault((name,), "a field for this column", "none", suggest(name, columns))
        for name in asked
        if name not in columns
    ]
    if complete:  # a writer ignores what it has no column for
        faults += [Fault((n,), "a column of the writer", "none") for n in columns if n not in asked]
    if faults or not columns:
        raise ValidationError(faults or [Fault((), "a field", "none")], "the columns")


def _column(node: Node, encoding: str | None) -> _Encoded:
    if isinstance(node, ObjectsNode):
        return _objects(renest(node.values, node.batch), node.declared, encoding)
    if isinstance(node, RaggedNode):
        return _ragged(node, encoding)
    if isinstance(node, DenseNode):
        return _dense(node.tensor, encoding)
    if isinstance(node, SharedTensorNode):
        shared = _dense(node.tensor[None], encoding)
    else:
        shared = _objects([node.value], node.declared, encoding)
    return _Encoded(shared.encoding, lambda row: shared.cell(0))


def _objects(values: list[Any], declared: Any, encoding: str | None) -> _Encoded:
    fitting = [name for name, holds in _HOLDS.items() if all(map(holds, values))]
    encoding = encoding or (fitting[0] if fitting else "json")
    if encoding == "json":
        values = map_rows(lambda value: to_json(value, declared), values, (len(values),))
    elif encoding in _HOLDS and encoding not in fitting:
        unfit = torch.tensor([not _HOLDS[encoding](value) for value in values], device="cpu")
        raise bad_rows(unfit, f"values that the encoding {encoding!r} holds", "others")
    elif encoding in BY_NAME and encoding not in fitting:
        return _dense(convert(values, BY_NAME[encoding], (len(values),)), encoding)
    return _Encoded(encoding, values.__getitem__)


def _dense(tensor: Tensor, encoding: str | None) -> _Encoded:
    shape, values = tuple(tensor.shape[1:]), _numbers(tensor, encoding, (len(tensor),))
    name, sizes = dtype_name(values.dtype), ",".join(map(str, shape))
    own = f"ndarray:{name}:{sizes}" if shape else name
    encoding = encoding or own
    if 0 in shape and encoding.startswith("ndarray"):
        raise mismatch("rows with elements, as MDS has no empty arrays", describe(tensor), _AS_JSON)
    others = ["ndarray", f"ndarray:{name}"] if shape else ["int"]
    _check_encoding(encoding, [own, *others], tensor)
    array = to_array(values)
    if encoding in ("json", "int"):
        return _Encoded(encoding, lambda row: array[row].tolist())
    return _Encoded(encoding, array.__getitem__)


def _ragged(node: RaggedNode, encoding: str | None) -> _Encoded:
    values = _numbers(node.values, encoding, ())
    own = f"ndarray:{dtype_name(values.dtype)}"
    encoding = encoding or own
    _check_encoding(encoding, [own, "ndarray"], node)
    empty = node.partition.lengths() * (0 not in values.shape[1:]) == 0
    if encoding.startswith("ndarray") and empty.any():
        raise bad_rows(empty, "elements, as MDS has no empty arrays", "none", _AS_JSON)
    rows = node._replace(values=values.cpu()).rows()

    def cell(row: int) -> Any:
        part = to_array(rows[row])
        return part.tolist() if encoding == "json" else part

    return _Encoded(encoding, cell)


def _numbers(tensor: Tensor, encoding: str | None, batch: tuple[int, ...]) -> Tensor:
    """The values in the encoding's dtype, or else in one of MDS's that holds them exactly."""
    tensor = tensor.detach()
    if tensor.dtype is torch.bool and encoding not in ("json", "pkl"):
        tensor = tensor.to(torch.uint8)
    elif (
        tensor.is_floating_point() and tensor.dtype not in _DTYPES and "x2" not in str(tensor.dtype)
    ):
        tensor = tensor.float()
    elif tensor.dtype not in _DTYPES and tensor.dtype is not torch.bool:
        hint = "Store torch.view_as_real of it" * tensor.is_complex()
        raise mismatch("a dtype that MDS can hold", describe(tensor), hint)
    name = "int64" if encoding == "int" else (encoding or "").removeprefix("ndarray:").split(":")[0]
    return convert(tensor, BY_NAME[name], batch) if BY_NAME.get(name) in _DTYPES else tensor


def _check_encoding(encoding: str, fitting: list[str], entry: Any) -> None:
    """Others would keep part of a row, or fail after some shards have been written."""
    if encoding not in (*fitting, "json", "pkl"):
        expected = f"an encoding for {describe(entry)}, such as {fitting[0]!r}"
        raise mismatch(expected, repr(encoding))
