"""A class with only some of another's fields, which checks and converts them as that one does."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from .._base.keys import Path
from .._leaves import Shape, Tree
from .._record import Record
from .._schema import RecordSpec, Schema, ValidationOptions
from .builder import RecordMeta, install
from .migrations import needs_migration


class NeedsAllFields(Exception):  # noqa: N818
    """The data is of an earlier version, and a migration may read any field."""


@functools.lru_cache(64)
def selection_of(cls: Any, paths: tuple[Path, ...]) -> Any:
    """The class of these paths alone. It drops other entries, and has no validators."""
    whole: Schema | None = cls._schema
    if whole is None or () in paths:
        return cls
    fields = []
    for key, field in whole.fields.items():
        if inner := tuple([path[1:] for path in paths if path[0] == key]):
            spec = field.spec
            if isinstance(spec, RecordSpec):
                spec = dataclasses.replace(spec, cls=selection_of(spec.cls, inner))
            fields.append(dataclasses.replace(field, spec=spec))
    typed = Record._classes.typed

    def restore(own: Any, tree: Tree, batch: Shape, validation: ValidationOptions) -> Any:
        if needs_migration(own._schema, Tree({}, None, version=tree.version)):
            raise NeedsAllFields
        values = whole.stored(tree._data, earlier=True)
        kept = {key: value for key, value in values.items() if key in own._schema.fields}
        known = tree._batch if tree.batched else None
        tree = Tree(kept, known, tree.names, unset=tree.unset, version=tree.version)
        return typed._restore_tree.__func__(own, tree, batch, validation)

    # It gets the name later, or a record from another process could be received as this class.
    selection: Any = RecordMeta("_Selection", (typed,), {"__module__": __name__})
    selection.__name__ = cls.__name__
    selection._restore_tree, selection._selected_from = classmethod(restore), cls
    options = {name: getattr(whole, name) for name in ("check_values", "version", "lenient")}
    install(selection, Schema(whole.name, fields, (), whole.migrations, shadow=True, **options))
    return selection


def spellings_of(cls: Any, path: Sequence[str]) -> Iterator[Path]:
    """A path by its stored keys, and then by each other name that a file may have for it.

    A key that the class does not declare raises KeyError.
    """
    if (schema := getattr(cls, "_schema", None)) is None or not path:
        yield tuple(path)
        return
    if (field := schema.fields.get(schema.aliases.get(path[0], path[0]))) is None:
        raise KeyError(f"{schema.name} has no key {path[0]!r}. {schema.suggest(path[0])}")
    if len(path) > 1 and not isinstance(field.spec, RecordSpec):
        raise KeyError(f"{schema.name}.{field.name} is no record, so it has no key {path[1]!r}")
    for rest in spellings_of(getattr(field.spec, "cls", None), path[1:]):
        for name in dict.fromkeys([field.key, field.name, *field.options.was]):
            yield (name, *rest)
