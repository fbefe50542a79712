"""A schema as plain data, for users and for file headers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from .._base.dtypes import Family, dtype_name
from .._base.shapes import spell
from .._leaves import MetaData
from .._values.codec import encode
from .._values.typedata import class_name, default_data, type_data
from .bounds import mapped
from .markers import Fill
from .model import Field, Schema
from .objects import RecordSpec


@dataclass(frozen=True, kw_only=True)
class FieldInfo:
    """One field of a `SchemaInfo`."""

    name: str
    """The attribute's name."""
    key: str
    """The stored name."""
    kind: Literal["tensor", "ragged", "unbatched", "record", "metadata", "rows"]
    """What it holds; `rows` is one object for each row."""
    dtype: torch.dtype | Family | None = None
    """None for any."""
    shape: tuple[int | str, ...] | None = None
    """The dimensions after the batch, or None for any."""
    constraints: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Some of `gt`, `ge`, `lt`, `le`, `multiple_of`, `finite` and `one_hot`.

    The first four are numbers, or nested tuples if they differ by element.
    """
    type: Any = None
    """The `T` of a metadata or per-row field, or the class of a nested record."""
    schema: SchemaInfo | None = None
    """That of a nested typed record, unless its class is one of those that enclose it."""
    optional: bool = False
    """Whether it may be unset."""
    default: Mapping[str, Any] | None = None
    """As a snapshot has it: `{"fill": 0.0}`, `{"value": "a"}`, or `{"opaque": "default"}`."""
    merges: bool = False
    """Whether a function combines its values in a join."""
    was: tuple[str, ...] = ()
    """Its earlier names."""

    def to_dict(self) -> dict[str, Any]:
        """The field as JSON data, without what is left at its default."""
        facts = {
            "name": self.name,
            "key": None if self.key == self.name else self.key,
            "kind": self.kind,
            "dtype": self.dtype and dtype_name(self.dtype),
            "shape": None if self.shape is None else spell(self.shape),
            "constraints": {k: mapped(encode, v, list) for k, v in self.constraints.items()}
            or None,
            "type": self._type_data(),
            "schema": self.schema and self.schema.to_dict(),
            "optional": self.optional or None,
            "default": self.default and dict(self.default),
            "merges": self.merges or None,
            "was": list(self.was) or None,
        }
        return {name: fact for name, fact in facts.items() if fact is not None}

    def _type_data(self) -> Any:
        if self.kind == "record":
            return class_name(self.type.__name__)
        return type_data(self.type) if self.kind in ("metadata", "rows") else None


@dataclass(frozen=True, kw_only=True)
class SchemaInfo:
    """What a record class declares."""

    name: str
    version: int
    fields: Mapping[str, FieldInfo]
    """By attribute name, in the order of declaration."""
    validators: tuple[str, ...]
    frozen: bool
    shadow: bool
    check_values: bool

    def to_dict(self) -> dict[str, Any]:
        """The schema as JSON data."""
        return {
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(self)},
            "name": class_name(self.name),
            "fields": [field.to_dict() for field in self.fields.values()],
            "validators": list(self.validators),
        }


def describe_schema(schema: Schema, enclosing: tuple[Schema, ...] = ()) -> SchemaInfo:
    """A schema as plain data."""
    return SchemaInfo(
        name=schema.name,
        version=schema.version,
        fields={f.name: _describe_field(f, (*enclosing, schema)) for f in schema.fields.values()},
        validators=schema.validators,
        frozen=schema.frozen,
        shadow=schema.shadow,
        check_values=schema.check_values,
    )


def _describe_field(field: Field, enclosing: tuple[Schema, ...]) -> FieldInfo:
    inner = field.spec.cls._schema if isinstance(field.spec, RecordSpec) else None
    return FieldInfo(
        name=field.name,
        key=field.key,
        kind=field.spec.kind,  # type: ignore[arg-type]
        schema=None if inner is None or inner in enclosing else describe_schema(inner, enclosing),
        optional=field.optional,
        default=_default(field) if field.has_default else None,
        merges=field.options.merge is not None,
        was=field.options.was,
        **field.spec.facts(),
    )


def _default(field: Field) -> dict[str, Any]:
    value = field.options.default
    if isinstance(value, Fill) and not callable(value.value):
        return {"fill": encode(value.value)}
    return default_data(value.data if isinstance(value, MetaData) else value, field.options.factory)
