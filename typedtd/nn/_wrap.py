"""A function of a record as a module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._base.errors import brief
from .._base.keys import NestedKey
from ._access import Keys, check_record, to_keys
from ._base import TensorDictModuleBase


class WrapModule(TensorDictModuleBase):
    """Calls a function that takes a record and returns one. A sequence wraps such stages itself.

    Args:
        func: The function, or a module that does not list its keys.
        inplace: `update` the input with the result, and return the input.
        in_keys: The keys that it reads, for a sequence to know. They are not checked.
        out_keys: Those that it writes. If it has none, a sequence looks at what it has written.
    """

    inplace: bool = False

    def __init__(
        self,
        func: Callable[..., Any],
        *,
        inplace: bool = False,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
    ) -> None:
        super().__init__()
        if not callable(func):
            raise TypeError(f"a stage is a module or a function of a record, not {brief(func)}")
        self.func: Callable[..., Any] = func
        self.inplace = inplace
        self.is_opaque: bool = out_keys is None and not self.is_tdmodule_compatible(func)
        self.in_keys: list[NestedKey] = _listed(func, "in_keys", in_keys)
        self.out_keys: list[NestedKey] = _listed(func, "out_keys", out_keys)

    def _has_unlisted_keys(self) -> bool:
        return self.is_opaque

    def forward(self, data: Any) -> Any:
        """Call the function."""
        result = self.func(data)
        if not self.inplace or result is data:
            return result
        check_record(result, "the function's result")
        return data._update(dict(result._data), False, True)


def _listed(func: object, name: str, given: Keys | None) -> list[Any]:
    return to_keys(list(getattr(func, name, ())) if given is None else given, name)
