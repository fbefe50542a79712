"""What makes a `TensorClass` a dataclass to the functions of `dataclasses`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from .._base.reserved import CONSTRUCTOR_ARGUMENTS
from .._schema import UNSET, Options

_MISSING: Any = dataclasses.MISSING


def as_options(default: Any) -> Any:
    """A default, with a `dataclasses.field` as a `typedtd.field`."""
    if not isinstance(default, dataclasses.Field):
        return default
    factory: Any = None if default.default_factory is _MISSING else default.default_factory
    return Options(UNSET if default.default is _MISSING else default.default, factory)


def as_field(default: Any, kw_only: bool) -> Any:
    """Any default, as a new `dataclasses.field`."""
    options = as_options(default)
    options = options if isinstance(options, Options) else Options(options)
    given = {"kw_only": kw_only}
    if isinstance(default, dataclasses.Field):
        names = ("init", "repr", "hash", "compare", "metadata", "kw_only")
        given |= {n: getattr(default, n) for n in names if getattr(default, n) is not _MISSING}
    if options.factory is not None:
        return dataclasses.field(default_factory=options.factory, **given)  # type: ignore[call-overload]
    value = _MISSING if options.default is UNSET else options.default
    return dataclasses.field(default=value, **given)  # type: ignore[call-overload]


def dataclass_attributes(
    name: str, fields: Mapping[str, tuple[Any, Any]], inherited: Mapping[str, Any]
) -> dict[str, Any]:
    """The attributes of a dataclass with these annotations and fields, after those of its bases.

    The batch size, device and names are `InitVar`s: `replace` passes them on, and `fields` omits
    them.
    """
    body = {name: field for name, (_, field) in fields.items()}
    annotations = {name: annotation for name, (annotation, _) in fields.items()}
    defaults = {name: field.default for name, field in body.items()}
    for field in body.values():  # the schema judges defaults, by its own rules
        field.default = _MISSING if field.default is _MISSING else None
    for argument in sorted(CONSTRUCTOR_ARGUMENTS - body.keys() - inherited.keys()):
        annotations[argument] = dataclasses.InitVar
        body[argument] = dataclasses.field(default=None, kw_only=True)
    twin = type(name, (), {**body, "__annotations__": annotations, "__doc__": name})
    made: Any = dataclasses.dataclass(twin, init=False, repr=False, eq=False, match_args=False)
    for field_name, default in defaults.items():
        body[field_name].default = default
    return {
        "__dataclass_fields__": {**inherited, **made.__dataclass_fields__},
        "__dataclass_params__": made.__dataclass_params__,
    }
