"""JSON for per-row values, where there are millions of small documents.

pydantic's parser is several times quicker than the standard library's, keeps integers of any size,
and runs on free-threaded Python. It is imported on first need.
"""

import json
from typing import Any

from .._base.errors import brief


class RepeatedKey(ValueError):  # noqa: N818
    """An object has a key twice, and nothing says which value is meant."""

    def __init__(self, key: str) -> None:
        super().__init__(f"the key {brief(key)} twice")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise RepeatedKey(key)
            seen.add(key)
    return members


STRICT = json.JSONDecoder(object_pairs_hook=_unique)
"""The standard library's parser, which here raises `RepeatedKey`."""


def dumps(data: Any) -> bytes:
    """Compact UTF-8, of data that has only JSON's types."""
    import pydantic_core

    return pydantic_core.to_json(data)


def loads(text: str | bytes | memoryview) -> Any:
    """The data. Raises `ValueError`."""
    import pydantic_core

    return pydantic_core.from_json(bytes(text) if isinstance(text, memoryview) else text)
