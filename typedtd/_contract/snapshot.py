"""The snapshot file: `SchemaInfo.to_dict()`, with a format version."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._base.errors import FileFormatError, brief
from .._base.text import Readable, read_text
from .._schema import RecordSpec
from .._schema.info import describe_schema
from .._values import json
from .._values.typedata import class_name
from .build import build_class

Data = dict[str, Any]

MARKER = "typedtd_snapshot"
VERSION = 1


def snapshot_text(schema: Data, migrations: dict[str, list[int]] | None = None) -> str:
    """The same text for the same schema, wherever and whenever it is written."""
    document: Data = {MARKER: VERSION, "schema": schema}
    if given := {name: versions for name, versions in (migrations or {}).items() if versions}:
        document["migrations"] = given
    return json.dumps(document, indent=2) + "\n"


def migrations_of(cls: Any) -> dict[str, list[int]]:
    """The versions that a class and those nested in it migrate from, by the class's name."""
    found, classes = {}, [cls]
    for each in classes:
        found[class_name(each.__name__)] = sorted(each._schema.migrations)
        for field in each._schema.fields.values():
            spec = field.spec
            if isinstance(spec, RecordSpec) and spec.cls._schema and spec.cls not in classes:
                classes.append(spec.cls)
    return found


def locked_migrations(path: Path) -> dict[str, list[int]]:
    """What `migrations_of` gave when a snapshot was written."""
    migrations: dict[str, list[int]] = json.loads(read_text(path)).get("migrations", {})
    return migrations


def is_snapshot(path: Readable) -> bool:
    """Whether a file is meant as a snapshot, as opposed to JSON data."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        if file.seek(0, os.SEEK_END) > 1 << 24:
            return False
        file.seek(0)
        return f'"{MARKER}"'.encode() in file.read().replace(b"\0", b"")


def read_snapshot(path: Readable) -> Data:
    """The schema in a snapshot. It is sound: a class can be built from it."""
    try:
        document = json.loads(read_text(path))
        if document[MARKER] != VERSION:
            raise ValueError(
                f"its version is {brief(document[MARKER])}, not {VERSION}; upgrade typedtd"
            )
        return checked(document["schema"])
    except FileFormatError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        cause = f"it lacks or misspells {error}" if isinstance(error, KeyError) else error
        raise FileFormatError(f"{path}: not a valid snapshot: {cause}") from None


def checked(schema: Data) -> Data:
    """A schema from outside, once building its class has shown that it means what it says."""
    built = describe_schema(build_class(schema, exact=True)._schema).to_dict()
    for ours, theirs in zip(built["fields"], schema["fields"], strict=True):
        may_be_idle = {"key", "constraints", "was", "optional", "merges"}
        if unknown := theirs.keys() - ours.keys() - may_be_idle:
            raise ValueError(f"the field {theirs['name']} cannot have {brief(min(unknown))}")
    return schema


def unheld(data: Any, path: str = "") -> Iterator[str]:
    """What the class has and its snapshot cannot hold."""
    if isinstance(data, list):
        for item in data:
            yield from unheld(item, path)
    elif isinstance(data, dict):
        is_nested_class = "validators" in data and path  # its field has named it
        if "name" in data and not is_nested_class:
            path = f"{path}.{data['name']}".lstrip(".")
        for name in data.get("validators", ()):
            yield f"{path}: the body of the validator {name}()"
        if data.get("merges"):
            yield f"{path}: its merge function"
        if "opaque" in data:
            what = "its default" if data["opaque"] == "default" else repr(data["opaque"])
            yield f"{path}: {what}"
        for name, item in data.items():
            if name not in ("value", "fill"):
                yield from unheld(item, path)
