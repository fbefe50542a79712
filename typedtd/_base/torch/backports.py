"""Teaching the Dynamo of an older torch what later ones know, for typedtd's own classes."""

from __future__ import annotations

import enum
import inspect
from typing import Any

import torch

from ..imports import when_imported


def _is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "typedtd"


def _read_inherited_slots(variables: Any) -> None:
    """Dynamo looks for a slot only in the `__slots__` of an object's own class."""
    earlier = variables.UserDefinedObjectVariable._getattr_static

    def look_up(variable: Any, name: str) -> Any:
        found = earlier(variable, name)
        if inspect.ismemberdescriptor(found) and _is_ours(found.__objclass__):
            return found.__get__(variable.value)
        return found

    variables.UserDefinedObjectVariable._getattr_static = look_up


def _take_default_arguments(builder: Any) -> None:
    """Dynamo loses track of a class method's defaults, and then takes only built-in constants."""
    earlier = builder.SourcelessBuilder.create

    def create(translator: Any, value: Any) -> Any:
        if not _is_ours(type(value)) or isinstance(value, (type, enum.Enum)):
            return earlier(translator, value)
        if isinstance(value, tuple):
            return builder.NamedTupleVariable([create(translator, v) for v in value], type(value))
        return builder.UserDefinedObjectVariable(value)

    builder.SourcelessBuilder.create = staticmethod(create)


def _replaced(items: Any, /, **changes: Any) -> Any:
    names = items._fields
    return type(items)(*[changes.get(names[at], items[at]) for at in range(len(names))])


def _replace_in_named_tuples(variables: Any) -> None:
    """Dynamo does not enter the standard library's `_replace`."""
    earlier = variables.NamedTupleVariable.var_getattr

    def look_up(variable: Any, translator: Any, name: str) -> Any:
        if name == "_replace" and _is_ours(variable.tuple_cls):
            return variables.UserMethodVariable(_replaced, variable)
        return earlier(variable, translator, name)

    variables.NamedTupleVariable.var_getattr = look_up


if torch.__version__ < "2.11":
    when_imported("torch._dynamo.variables.user_defined", _read_inherited_slots)
    when_imported("torch._dynamo.variables", _replace_in_named_tuples)
    when_imported("torch._dynamo.variables.builder", _take_default_arguments)
