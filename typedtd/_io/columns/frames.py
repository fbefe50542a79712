"""Tables that pandas wrote, which are read as `from_pandas` would read the frame."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from ..._schema import TensorSpec
from ..spellings import Spellings
from ..table import Cells


class FrameNotes:
    """What a table's names and metadata say about the frame that it was."""

    def __init__(self, schema: pa.Schema, spellings: Spellings, rows: Callable[[], int]) -> None:
        self._ranges: dict[str, range] = {}
        """A named index that only the metadata holds."""
        self._nans: set[str] = set()
        """The tensors' columns in which pandas has written NaN as null."""
        index: list[Any] = []
        with contextlib.suppress(ValueError, TypeError, LookupError):  # most tables have none
            index, columns = (schema.pandas_metadata[key] for key in ("index_columns", "columns"))
            floats = [
                c["field_name"] for c in columns if re.fullmatch(r"float\d+", c["numpy_type"])
            ]
            self._nans = {name for name in floats if _is_tensor(name, spellings)}
            for level in index:
                if isinstance(level, dict) and level["name"] not in (None, *schema.names):
                    numbers = range(level["start"], level["stop"], level["step"])
                    is_wanted = spellings.schema is None or spellings.find([str(level["name"])])
                    if is_wanted and len(numbers) == rows():
                        self._ranges[str(level["name"])] = numbers
        levels = [name for name in schema.names if re.fullmatch(r"__index_level_\d+__", name)]
        is_alone = max(len(levels), len(index)) == 1
        self._names: dict[str, str | None] = {}
        """Of the index's unnamed levels. Integers alone only number the rows."""
        for name in levels:
            new = "index" if is_alone else name.removeprefix("__index_").removesuffix("__")
            if spellings.find([name]):
                continue
            if is_alone and pa.types.is_integer(schema.field(name).type):
                self._names[name] = None
            elif new not in schema.names:
                self._names[name] = new

    def apply(self, columns: dict[str, Cells], start: int, count: int) -> dict[str, Cells]:
        """The columns of `count` rows from `start` on, as the frame had them."""
        parts = {name: numbers[start : start + count] for name, numbers in self._ranges.items()}
        result = {name: pa.array(np.arange(r.start, r.stop, r.step)) for name, r in parts.items()}
        for name, cells in columns.items():
            if name in self._nans and pa.types.is_floating(cells.type) and cells.null_count:
                cells = cells.cast(pa.float64()).fill_null(math.nan).cast(cells.type)
            if (new := self._names.get(name, name)) is not None:
                result[new] = cells
        return result


def _is_tensor(name: str, spellings: Spellings) -> bool:
    target = spellings.find([name]) or (spellings.element([name]) or [None])[0]
    return target is not None and isinstance(target.field.spec, TensorSpec)
