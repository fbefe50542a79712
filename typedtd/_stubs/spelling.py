"""The names that source binds, and run-time types as text that none of those can hide."""

from __future__ import annotations

import ast
import builtins
import enum
import operator
import sys
from collections.abc import Container, Iterable, Iterator
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from .._values.types import UNIONS

_ALIASES = {"typing_extensions": "_t", "typedtd": "_td", "typedtd.typing": "_tdt"}


def unused(name: str, taken: Container[str]) -> str:
    """A name, with as many underscores after it as make it free."""
    while name in taken:
        name += "_"
    return name


class Speller:
    """Spells types for one module's stub, and collects the imports that they need."""

    def __init__(self, module: str, words: Container[str]) -> None:
        self.module = module
        self.words = words
        """Every name that the module's own source may use."""
        self.taken: set[str] = set()
        """Names that would hide a builtin, or a class of this module."""
        self._imports: dict[str, str] = {}

    def imports(self) -> list[str]:
        """The import statements for all that has been spelled."""
        return [f"import {module} as {alias}" for module, alias in sorted(self._imports.items())]

    def name(self, module: str, name: str) -> str:
        """A name from another module."""
        alias = _ALIASES.get(module) or "_" + module.replace("_", "__").replace(".", "_")
        return f"{self._imports.setdefault(module, unused(alias, self.words))}.{name}"

    def typing(self, name: str) -> str:
        """A name from `typing`, in any version of Python."""
        return self.name("typing_extensions", name)

    def type_variable(self) -> str:
        """The name of the stub's own type variable."""
        return unused("_D", self.words)

    def literal(self, *values: Any) -> str:
        """`Literal[...]`."""
        spelled = [
            f"{self.hint(type(value))}.{value.name}"
            if isinstance(value, enum.Enum)
            else repr(value)
            for value in values
        ]
        return f"{self.typing('Literal')}[{', '.join(spelled)}]"

    def hint(self, hint: Any) -> str:
        """Any type; `Any` where it has no name that can be imported."""
        origin, args = get_origin(hint), get_args(hint)
        if hint is None or hint is type(None) or hint is Ellipsis:
            return "..." if hint is Ellipsis else "None"
        if isinstance(hint, TypeVar):
            return hint.__name__
        if isinstance(hint, list):
            return f"[{', '.join(map(self.hint, hint))}]"
        if origin is Annotated:
            return self.hint(args[0])
        if origin is Literal:
            return self.literal(*args)
        if origin in UNIONS:
            return " | ".join(map(self.hint, args))
        if origin is None and isinstance(hint, type) and "_origin" in vars(hint):
            origin, args = vars(hint)["_origin"], vars(hint)["_arguments"]
        name = self._find_name(origin or hint)
        if name is None:
            return self.typing("Any")
        return f"{name}[{', '.join(map(self.hint, args))}]" if args else name

    def _find_name(self, thing: Any) -> str | None:
        module = getattr(thing, "__module__", "")
        name = getattr(thing, "__qualname__", None) or getattr(thing, "__name__", "")
        if thing is Any or not name:
            return None
        if name.partition(".")[0] not in self.taken:
            if getattr(builtins, name, None) is thing and module == "builtins":
                return (
                    name if name not in vars(sys.modules[self.module]) else self.name(module, name)
                )
            if module == self.module and _has(module, name, thing):
                return name
        # The outermost package that has it: torch.Tensor, not torch._tensor.Tensor.
        parts = module.split(".")
        for length in range(1, len(parts) + 1):
            if _has(home := ".".join(parts[:length]), name, thing):
                return self.name(home, name)
        return None


def _has(module: str, name: str, thing: Any) -> bool:
    try:
        return operator.attrgetter(name)(sys.modules[module]) is thing
    except (AttributeError, KeyError):
        return False


Function = ast.FunctionDef | ast.AsyncFunctionDef


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all in them, short of the insides of functions and classes."""
    for node in nodes:
        yield node
        if not isinstance(node, Function | ast.ClassDef | ast.Lambda | ast.comprehension):
            yield from in_scope(ast.iter_child_nodes(node))


def bound_in(nodes: Iterable[ast.AST]) -> list[str]:
    """The names that statements bind in their own scope, in order."""
    return list(dict.fromkeys(filter(None, map(bound_by, in_scope(nodes)))))


def bound_by(node: ast.AST) -> str | None:
    """The name that this very node binds."""
    if isinstance(node, Function | ast.ClassDef | ast.MatchAs | ast.MatchStar):
        return node.name
    if isinstance(node, ast.MatchMapping):
        return node.rest
    if isinstance(node, ast.arg):
        return node.arg
    if isinstance(node, ast.alias) and node.name != "*":
        return (node.asname or node.name).partition(".")[0]
    return node.id if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) else None


def declared_global(tree: ast.Module) -> list[str]:
    """The names that functions may bind in their module."""
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.Global)]
    return [name for statement in statements for name in statement.names]
