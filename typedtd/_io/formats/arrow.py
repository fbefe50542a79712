"""Parquet and Arrow IPC, through the pyarrow extra."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import torch

from ..._base.dtypes import BY_NAME, dtype_name
from ..._base.errors import FileFormatError, gather, mismatch
from ..._base.keys import Path
from ..._base.libraries import library
from ..._leaves import (
    Node,
    ObjectsNode,
    RaggedNode,
    SharedTensorNode,
    SharedValueNode,
)
from ..._leaves.rows import renest
from ..._record import Record
from ..._schema import MetaSpec, RowsSpec
from ..._typed.loose import loosen
from ..._values import json
from ..format import ReadOptions, TableFormat
from ..paths import FilePath
from ..spellings import Spellings
from ..table import CHUNK_BYTES, CHUNK_ROWS, Table, columns_of, loose_cells
from .json import loosely

_NATIVE = {str: "string", int: "int64", float: "float64", bool: "bool"}
_RENAMED = {"halffloat": "float16", "float": "float32", "double": "float64"}
_AS_JSON = {b"typedtd.encoding": b"json"}
"""The metadata of a column whose text is JSON."""


def _pyarrow() -> Any:
    library("pyarrow.parquet")
    return library("pyarrow")


def _native(hint: Any) -> str | None:
    """The Arrow type of a Python type that has one. Values of any other are stored as JSON text."""
    return next((name for cls, name in _NATIVE.items() if hint in (cls, cls | None)), None)


class Arrow(TableFormat):
    """Arrow IPC: a file, or on reading a stream too."""

    def read_tables(
        self, path: FilePath, spellings: Spellings, options: ReadOptions
    ) -> Iterator[Table]:
        """The rows, a batch at a time."""
        pa = _pyarrow()
        try:
            with pa.OSFile(str(path)) as source:  # mapped pages would stay resident
                schema, batches = self._open(pa, source, options.verify)
                dtypes = {key: name for field in schema for key, name in _dtypes(pa, field, ())}
                if len(set(schema.names)) != len(schema.names):
                    raise FileFormatError(f"{path}: two of its columns have one name")
                for batch in batches:
                    step = _rows_at_a_time(batch.num_rows, batch.nbytes)
                    for start in range(0, batch.num_rows, step):
                        part = batch.slice(start, step)
                        columns: dict[Path, Any] = {
                            (field.name,): _cells(pa, field, array)
                            for field, array in zip(schema, part.columns, strict=True)
                        }
                        yield Table(columns, part.num_rows, (), _decode, dtypes)
        except json.RepeatedKey as error:
            raise FileFormatError(f"{path}: a cell has {error}") from None
        except (pa.ArrowException, OSError, ValueError) as error:
            if isinstance(error, FileFormatError):
                raise
            raise FileFormatError(f"{path}: pyarrow cannot read it: {error}") from None

    def write_rows(self, file: BinaryIO, records: Iterable[Record]) -> None:
        """A batch for each record."""
        pa = _pyarrow()
        with contextlib.ExitStack() as stack:
            writer = None
            for record in records:
                batch = _batch(pa, columns_of(record), record._batch[0])
                if writer is None:
                    writer = stack.enter_context(self._create(pa, file, batch.schema))
                writer.write_batch(batch)

    def _open(self, pa: Any, source: Any, verify: bool) -> tuple[Any, Any]:
        """The Arrow schema, and the batches."""
        if source.read_at(6, 0) != b"ARROW1":
            source.seek(0)
            stream = pa.ipc.open_stream(source)
            return stream.schema, stream
        file = pa.ipc.open_file(source)
        return file.schema, map(file.get_batch, range(file.num_record_batches))

    def _create(self, pa: Any, file: BinaryIO, schema: Any) -> Any:
        return pa.ipc.new_file(file, schema)


class Parquet(Arrow):
    """Parquet, with a checksum on each page."""

    def _open(self, pa: Any, source: Any, verify: bool) -> tuple[Any, Any]:
        file = pa.parquet.ParquetFile(
            source, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=verify
        )
        return file.schema_arrow, _parquet_batches(file)

    def _create(self, pa: Any, file: BinaryIO, schema: Any) -> Any:
        return pa.parquet.ParquetWriter(file, schema, write_page_checksum=True)


def _rows_at_a_time(rows: int, size: int) -> int:
    return max(1, min(CHUNK_ROWS, CHUNK_BYTES * rows // max(size, 1)))


def _cells(pa: Any, field: Any, array: Any) -> Any:
    if field.metadata == _AS_JSON:
        return [text and json.load_unique(text) for text in array.to_pylist()]
    if isinstance(field.type, pa.FixedShapeTensorType) and not array.null_count:
        return array.to_numpy_ndarray().tolist()  # to_pylist() flattens each tensor
    return array.to_pylist()


def _parquet_batches(file: Any) -> Iterator[Any]:
    for at in range(file.num_row_groups):
        group = file.metadata.row_group(at)
        # Its size in bytes says little of values that repeat.
        values = sum(group.column(column).num_values for column in range(group.num_columns))
        step = _rows_at_a_time(group.num_rows, max(group.total_byte_size, 8 * values))
        yield from file.iter_batches(step, row_groups=[at])


def _dtypes(pa: Any, field: Any, above: Path) -> Iterator[tuple[Path, str]]:
    kind, path = field.type, (*above, field.name)
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    if pa.types.is_struct(kind):
        for child in kind:
            yield from _dtypes(pa, child, path)
    elif (name := _RENAMED.get(str(kind), str(kind))) in BY_NAME:
        yield path, name


def _decode(cells: list[Any], spec: Any) -> list[Any]:
    """Other writers may have put a list or an object in a column of text."""
    if not isinstance(spec, (MetaSpec, RowsSpec)) or _native(spec.type.hint):
        return cells

    def decode(cell: Any) -> Any:
        if isinstance(cell, str) and cell[:1] in ("[", "{") and not spec.type.accepts(cell):
            return loosely(cell)
        return cell

    return list(map(decode, cells))


def _batch(pa: Any, columns: dict[str, Node], count: int) -> Any:
    arrays = gather(columns.items(), lambda _, node: _array(pa, node, count))
    fields = [
        pa.field(name, array.type, metadata=_AS_JSON if _is_json(columns[name]) else None)
        for name, array in arrays.items()
    ]
    return pa.record_batch(list(arrays.values()), schema=pa.schema(fields))


def _is_json(node: Node) -> bool:
    if isinstance(node, ObjectsNode) and len(node.batch) != 1:
        return True
    return isinstance(node, (ObjectsNode, SharedValueNode)) and not _native(node.declared.hint)


def _array(pa: Any, node: Node, count: int) -> Any:
    if isinstance(node, (ObjectsNode, SharedValueNode)):
        return _objects(pa, node, loose_cells(node, count))
    tensor = node.values if isinstance(node, RaggedNode) else node.tensor
    if tensor.is_complex():
        loosen(node)  # which refuses
    is_exact = not tensor.is_floating_point() or tensor.dtype is torch.float64
    kind = pa.type_for_alias(dtype_name(tensor.dtype) if is_exact else "float32")
    if isinstance(node, RaggedNode):
        cells = renest([row.tolist() for row in node.rows()], node.partition.batch)
        rank = len(node.partition.batch) - 1 + tensor.ndim
    elif isinstance(node, SharedTensorNode):
        cells, rank = [tensor.tolist()] * count, tensor.ndim
    else:
        cells, rank = tensor.tolist(), tensor.ndim - 1
    for _ in range(rank):
        kind = pa.list_(kind)
    return pa.array(cells, kind)


def _objects(pa: Any, node: ObjectsNode | SharedValueNode, cells: list[Any]) -> Any:
    if _is_json(node):
        return pa.array(list(map(json.dumps, cells)), pa.string())
    native = _native(node.declared.hint)
    try:
        return pa.array(cells, pa.type_for_alias(native))
    except (OverflowError, ValueError):
        expected = f"values that Arrow's {native} can hold"
        raise mismatch(expected, "one that it cannot", "Use a safetensors file") from None
