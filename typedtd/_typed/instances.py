"""Records to and from instances of dataclasses, TypedDicts, NamedTuples and pydantic models."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any, get_args, get_origin

from .._base.errors import Fault, ValidationError
from .._leaves import Branch, as_leaf, describe, is_mapping
from .._schema import RecordSpec, Schema
from .._values.equality import fields_of
from .._values.structures import NO_DEFAULT, form_of, members_of
from .._values.types import UNIONS


def values_of(instance: Any, schema: Schema) -> dict[str, Any]:
    """An instance's fields, with those that stand for nested records as dicts."""
    fields = instance if is_mapping(instance) else fields_of(instance)
    if fields is None:
        raise TypeError(
            f"expected a dataclass, TypedDict, NamedTuple or model, not {describe(instance)}"
        )
    values = schema.stored(fields)
    for key, value in values.items():
        spec = schema.fields[key].spec if key in schema.fields else None
        is_instance = is_mapping(value) or (form_of(type(value)) and not isinstance(value, Branch))
        if isinstance(spec, RecordSpec) and spec.cls._schema and is_instance:
            values[key] = values_of(value, spec.cls._schema)
    return values


def structure_in(hint: Any) -> Any:
    """The dataclass, or the like, that an annotation names, perhaps as optional or annotated."""
    origin, args = get_origin(hint), [arg for arg in get_args(hint) if arg is not type(None)]
    if origin is Annotated or (origin in UNIONS and len(args) == 1):
        return structure_in(args[0])
    return hint if form_of(hint) and not issubclass(hint, Branch) else None


def instance_of(record: Branch, cls: Any) -> Any:
    """An instance of `cls` that holds a record's own values."""
    form, aliases = form_of(cls), record._schema.aliases if record._schema else {}
    if form is None:
        raise TypeError(f"{cls!r} is not a dataclass, TypedDict, NamedTuple or pydantic model")
    entries, values, faults = dict(record._data), {}, []
    for member in members_of(cls):
        key = aliases.get(member.name, member.name)
        entry = entries.pop(key, None)
        if isinstance(entry, Branch) and (nested := structure_in(member.hint)):
            values[member.name] = instance_of(entry, nested)
        elif entry is not None:
            values[member.name] = entry if isinstance(entry, Branch) else as_leaf(entry)._export()
        elif record._schema and key in record._schema.fields and not member.omissible:
            values[member.name] = None
        elif member.default is NO_DEFAULT and not (member.factory or member.omissible):
            faults.append(Fault((key,), f"a value for {cls.__name__}", "nothing"))
    faults += [
        Fault((key,), f"a field of {cls.__name__}", "one that would be lost") for key in entries
    ]
    if faults:
        raise ValidationError(faults, type(record).__name__)
    if form == "model":
        return cls.model_construct(**values)  # pydantic cannot apply a bound to a tensor
    late = [f.name for f in dataclasses.fields(cls) if not f.init] if form == "dataclass" else []
    instance = cls(**{name: value for name, value in values.items() if name not in late})
    # A derived record's values had been through `__post_init__` already.
    is_source = form == "dataclass" and getattr(record, "_source", None) is cls
    for name in values if is_source else values.keys() & late:
        object.__setattr__(instance, name, values[name])
    return instance
