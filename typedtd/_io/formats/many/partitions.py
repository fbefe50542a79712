"""Folders called `key=value`, as Hive has them: each is a column of the files under it."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from torch import Tensor

from ...._base.errors import Fault, brief
from ...._base.keys import Path
from ...._leaves import Leaf, Tree
from ...._values import json
from ...chunks import Chunk
from ...columns.reading import row_chunks
from ...spellings import Spellings
from ...table import Table, Unconverted

Values = dict[str, Any]

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def values_in(folders: Iterable[str]) -> Values:
    """The text of each key, or None."""
    pairs = [name.split("=", 1) for name in folders if "=" in name[1:]]
    return {unquote(key): None if text == _NULL else unquote(text) for key, text in pairs}


def typed(files: Sequence[Values], spellings: Spellings) -> list[Values]:
    """Each file's values as their fields want them. Without a class, only plain integers change."""
    texts = {k for each in files for k, v in each.items() if not _INTEGER.fullmatch(v or "0")}

    def value(key: str, text: str | None) -> Any:
        if (target := spellings.find([key])) is None or text is None:
            return text if key in texts or not text else int(text)
        declared = getattr(target.field.spec, "type", None)
        with contextlib.suppress(TypeError, ValueError):
            if declared is not None:
                declared.convert(text)
                return text
        with contextlib.suppress(ValueError):
            return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else json.loads(text.lower())
        return text

    return [{key: value(key, text) for key, text in each.items()} for each in files]


def with_columns(chunk: Chunk, values: Values, spellings: Spellings) -> Chunk:
    """A chunk, and the same values in each of its rows."""
    if not values:
        return chunk
    count = math.prod(chunk.tree._batch)
    columns: dict[Path, Any] = {(key,): pa.repeat(value, count) for key, value in values.items()}
    [added] = row_chunks([Table(columns, count)], spellings)
    faults = [*chunk.faults, *added.faults]
    tree = _merged(chunk.tree, added.tree, (), faults if count else [])
    return chunk._replace(tree=tree, faults=faults, optional=chunk.optional | added.optional)


def _merged(own: Tree, added: Tree, above: Path, faults: list[Fault]) -> Tree:
    """Some writers leave the column in the files too."""
    entries = dict(own._data)
    for key, entry in added._data.items():
        known = entries.setdefault(key, entry)
        if known is entry:
            continue
        if isinstance(known, Tree) and isinstance(entry, Tree):
            entries[key] = _merged(known, entry, (*above, key), faults)
        elif others := _exact_in(entry) and _exact_in(known) - _exact_in(entry):
            expected = f"its folder's {brief(min(_exact_in(entry)))}"
            faults.append(Fault((*above, key), expected, f"{brief(min(others))} in the file"))
    return Tree(
        entries,
        own._batch if own.batched else None,
        own.names,
        undeclared=own.undeclared,
        unset=own.unset,
        version=own.version,
    )


def _exact_in(column: Any) -> set[str]:
    """Its integers and texts. Other values have too many spellings to be compared."""
    cells = column.cells if isinstance(column, Unconverted) else column
    if isinstance(cells, Leaf):
        cells = getattr(cells._to_node(), "values", ())
    if isinstance(cells, (Tensor, pa.Array)):
        cells = cells.tolist()
    cells = cells if isinstance(cells, Iterable) and not isinstance(cells, str) else ()
    exact = [str(cell) for cell in cells if type(cell) in (int, str)]
    return {text.lstrip("0") or "0" if text.isdecimal() else text for text in exact}
