"""Record classes from the schemas that users already have."""

from __future__ import annotations

import functools
import inspect
import operator
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin

from .._base.errors import SchemaError, brief
from .._base.reserved import RESERVED, attribute_name, name_problem
from .._schema import UNSET, Options
from .._schema.annotations import holds_batched
from .._typed.instances import structure_in, values_of
from .._typed.source_checks import split_validators, validator_for
from .._values.structures import NO_DEFAULT, Member, form_of, members_of
from .._values.types import UNIONS
from .typed import TypedTensorDict

_derived: dict[tuple[type, type, bool], Any] = {}
_unfinished: set[type] = set()
_deriving = threading.RLock()


def derive(cls: type[Any], *, validators: bool = True) -> type[TypedTensorDict]:
    """The record class of an annotated dataclass, TypedDict, NamedTuple or pydantic model.

    Annotations mean what they mean in a record class. A nested class that holds tensors is derived
    too, and any other is metadata. Convert instances with `from_instance` and `to_instance`. For a
    class that type checkers can see, run `typedtd generate`.

    `validate()` runs the source's validators, `__post_init__` and `model_post_init`, on an instance
    that holds a copy of the whole batch, or on each row if they take a tensor for one number. They
    must leave the values as they are. `validators=False` leaves them out.
    """
    return derive_from(TypedTensorDict, cls, validators)  # type: ignore[no-any-return]


def derive_from(base: Any, cls: type[Any], validators: bool) -> Any:
    """`derive`, with any base class."""
    if form_of(cls) is None:
        raise SchemaError(
            f"{brief(cls)} is not a dataclass, TypedDict, NamedTuple or pydantic model"
        )
    with _deriving:
        if cls in _unfinished:
            raise SchemaError(
                f"{cls.__name__} holds itself, and cannot be derived. Declare it by hand"
            )
        if (base, cls, validators) not in _derived:
            _unfinished.add(cls)
            try:
                _derived[base, cls, validators] = _make(base, cls, validators)
            finally:
                _unfinished.remove(cls)
        return _derived[base, cls, validators]


def _members(cls: type) -> list[Member]:
    try:
        return members_of(cls)
    except NameError as error:
        raise SchemaError(
            f"{cls.__name__}: {error}. Its annotations must resolve in its module"
        ) from None


def _make(base: Any, cls: type, validators: bool) -> Any:
    members = _members(cls)
    again: Any = derive if validators else functools.partial(derive, validators=False)
    if base._lenient:
        again = functools.partial(base._derive, validators=validators)
    batched = [member.name for member in members if _is_batched(member.hint, (cls,))]
    annotations: dict[str, Any] = {}
    body: dict[str, Any] = {
        "__module__": cls.__module__,
        "__doc__": cls.__doc__,
        "_source": cls,
        "_recipe": (again, (cls,)),
        **(validator_for(cls, batched) if validators else {}),
    }
    for member in members:
        name = member.name
        if not base._lenient or name_problem(name, shadow=base._schema.shadow, lenient=True):
            name = attribute_name(
                name, {*annotations, *(m.name for m in members if m is not member)}
            )
            body |= guard_for(member.name, name)
        hint = split_validators(cls, member.hint)[0] if member.name in batched else member.hint
        hint = _with_records(hint, again)
        annotations[name] = hint | None if member.omissible else hint
        default = UNSET if member.default is NO_DEFAULT else member.default
        factory = member.factory
        if isinstance(default, (list, dict, set)):  # which pydantic copies for each instance
            default, factory = UNSET, default.copy
        if factory and (nested := structure_in(member.hint)) and _has_tensors(nested, (cls,)):
            factory = functools.partial(_made_as_record, factory, again(nested))
        body[name] = Options(default, factory, member.name)
    return type(base)(cls.__name__, (base,), {**body, "__annotations__": annotations})


def _made_as_record(factory: Any, cls: Any) -> Any:
    return values_of(factory(), cls._schema)


def _with_records(hint: Any, again: Callable[[Any], Any]) -> Any:
    """An annotation in which a nested class that holds tensors is its record class."""
    nested = structure_in(hint)
    if nested is None or not _has_tensors(nested, ()):
        return hint
    if get_origin(hint) is Annotated:
        return Annotated[(_with_records(get_args(hint)[0], again), *get_args(hint)[1:])]
    if get_origin(hint) in UNIONS:
        return functools.reduce(operator.or_, [_with_records(arg, again) for arg in get_args(hint)])
    return again(nested)


def _has_tensors(cls: type, enclosing: tuple[type, ...]) -> bool:
    return cls not in enclosing and any(
        _is_batched(member.hint, (*enclosing, cls)) for member in _members(cls)
    )


def _is_batched(hint: Any, enclosing: tuple[type, ...]) -> bool:
    nested = structure_in(hint)
    return _has_tensors(nested, enclosing) if nested else holds_batched(hint)


def guard_for(key: str, field: str) -> dict[str, Any]:
    """What a class body needs, so that `record.depth` is not taken for the key "depth"."""
    return {key: _Ambiguous(key, field)} if key in RESERVED else {}


@dataclass(frozen=True)
class _Ambiguous:
    """Refuses an attribute of records that is also a key. On the class it stays what it was."""

    key: str
    field: str

    def __get__(self, record: Any, cls: type) -> Any:
        if record is None:
            attribute = inspect.getattr_static(TypedTensorDict, self.key, None)
            return attribute.__get__(None, cls) if hasattr(attribute, "__get__") else attribute
        raise AttributeError(
            f"{self.key!r} is both a key of {cls.__name__} and an attribute of every record. "
            f"Write .{self.field} for the field; the attribute is that of to_tensordict()"
        )
