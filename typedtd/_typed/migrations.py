"""Bringing a stored record up to its class's version."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._base.errors import ValidationError, gather, mismatch
from .._leaves import Branch, Shape, Tree, describe
from .._record import Record
from .._schema import RecordSpec, Schema
from .._schema.spec import STRICT


def needs_migration(schema: Schema, tree: Tree) -> bool:
    """Whether a registered function has to run, here or in a nested record."""
    return bool(_steps(schema, tree)) or any(
        needs_migration(inner, child) for _, inner, child in _nested(schema, tree._data)
    )


def _steps(schema: Schema, tree: Tree) -> list[int]:
    """Data without a version, as a plain record's, is taken to be current."""
    return [old for old in sorted(schema.migrations) if 0 < tree.version <= old]


def _nested(schema: Schema, entries: Mapping[str, Any]) -> list[tuple[str, Schema, Tree]]:
    found = []
    for key, entry in entries.items():
        field = schema.fields.get(schema.earlier.get(key, key))
        if (
            field
            and isinstance(field.spec, RecordSpec)
            and isinstance(entry, Tree)
            and field.spec.cls._schema
        ):
            found.append((key, field.spec.cls._schema, entry))
    return found


def upgraded(schema: Schema, tree: Tree, batch: Shape) -> Tree:
    """A tree after its nested records' migrations, its renamings, and then its own migrations."""
    entries = schema.stored(tree._data, earlier=True)
    children = [(key, (inner, child)) for key, inner, child in _nested(schema, entries)]
    entries |= gather(children, lambda _, pair: upgraded(*pair, pair[1]._batch), schema.name)
    tree = _like(tree, entries, tree.version)
    if steps := _steps(schema, tree):
        record = Record._classes.plain._adopt(tree, batch, STRICT)
        for old in steps:
            record = _migrated(schema, old, record)
        tree = _rebuilt(record, tree)
    return _like(tree, tree._data, max(tree.version, schema.version))


def _migrated(schema: Schema, old: int, record: Record) -> Record:
    function, batch = schema.migrations[old], record._batch
    expected = f"{function.__name__}() to migrate version {old} of {schema.name}"
    try:
        result = function(record)
    except (ValidationError, KeyError) as error:
        raise mismatch(expected, f"{type(error).__name__}: {error}") from error
    if not isinstance(result, Record) or result._batch != batch:
        raise mismatch(
            expected, f"that it returned {describe(result)}", "Return a record of the same rows"
        )
    return result._copy(plain=True)  # type: ignore[no-any-return]


def _like(tree: Tree, entries: Mapping[str, Any], version: int) -> Tree:
    batch = tree._batch if tree.batched else None
    return Tree(
        entries, batch, tree.names, undeclared=tree.undeclared, unset=tree.unset, version=version
    )


def _rebuilt(record: Branch, before: Any) -> Tree:
    """A migration's result as a tree, which still knows its undeclared and what was left unset."""
    before = before if isinstance(before, Tree) else Tree({}, None)
    entries = {
        key: _rebuilt(entry, before._data.get(key)) if isinstance(entry, Branch) else entry
        for key, entry in record._data.items()
    }
    return Tree(
        entries, record._batch, record._names, undeclared=before.undeclared, unset=before.unset
    )
