"""Evaluating a class body's annotations where they were written."""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any, ClassVar, get_origin

from typing_extensions import Format, get_annotations, get_type_hints

_CLASS_VARIABLE = re.compile(r"\s*['\"]?(\w+\.)?ClassVar\b")


def own_annotations(cls: type) -> dict[str, Any]:
    """The annotations of a class's own body, unevaluated, without its class variables."""
    return {
        name: annotation
        for name, annotation in get_annotations(cls, format=Format.FORWARDREF).items()
        if not is_class_variable(annotation)
    }


def is_class_variable(annotation: Any) -> bool:
    """Whether an annotation, or its text, is `ClassVar`."""
    text = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(text, str):
        return _CLASS_VARIABLE.match(text) is not None
    return annotation is ClassVar or get_origin(annotation) is ClassVar


def is_dataclass_word(annotation: Any, word: str) -> bool:
    """Whether an annotation, or its text, is `InitVar` or `KW_ONLY`, as `word` says."""
    text, known = getattr(annotation, "__forward_arg__", annotation), getattr(dataclasses, word)
    if isinstance(text, str):
        return re.match(rf"\s*['\"]?(\w+\.)?{word}\b", text) is not None
    return annotation is known or type(annotation) is known


class Namespace:
    """The names that a class's annotations can use, including those defined after it."""

    def __init__(self, cls: type, body: Mapping[str, Any]) -> None:
        self._globals = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        self._own = {
            **{parameter.__name__: parameter for parameter in getattr(cls, "__type_params__", ())},
            **body,
            cls.__name__: cls,
        }
        # The frames of the enclosing functions are kept, rather than their locals, as a class that
        # is defined later in one of them may be referred to.
        self._frames: list[FrameType] = []
        enclosing = set(cls.__qualname__.split(".")[:-1])
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_globals.get("__name__", "builtins") == cls.__module__:
                if not self._frames:
                    self._globals = frame.f_globals
                if not self._frames or frame.f_code.co_name in enclosing:
                    self._frames.append(frame)
            frame = frame.f_back

    def evaluate(self, annotation: Any) -> Any:
        """An annotation without strings for types. Raises NameError if one is not defined yet."""
        names: dict[str, Any] = {}
        for frame in reversed(self._frames):
            if frame.f_locals is not frame.f_globals:
                names.update(frame.f_locals)
        holder = type("Holder", (), {"__annotations__": {"it": annotation}})
        return get_type_hints(holder, self._globals, names | self._own, include_extras=True)["it"]
