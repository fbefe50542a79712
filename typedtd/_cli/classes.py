"""The commands that write a record class down: `generate`, `infer` and `schema`."""

from __future__ import annotations

import argparse
import keyword
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from .._api.collection import TensorDict
from .._api.functions import schema_of
from .._contract import is_snapshot, source_of, unheld
from .._io.atomic import replacing
from .._io.format import ReadOptions
from .._io.formats import format_of
from .._io.inference import infer_schema
from .._io.paths import place
from .._schema.info import SchemaInfo
from .._typed.json_schema import row_schema
from .._values import json
from .._values.structures import validators_of
from .outcome import CannotRun, Exit
from .targets import find_class, snapshot_at


def generate(arguments: argparse.Namespace) -> Exit:
    """Write the module."""
    path = place(arguments.source)
    if is_snapshot(path):
        return emit(snapshot_at(path), arguments)
    cls = find_class(arguments.source)
    return emit(schema_of(cls).to_dict(), arguments, _left_behind(cls, schema_of(cls)))


def _left_behind(cls: Any, schema: SchemaInfo) -> Iterator[str]:
    """The code of a class, or of the one that it was derived from, that no schema mentions."""
    source = getattr(cls, "_source", None)
    for name in validators_of(source):
        yield f"{schema.name}: the validator {name}()"
    if hasattr(source or cls, "__post_init__"):
        yield f"{schema.name}: __post_init__()"
    for version in sorted(cls._schema.migrations):
        yield f"{schema.name}: the migration from version {version}"
    for field in schema.fields.values():
        if field.schema:
            yield from _left_behind(field.type, field.schema)


def emit(schema: dict[str, Any], arguments: argparse.Namespace, lacks: Iterable[str] = ()) -> Exit:
    """Write a schema's module, and say what it lacks."""
    text = source_of(schema)
    if arguments.out is None:
        print(text, end="")
    elif place(arguments.out).exists() and not arguments.force:
        raise CannotRun(f"{arguments.out} exists; pass --force to replace it")
    else:
        with replacing(arguments.out) as file:
            file.write(text.encode())
    for lack in [*unheld(schema), *lacks]:
        print(f"typedtd: to be written by hand: {lack}", file=sys.stderr)
    return Exit.OK


def infer(arguments: argparse.Namespace) -> Exit:
    """Write the module."""
    if not arguments.name.isidentifier() or keyword.iskeyword(arguments.name):
        raise CannotRun(f"{arguments.name!r} cannot be the name of a class")
    files = (
        (path, format_of(path).read(path, TensorDict, ReadOptions())) for path in arguments.paths
    )
    return emit(infer_schema(files, arguments.name), arguments)


def schema(arguments: argparse.Namespace) -> Exit:
    """Print the JSON Schema."""
    print(json.dumps(row_schema(find_class(arguments.target)), indent=2))
    return Exit.OK
