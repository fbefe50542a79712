"""A block of rows through `pyarrow.json`. It only answers if its reading is beyond doubt.

Arrow gets an explicit schema, as its own inference takes some strings for times. The class gives
the types of tensors' numbers, and a few rows give the rest. Arrow refuses a repeated or unknown
key, and a value of another type. What it would change in silence is looked for afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import torch

from ...._base.keys import Path
from ...._schema import UNSET, RowsSpec, TensorSpec
from ...._typed.loose import TAG
from ...._values import json
from ...spellings import Spellings
from ...table import Cells
from .blocks import RowBlock
from .syntax import is_too_deep

_SAMPLE = 32
_CELLS_FOR_A_BYTE = 16
"""Arrow fills in each key that an object lacks, which could take far more than the text."""
_EXACT = 2**53
_BY_DTYPE: dict[object, pa.DataType] = {
    torch.float32: pa.float32(),  # to round once, and not by way of float64
    torch.uint64: pa.uint64(),
}


class Doubt(ValueError):  # noqa: N818
    """Only Python's parser can tell what the rows hold."""


class ArrowParser:
    """Reads blocks with one schema, for as long as that fits."""

    def __init__(self, spellings: Spellings) -> None:
        self._spellings = spellings
        self._schema: pa.Schema | None = None

    def columns(self, block: RowBlock) -> dict[Path, Cells] | None:
        """The block's columns, or None."""
        try:
            return self._read(block) if block.has_braces() else None
        except (pa.ArrowException, ArithmeticError, TypeError, ValueError):
            self._schema = None
            return None

    def _read(self, block: RowBlock) -> dict[Path, Cells]:
        if self._schema is None:
            self._schema = self._guess_schema(block)
        if (keys := _count_keys(pa.struct(self._schema))) > _CELLS_FOR_A_BYTE:
            objects = block.text.count(b"{") + block.text.count(b"null")
            if keys * objects > _CELLS_FOR_A_BYTE * len(block.text):
                raise Doubt
        table = pyarrow.json.read_json(
            pa.BufferReader(block.text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block.text) + 1),
            pyarrow.json.ParseOptions(self._schema, unexpected_field_behavior="error"),
        )
        if len(table) != len(block.lines):
            raise Doubt
        [batch] = table.to_batches()
        rows = batch.to_struct_array()
        arrays = list(_arrays_in(rows, ()))
        for name, array in arrays:
            if pa.types.is_floating(array.type):
                self._check_floats(name, array)
        columns: dict[Path, Cells] = {(name,): batch[name] for name in batch.schema.names}
        holed = {name for name, array in arrays if array.null_count}
        if not holed:
            return columns
        # Arrow has one null for a null and for a key that is not there.
        if _has_every_key(block.text, [array for _, array in arrays]):
            unclear = {name[:1] for name in holed if not self._means_none(name[:1], columns)}
            return columns | {name: columns[name].to_pylist() for name in unclear}
        if b"null" in block.text or any(len(name) > 1 for name in holed):
            raise Doubt
        return columns | {
            name: [UNSET if cell is None else cell for cell in columns[name].to_pylist()]
            for name in holed
        }

    def _guess_schema(self, block: RowBlock) -> pa.Schema:
        texts = block.rows(step=len(block.lines) // _SAMPLE + 1)
        if any(map(is_too_deep, texts)):
            raise Doubt
        found = pa.infer_type([json.load_data(text.decode()) for text in texts])
        if not _count_keys(found):
            raise Doubt
        return pa.schema(list(self._refine(found, ())))

    def _refine(self, kind: pa.DataType, name: Path) -> pa.DataType:
        """A type with the numbers that the class wants."""
        if pa.types.is_struct(kind):
            if any(member.name == TAG for member in kind):
                raise Doubt
            return pa.struct([(m.name, self._refine(m.type, (*name, m.name))) for m in kind])
        if pa.types.is_list(kind):
            item = kind.value_type
            return kind if pa.types.is_null(item) else pa.list_(self._refine(item, name))
        if pa.types.is_null(kind) and len(name) > 1:
            return pa.string()  # Arrow miscounts values of the null type, in a list
        dtype = (spec := self._find_tensor(name)) and spec.dtype and spec.made_dtype()
        if not dtype or not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            return kind
        usual = pa.float64() if dtype.is_floating_point else kind
        return _BY_DTYPE.get(spec.dtype, usual) if spec else usual

    def _find_tensor(self, name: Path) -> TensorSpec | None:
        target = self._spellings.find(name)
        return target.field.spec if target and isinstance(target.field.spec, TensorSpec) else None

    def _check_floats(self, name: Path, array: pa.Array) -> None:
        """An integer among floats must not be rounded, nor in a Python value become a float."""
        numbers = array.drop_null().to_numpy()
        limit = _EXACT if numbers.itemsize == 8 else np.inf
        if len(numbers) and not -limit < numbers.min() <= numbers.max() < limit:
            raise Doubt
        is_object = self._spellings.schema is not None and not self._find_tensor(name)
        if is_object and (numbers == np.floor(numbers)).any():
            raise Doubt

    def _means_none(self, name: Path, columns: dict[Path, Cells]) -> bool:
        """Whether each null in a column will be taken for None, and none for a gap."""
        if (target := self._spellings.find(name)) is None:
            return self._spellings.schema is None
        spec = target.field.spec
        return isinstance(spec, RowsSpec) and (
            not columns[name].null_count or spec.type.accepts(None)
        )


def _count_keys(kind: pa.DataType) -> int:
    if pa.types.is_struct(kind):
        return sum(1 + _count_keys(member.type) for member in kind)
    return _count_keys(kind.value_type) if pa.types.is_list(kind) else 0


def _arrays_in(array: pa.Array, name: Path) -> Iterator[tuple[Path, Any]]:
    """An array and all that are inside it, each with the keys that lead to it."""
    yield name, array
    if pa.types.is_struct(array.type):
        for member, inner in zip(array.type, array.flatten(), strict=True):
            yield from _arrays_in(inner, (*name, member.name))
    elif pa.types.is_list(array.type):
        if pa.types.is_null(array.type.value_type) and array.offsets[-1].as_py():
            raise Doubt  # Arrow may have miscounted them
        yield from _arrays_in(array.flatten(), name)


def _has_every_key(text: bytes, arrays: list[pa.Array]) -> bool:
    """Each key takes a colon, and any other colon is in a string."""
    colons = 0
    for array in arrays:
        if pa.types.is_struct(array.type):
            each = sum(1 + member.name.count(":") for member in array.type)
            colons += each * (len(array) - array.null_count)
        elif pa.types.is_string(array.type):
            colons += pc.sum(pc.count_substring(array, ":"), min_count=0).as_py()
    # A colon that is escaped can only make the text's count fall short.
    return text.count(b":") == colons
