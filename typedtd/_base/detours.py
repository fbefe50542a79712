"""Wrapping torch's functions, even where others hold them already."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

Wrapper: TypeAlias = Callable[..., Any]
"""Takes the original function, and then its arguments."""


def _call(*args: Any, _detour: Any, **kwargs: Any) -> Any:
    return _detour(*args, **kwargs)


def _iterate(*args: Any, _detour: Any, **kwargs: Any) -> Any:
    return (yield from _detour(*args, **kwargs))


def detour(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Send the calls of a module's function, or of a class's method, through a wrapper.

    Other modules hold the function under their own names, and hooks hold bound methods. So the
    function itself gets other code, beneath any decorators, and a copy keeps what it had.
    """
    found = getattr(owner, name)
    if inspect.ismethod(found):  # a class method, which subclasses and siblings share

        def bound(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            return wrapper(types.MethodType(found.__func__, cls), *args, **kwargs)

        setattr(owner, name, classmethod(bound))
        return
    function = inspect.unwrap(found)
    if not inspect.isfunction(function) or function.__closure__:  # its code cannot be exchanged
        setattr(owner, name, lambda *args, **kwargs: wrapper(found, *args, **kwargs))
        return
    original = types.FunctionType(function.__code__, function.__globals__)
    original.__defaults__, original.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    model = _iterate if inspect.isgeneratorfunction(function) else _call
    function.__kwdefaults__ = {"_detour": functools.partial(wrapper, original)}
    function.__code__, function.__defaults__ = model.__code__.replace(co_name=name), None
    function.__wrapped__ = original  # type: ignore[attr-defined]
    _hide_from_dynamo(function.__code__)


def _hide_from_dynamo(code: types.CodeType) -> None:
    """After a graph break Dynamo leaves torch's own frames alone, and would compile a wrapper's."""
    frames: Any = torch._C._dynamo.eval_frame
    with contextlib.suppress(AttributeError):  # it only saves time
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
