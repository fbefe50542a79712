"""Saying which class a record has, and finding it among those that are already defined."""

from __future__ import annotations

import json
import weakref
from typing import Any, NamedTuple

from .._base.errors import ValidationError
from .._io.damage import Damage, member_of
from .._record import Record
from .._schema import describe_schema
from .._schema.info import disagreements
from .registry import named
from .wire import NOTHING, digest_of


class Identity(NamedTuple):
    """A class, as other processes see it."""

    data: dict[str, Any] | None
    fingerprint: bytes
    """Equal ones agree. Those that differ may too, as in the order of their fields."""


_identities: weakref.WeakKeyDictionary[type, Identity] = weakref.WeakKeyDictionary()
_PLAIN = Identity(None, NOTHING)


def identity_of(cls: Any) -> Identity:
    """A class's name and schema, as JSON data."""
    if cls._schema is None:
        return _PLAIN
    if (identity := _identities.get(cls)) is None:
        schema = json.dumps(describe_schema(cls._schema).to_dict(), sort_keys=True)
        data = {"name": cls.__name__, "module": cls.__module__, "schema": json.loads(schema)}
        identity = _identities[cls] = Identity(data, digest_of(schema.encode()))
    return identity


def class_for(sent: Any, wanted: Any, where: str) -> Any:
    """The class of a record that was sent as `sent`, to a receiver of the class `wanted`."""
    if sent is None:
        return wanted if wanted._schema else Record._classes.plain
    name, schema = member_of(sent, "name", str), member_of(sent, "schema", dict)
    errors = []
    for cls in [wanted] if wanted._schema else named(name, sent.get("module")):
        ours: Any = identity_of(cls).data
        try:
            faults = disagreements(ours["schema"], schema, where)
        except (KeyError, TypeError, AttributeError):
            raise Damage(f"the schema of {name} is damaged") from None
        if not faults:
            return cls
        errors.append(ValidationError(faults, f"{cls.__name__}, against {name} {where}"))
    if errors:
        raise errors[0]
    return Record._classes.plain
