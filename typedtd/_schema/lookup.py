"""What a class declares for the keys of data that is on its way in."""

from __future__ import annotations

from .model import Schema
from .objects import RecordSpec
from .spec import Spec


def spec_of(schema: Schema | None, key: str) -> Spec | None:
    """What a class declares under any of a field's names."""
    field = schema and schema.fields.get(schema.earlier.get(key) or schema.aliases.get(key, key))
    return field.spec if field else None


def nested_schema(spec: Spec | None) -> Schema | None:
    """The schema of a field that is a typed record."""
    return spec.cls._schema if isinstance(spec, RecordSpec) else None
