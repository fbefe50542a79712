"""Running the validators and hooks of the class that a record class was derived from."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Collection
from typing import Annotated, Any, get_args, get_origin

from torch import Tensor

from .._base.errors import FIRST_ROWS, Fault, ValidationError, mismatch
from .._leaves import Branch, MetaData, NonTensor, as_leaf, describe
from .._schema import validator
from .._values import same_value
from .._values.structures import form_of, members_of, validators_of
from .._values.types import UNIONS
from .instances import instance_of, structure_in

_LEAVE_OUT = "pass validators=False to derive()"
_WITHOUT = f"To do without its checks, {_LEAVE_OUT}"
_NOT_A_SCALAR = (
    "Boolean value of Tensor|cannot be converted to Scalar|only one element tensors"
    "|tensors of a single element|truth value of an? (empty )?array"
)
"""What torch and NumPy say when several values are taken for one. They have no class for it."""


def _is_pydantic(cls: type) -> bool:
    return hasattr(cls, "__pydantic_decorators__")


def split_validators(cls: type, hint: Any) -> tuple[Any, Any]:
    """An annotation without the `AfterValidator` and the like that pydantic runs, and one of those.

    The second is `Any` if there are none. A `NonTensor` keeps its own, for each row.
    """
    origin, args = get_origin(hint), get_args(hint)
    if not _is_pydantic(cls) or _wraps_a_value(hint):
        return hint, Any
    if origin in UNIONS and len(args) == 2 and type(None) in args:
        ours, theirs = split_validators(cls, args[args[0] is type(None)])
        return (hint, Any) if theirs is Any else (ours | None, theirs | None)
    if origin is not Annotated:
        return hint, Any
    ours, theirs = split_validators(cls, args[0])
    for extra in args[1:]:
        if type(extra).__module__ == "pydantic.functional_validators":
            theirs = Annotated[theirs, extra]
        else:
            ours = Annotated[ours, extra]
    return ours, theirs


def _wraps_a_value(hint: Any) -> bool:
    is_wrapper = (get_origin(hint) or hint) in (MetaData, NonTensor)
    return is_wrapper or any(map(_wraps_a_value, get_args(hint)[:1]))


def validator_for(cls: type, batched: Collection[str]) -> dict[str, Any]:
    """A record class's member that runs a class's checks, if it has any.

    `batched` names the fields that the record class checks in its own way. The member is named
    after the checks, so that a snapshot shows when one is added.
    """
    names = validators_of(cls)
    names += [
        m.name
        for m in members_of(cls)
        if m.name in batched and split_validators(cls, m.hint)[1] is not Any
    ]
    for hook in ["__post_init__", *["model_post_init", "__init__"] * (form_of(cls) == "model")]:
        if not getattr(getattr(cls, hook, None), "__module__", "pydantic.").startswith("pydantic."):
            names.append(hook.strip("_"))
    settings = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    names += sorted(name for name in settings if name.startswith("str_") or name == "allow_inf_nan")
    if not names:
        return {}
    builder = functools.cache(functools.partial(_builder, cls, batched))

    def check(self: Any) -> None:
        _check_batch_or_rows(self._make_dense(), cls, builder())

    return {f"source_{'_and_'.join(names)}": validator(check)}


def _builder(cls: Any, batched: Collection[str]) -> Callable[[dict[str, Any]], Any]:
    """What makes an instance of some values, with all of its checks."""
    if not _is_pydantic(cls):
        return functools.partial(_constructed, cls)
    import pydantic

    aliases = {name: info.validation_alias for name, info in cls.__pydantic_fields__.items()}
    aliases = {name: alias for name, alias in aliases.items() if isinstance(alias, str)}
    # pydantic cannot apply a bound to a tensor, so a subclass leaves it only the user's functions.
    hints = {}
    for name, hint, *_ in members_of(cls):
        if name in batched:
            alias = pydantic.Field(validation_alias=aliases.get(name))
            hints[name] = Annotated[split_validators(cls, hint)[1], alias]
    body = {"__module__": cls.__module__, "__annotations__": hints}
    twin = type(cls)(cls.__name__, (cls,), body)
    if form_of(cls) == "dataclass":
        options = {"frozen": cls.__dataclass_params__.frozen, "kw_only": True}
        twin = pydantic.dataclasses.dataclass(twin, config=cls.__pydantic_config__, **options)
    return functools.partial(_validated, pydantic.TypeAdapter(twin), aliases)


def _constructed(cls: Any, values: dict[str, Any]) -> Any:
    try:
        inspect.signature(cls).bind(**values)
    except TypeError as error:  # an InitVar, say
        expected = f"a {cls.__name__} that can be made of its fields"
        raise mismatch(expected, str(error), _WITHOUT) from None
    try:
        return cls(**values)
    except (ValueError, AssertionError) as error:
        raise mismatch(f"a valid {cls.__name__}", _text_of(error), _WITHOUT) from error


def _text_of(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".rstrip(": .")


def _validated(adapter: Any, aliases: dict[str, str], values: dict[str, Any]) -> Any:
    import pydantic

    given = {aliases.get(name, name): value for name, value in values.items()}
    try:
        return adapter.validate_python(given, strict=False, by_name=True)
    except pydantic.ValidationError as error:
        expected = f"a valid {error.title}"
        faults = [
            Fault(tuple(map(str, e["loc"])), expected, e["msg"], _WITHOUT) for e in error.errors()
        ]
    raise ValidationError(faults)


def _check_batch_or_rows(record: Any, cls: Any, build: Callable[[dict[str, Any]], Any]) -> None:
    """Checks that take a tensor for one number are written for a row, and get each in turn."""
    faults = _faults(record, cls, build)
    if faults is None:
        bad: dict[Fault, list[Any]] = {}
        for at in itertools.product(*map(range, record._batch)):
            if (faults := _faults(record[at], cls, build)) is None:
                found = "one that takes several values of a row for one number"
                hint = f"Use all() or any() there, or {_LEAVE_OUT}"
                raise mismatch(f"checks that can run on a {cls.__name__}", found, hint)
            for fault in faults:
                bad.setdefault(fault, []).append(at[0] if len(at) == 1 else at)
        faults = [
            dataclasses.replace(f, count=len(at), rows=tuple(at[:FIRST_ROWS]))
            for f, at in bad.items()
        ]
    if faults:
        raise ValidationError(faults)


def _faults(record: Any, cls: Any, build: Callable[[dict[str, Any]], Any]) -> list[Fault] | None:
    """None if a check has taken several values for one."""
    try:
        _check(record, cls, build)
    except (RuntimeError, TypeError, ValueError) as error:
        if re.search(_NOT_A_SCALAR, str(error)):
            return None
        if not isinstance(error, ValidationError):
            raise
        return error.errors
    return []


def _check(record: Any, cls: Any, build: Callable[[dict[str, Any]], Any]) -> None:
    """The checks get copies, as they may write to what they are given."""
    late = (
        [f.name for f in dataclasses.fields(cls) if not f.init]
        if form_of(cls) == "dataclass"
        else []
    )
    copies, values, originals = record._map(lambda tensor: tensor.detach().clone()), {}, {}
    for member in [member for member in members_of(cls) if member.name not in late]:
        name, entry = member.name, copies._data.get(member.name)
        if isinstance(entry, Branch):
            try:
                nested = structure_in(member.hint)
                values[name] = instance_of(entry, nested) if nested else entry
            except (ValueError, AssertionError) as error:
                if re.search(_NOT_A_SCALAR, str(error)):
                    raise
                return  # its own check says why
        else:
            value = originals[name] = _exported(record._data.get(name))
            values[name] = _exported(entry) if isinstance(value, Tensor) else copy.deepcopy(value)
    instance = build(values)
    expected = f"a value that {cls.__name__}'s checks leave as it is"
    hint = f"A hook that changes values cannot be run again as a check: {_LEAVE_OUT}"
    faults = [
        Fault((name,), expected, f"another {describe(value)}", hint)
        for name, value in originals.items()
        if not same_value(getattr(instance, name), value)
    ]
    if faults:
        raise ValidationError(faults)


def _exported(entry: Any) -> Any:
    return None if entry is None else as_leaf(entry)._export()
