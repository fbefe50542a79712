"""The objects that pandas' `to_json` writes, as rows."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any

from ...._base.errors import FileFormatError, brief, plural
from ...._schema import RecordSpec, RowsSpec
from ...paths import FilePath
from ...spellings import Spellings

_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_MOST_ROWS = 10**9
"""A label beyond this does not number a row: it may be a time in milliseconds."""
_REMEDY = "Write it with to_json(orient='records'), after reset_index() to keep the labels"


def frame_rows(document: dict[str, Any], spellings: Spellings, path: FilePath) -> Any:
    """The rows, or None if the object is no frame. An index that only numbers them is left out."""
    if spellings.find(["data"]) is None and isinstance(document.get("data"), list):
        if document.keys() - {"index"} == {"columns", "data"}:
            return _split_rows(document, path)
        if document.keys() == {"schema", "data"} and "pandas_version" in _dict(document["schema"]):
            return _table_rows(document)
    inner = list(document.values())
    if not inner or not all(
        type(each) is dict and each.keys() == inner[0].keys() for each in inner
    ):
        return None
    if not inner[0] or _fits_fields(document, spellings):
        return None
    by_column, by_row = _are_numbers(inner[0]), _are_numbers(document)
    if by_column and by_row:
        raise FileFormatError(
            f"{path}: its rows and its columns both have numbers for names, so either could be "
            "the rows. Name the columns, or write it with to_json(orient='records')"
        )
    is_declared = all(spellings.find([key]) for key in document)
    if by_column or (is_declared and not by_row):
        _check_labels(inner[0], path, gaps=is_declared)
        return [{key: column[label] for key, column in document.items()} for label in inner[0]]
    if by_row or all(spellings.find([key]) for key in inner[0]):
        _check_labels(document, path, gaps=False)
        return inner
    return None


def _fits_fields(document: dict[str, Any], spellings: Spellings) -> bool:
    """Whether the class takes the inner objects as they are: as records, or as metadata."""
    first = next(iter(document))
    if spellings.find([first, next(iter(document[first]))]):
        return True
    targets = [spellings.find([key]) for key in document]
    specs = [target.field.spec for target in targets if target]
    if specs and all(isinstance(spec, RecordSpec) for spec in specs):
        return not _are_numbers(document[first])
    return bool(specs) and all(
        _takes_whole(target.field.spec, column)
        for target, column in zip(targets, document.values(), strict=True)
        if target
    )


def _takes_whole(spec: Any, column: dict[str, Any]) -> bool:
    if not isinstance(spec, RowsSpec):
        return not spec.is_batched
    are_rows = _count_rows(column) and all(map(spec.type.accepts, column.values()))
    return spec.type.accepts(column) and not are_rows


def _dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _are_numbers(labels: Iterable[Any]) -> bool:
    return all(_NUMBER.fullmatch(str(label)) for label in labels)


def _count_rows(labels: Collection[Any]) -> bool:
    """Whether they are 0, 1, 2 and so on, in any order."""
    return set(labels) == set(map(str, range(len(labels))))


def _check_labels(labels: Collection[Any], path: FilePath, *, gaps: bool) -> None:
    """`gaps`: it is surely a frame, whose rows keep their numbers when others are left out."""
    for label in labels:
        if not _NUMBER.fullmatch(str(label)) or abs(int(label)) >= _MOST_ROWS:
            raise FileFormatError(
                f"{path}: it looks like a pandas frame whose rows have labels, such as "
                f"{brief(label)}, which no column holds. {_REMEDY}"
            )
    if not (gaps or _count_rows(labels)):
        raise FileFormatError(
            f"{path}: its keys {brief(list(labels))} may be ids, or the rows' numbers in a pandas "
            f"frame. {_REMEDY}; or load it with a class that says which"
        )


def _split_rows(document: dict[str, Any], path: FilePath) -> Any:
    names, rows, index = document["columns"], document["data"], document.get("index", [])
    if not (isinstance(names, list) and isinstance(index, list)):
        return None
    if not all(isinstance(row, list) for row in rows):
        return None
    for at, row in enumerate(rows):
        if len(row) != len(names):
            found = f"row {at} has {plural(len(row), 'cell')}"
            raise FileFormatError(f"{path}: {found}, for {plural(len(names), 'column')}")
    _check_labels(index, path, gaps=True)
    keys = list(map(str, names))
    if len(set(keys)) < len(keys):
        raise FileFormatError(f"{path}: its columns {brief(names)} have one name twice")
    return [dict(zip(keys, row, strict=True)) for row in rows]


def _table_rows(document: dict[str, Any]) -> Any:
    rows = document["data"]
    is_numbered = document["schema"].get("primaryKey") == ["index"] and all(
        type(_dict(row).get("index")) is int for row in rows
    )
    for row in rows if is_numbered else ():
        del row["index"]
    return rows
