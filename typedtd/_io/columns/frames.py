"""Tables that pandas wrote, which are read as `from_pandas` would read the frame."""

from __future__ import annotations

import ast
import contextlib
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from ..._base.errors import brief, mismatch
from ..._base.libraries import library
from ..._schema import TensorSpec
from ..spellings import Spellings
from ..table import Cells
from .numbers import is_list

_FLOATS = re.compile(r"(list\[)+float\d+\]+")
_LEVEL = re.compile(r"__index_level_\d+__")


class FrameNotes:
    """What a table's names and metadata say about the frame that it was."""

    def __init__(self, schema: pa.Schema, spellings: Spellings, rows: Callable[[], int]) -> None:
        self._schema, self._spellings = schema, spellings
        self._ranges: dict[str, range] = {}
        """A named index that only the metadata holds."""
        self._nans: set[str] = set()
        """The tensors' columns in which pandas has written NaN as null."""
        self._dtypes: dict[str, str] = {}
        self._names: dict[str, str | None] = {}
        """The columns that the frame knew by another name. None leaves one out."""
        index: list[Any] = []
        with contextlib.suppress(ValueError, TypeError, LookupError):  # most tables have none
            notes = schema.pandas_metadata
            index = notes["index_columns"]
            for column in notes["columns"]:
                self._note_column(column, len(notes.get("column_indexes", ())) > 1)
            for level in index:
                if isinstance(level, dict) and level["name"] is not None:
                    numbers = range(level["start"], level["stop"], level["step"])
                    is_wanted = spellings.schema is None or spellings.find([str(level["name"])])
                    if is_wanted and len(numbers) == rows():
                        self._ranges[str(level["name"])] = numbers
        self._name_levels(len(index))

    def _note_column(self, column: dict[str, Any], has_levels: bool) -> None:
        stored, label = column["field_name"], column["name"]
        name = _dotted(stored) if has_levels else stored
        if _LEVEL.fullmatch(stored) and label is not None:  # a column had taken the index's name
            name = str(label)
        if name != stored and not self._spellings.find([stored]):
            self._names[stored] = name
        dtype = self._dtypes[stored] = column["numpy_type"]
        is_vector = dtype == "object" and _FLOATS.fullmatch(column["pandas_type"])
        if is_vector or re.fullmatch(r"float\d+", dtype):
            is_plain = is_vector and self._spellings.schema is None
            if is_plain or _is_tensor(self._names.get(stored) or stored, self._spellings):
                self._nans.add(stored)

    def _name_levels(self, count: int) -> None:
        """Name the index's unnamed levels. Integers alone only number the rows."""
        levels = list(filter(_LEVEL.fullmatch, self._schema.names))
        is_alone = max(len(levels), count) == 1
        for name in levels:
            new = "index" if is_alone else name.removeprefix("__index_").removesuffix("__")
            if name in self._names or self._spellings.find([name]):
                continue
            if is_alone and pa.types.is_integer(self._schema.field(name).type):
                self._names[name] = None
            elif new not in self._schema.names:
                self._names[name] = new

    def name_of(self, stored: str) -> str:
        """What the frame called a column."""
        return self._names.get(stored) or stored

    def apply(self, columns: dict[str, Cells], start: int, count: int) -> dict[str, Cells]:
        """The columns of `count` rows from `start` on, as the frame had them."""
        parts = {name: numbers[start : start + count] for name, numbers in self._ranges.items()}
        result = {name: pa.array(np.arange(r.start, r.stop, r.step)) for name, r in parts.items()}
        for name, cells in columns.items():
            if not isinstance(cells, list):
                cells = _with_nans(cells) if name in self._nans else self._restore(name, cells)
            if (new := self._names.get(name, name)) is None:
                continue
            if new in result and not _is_same(result[new], cells):
                found = f"several for {brief(new)}, counting the frame's index"
                raise mismatch("one column for each key", found, "Rename one")
            result[new] = cells
        return result

    def _restore(self, name: str, array: pa.Array) -> Cells:
        """Periods and intervals as pandas' own values, of which Arrow holds only the numbers."""
        field = self._schema.field(name)
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        marked = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
        if getattr(kind, "extension_name", marked) not in ("pandas.period", "pandas.interval"):
            return array
        try:
            pandas = library("pandas")
            if isinstance(kind, pa.BaseExtensionType):
                dtype = kind.to_pandas_dtype()
            else:  # pandas has not yet made its types known to pyarrow
                dtype = pandas.api.types.pandas_dtype(self._dtypes[name])
            plain = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
            values = dtype.__from_arrow__(plain)
        except (ImportError, LookupError, TypeError, AttributeError) as error:
            found = f"periods or intervals in {brief(name)}"
            raise mismatch("columns that can be read", found, f"Why: {error!r}") from None
        return [None if gap else value for value, gap in zip(values, values.isna(), strict=True)]


def _dotted(name: str) -> str:
    """The name of a column whose label has several levels, and was written as a tuple's text."""
    with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        if name.startswith("(") and isinstance(label := ast.literal_eval(name), tuple):
            return ".".join(map(str, label)).rstrip(".") or name  # pandas pads short labels
    return name


def _is_same(one: Cells, other: Cells) -> bool:
    one, other = (c if isinstance(c, list) else c.to_pylist() for c in (one, other))
    return bool(one == other)


def _with_nans(array: pa.Array) -> pa.Array:
    """NaN for each null among floats, at any depth. A list that is null stays so."""
    kind = array.type
    if pa.types.is_floating(kind) and array.null_count:
        return array.cast(pa.float64()).fill_null(math.nan).cast(kind)
    if not is_list(kind) or (values := _with_nans(inner := array.values)) is inner:
        return array
    own = array.buffers()[: kind.num_buffers]
    return pa.Array.from_buffers(kind, len(array), own, offset=array.offset, children=[values])


def _is_tensor(name: str, spellings: Spellings) -> bool:
    target = spellings.find([name]) or (spellings.element([name]) or [None])[0]
    return target is not None and isinstance(target.field.spec, TensorSpec)
