"""Records to and from Arrow tables in memory."""

from __future__ import annotations

from functools import partial
from typing import Any

import pyarrow as pa
import torch

from .._base.errors import ValidationError, mismatch
from .._base.keys import NestedKey, Path, nest, to_path
from .._leaves import Branch, Tree, as_leaf, describe
from .._leaves.nodes import STRIDED
from .._record import Record
from .._schema import MetaSpec, RowsSpec
from .._schema.parsing import Column
from . import nulls as gaps
from .batches import Batches
from .chunks import Chunk
from .columns import notes
from .columns.settling import to_table
from .columns.values import joined
from .damage import blaming
from .origins import passed_on
from .source import ChunkedFile
from .spellings import Spellings
from .table import check_flat

_NAME = "the table"


def to_arrow(record: Record) -> pa.Table:
    """A table that shares the record's memory where the layouts agree."""
    check_flat(record)
    record._check_deeply()
    return to_table(passed_on(record, record._densify_deeply(torch.strided)))


def from_arrow(
    cls: Any,
    data: Any,
    copy: bool | None,
    nulls: str | None = None,
    mask_key: NestedKey | None = None,
) -> Any:
    """A record of a class. It shares the memory that can be written of pyarrow's own objects."""
    if nulls not in (None, "raise", "fill", "mask"):
        raise ValueError(f'nulls is "raise", "fill", "mask" or None, not {nulls!r}')
    if mask_key is not None and nulls != "mask":
        raise ValueError('mask_key needs nulls="mask"')
    with blaming(_NAME):
        table = _table(data)
        is_objects = partial(_is_objects, Spellings(cls._schema), table.schema)
        if nulls == "raise":
            gaps.refuse(table)
        batches = _batches(gaps.filled(table, is_objects) if nulls in ("fill", "mask") else table)
        if cls._schema is None:
            record = batches.load()
        else:
            record = ChunkedFile(batches.chunks(cls._schema, whole=True), cls, None, True).join()
    if copy or not isinstance(data, (pa.Table, pa.RecordBatch)):
        record = passed_on(record, record._map(torch.clone))
    if nulls == "mask":
        place = to_path("_mask" if mask_key is None else mask_key)
        record = _with_masks(record, dict(gaps.masks(table, is_objects)), place)
    return record


def _is_objects(spellings: Spellings, columns: pa.Schema, path: Path) -> bool:
    """Whether a field is declared as objects, or else was saved as such."""
    if target := spellings.find(path):
        return isinstance(target.field.spec, (RowsSpec, MetaSpec))
    hints = [notes.hint_of(field) or {} for field in columns if field.name == path[0]]
    return hints[0].get("kind", "tensor") not in ("tensor", "ragged", STRIDED)


def _with_masks(record: Any, masks: dict[Path, torch.Tensor], place: Path) -> Any:
    if not masks:
        return record
    if record._has(place) and record._get(place, None, False) is not None:
        raise mismatch("a mask_key that is no column", repr(".".join(place)))
    pairs = [
        ((*place, *([name] if name in record._data else name.split(".")), *rest), mask)
        for (name, *rest), mask in masks.items()
    ]
    return passed_on(record, record._copy_replacing(nest(pairs)))


def parse(cls: Any, data: Any, build: Any) -> Any:
    """`build` of a table's loose values and its batch size. They share no tensor with it."""
    with blaming(_NAME):
        batches = _batches(_table(data))
        chunks: list[Chunk] = list(batches.chunks(cls._schema, whole=True))
    if len(chunks) > 1 or not batches.is_current(cls._schema):
        record = ChunkedFile(chunks, cls, None, True).join()._map(torch.clone)
        return build(dict(record._data), record._batch)
    [chunk] = chunks
    faults = list(chunk.faults)
    try:
        record = build(_loose(chunk.tree), chunk.tree._batch)
    except ValidationError as error:
        faults = chunk.with_faults(error.errors)
    if faults:
        raise ValidationError(faults, cls.__name__)
    return record


def _loose(tree: Branch) -> dict[str, Any]:
    """Nested dicts, of which records are constructed, where those of a `Tree` are restored."""

    def copy(value: Any) -> Any:
        if isinstance(value, Tree):
            return _loose(value)
        return value if isinstance(value, Column) else as_leaf(value)._map(torch.clone)

    return {key: copy(value) for key, value in tree._data.items()}


def _table(data: Any) -> pa.Table:
    if hasattr(data, "with_format") and hasattr(data, "info") and hasattr(data, "__len__"):
        data = _table_of(data)
    if not hasattr(data, "__arrow_c_stream__"):
        raise TypeError(f"expected an Arrow table, or what gives one, not {describe(data)}")
    if isinstance(data, pa.RecordBatch):
        data = pa.Table.from_batches([data])
    try:
        return data if isinstance(data, pa.Table) else pa.table(data)
    except pa.ArrowInvalid as error:
        raise mismatch("a table", describe(data), f"Why: {error}") from None


def _batches(table: pa.Table) -> Batches:
    parts = joined(table.to_batches(), _combined) if len(table) else []
    return Batches(table.schema, lambda: parts, table.__len__, _NAME)


def _combined(batches: list[pa.RecordBatch]) -> Any:
    return pa.Table.from_batches(batches).combine_chunks().to_batches()


def _table_of(dataset: Any) -> Any:
    """The rows of a Hugging Face dataset, whose `data` has neither its selection nor its order."""
    form = dataset.format
    if form["type"] == "custom":
        hint = "Call parse(dataset[:]) to apply it, or pass dataset.with_format(None) to skip it"
        raise mismatch("a dataset's own columns", "a dataset with a transform", hint)
    columns = None if form["output_all_columns"] else form["columns"]
    return dataset.with_format("arrow", columns=columns)[:]
