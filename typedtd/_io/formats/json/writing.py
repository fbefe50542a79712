"""Rows as JSON text, made a column at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...._leaves import Branch, DenseNode, Node, ObjectsNode, RaggedNode, SharedValueNode
from ...._leaves.rows import map_rows
from ...._typed.loose import NOT_FINITE
from ...._values import json
from ...columns.numbers import dense_array, in_lists, is_list
from ...columns.values import undecoded
from ...columns.writing import array_of
from ...tree import RecordNode
from .values import value_text

_TEXT = pa.large_string()
_LINE_ENDS = "\x85\u2028\u2029"
"""They need no escape in JSON, but end a line for `str.splitlines`."""


def rows_text(record: Branch, before: str, after: str) -> memoryview:
    """Each row as an object, between two texts."""
    rows = _objects(RecordNode(record), record._batch[0], before, after)
    return memoryview(_bytes_of(rows))


def _objects(record: RecordNode, count: int, before: str = "", after: str = "") -> pa.Array:
    def column(_: str, node: Node | RecordNode) -> pa.Array:
        return _objects(node, count) if isinstance(node, RecordNode) else _column(node, count)

    return _braced(record.each(column), count, before, after)


def _column(node: Node, count: int) -> pa.Array:
    if isinstance(node, DenseNode):
        return _spelled(dense_array(node.tensor))
    if isinstance(node, RaggedNode):
        return _spelled(array_of(node, count)[0])
    if isinstance(node, ObjectsNode):
        array = undecoded(node.values)
        if array is not None and _is_plain(array.type):
            texts = _spelled(array)
        else:
            spell = functools.partial(value_text, node.declared)
            texts = pa.array(map_rows(spell, node.values, node.batch), _TEXT)
        return _spelled(in_lists(texts, node.batch), lambda texts: texts)
    if isinstance(node, SharedValueNode):
        return pa.repeat(pa.scalar(value_text(node.declared, node.value), _TEXT), count)
    return pa.repeat(_spelled(dense_array(node.tensor[None]))[0], count)


def _is_plain(kind: pa.DataType) -> bool:
    """Whether JSON has values of this type. It lacks some floats, which only tensors spell."""
    if pa.types.is_struct(kind):
        return all(_is_plain(member.type) for member in kind)
    if is_list(kind):
        return _is_plain(kind.value_type)
    return kind in (pa.string(), _TEXT, pa.bool_(), pa.null()) or pa.types.is_integer(kind)


def _scalars(array: pa.Array) -> pa.Array:
    if array.type in (pa.string(), _TEXT):
        return _quoted(array.cast(_TEXT))
    return _floats(array) if pa.types.is_floating(array.type) else array.cast(_TEXT)


def _spelled(array: pa.Array, scalars: Callable[[pa.Array], pa.Array] = _scalars) -> pa.Array:
    """The JSON of each value."""
    if pa.types.is_struct(array.type):
        members = zip(array.type, array.flatten(), strict=True)
        texts = _braced({member.name: _spelled(inner) for member, inner in members}, len(array))
    elif is_list(array.type):
        offsets = np.append(0, np.cumsum(array.value_lengths().fill_null(0), dtype=np.int64))
        lists = pa.LargeListArray.from_arrays(offsets, _spelled(array.flatten(), scalars))
        texts = _joined("[", pc.binary_join(lists, pa.scalar(",", _TEXT)), "]")
    else:
        texts = scalars(array)
    return pc.if_else(array.is_valid(), texts, "null") if array.null_count else texts


def _floats(array: pa.Array) -> pa.Array:
    """The shortest spellings that give the numbers back, and that read as floats."""
    array = array.cast(pa.float32()) if array.type == pa.float16() else array
    texts, numbers = array.cast(_TEXT), array.to_numpy()
    with np.errstate(invalid="ignore"):  # of a signalling NaN
        is_odd = ~(numbers > np.floor(numbers))  # whole, or not finite
    if not is_odd.any():
        return texts
    odd = texts.filter(is_odd)
    odd = pc.if_else(pc.match_substring(odd, "e"), odd, _joined(odd, ".0"))
    for word, number in NOT_FINITE.items():
        odd = pc.if_else(pc.equal(odd, f"{number}.0"), f'"{word}"', odd)
    return pc.replace_with_mask(texts, is_odd, odd)


def _quoted(texts: pa.Array) -> pa.Array:
    data = _bytes_of(texts).to_pybytes()
    codes = np.frombuffer(data, np.uint8)
    controls = np.flatnonzero(np.bincount(codes[codes < ord(" ")])).tolist()
    for char in ["\\", '"', *map(chr, controls), *_LINE_ENDS]:
        if char.encode()[-1:] in data and char.encode() in data:  # one byte is quicker to find
            texts = pc.replace_substring(texts, char, json.dumps(char)[1:-1])
    return _joined('"', texts, '"')


def _braced(members: dict[str, pa.Array], count: int, before: str = "", after: str = "") -> Any:
    parts: list[Any] = []
    for key, texts in members.items():
        parts += [f"{',' if parts else before + '{'}{json.dumps(key)}:", texts]
    if not parts:
        return pa.repeat(pa.scalar(f"{before}{{}}{after}", _TEXT), count)
    return _joined(*parts, "}" + after)


def _joined(*parts: Any) -> pa.Array:
    texts = [pa.scalar(part, _TEXT) if isinstance(part, str) else part for part in (*parts, "")]
    return pc.binary_join_element_wise(*texts)


def _bytes_of(texts: pa.Array) -> pa.Buffer:
    _, offsets, data = texts.buffers()
    if not len(texts) or data is None:
        return pa.py_buffer(b"")
    edges = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    return data[int(edges[0]) : int(edges[-1])]
