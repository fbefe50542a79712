"""The snapshot file: `SchemaInfo.to_dict()`, with a format version."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import FileFormatError, brief
from .._formats.text import read_text
from .._typed import schema_of
from .build import build_class

Data = dict[str, Any]

MARKER = "typedtd_snapshot"
VERSION = 1


def snapshot_text(schema: Data) -> str:
    """The same text for the same schema, wherever and whenever it is written."""
    return json.dumps({MARKER: VERSION, "schema": schema}, indent=2) + "\n"


def is_snapshot(path: Path) -> bool:
    """Whether a file is meant as a snapshot, as opposed to JSON data."""
    if path.suffix.lower() != ".json" or not path.is_file() or path.stat().st_size > 1 << 24:
        return False
    return f'"{MARKER}"'.encode() in path.read_bytes().replace(b"\0", b"")


def read_snapshot(path: Path) -> Data:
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
    built = schema_of(build_class(schema, exact=True)).to_dict()
    for ours, theirs in zip(built["fields"], schema["fields"], strict=True):
        for name in (
            theirs.keys() - ours.keys() - {"key", "constraints", "was", "optional", "merges"}
        ):
            raise ValueError(f"the field {theirs['name']} cannot have {brief(name)}")
    return schema


def unheld(data: Any, path: str = "") -> Iterator[str]:
    """What the class has and its snapshot cannot hold."""
    if isinstance(data, list):
        for item in data:
            yield from unheld(item, path)
    elif isinstance(data, dict):
        path = (
            f"{path}.{data['name']}".lstrip(".")
            if "name" in data and ("validators" not in data or not path)
            else path
        )
        yield from (
            f"{path}: the body of the validator {name}()" for name in data.get("validators", ())
        )
        if data.get("merges"):
            yield f"{path}: its merge function"
        if "opaque" in data:
            what = "its default" if data["opaque"] == "default" else brief(data["opaque"])
            yield f"{path}: {what}"
        for name, item in data.items():
            if name not in ("value", "fill"):
                yield from unheld(item, path)
