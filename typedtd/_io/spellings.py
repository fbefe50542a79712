"""The fields that the names in a file stand for, however people have spelled them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from .._base.keys import MAX_DEPTH, Path
from .._base.shapes import rank_of
from .._schema import UNSET, Field, RecordSpec, RowsSpec, Schema, TensorSpec
from .selection import Keys, is_within
from .table import Cells, from_rows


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
    depth: int | None = 0
    """How many batch dimensions the records around it add, if they say."""

    @property
    def has_row_default(self) -> bool:
        """Whether each row that lacks a value takes one."""
        return isinstance(self.field.spec, RowsSpec) and self.field.has_default


class Spellings:
    """The spellings of a schema's fields, at any depth, and which of them are wanted."""

    def __init__(self, schema: Schema | None, keys: Keys = None) -> None:
        self.schema, self.keys = schema, keys
        self._exact: dict[str, Target] = {}
        self._loose: dict[str, Target | None] = {}
        for spelling, target in _targets(schema, (), None, ()) if schema else ():
            self._exact.setdefault(".".join(spelling), target)
            known = self._loose.setdefault(plain_name(spelling), target)
            if known is not None and known.path != target.path:  # only the exact name can tell
                self._loose[plain_name(spelling)] = None

    def find(self, name: Sequence[str]) -> Target | None:
        """The field that a column's name stands for."""
        if self.schema is None:
            return None
        return self._exact.get(".".join(name)) or self._loose.get(plain_name(name))

    def element(self, name: Sequence[str]) -> tuple[Target, int] | None:
        """The vector, and the position in it, that `obs_0`, `obs.0` or `obs[0]` stands for."""
        stem, _, number = plain_name(name).rpartition("_")
        target = self.find([stem]) if number.isdecimal() else None
        if target is None or not isinstance(target.field.spec, TensorSpec):
            return None
        return target, int(number)

    def wants(self, name: Sequence[str]) -> bool:
        """Whether a column has anything that is wanted."""
        if self.keys is None:
            return True
        target = self.find(name) or (self.element(name) or [None])[0]
        names = [name, target.path] if target else [name]
        return any(is_within(n, key) or is_within(key, n) for n in names for key in self.keys)

    def cuts(self, name: Sequence[str]) -> bool:
        """Whether only some members of a column are wanted."""
        path = target.path if (target := self.find(name)) else name
        keys = self.keys or ()
        return any(is_within(k, path) for k in keys) and not any(is_within(path, k) for k in keys)

    def opened(
        self, columns: dict[Path, Cells], closed: Container[Path] = ()
    ) -> Iterator[tuple[Path, Cells]]:
        """The wanted columns. Those of dicts are split up unless `closed`, or a field takes them.

        Without a class, one that has gaps is whole too, as a nested record has none.
        """
        for name, cells in columns.items():
            if not self.wants(name):
                continue
            target, is_cut = self.find(name), self.cuts(name)
            is_closed = name in closed and not is_cut
            whole = not isinstance(target.field.spec, RecordSpec) if target else is_closed
            with_gaps = self.schema or is_cut
            if not whole and len(name) < MAX_DEPTH and (inner := _members(cells, with_gaps)):
                yield from self.opened({name + key: column for key, column in inner.items()})
            else:
                yield name, cells


def _members(cells: Cells, with_gaps: object) -> dict[Path, Cells]:
    """The columns within a column of dicts or structs, and none for any other."""
    if isinstance(cells, list):
        gaps = (type(None), type(UNSET)) if with_gaps else ()
        if not all(type(cell) is dict or type(cell) in gaps for cell in cells):
            return {}
        return from_rows([cell if type(cell) is dict else {} for cell in cells])
    names = getattr(cells.type, "names", None)  # only a struct has them
    if not names or (cells.null_count and not with_gaps):
        return {}
    return {(name,): member for name, member in zip(names, cells.flatten(), strict=True)}


def _targets(
    schema: Schema, spelled: Path, parent: Target | None, enclosing: tuple[Schema, ...]
) -> Iterator[tuple[Path, Target]]:
    path, outer, omissible, outdated, depth = parent or ((), None, False, False, 0)
    if outer is not None and depth is not None:
        added = rank_of(getattr(outer.spec, "shape", ()))
        depth = None if added is None else depth + added
    migrates = any(owner.migrations for owner in (*enclosing, schema))
    for key, declared in schema.fields.items():
        inner = declared.spec.cls._schema if isinstance(declared.spec, RecordSpec) else None
        for name in dict.fromkeys([key, declared.name, *declared.options.was]):
            target = Target(
                (*path, key),
                declared,
                omissible or not declared.required,
                outdated or (migrates and name not in (key, declared.name)),
                depth,
            )
            yield (*spelled, name), target
            if inner is not None and enclosing.count(inner) < 3:
                yield from _targets(inner, (*spelled, name), target, (*enclosing, inner))
