"""Keys that are also attributes of records, in classes that the user has not written out."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

from .._base.reserved import RESERVED
from .typed import TypedTensorDict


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
