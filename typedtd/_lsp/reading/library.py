"""What a record's own methods take and give.

Importing them would import torch, so their signatures are read from typedtd's source.
"""

from __future__ import annotations

import ast
import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from ..._base.key_methods import KEY_METHODS
from ..._base.text import read_source
from .scopes import FUNCTIONS

Takes: TypeAlias = Literal["key", "keys", "mapping"]

_API = Path(__file__).parents[2] / "_api"
_CLASSES = r"\w+Methods|TensorCollection|_Typed"
_MAPPINGS = {"update_at_", "rename_keys"} | {
    name for name, row in KEY_METHODS.items() if row.check in ("builds", "updates", "parses")
}


@dataclass
class Signature:
    """One method, with all its overloads."""

    gives: Literal["record", "records"] | None = None
    is_property: bool = False
    takes_fields: bool = False
    """Whether keywords that are not its own name fields."""
    positional: list[str] = field(default_factory=list)
    rest: str = ""
    """The name of its `*args`."""
    parameters: dict[str, Takes | None] = field(default_factory=dict)

    def takes(self, argument: int | str) -> Takes | None:
        """What the argument at a position, or of a keyword, says about keys."""
        if isinstance(argument, int):
            argument = [*self.positional[argument:], self.rest][0]
        return self.parameters.get(argument)


@functools.cache
def methods() -> dict[str, Signature]:
    """The public methods and properties of a typed record."""
    found: dict[str, Signature] = {}
    for path in sorted(_API.glob("*.py")):
        for cls in ast.parse(read_source(path)).body:
            if isinstance(cls, ast.ClassDef) and re.fullmatch(_CLASSES, cls.name):
                for node in cls.body:
                    if isinstance(node, FUNCTIONS) and node.name[0] != "_":
                        _read(node, found.setdefault(node.name, Signature()))
    found["untyped"].gives = "record"  # the same object, whatever checkers are told
    return found


def _read(node: ast.FunctionDef | ast.AsyncFunctionDef, signature: Signature) -> None:
    result = ast.unparse(node.returns) if node.returns else ""
    if re.fullmatch(r"Self( \| None)?|(At|Dataset)\[Self]", result):
        signature.gives = "record"
    elif re.fullmatch(r"(tuple|list|Iterator|Shards)\[Self(, \.\.\.)?]", result):
        signature.gives = "records"
    signature.is_property |= "property" in map(ast.unparse, node.decorator_list)
    arguments = node.args
    signature.positional = [each.arg for each in [*arguments.posonlyargs, *arguments.args][1:]]
    signature.rest = arguments.vararg.arg if arguments.vararg else ""
    for each in [*arguments.args, *arguments.kwonlyargs, *filter(None, [arguments.vararg])]:
        signature.parameters[each.arg] = _takes(each)
    if node.name in _MAPPINGS:
        signature.takes_fields |= arguments.kwarg is not None
    if node.name in _MAPPINGS and node.name not in ("zeros", "rand"):
        signature.parameters[signature.positional[0]] = "mapping"
    for each in arguments.posonlyargs:
        signature.parameters.setdefault(each.arg, _takes(each))


def _takes(parameter: ast.arg) -> Takes | None:
    hint = ast.unparse(parameter.annotation) if parameter.annotation else ""
    if re.search(r"\[NestedKey]|KeySet", hint):
        return "keys"
    return "key" if re.search("NestedKey|_Costs", hint) and parameter.arg != "subpath" else None
