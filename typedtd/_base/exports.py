"""Giving classes and functions their public paths, which are what a pickle holds of them."""

from __future__ import annotations

from types import FunctionType
from typing import Any, ForwardRef


def parse(table: dict[str, str]) -> dict[str, tuple[str, str]]:
    """For a table of modules and their `name` or `name=other`: each name's module, and `other`."""
    return {
        word.partition("=")[0]: (f"typedtd.{module}", word.rpartition("=")[2])
        for module, words in table.items()
        for word in words.split()
    }


def publish(thing: Any, module: str, name: str) -> None:
    """Have a class, with its methods, or a function say that it is `module.name`.

    The first path that it is given stays.
    """
    if not _is_unpublished(thing):
        return
    if isinstance(thing, type):
        _anchor_annotations(thing)
        if not name.startswith("_"):
            _publish_methods(thing, module)
    thing.__module__, thing.__qualname__ = module, name


def publish_all(namespace: dict[str, Any]) -> None:
    """`publish` all that a public module lists."""
    for name in namespace["__all__"]:
        publish(namespace[name], namespace["__name__"], name)


def _is_unpublished(thing: Any) -> bool:
    module = isinstance(thing, (type, FunctionType)) and thing.__module__
    return isinstance(module, str) and module.startswith("typedtd.") and "._" in module


def _anchor_annotations(cls: type) -> None:
    """`get_type_hints` would look for the names in them in the class's new module."""
    annotations = vars(cls).get("__annotations__", {})
    for name, hint in annotations.items():
        text = hint.__forward_arg__ if isinstance(hint, ForwardRef) else hint  # a NamedTuple's
        if isinstance(text, str):
            annotations[name] = ForwardRef(text, module=cls.__module__, is_class=True)


def _publish_methods(cls: type, module: str) -> None:
    """Those from private bases too, unless a public base has them."""
    bases = cls.__mro__[1:]
    done = {owner for base in bases if not _is_unpublished(base) for owner in base.__mro__}
    for owner in [owner for owner in cls.__mro__ if owner not in done]:
        for name, member in vars(owner).items():
            is_public = name[0] != "_" or name.endswith("__")
            if is_public and type(member) in (FunctionType, staticmethod):
                function = getattr(cls, name)
                if type(function) is FunctionType and function.__name__ == name:
                    publish(function, module, f"{cls.__name__}.{name}")
