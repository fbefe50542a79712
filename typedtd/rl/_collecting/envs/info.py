"""Filling declared fields from an environment's `info`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._base.keys import Path
from ...._schema import Schema, TensorSpec, nested_schema
from ...._schema.markers import Fill
from ...._schema.model import Field
from ..._steps.episodes import FLAGS, NEXT
from ..layout import Layout, field_at
from ..values import Array, Values, copied, joined, misgiven, on_host, where

_Found = dict[Path, tuple[Field, Array, Any]]
"""For each field, its values, and which rows have one. None: all do."""


class InfoFields:
    """The fields of a state or an outcome that nothing else fills, and `info` may.

    An `info` is a dict of batches, in which "_key" marks the rows that have "key"; or it is a list
    of a dict for each row.

    Args:
        layout: The fields.
        home: The nested record that has them, as a path in a step.
    """

    def __init__(self, layout: Layout, home: Path) -> None:
        taken = {layout.obs_key, "action", "reward", NEXT, *FLAGS, *layout.filled}
        taken |= {"mask"} if layout.has_mask else set()
        self.fields: list[Field] = []
        for schema in (layout.schema, None if home[:1] == (NEXT,) else layout.state):
            if home:
                outer = field_at(schema, home)
                schema = None if outer is None else nested_schema(outer.spec)
            for field in schema.fields.values() if schema else ():
                if taken.isdisjoint((field.name, field.key)):
                    self.fields.append(field)
                    taken |= {field.name, field.key}
        self._home = home
        self._seen: dict[Path, tuple[Field, Array]] = {}
        """Until `info` has had a field, the policy or the class's default may be its source."""
        self._is_first = True

    def read(
        self, info: Any, needed: Array = None, final: Any = None, ended: Array = None
    ) -> Values:
        """Copies of the values.

        Args:
            info: What the environment gave.
            needed: The rows that must have a value, or get the default. By default, all.
            final: Another `info`, for the rows that `ended` marks.
            ended: See `final`.
        """
        if not self.fields:
            return {}
        found = dict(_find(self.fields, info, (), None))
        if final is not None:
            found = _merged(found, dict(_find(self.fields, final, (), None)), ended)
        for path, (field, value, _) in found.items():
            if (
                path not in self._seen
                and field.optional
                and not (self._is_first or field.has_default)
            ):
                raise self._lack(path)
            self._seen[path] = field, value
        self._is_first = False
        values = {}
        for path, (field, last) in self._seen.items():
            _, value, has = found.get(path) or (field, last, np.zeros(len(last), bool))
            if has is not None and isinstance(field.options.default, Fill):
                value = where(has, value, _default(field, value))
            elif has is not None and not np.all(on_host(has) | ~on_host(_or_all(needed))):
                raise self._lack(path)
            values[path] = value
        return values

    def has(self, path: Path) -> bool:
        """Whether `info` has given a field."""
        return path in self._seen

    def _lack(self, path: Path) -> Exception:
        expected = f"a value for {'.'.join(self._home + path)} from each environment, each time"
        hint = "Give the field a default, such as fill(0)"
        return misgiven(("info", *path), expected, "none from some", hint)


def _or_all(marks: Array) -> Array:
    return np.True_ if marks is None else marks


def _find(fields: list[Field], info: Any, home: Path, has: Array) -> Iterator[tuple[Path, Any]]:
    for field in fields:
        value, marks = _entry(info, field.key)
        if value is None and field.name != field.key:
            value, marks = _entry(info, field.name)
        if value is None:
            continue
        marks, path = has if marks is None else marks, (*home, field.key)
        inner: Schema | None = nested_schema(field.spec)
        if inner is not None:
            yield from _find(list(inner.fields.values()), value, path, marks)
        elif isinstance(field.spec, TensorSpec) and isinstance(value, list):
            yield path, (field, *_stacked(value, path))
        elif isinstance(field.spec, TensorSpec):
            is_whole = marks is None or (
                type(marks) is np.ndarray and np.count_nonzero(marks) == len(marks)
            )
            yield path, (field, _array(value, path), None if is_whole else marks)


def _entry(info: Any, key: str) -> tuple[Any, Array]:
    """What an `info` has under a key, as a batch or a list, and the marks that go with that."""
    if isinstance(info, list):
        rows = [row.get(key) if isinstance(row, Mapping) else None for row in info]
        return rows if any([row is not None for row in rows]) else None, None
    if not hasattr(info, "get") or (value := info.get(key)) is None:
        return None, None
    if type(value) is np.ndarray and value.dtype.kind == "O":
        return list(value), None
    return value, info.get(f"_{key}", None)


def _array(value: Any, path: Path) -> Array:
    if (array := copied(value, ("info", *path)).get(("info", *path))) is None or not array.ndim:
        raise misgiven(("info", *path), "numbers for each environment", type(value).__name__)
    return array


def _stacked(rows: list[Any], path: Path) -> tuple[Array, Array]:
    """The values of rows, of which those that are None have none."""
    has = np.array([row is not None for row in rows])
    some = rows[has.argmax()]
    rows = [some if row is None else row for row in rows]
    try:
        value = joined([r[None] for r in rows]) if isinstance(some, Tensor) else np.array(rows)
    except (ValueError, RuntimeError):
        raise misgiven(("info", *path), "values of one shape", "several") from None
    return _array(value, path), None if has.all() else has


def _merged(found: _Found, final: _Found, ended: Array) -> _Found:
    merged = {}
    for path, (field, some, _) in (found | final).items():
        _, value, has = found.get(path) or (field, some, ended & ~ended)
        _, last, has_last = final.get(path) or (field, some, ended & ~ended)
        if has is not None or has_last is not None:
            everywhere = ended | ~ended
            has = where(ended, *[everywhere if each is None else each for each in (has_last, has)])
        merged[path] = field, where(ended, last, value), has
    return merged


def _default(field: Field, like: Array) -> Array:
    spec: Any = field.spec
    value, dtype = field.options.default.value, spec.made_dtype()
    device = like.device if isinstance(like, Tensor) else torch.device("cpu")
    if callable(value):
        made = value(torch.Size(like.shape), dtype, device)
    else:
        made = torch.full(like.shape, value, dtype=dtype, device=device)
    return made if isinstance(like, Tensor) else on_host(made)
