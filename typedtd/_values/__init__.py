"""Python values that are not tensors: checking, comparing and storing them."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["ANY", "ValueType", "copied", "copied_each", "same_value", "value_type"]

if TYPE_CHECKING:
    from .copying import copied, copied_each
    from .equality import same_value
    from .types import ANY, ValueType, value_type
else:
    _HOMES = {"copied": "copying", "copied_each": "copying", "same_value": "equality"}

    # These need torch, which the tools that import only `json` and `bounds` must not wait for.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_HOMES.get(name, 'types')}", __name__), name)
