"""What our Arrow and Parquet files say in their metadata.

What concerns one column is kept with that column, so that it goes when another tool replaces it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final

import pyarrow as pa

from ..._base.errors import brief
from ..._leaves.nodes import STRIDED
from ..._record import Record
from ..._schema.info import describe_schema
from ..._values import json
from ..._values.marks import JSON_MARK, SPARSE_MARK
from ..damage import Damage
from ..origins import is_inferred
from ..table import Hint
from .numbers import is_list

VERSION: Final = 2
"""The newest. Only a file that has a column with several ragged dimensions needs it."""
DISGUISED: Final = frozenset(
    {"tuple", "set", "frozenset", "pathlib.Path", "uuid.UUID", "torch.Size"}
)
"""The builtin types whose values are stored as lists or strings."""

SPARSE: Final = "sparse"
"""Structs in which a null stands for a key that is not there."""
TAGGED: Final = "tagged-json"
"""Text, in the JSON of a record file."""
PLAIN: Final = "json"
"""Text, in JSON without tags. It is only read."""

_NOTE: Final = b"typedtd"
_ENCODING: Final = b"typedtd.encoding"
_FILE_FORMS = {"format": int, "schema": dict, "versions": dict, "columns": list}
_HINT_FORMS = {"kind": str, "keys": list, "records": list, "dtype": str, "axis": int, "shape": list}


def file_metadata(record: Record, fields: list[pa.Field]) -> dict[bytes, str]:
    """The record's schema, and the version of each class in it."""
    names, kinds = [field.name for field in fields], [hint_of(f).get("kind") for f in fields]
    note: dict[str, Any] = {"format": VERSION if STRIDED in kinds else 1}
    if not is_inferred(type(record)):
        records = [((), record), *record._walk()]
        schemas = {".".join(path): getattr(entry, "_schema", None) for path, entry in records}
        note["versions"] = {name: schema.version for name, schema in schemas.items() if schema}
        if record._schema is not None:
            note |= {"schema": describe_schema(record._schema).to_dict(), "columns": names}
    return {_NOTE: json.compact(note)}


def inherited(source: pa.Schema, schema: pa.Schema) -> dict[bytes, bytes]:
    """The note of the file that plain rows came from, unless they have a class's own."""
    has_own = bool(file_note(schema).get("versions"))
    note = (source.metadata or {}).get(_NOTE)
    return {} if has_own or note is None else {_NOTE: note}


def others_in(metadata: dict[bytes, bytes] | None) -> dict[bytes, bytes]:
    """What other programs have written."""
    return {key: text for key, text in (metadata or {}).items() if key not in (_NOTE, _ENCODING)}


def file_note(schema: pa.Schema) -> dict[str, Any]:
    """What `file_metadata` wrote; nothing for another program's file."""
    note = _parsed(schema.metadata, _FILE_FORMS)
    if note.get("format", VERSION) > VERSION:
        raise Damage(f"its format is version {note['format']}, not {VERSION}; upgrade typedtd")
    if not all(
        type(version) is int and version > 0 for version in note.get("versions", {}).values()
    ):
        raise Damage(f"its metadata is damaged: the versions are {brief(note['versions'])}")
    return note


def field_metadata(hint: Hint, encoding: str) -> dict[bytes, str] | None:
    """A column's hint and encoding."""
    parts = {_NOTE: hint and json.compact(hint), _ENCODING: encoding}
    return {key: str(text) for key, text in parts.items() if text} or None


def hint_of(field: pa.Field) -> Hint:
    """The hint that `field_metadata` wrote."""
    hint = _parsed(field.metadata, _HINT_FORMS)
    is_sound = (
        all(type(key) is str for key in hint.get("keys", ()))
        and all(_is_shape(sizes) for sizes in hint.get("records", ()))
        and (hint.get("kind") != "ragged" or hint.get("axis", -1) >= 0)
    )
    if not is_sound:
        raise Damage(f"the metadata of the column {brief(field.name)} is damaged")
    return hint


def encoding_of(field: pa.Field) -> str:
    """The encoding that the type's mark shows, or that `field_metadata` wrote."""
    names = getattr(outermost(field.type), "names", [])
    if names == [JSON_MARK] or SPARSE_MARK in names:
        return TAGGED if JSON_MARK in names else SPARSE
    return str((field.metadata or {}).get(_ENCODING, b"").decode(errors="replace"))


def outermost(kind: pa.DataType) -> Any:
    """The first type within any lists, which is where a mark goes."""
    return outermost(kind.value_type) if is_list(kind) else kind


def names_in(data: Any) -> Iterator[str | None]:
    """The builtins that a type's data names, and None for anything else in it."""
    if isinstance(data, dict) and "of" in data:
        yield data["of"]
        for argument in data["args"]:
            yield from names_in(argument)
    else:
        yield data if isinstance(data, str) else None


def _is_shape(sizes: Any) -> bool:
    return isinstance(sizes, list) and all(type(size) is int and size >= 0 for size in sizes)


def _parsed(metadata: dict[bytes, bytes] | None, forms: dict[str, type]) -> dict[str, Any]:
    if not metadata or _NOTE not in metadata:
        return {}
    try:
        note: dict[str, Any] = json.load_unique(metadata[_NOTE].decode())
        if all(type(note[key]) is form for key, form in forms.items() if key in note.keys()):  # noqa: SIM118
            return note
    except (ValueError, AttributeError, RecursionError):
        pass
    raise Damage(f"its metadata is damaged: {brief(metadata[_NOTE])}")
