"""JSON for per-row values, where there are millions of small documents.

pydantic's parser is several times quicker than the standard library's, keeps integers of any size,
and runs on free-threaded Python. It is imported on first need.
"""

from typing import Any


def dumps(data: Any) -> bytes:
    """Compact UTF-8, of data that has only JSON's types."""
    import pydantic_core

    return pydantic_core.to_json(data)


def loads(text: str | bytes | memoryview) -> Any:
    """The data. Raises `ValueError`."""
    import pydantic_core

    return pydantic_core.from_json(bytes(text) if isinstance(text, memoryview) else text)
