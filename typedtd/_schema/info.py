"""A schema as plain data: for users, for file headers, and to compare between processes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from .._base.dtypes import Family, dtype_name
from .._base.errors import Fault, brief, under
from .._base.shapes import spell
from .._values.codec import encode
from .._values.typedata import class_name, default_data, type_data
from .bounds import mapped
from .markers import Fill
from .model import Field, Schema
from .objects import RecordSpec, bare_value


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
            "type": self._encode_type(),
            "schema": self.schema and self.schema.to_dict(),
            "optional": self.optional or None,
            "default": self.default and dict(self.default),
            "merges": self.merges or None,
            "was": list(self.was) or None,
        }
        return {name: fact for name, fact in facts.items() if fact is not None}

    def _encode_type(self) -> Any:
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
    return default_data(bare_value(value), field.options.factory)


_FACTS = ("kind", "dtype", "shape", "constraints", "type", "optional")


def disagreements(ours: dict[str, Any], theirs: dict[str, Any], where: str) -> list[Fault]:
    """How two schemas, as `SchemaInfo.to_dict` gives them, differ in the records that they admit.

    Names of classes and attributes, defaults and the order of fields do not count. `where` says
    whose the second is, as in "on rank 1".
    """
    faults = []
    if ours["version"] != theirs["version"]:
        faults.append(Fault((), f"version {ours['version']}", f"{theirs['version']} {where}"))
    own, other = ({f.get("key", f["name"]): f for f in s["fields"]} for s in (ours, theirs))
    for key in own | other:
        if key not in other:
            faults.append(Fault((key,), "this field", f"none {where}"))
        elif key not in own:
            faults.append(Fault((key,), "no such field", f"one {where}"))
        else:
            faults += under(key, _of_fields(own[key], other[key], where))
    return faults


def _of_fields(ours: dict[str, Any], theirs: dict[str, Any], where: str) -> list[Fault]:
    are_nested = "schema" in ours and "schema" in theirs
    faults = [
        Fault((), f"{fact} {brief(ours.get(fact))}", f"{brief(theirs.get(fact))} {where}")
        for fact in _FACTS
        if ours.get(fact) != theirs.get(fact) and not (fact == "type" and are_nested)
    ]
    return faults + (disagreements(ours["schema"], theirs["schema"], where) if are_nested else [])
