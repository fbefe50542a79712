"""Parquet and Arrow IPC, through the pyarrow extra."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import torch

from .._dtypes import BY_NAME, dtype_name
from .._errors import FileFormatError, missing_extra
from .._formats import FilePath
from .._keys import Path
from .._leaves import Entry, Ragged, as_leaf
from .._leaves.rows import renest
from .._schema import MetaSpec, RowsSpec
from .._typed.loose import loosened
from .tables import CHUNK_ROWS, Table

_NATIVE = {str: "string", int: "int64", float: "float64", bool: "bool"}
_RENAMED = {"halffloat": "float16", "float": "float32", "double": "float64"}


def _pyarrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra("pyarrow", error) from error
    return pyarrow


def _native(hint: Any) -> str | None:
    """The Arrow type of a Python type that has one. Values of any other are stored as JSON text."""
    return next((name for cls, name in _NATIVE.items() if hint in (cls, cls | None)), None)


def read(path: FilePath, *, parquet: bool) -> Iterator[Table]:
    """The rows, a batch at a time."""
    pa = _pyarrow()
    try:
        with pa.memory_map(str(path)) as source:
            schema, batches = _open(pa, source, parquet)
            dtypes = {key: name for field in schema for key, name in _dtypes(pa, field, ())}
            if len(set(schema.names)) != len(schema.names):
                raise FileFormatError(f"{path}: two of its columns have one name")
            for batch in batches:
                for start in range(0, batch.num_rows, CHUNK_ROWS):
                    part = batch.slice(start, CHUNK_ROWS)
                    columns: dict[Path, Any] = {
                        (name,): cells for name, cells in part.to_pydict().items()
                    }
                    yield Table(columns, part.num_rows, (), _decode, dtypes)
    except (pa.ArrowException, OSError) as error:
        raise FileFormatError(f"{path}: pyarrow cannot read it: {error}") from None


def _open(pa: Any, source: Any, parquet: bool) -> tuple[Any, Any]:
    if parquet:
        file = pa.parquet.ParquetFile(source)
        return file.schema_arrow, file.iter_batches(CHUNK_ROWS)
    if source.read_at(6, 0) != b"ARROW1":
        stream = pa.ipc.open_stream(source)
        return stream.schema, stream
    file = pa.ipc.open_file(source)
    return file.schema, map(file.get_batch, range(file.num_record_batches))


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
    if not isinstance(spec, (MetaSpec, RowsSpec)) or _native(spec.type.hint):
        return cells

    def decode(cell: Any) -> Any:
        if isinstance(cell, str):
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(cell)
        return cell

    return list(map(decode, cells))


def write(file: BinaryIO, tables: Iterable[tuple[int, dict[str, Entry]]], *, parquet: bool) -> None:
    """Each table is a number of rows, and entries by dotted name."""
    pa = _pyarrow()
    with contextlib.ExitStack() as stack:
        writer = None
        for count, entries in tables:
            batch = pa.record_batch(
                {name: _array(pa, entry, count) for name, entry in entries.items()}
            )
            if writer is None:
                opener = pa.parquet.ParquetWriter if parquet else pa.ipc.new_file
                writer = stack.enter_context(opener(file, batch.schema))
            writer.write_batch(batch)


def _array(pa: Any, entry: Entry, count: int) -> Any:
    leaf: Any = as_leaf(entry)
    shared, payload = leaf._extent() is None, leaf._payload()
    if payload is None:
        cells = [loosened(entry)] * count if shared else loosened(entry)
        native = _native(leaf._type.hint) if shared or len(leaf.shape) == 1 else None
        return pa.array(
            cells if native else list(map(json.dumps, cells)), pa.type_for_alias(native or "string")
        )
    if payload.is_complex():
        loosened(entry)  # which refuses
    is_exact = not payload.is_floating_point() or payload.dtype is torch.float64
    kind = pa.type_for_alias(dtype_name(payload.dtype) if is_exact else "float32")
    if isinstance(leaf, Ragged):
        cells = renest([row.tolist() for row in leaf.rows()], leaf.partition.batch)
        rank = len(leaf.partition.batch) - 1 + payload.ndim
    else:
        cells, rank = (
            [payload.tolist()] * count if shared else payload.tolist(),
            payload.ndim - 1 + shared,
        )
    for _ in range(rank):
        kind = pa.list_(kind)
    return pa.array(cells, kind)
