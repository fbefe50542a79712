"""A type annotation, or a default, as JSON data.

docs/reference/snapshot-format.md describes the form.
"""

from __future__ import annotations

import ast
import collections
import collections.abc
import datetime
import decimal
import enum
import pathlib
import re
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar, cast, get_args, get_origin

import numpy as np
import torch

from .bounds import bound_name, is_group, is_marker
from .codec import encode
from .equality import fields_of
from .structures import NO_DEFAULT, Member, form_of, members_of, validators_of
from .types import UNIONS, type_name

NAMED: dict[str, Any] = {
    "None": type(None),
    "Any": Any,
    "...": Ellipsis,
    **{cls.__name__: cls for cls in (bool, int, float, complex, str, bytes)},
    **{cls.__name__: cls for cls in (list, tuple, set, frozenset, dict)},
    "collections.deque": collections.deque,
    "collections.abc.Sequence": collections.abc.Sequence,
    "collections.abc.Mapping": collections.abc.Mapping,
    **{
        f"datetime.{name}": getattr(datetime, name)
        for name in ("datetime", "date", "time", "timedelta")
    },
    "decimal.Decimal": decimal.Decimal,
    "pathlib.Path": pathlib.Path,
    "uuid.UUID": uuid.UUID,
    **{f"numpy.{name}": getattr(np, name) for name in ("ndarray", "datetime64", "timedelta64")},
    **{f"torch.{name}": getattr(torch, name) for name in ("dtype", "device", "Size")},
}
_ORDERED = (decimal.Decimal, datetime.date, datetime.time, datetime.timedelta)


def flattened(extras: Any) -> Iterator[Any]:
    """The items of `Annotated`, with groups such as `Interval` and pydantic's `Field` opened."""
    for extra in extras:
        if is_group(extra):
            yield from flattened(extra)
        elif type(extra).__module__ == "pydantic.fields":
            yield from flattened(extra.metadata)
        else:
            yield extra


def class_name(name: str) -> str:
    """A class's name as an identifier: `Box[int]` is `BoxInt`."""
    spaced = "".join(char if f"a{char}".isidentifier() else " " for char in name)
    words = spaced.split() or ["Unnamed"]
    return words[0] + "".join(word[0].upper() + word[1:] for word in words[1:])


def type_data(hint: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """A type as data. What data cannot say is `{"opaque": its name}`."""
    origin, args = get_origin(hint), get_args(hint)
    name = next((name for name, known in NAMED.items() if known is (origin or hint)), None)
    if hint is None or isinstance(hint, TypeVar):
        return "None" if hint is None else type_data(hint.__bound__ or Any, enclosing)
    if name is not None or origin in UNIONS:
        items = [type_data(arg, enclosing) for arg in args if name != "numpy.ndarray"]
        return {"of": name or "union", "args": items} if items else name
    if origin is Annotated:
        return _bounded(type_data(args[0], enclosing), args[1:])
    if origin is Literal and all(arg is None or type(arg) in (bool, int, str) for arg in args):
        return {"literal": list(args)}
    if hint not in enclosing and origin is None:
        inner = getattr(hint, "__supertype__", None) or getattr(hint, "__value__", None)
        if inner is not None:
            return type_data(inner, (*enclosing, hint))
        if isinstance(hint, enum.EnumMeta) and not issubclass(hint, enum.Flag):
            values = {member.name: member.value for member in cast(Any, hint)}
            if all(map(_is_literal, values.values())):
                members = [{"name": name, "value": encode(value)} for name, value in values.items()]
                return {"enum": class_name(hint.__name__), "members": members}
        elif form := form_of(hint):
            try:
                fields = [_member_data(member, (*enclosing, hint)) for member in members_of(hint)]
            except NameError:
                return {"opaque": type_name(hint)}
            data = {"class": class_name(hint.__name__), "form": form, "fields": fields}
            checks = [f"the validator {name}()" for name in validators_of(hint)]
            return data | ({"opaque": ", ".join(checks)} if checks else {})
    return {"opaque": type_name(hint)}


def _bounded(inner: Any, extras: Any) -> Any:
    limits, unsaid = {}, []
    for extra in flattened(extras):
        name = bound_name(extra)
        if name and type(getattr(extra, name)) in (int, float):
            limits[name] = encode(getattr(extra, name))
        elif is_marker(extra) or hasattr(extra, "__get_pydantic_core_schema__"):
            unsaid.append(_spelled(extra))
    if not (limits or unsaid):
        return inner
    return {"bounded": inner, "constraints": dict(sorted(limits.items()))} | (
        {"opaque": ", ".join(unsaid)} if unsaid else {}
    )


def _spelled(constraint: Any) -> str:
    """Its class, and those of its settings, such as a pattern, that print alike in every run."""
    settings = getattr(constraint, "__dict__", None) or fields_of(constraint) or {}
    shown = [
        f"{name}={value.pattern if isinstance(value, re.Pattern) else value}"
        for name, value in settings.items()
        if isinstance(value, (str, int, float, re.Pattern, *_ORDERED))
    ]
    return type(constraint).__name__.strip("_") + f"({' '.join(shown)})" * bool(shown)


def _member_data(member: Member, enclosing: tuple[Any, ...]) -> dict[str, Any]:
    data = {"name": member.name, "type": type_data(member.hint, enclosing)}
    if member.factory or member.default is not NO_DEFAULT:
        data["default"] = default_data(member.default, member.factory)
    return data | ({"optional": True} if member.omissible else {})


def default_data(value: Any, factory: Any = None) -> dict[str, Any]:
    """A default as data. Any factory but an empty container's may give another value each time."""
    if factory is not None:
        empty = (get_origin(factory) or factory) in (list, tuple, set, dict)
        return {"value": encode(factory())} if empty else {"opaque": "default"}
    if isinstance(value, enum.Enum):
        return {"member": value.name}
    return {"value": encode(value)} if _is_literal(value) else {"opaque": "default"}


def _is_literal(value: Any) -> bool:
    """Whether source code can spell a value without a name."""
    try:
        return type(value) is float or repr(ast.literal_eval(repr(value))) == repr(value)
    except (ValueError, SyntaxError):
        return False
