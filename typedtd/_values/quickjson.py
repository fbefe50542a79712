"""JSON for per-row values, where there are millions of small documents.

pydantic's parser is several times quicker than the standard library's, keeps integers of any size,
and runs on free-threaded Python. It is imported on first need.
"""

import functools
from typing import Any


@functools.cache
def _library() -> Any:
    import pydantic_core

    return pydantic_core


def dumps(data: Any) -> bytes:
    """Compact UTF-8, of data that has only JSON's types."""
    return _library().to_json(data)  # type: ignore[no-any-return]


def loads(text: str | bytes | memoryview) -> Any:
    """The data. Raises `ValueError`."""
    return _library().from_json(bytes(text) if isinstance(text, memoryview) else text)
