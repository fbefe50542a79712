"""Record classes from the schemas that users already have."""

from __future__ import annotations

import functools
import operator
import threading
from typing import Annotated, Any, get_args, get_origin

from .._errors import SchemaError, brief
from .._reserved import attribute_name
from .._schema import UNSET, Options
from .._schema.annotations import holds_batched
from .._values.structures import NO_DEFAULT, Member, form_of, members_of
from .._values.types import UNIONS
from .base import TypedTensorDict
from .builder import RecordMeta
from .instances import structure_in, values_of

_derived: dict[type, Any] = {}
_unfinished: set[type] = set()
_deriving = threading.RLock()


def derive(cls: type[Any]) -> type[TypedTensorDict]:
    """The record class of an annotated dataclass, TypedDict, NamedTuple or pydantic model.

    Annotations mean what they mean in a record class. A nested class that holds tensors is derived
    too, and any other is metadata. Convert instances with `from_instance` and `to_instance`. The
    source's validators and `__post_init__` are not carried over. For a class that type checkers can
    see, run `typedtd generate`.
    """
    if form_of(cls) is None:
        raise SchemaError(
            f"{brief(cls)} is not a dataclass, TypedDict, NamedTuple or pydantic model"
        )
    with _deriving:
        if cls in _unfinished:
            raise SchemaError(
                f"{cls.__name__} holds itself, and cannot be derived. Declare it by hand"
            )
        if cls not in _derived:
            _unfinished.add(cls)
            try:
                _derived[cls] = _make(cls)
            finally:
                _unfinished.remove(cls)
        return _derived[cls]  # type: ignore[no-any-return]


def _members(cls: type) -> list[Member]:
    try:
        return members_of(cls)
    except NameError as error:
        raise SchemaError(
            f"{cls.__name__}: {error}. Its annotations must resolve in its module"
        ) from None


def _make(cls: type) -> Any:
    members = _members(cls)
    annotations: dict[str, Any] = {}
    body: dict[str, Any] = {
        "__module__": cls.__module__,
        "__doc__": cls.__doc__,
        "_source": cls,
        "_recipe": (derive, (cls,)),
    }
    for member in members:
        name = attribute_name(
            member.name, {*annotations, *(m.name for m in members if m is not member)}
        )
        hint = _with_records(member.hint)
        annotations[name] = hint | None if member.omissible else hint
        default = UNSET if member.default is NO_DEFAULT else member.default
        factory = member.factory
        if isinstance(default, (list, dict, set)):  # which pydantic copies for each instance
            default, factory = UNSET, default.copy
        if factory and (nested := structure_in(member.hint)) and _has_tensors(nested, (cls,)):
            factory = functools.partial(_made_as_record, factory, derive(nested))
        body[name] = Options(default, factory, member.name)
    return RecordMeta(cls.__name__, (TypedTensorDict,), {**body, "__annotations__": annotations})


def _made_as_record(factory: Any, cls: Any) -> Any:
    return values_of(factory(), cls._schema)


def _with_records(hint: Any) -> Any:
    """An annotation in which a nested class that holds tensors is its record class."""
    nested = structure_in(hint)
    if nested is None or not _has_tensors(nested, ()):
        return hint
    if get_origin(hint) is Annotated:
        return Annotated[(_with_records(get_args(hint)[0]), *get_args(hint)[1:])]
    if get_origin(hint) in UNIONS:
        return functools.reduce(operator.or_, [_with_records(arg) for arg in get_args(hint)])
    return derive(nested)


def _has_tensors(cls: type, enclosing: tuple[type, ...]) -> bool:
    return cls not in enclosing and any(
        _has_tensors(nested, (*enclosing, cls))
        if (nested := structure_in(member.hint))
        else holds_batched(member.hint)
        for member in _members(cls)
    )
