"""Records as lines of text.

Arrow's kernels put the lines together. Its CSV writer would spell 1.0 as 1, which reads back as an
integer, and has no way to write a list.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...._base.errors import brief, gather, mismatch
from ...._leaves import Node, ObjectsNode, SharedValueNode
from ...._leaves.rows import map_rows
from ...._record import Record
from ...._typed.loose import loosen
from ...._values import ANY, ValueType, json
from ...columns.numbers import is_list
from ...columns.values import undecoded
from ...columns.writing import array_of
from ...table import columns_of
from ..json.values import value_text
from .kernels import Mask, bytes_of, edited, matches
from .marks import DELIMITERS, at_risk, with_inner_marks
from .strays import TOTAL

_TEXT = pa.large_string()
_SPECIAL = rf'(?s).*[{DELIMITERS}"\r\n].*'
_JSON_FORMULA = r"""([%s][\s"\\]*)([=+@]|-(?![\d.e+-]+[,\]}]))"""


def write_rows(file: BinaryIO, records: Iterable[Record], delimiter: str) -> None:
    """A header, and a line for each row."""
    for at, record in enumerate(records):
        if at == 0:
            file.write(_header(list(columns_of(record)), delimiter))
        file.write(bytes_of(_lines(record, delimiter)).data)


def _header(names: list[str], delimiter: str) -> bytes:
    if not names:
        raise mismatch("a field to make a column of", "none", "Use another format")
    for name in names:
        if not name or "\0" in name:
            raise mismatch("a name that a header can hold", brief(name), "Use another format")
    cells = _text_cells(_strings(names), delimiter, names=True)
    return f"{delimiter.join(cells.to_pylist())}\r\n".encode()


def _lines(record: Record, delimiter: str) -> pa.Array:
    count, nodes = record._batch[0], columns_of(record).items()
    columns = list(gather(nodes, lambda _, node: _cells(node, count, delimiter)).values())
    if len(columns) == 1:
        return _joined(columns[0].fill_null('""'), "\r\n")
    if all(column.null_count for column in columns) and pc.coalesce(*columns).null_count:
        hint = "It would read as a blank line. Use another format"
        raise mismatch("a value in each row", "a row that is all None", hint)
    last = _joined(columns[-1].fill_null(""), "\r\n")
    between = pa.scalar(delimiter, _TEXT)
    return pc.binary_join_element_wise(*columns[:-1], last, between, null_handling="replace")


def _joined(*parts: pa.Array | str) -> pa.Array:
    texts = [pa.scalar(part, _TEXT) if isinstance(part, str) else part for part in (*parts, "")]
    return pc.binary_join_element_wise(*texts)


def _cells(node: Node, count: int, delimiter: str) -> pa.Array:
    """A null is an empty cell."""
    if isinstance(node, SharedValueNode):
        return pa.repeat(_object_cells([node.value], node.declared, delimiter)[0], count)
    if not isinstance(node, ObjectsNode):
        array = array_of(node, count)[0]
        cells = _numbers(array)
        return _quoted(cells, matches(cells, '.*[,"].*')) if is_list(array.type) else cells
    if len(node.batch) > 1:
        return _object_cells(loosen(node), ANY, delimiter)
    array = undecoded(node.values)
    if array is not None and array.type in (pa.string(), _TEXT):
        return _text_cells(array.cast(_TEXT), delimiter)
    return _object_cells(list(node.values), node.declared, delimiter)


def _numbers(array: pa.Array, *, is_item: bool = False) -> pa.Array:
    """Numbers, or lists of them, as JSON spells them. NaN and the infinities are its strings."""
    if is_list(array.type):
        offsets = np.append(0, np.cumsum(array.value_lengths().to_numpy(), dtype=np.int64))
        lists = pa.LargeListArray.from_arrays(offsets, _numbers(array.flatten(), is_item=True))
        return _joined("[", pc.binary_join(lists, pa.scalar(", ", _TEXT)), "]")
    if not pa.types.is_floating(array.type):
        return array.cast(_TEXT)
    numbers = (array.cast(pa.float32()) if array.type == pa.float16() else array).to_numpy()
    cells, is_finite = pa.array(numbers).cast(_TEXT), np.isfinite(numbers)
    cells = edited(cells, is_finite & (numbers == np.floor(np.nan_to_num(numbers))), _with_fraction)
    odd = numbers[~is_finite]
    words = pa.array(np.select([odd > 0, odd < 0], ["Infinity", "-Infinity"], "NaN"), _TEXT)
    return edited(cells, ~is_finite, lambda _: _joined('"', words, '"') if is_item else words)


def _with_fraction(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.match_substring(cells, "e"), cells, _joined(cells, ".0"))


def _object_cells(values: list[Any], declared: ValueType, delimiter: str) -> pa.Array:
    """Text as it is, and anything else as JSON."""
    formula = re.compile(_JSON_FORMULA % DELIMITERS.replace(delimiter, ""))

    def spell(value: Any) -> tuple[str | None, str | None]:
        if value is None or type(value) is str:
            return value, None
        if type(value) is float:
            return None, json.dumps(value)
        text = value_text(declared, value).decode()
        if text[0] == '"':
            return json.loads(text), None
        return None, formula.sub(lambda found: f"{found[1]}\\u{ord(found[2]):04x}", text)

    pairs = map_rows(spell, values, (len(values),))
    texts, others = (_strings([pair[at] for pair in pairs]) for at in (0, 1))
    return pc.coalesce(_text_cells(texts, delimiter), _quoted(others, matches(others, _SPECIAL)))


def _strings(texts: list[Any]) -> pa.Array:
    try:
        return pa.array(texts, _TEXT)
    except UnicodeEncodeError as error:
        raise mismatch("text that UTF-8 can hold", brief(error.object)) from None


def _text_cells(texts: pa.Array, delimiter: str, *, names: bool = False) -> pa.Array:
    cells = with_inner_marks(texts, delimiter)
    is_marked = at_risk(cells, names=names)
    is_special = matches(cells, _SPECIAL if names else f"{_SPECIAL}|{TOTAL}")
    return _quoted(
        edited(cells, is_marked, lambda some: _joined("'", some)), is_marked | is_special
    )


def _quoted(cells: pa.Array, mask: Mask) -> pa.Array:
    return edited(
        cells, mask, lambda some: _joined('"', pc.replace_substring(some, '"', '""'), '"')
    )
