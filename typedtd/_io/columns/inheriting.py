"""What a file keeps of the metadata of the one that its rows came from."""

from __future__ import annotations

import re
from typing import Any

import pyarrow as pa

from ..._values import json
from . import notes

_LEVEL = re.compile(r"__index_(level_\d+)__")


def with_metadata_of(source: pa.Schema, schema: pa.Schema) -> pa.Schema:
    """A schema with as much of another's metadata as is still true of its columns."""
    names = _new_names(source, schema)
    same = {
        names[old.name]: old
        for old in source
        if old.name in names and schema.field(names[old.name]).type == old.type
    }
    fields = [
        field.with_metadata(theirs | (field.metadata or {}))
        if field.name in same and (theirs := notes.others_in(same[field.name].metadata))
        else field
        for field in schema
    ]
    needed = [name for name in source.names if name in names or not _LEVEL.fullmatch(name)]
    others = notes.others_in(source.metadata) if len(same) == len(needed) else {}
    if b"pandas" in others:
        try:
            others[b"pandas"] = json.compact(_frame_note(source, schema, names)).encode()
        except (ValueError, TypeError, LookupError):  # pandas could not read it either
            del others[b"pandas"]
    return pa.schema(fields, others | schema.metadata | notes.inherited(source, schema))


def _new_names(source: pa.Schema, schema: pa.Schema) -> dict[str, str]:
    """The name of each column that is still there. Reading names the levels of an index."""
    present = set(schema.names)
    added = present - {*source.names}
    names = {name: name for name in source.names if name in present}
    for name in source.names:
        if level := _LEVEL.fullmatch(name):
            is_numbering = pa.types.is_integer(source.field(name).type)
            if level[1] in added:
                names[name] = level[1]
            elif "index" in added and not is_numbering:
                names[name] = "index"
    return names


def _frame_note(source: pa.Schema, schema: pa.Schema, names: dict[str, str]) -> dict[str, Any]:
    """pandas' metadata, with the index in the columns where it has come to be."""
    note: dict[str, Any] = source.pandas_metadata
    columns = [
        column | {"field_name": names[column["field_name"]]}
        for column in note["columns"]
        if column["field_name"] in names
    ]
    index = []
    for level in note["index_columns"]:
        if isinstance(level, str):
            index += [names[level]] if level in names else []
        elif (name := str(level["name"])) in schema.names and name not in source.names:
            index.append(name)  # a range, which was read as a column
            types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
            columns.append({"name": level["name"], "field_name": name, **types})
        else:
            index.append(level)
    return note | {"columns": columns, "index_columns": index}
