"""Pickling a module that wraps a lambda or a local function, if cloudpickle is installed."""

from __future__ import annotations

import importlib.util
import pickle
from types import FunctionType
from typing import Any

from .._base.libraries import library


class _ByValue:
    """A function that has no name to be found by. A copy of it is itself, as for any function."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.function

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (library("cloudpickle").dumps(self.function),)


def by_value(state: dict[str, Any], name: str) -> dict[str, Any]:
    """A module's state, in which the function under a name can be pickled."""
    function = state.get(name)
    is_nameless = isinstance(function, FunctionType) and "<" in function.__qualname__
    if is_nameless and importlib.util.find_spec("cloudpickle"):
        return {**state, name: _ByValue(function)}
    return state


def unwrapped(state: dict[str, Any]) -> dict[str, Any]:
    """What `by_value` was given, for `copy.copy`, which pickles nothing."""
    return {name: v.function if isinstance(v, _ByValue) else v for name, v in state.items()}
