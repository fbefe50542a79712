"""What mypy drops from `Annotated`, kept as JSON in hidden symbols.

A symbol of `Literal` type is cached, is part of its module's interface, and makes dmypy recheck
its users when it changes. `TypeInfo.metadata` is only the first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from mypy.nodes import GDEF, MDEF, MypyFile, SymbolTableNode, TypeInfo, Var
from mypy.plugin import SemanticAnalyzerPluginInterface
from mypy.types import LiteralType

from .._values import json

SYMBOL = "__typedtd__"

_parsed: Callable[[Any], Any] = functools.lru_cache(4096)(json.loads)


def write_note(
    owner: TypeInfo | MypyFile, data: Any, api: SemanticAnalyzerPluginInterface, name: str = SYMBOL
) -> None:
    """Attach data to a class or a module."""
    var = Var(name, LiteralType(json.dumps(data), api.named_type("builtins.str")))
    var._fullname = f"{owner.fullname}.{name}"
    if isinstance(owner, TypeInfo):
        var.info, var.is_classvar = owner, True
    kind = MDEF if isinstance(owner, TypeInfo) else GDEF
    owner.names[name] = SymbolTableNode(kind, var, module_public=False, plugin_generated=True)


def read_note(owner: TypeInfo | MypyFile) -> Any:
    """The data attached to a class or a module, or None. Do not change it."""
    symbol = owner.names.get(SYMBOL)
    literal: object = symbol.type if symbol else None
    return _parsed(literal.value) if isinstance(literal, LiteralType) else None


def trigger(fullname: str, member: str = SYMBOL) -> str:
    """dmypy's name for a change to a member."""
    return f"<{fullname}.{member}>"
