"""Calling a function of a record with bare tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

from .._api.collection import TensorDict
from .._base.errors import mismatch, plural
from .._base.keys import NestedKey, to_path
from .._record import Record
from ._access import IGNORED, read

_Function: TypeAlias = Callable[..., Any]


def _argument_keys(keys: Sequence[NestedKey]) -> list[NestedKey]:
    return [key for key in dict.fromkeys(keys) if key != IGNORED]


def gathered(
    keys: Sequence[NestedKey], args: Sequence[Any], kwargs: dict[str, Any], separator: str = "_"
) -> TensorDict:
    """A record of the arguments that stand for keys. Those given by name leave `kwargs`."""
    keys = _argument_keys(keys)
    if len(args) > len(keys):
        raise TypeError(f"got {plural(len(args), 'argument')} for the keys {keys}")
    if args and isinstance(args[0], dict):
        raise TypeError("expected a record or tensors, not a dict. Wrap it in TensorDict(...)")
    if args and type(args[0]).__module__.startswith("tensordict."):
        raise TypeError(
            "expected a typedtd record, not one of tensordict's. Convert it first, or wrap the "
            "module with typedtd.interop.to_torchrl_module"
        )
    values = {key: args[at] for at, key in enumerate(keys[: len(args)])}
    for key in keys:
        name = separator.join(to_path(key))
        if name in kwargs:
            if key in values:
                raise mismatch(f"{name!r} once", "it both by position and by name")
            values[key] = kwargs.pop(name)
    return TensorDict({key: value for key, value in values.items() if value is not None})


def scattered(record: Any, keys: Sequence[NestedKey]) -> Any:
    """The values at some keys: one alone, or a tuple."""
    values = tuple([read(record, key, False) for key in keys if key != IGNORED])
    return values[0] if len(values) == 1 else values


@overload
def dispatch(separator: _Function, /) -> _Function: ...
@overload
def dispatch(
    separator: str = "_",
    source: str | Sequence[NestedKey] = "in_keys",
    dest: str | Sequence[NestedKey] = "out_keys",
    auto_batch_size: bool = True,
) -> Callable[[_Function], _Function]: ...
def dispatch(
    separator: str | _Function = "_",
    source: str | Sequence[NestedKey] = "in_keys",
    dest: str | Sequence[NestedKey] = "out_keys",
    auto_batch_size: bool = True,
) -> _Function:
    """Let a method or function of a record also take tensors, and then return tensors.

    Use it as `@dispatch` or `@dispatch(...)`. Arguments that are for no key are passed on.

    Args:
        separator: Joins a nested key into a keyword.
        source: The keys of the arguments, or the attribute of `self` that lists them.
        dest: The same for the results.
        auto_batch_size: Give the record the dimensions that all the arguments start with.
    """
    if callable(separator):
        return dispatch()(separator)
    joint = separator

    def get_source(func: _Function, self_func: Any) -> Any:
        """The keys of the arguments, for a method of `self_func`."""
        return getattr(self_func, source) if isinstance(source, str) else source

    def decorate(function: _Function) -> _Function:
        names = list(inspect.signature(function).parameters)
        at = int(names[:1] == ["self"])
        if len(names) <= at:
            raise TypeError(f"{function.__name__} has no parameter for a record")
        if not at and (isinstance(source, str) or isinstance(dest, str)):
            raise TypeError(f"{function.__name__} is not a method, so list its source and dest")

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if isinstance(args[at] if len(args) > at else kwargs.get(names[at]), Record):
                return function(*args, **kwargs)
            keys = get_source(function, args[0] if at else None)
            end = at + len(_argument_keys(keys))
            record = gathered(keys, args[at:end], kwargs, joint)
            if auto_batch_size:
                TensorDict.auto_batch_size_(record)
            result = function(*args[:at], record, *args[end:], **kwargs)
            return scattered(result, getattr(args[0], dest) if isinstance(dest, str) else dest)

        return wrapper

    vars(decorate).update(get_source=get_source)
    return decorate


vars(dispatch).update(DEFAULT_SEPARATOR="_", DEFAULT_SOURCE="in_keys", DEFAULT_DEST="out_keys")
