"""Finding the functions that are marked `@example`, and the one that serves a parameter."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from typing_extensions import Self

from .._schema.arguments import unwrapped
from .._schema.signatures import RESULT, Signature

_BROAD = (object, Any, nn.Module, Tensor, int, float, bool, str, list, dict, tuple)
"""Parameters of these types differ too much for one example to serve them all."""


class Example(NamedTuple):
    """A function that makes an argument."""

    make: Callable[..., Any]
    signature: Signature
    names: tuple[str, ...]
    gives: Any


def examples_in(module: ModuleType) -> list[Example]:
    """Those at a module's top level, which may be imported there, and those in its classes."""
    found = []
    classes = [
        cls
        for cls in vars(module).values()
        if isinstance(cls, type) and cls.__module__ == module.__name__
    ]
    for owner in (module, *classes):
        for name, member in list(vars(owner).items()):
            plain = member.__func__ if isinstance(member, (classmethod, staticmethod)) else member
            if inspect.isfunction(plain) and hasattr(plain, "_typedtd_serves"):
                signature = Signature(plain, {})
                signature.prepare()
                gives = unwrapped(signature.hints.get(RESULT))[0]
                gives = owner if gives is Self else gives
                found.append(Example(getattr(owner, name), signature, plain._typedtd_serves, gives))
    return found


def example_for(examples: Iterable[Example], function: str, name: str, cls: Any) -> Example | None:
    """The most particular one: by `function.name`, by name, by class, and last by a subclass."""
    examples = [*examples, *(_beside(cls) if isinstance(cls, type) else ())]
    is_class = isinstance(cls, type) and cls not in _BROAD

    def is_kin(example: Example) -> bool:
        return is_class and not example.names and cls in getattr(example.gives, "__mro__", ())

    tests: list[Callable[[Example], bool]] = [
        lambda e: any(f".{function}.{name}".endswith(f".{n}") for n in e.names if "." in n),
        lambda e: name in e.names and not _clashes(e.gives, cls),
        lambda e: not e.names and e.gives == cls and cls is not None,
        is_kin,
    ]
    return next((example for test in tests for example in examples if test(example)), None)


_by_module: dict[str, list[Example]] = {}


def _beside(cls: type) -> list[Example]:
    """The examples without names in the module that defines a class."""
    if (name := cls.__module__) not in _by_module:
        found = examples_in(sys.modules[name]) if name in sys.modules else []
        _by_module[name] = [example for example in found if not example.names]
    return _by_module[name]


def _clashes(gives: Any, cls: Any) -> bool:
    """Whether a parameter, whatever its name, is declared to be of an unrelated class."""
    if not all(isinstance(each, type) and each is not Any for each in (gives, cls)):
        return False
    is_protocol = getattr(cls, "_is_protocol", False)
    return not (is_protocol or cls in gives.__mro__ or gives in cls.__mro__ or gives is type(None))
