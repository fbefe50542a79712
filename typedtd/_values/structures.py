"""The fields of a dataclass, TypedDict, NamedTuple or pydantic model, in one form."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, cast, get_args, get_origin

from typing_extensions import NotRequired, ReadOnly, Required, get_type_hints, is_typeddict

NO_DEFAULT: Any = dataclasses.MISSING


class Member(NamedTuple):
    """One field."""

    name: str
    hint: Any
    default: Any = NO_DEFAULT
    factory: Callable[[], Any] | None = None
    omissible: bool = False
    """A key that a TypedDict need not have."""


def form_of(cls: Any) -> Literal["dataclass", "typeddict", "namedtuple", "model"] | None:
    """Which of the four a class is, if any."""
    if not isinstance(cls, type) or get_origin(cls) is not None:
        return None
    if dataclasses.is_dataclass(cls):
        return "dataclass"
    if is_typeddict(cls):
        return "typeddict"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple"
    return "model" if hasattr(cls, "model_fields") and hasattr(cls, "model_construct") else None


def validators_of(cls: Any) -> list[str]:
    """The names of a pydantic class's validators."""
    decorators = getattr(cls, "__pydantic_decorators__", None)
    kinds = ("field_validators", "model_validators", "validators", "root_validators")
    return sorted(name for kind in kinds for name in getattr(decorators, kind, ()))


def members_of(cls: Any) -> list[Member]:
    """A class's fields. Raises NameError if an annotation cannot be evaluated."""
    form = form_of(cls)
    if form == "model":
        return [
            Member(
                name,
                Annotated[(info.annotation, *info.metadata)] if info.metadata else info.annotation,
                NO_DEFAULT if info.is_required() or info.default_factory else info.default,
                info.default_factory,
            )
            for name, info in cls.model_fields.items()
        ]
    hints = get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    if form == "dataclass":
        return [
            Member(
                f.name,
                hints[f.name],
                f.default,
                None if f.default_factory is NO_DEFAULT else f.default_factory,
            )
            for f in cast(Any, dataclasses.fields(cls))
        ]
    if form == "namedtuple":
        return [
            Member(n, hints.get(n, Any), cls._field_defaults.get(n, NO_DEFAULT))
            for n in cls._fields
        ]
    members = []
    for name, hint in hints.items():
        omissible = name in cls.__optional_keys__
        while (wrapper := cast(Any, get_origin(hint))) in (Required, NotRequired, ReadOnly):
            omissible = omissible if wrapper is ReadOnly else wrapper is NotRequired
            [hint] = get_args(hint)
        members.append(Member(name, hint, omissible=omissible))
    return members
