"""Consecutive rows of a file as columns, and the fields that those columns stand for."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._base.errors import gather, mismatch
from .._base.keys import MAX_DEPTH, Path
from .._leaves import Branch, Entry, as_leaf
from .._schema import UNSET, Field, RecordSpec, Schema, TensorSpec
from .._typed.loose import loosened

CHUNK_ROWS = 8192
CHUNK_BYTES = 1 << 22

Decoder = Callable[[list[Any], Any], list[Any]]
"""Turns a column's cells into values for a `Spec`, or for None into what they look like."""


@dataclass
class Table:
    """A bounded part of a file of rows."""

    columns: dict[Path, list[Any]]
    """`UNSET` marks a cell that is not there."""
    count: int
    lines: Sequence[int] = ()
    decode: Decoder | None = None
    dtypes: dict[Path, str] = field(default_factory=dict)
    """Where the format has them."""
    is_text: bool = False
    """Whether the cells, and the names, are as people typed them, and have no types."""


def from_rows(rows: list[dict[str, Any]]) -> dict[Path, list[Any]]:
    """Rows of dicts as columns."""
    keys = dict.fromkeys(key for row in rows for key in row)
    return {(key,): [row.get(key, UNSET) for row in rows] for key in keys}


def plain_name(path: Sequence[str]) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    text = unicodedata.normalize("NFKC", " ".join(path)).casefold()
    return re.sub(r"[\W_]+", "_", text).strip("_")


class Target(NamedTuple):
    """Where a column goes."""

    path: Path
    field: Field
    omissible: bool
    """Whether it, or a record around it, may be left out."""
    outdated: bool = False
    """Whether it goes by an earlier name, in a class that has migrations."""


class Spellings:
    """The spellings of a schema's fields, at any depth."""

    def __init__(self, schema: Schema | None) -> None:
        self.schema = schema
        self._exact: dict[str, Target] = {}
        self._loose: dict[str, Target | None] = {}
        for spelling, target in _targets(schema, (), None, ()) if schema else ():
            self._exact.setdefault(".".join(spelling), target)
            known = self._loose.setdefault(plain_name(spelling), target)
            if known is not None and known.path != target.path:  # only the exact name can tell
                self._loose[plain_name(spelling)] = None

    def find(self, name: Sequence[str]) -> Target | None:
        """The field that a column's name stands for."""
        return self._exact.get(".".join(name)) or self._loose.get(plain_name(name))

    def element(self, name: Sequence[str]) -> tuple[Target, int] | None:
        """The vector, and the position in it, that `obs_0`, `obs.0` or `obs[0]` stands for."""
        stem, _, number = plain_name(name).rpartition("_")
        target = self.find([stem]) if number.isdecimal() else None
        if target is None or not isinstance(target.field.spec, TensorSpec):
            return None
        return target, int(number)

    def opened(self, columns: dict[Path, list[Any]]) -> Iterator[tuple[Path, list[Any]]]:
        """The columns, with those of dicts split up unless a field takes them whole."""
        for name, cells in columns.items():
            target = self.find(name)
            whole = target is not None and not isinstance(target.field.spec, RecordSpec)
            if not whole and len(name) < MAX_DEPTH and (inner := _members(cells)):
                yield from self.opened({name + key: column for key, column in inner.items()})
            else:
                yield name, cells


def _members(cells: list[Any]) -> dict[Path, list[Any]]:
    """The columns within a column of dicts, and none for any other."""
    if not all(type(cell) is dict or cell is UNSET or cell is None for cell in cells):
        return {}
    return from_rows([cell if type(cell) is dict else {} for cell in cells])


def _targets(
    schema: Schema, spelled: Path, parent: Target | None, enclosing: tuple[Schema, ...]
) -> Iterator[tuple[Path, Target]]:
    path, _, omissible, outdated = parent or ((), None, False, False)
    migrates = any(owner.migrations for owner in (*enclosing, schema))
    for key, declared in schema.fields.items():
        inner = declared.spec.cls._schema if isinstance(declared.spec, RecordSpec) else None
        for name in dict.fromkeys([key, declared.name, *declared.options.was]):
            target = Target(
                (*path, key),
                declared,
                omissible or not declared.required,
                outdated or (migrates and name not in (key, declared.name)),
            )
            yield (*spelled, name), target
            if inner is not None and enclosing.count(inner) < 3:
                yield from _targets(inner, (*spelled, name), target, (*enclosing, inner))


def columns_of(record: Any) -> dict[str, Entry]:
    """A record's leaves by dotted name."""
    named: dict[str, Entry] = {}
    for path, entry in record._walk():
        if not isinstance(entry, Branch) and named.setdefault(".".join(path), entry) is not entry:
            raise mismatch("a name for each column", f"two fields called {'.'.join(path)!r}")
    return named


def loose_columns(entries: Any, count: int) -> dict[str, list[Any]]:
    """Each entry's value in each row. What the batch shares is repeated."""

    def column(key: str, entry: Entry) -> list[Any]:
        if isinstance(entry, Branch):
            return list(loose_rows(entry))
        return [loosened(entry)] * count if as_leaf(entry)._extent() is None else loosened(entry)

    return gather(entries.items(), column)


def loose_rows(record: Branch) -> Iterator[dict[str, Any]]:
    """A dict for each row."""
    count = record._batch[0]
    columns = loose_columns(record._data, count)
    return ({key: column[at] for key, column in columns.items()} for at in range(count))
