"""An error code for each kind of mistake."""

from typing import Final

from mypy.errorcodes import ErrorCode


def _code(name: str, description: str) -> ErrorCode:
    return ErrorCode(f"typedtd-{name}", description, "typedtd")


KEY: Final = _code("key", "Check that a literal key is a field")
KEYWORD: Final = _code("keyword", "Check that a keyword is a field")
VALUE: Final = _code("value", "Check the type of a value given to a field")
SPREAD: Final = _code("spread", "Check the fields that **record passes to a constructor")
DTYPE: Final = _code("dtype", "Check a tensor's dtype against its field's")
SHAPE: Final = _code("shape", "Check a tensor's rank and sizes against its field's")
ANNOTATION: Final = _code("annotation", "Check that a declared shape is well formed")
NAME: Final = _code("name", "Check that a field does not hide a method")
TEMPORARY: Final = _code("temporary", "Check for assignments to a temporary record")
