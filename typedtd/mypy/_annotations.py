"""Reading dtypes and shapes out of annotations, and of the aliases that they use.

An annotation is first made a small tree that JSON can hold: a dotted name is a string, a string
literal is `{"text": ..., "type": ...}` with its reading as a type, `A[B]` is `[A, B]`, `A | B` is
`["|", A, B]`, and the rest is None.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from mypy import nodes, types
from mypy.semanal import SemanticAnalyzer
from mypy.util import correct_relative_import

from ._notes import read_note, trigger, write_note

TENSOR = "torch._tensor.Tensor"
FAMILIES = ("Floating", "Integer", "Complex")

_DTYPE = re.compile(r"torch(?:\._C)?\.(bool|(?:u?int|b?float|complex)\d+\w*)")
_SYNONYMS = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "cfloat": "complex64",
    "cdouble": "complex128",
}
_WRAPPERS = re.compile(r"typing(_extensions)?\.(Optional|Union|NotRequired|Required)")


def dtype_named(fullname: str) -> str | None:
    """The dtype, or the family, that a full name refers to."""
    module, _, name = fullname.rpartition(".")
    if module == "typedtd._base.dtypes" and name in FAMILIES:
        return name
    match = _DTYPE.fullmatch(f"{module}.{_SYNONYMS.get(name, name)}")
    return match[1] if match else None


def from_type(hint: types.Type | None) -> Any:
    """The tree of an unanalysed annotation."""
    raw: object = hint
    text = getattr(raw, "original_str_expr", None)
    tree: Any = None
    if isinstance(raw, types.RawExpressionType) and raw.base_type_name == "builtins.str":
        text = raw.literal_value
    elif isinstance(raw, types.UnionType):
        tree = ["|", *map(from_type, raw.items)]
    elif isinstance(raw, types.UnboundType):
        tree = [raw.name, *map(from_type, raw.args)] if raw.args else raw.name
    return {"text": text, "type": tree} if isinstance(text, str) else tree


def from_expression(expr: nodes.Expression) -> Any:
    """The tree of an alias's right-hand side."""
    if isinstance(expr, nodes.StrExpr):
        return {"text": expr.value, "type": None}
    if isinstance(expr, nodes.NameExpr):
        return expr.name
    if isinstance(expr, nodes.MemberExpr):
        return nodes.get_member_expr_fullname(expr)
    if isinstance(expr, nodes.OpExpr) and expr.op == "|":
        return ["|", from_expression(expr.left), from_expression(expr.right)]
    if isinstance(expr, nodes.IndexExpr):
        items = expr.index.items if isinstance(expr.index, nodes.TupleExpr) else [expr.index]
        return [from_expression(expr.base), *map(from_expression, items)]
    return None


def note_aliases(api: SemanticAnalyzer) -> None:
    """Keep the current module's `Annotated` aliases, for classes in this module and in others."""
    aliases, spellings = {}, _names_of_annotated(api.cur_mod_node)
    for statement in api.cur_mod_node.defs:
        if isinstance(statement, nodes.TypeAliasStmt):
            name, value = statement.name.name, statement.value.expr()
        elif isinstance(statement, nodes.AssignmentStmt):
            name, value = getattr(statement.lvalues[0], "name", ""), statement.rvalue
        else:
            continue
        tree = from_expression(value)
        if isinstance(tree, list) and any(word in str(tree) for word in spellings):
            aliases[name] = tree
    if aliases:
        write_note(api.cur_mod_node, aliases, api)


def _names_of_annotated(module: nodes.MypyFile) -> set[str]:
    imports = [item for item in module.imports if isinstance(item, nodes.ImportFrom)]
    renamed = {new for item in imports for old, new in item.names if old == "Annotated" and new}
    return {"Annotated", *renamed}


@dataclass
class AnnotationReader:
    """What an annotation says, as far as it can be followed."""

    api: SemanticAnalyzer
    core: nodes.SymbolNode | None = None
    """The class that is annotated, if the way to it is clear."""
    dtypes: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    unbatched: bool = False
    _has_unknown_name: bool = False
    _has_expression: bool = False
    _seen: set[str] = field(default_factory=set)

    @property
    def complete(self) -> bool:
        """Whether all was read. A call or an f-string may be the shape, if there is no other."""
        return not self._has_unknown_name and (bool(self.texts) or not self._has_expression)

    def follow(self, tree: Any, module: nodes.MypyFile | None, context: nodes.Context) -> None:
        """Read a tree, whose names are those of `module`, or if None of the current scope."""
        while isinstance(tree, dict):
            tree = tree["type"]
        head, *args = tree if isinstance(tree, list) else [tree]
        node = self._look_up(head, module, context)
        fullname = node.fullname if node else ""
        if fullname in types.ANNOTATED_TYPE_NAMES and args:
            self.follow(args[0], module, context)
            self._read_extras(args[1:], module, context)
        elif head == "|" or _WRAPPERS.fullmatch(fullname):
            members = [arg for arg in args if arg != "None"]
            if len(members) == 1:
                self.follow(members[0], module, context)
        elif isinstance(node, nodes.TypeInfo):
            self.core = node
        elif isinstance(node, nodes.TypeAlias) and not args:
            self._read_alias(node, context)

    def _read_alias(self, alias: nodes.TypeAlias, context: nodes.Context) -> None:
        name, _, short = alias.fullname.rpartition(".")
        module = self.api.modules.get(name)
        if module is None:
            return
        self.api.add_plugin_dependency(trigger(name))
        self.api.cur_mod_node.module_refs.add(name)
        if short in (aliases := read_note(module) or {}) and alias.fullname not in self._seen:
            self._seen.add(alias.fullname)
            self.follow(aliases[short], module, context)

    def _read_extras(self, extras: Iterable[Any], module: Any, context: nodes.Context) -> None:
        for extra in extras:
            node = self._look_up(extra, module, context)
            if isinstance(extra, dict):
                self.texts += [extra["text"]] * (extra["text"] not in self.texts)
            elif node and (dtype := dtype_named(node.fullname)):
                self.dtypes.append(dtype)
            elif node and node.fullname.startswith("typedtd."):
                self.unbatched |= node.name == "Unbatched"
            elif isinstance(extra, str):  # the user's own name for a shape, say
                self._has_unknown_name = True
            else:
                self._has_expression = True

    def _look_up(self, name: Any, module: Any, context: nodes.Context) -> nodes.SymbolNode | None:
        if not isinstance(name, str) or name == "|":
            return None
        first, *parts = name.split(".")
        if module is not None:
            node = exported(module, first, self.api)
        elif (symbol := self.api.lookup(first, context, suppress_errors=True)) is None:
            return None
        elif symbol is self.api.globals.get(first):
            node = exported(self.api.cur_mod_node, first, self.api)
        else:
            node = symbol.node
        for part in parts:
            node = self._find_member(node, part)
        return node

    def _find_member(self, owner: nodes.SymbolNode | None, name: str) -> nodes.SymbolNode | None:
        if isinstance(owner, nodes.MypyFile):
            submodule = self.api.modules.get(f"{owner.fullname}.{name}")
            return exported(owner, name, self.api) or submodule
        symbol = owner.get(name) if isinstance(owner, nodes.TypeInfo) else None
        return symbol.node if symbol else None


_WATCHED = "__typedtd_watched__"


def exported(module: nodes.MypyFile, name: str, api: SemanticAnalyzer) -> nodes.SymbolNode | None:
    """What a name means in a module."""
    symbol = module.names.get(name)
    node = symbol.node if symbol else None
    if not (api.options.fine_grained_incremental and isinstance(node, nodes.TypeAlias)):
        return node
    seen = set()
    while (module.fullname, name) not in seen:
        seen.add((module.fullname, name))
        _watch(module, api)
        sources = list(_sources(module, name, api))
        if len(sources) != 1 or node.fullname == f"{module.fullname}.{name}":
            break
        module, name = sources[0]
        if isinstance(current := module.names[name].node, nodes.TypeAlias):
            node = current
    return node


def _watch(module: nodes.MypyFile, api: SemanticAnalyzer) -> None:
    """Depend on a symbol that the module loses whenever it is edited."""
    if module is not api.cur_mod_node:
        write_note(module, True, api, _WATCHED)
        api.add_plugin_dependency(trigger(module.fullname, _WATCHED))


def _sources(
    module: nodes.MypyFile, name: str, api: SemanticAnalyzer
) -> Iterator[tuple[nodes.MypyFile, str]]:
    """The modules that a name is imported from, and its name there."""
    for statement in module.imports:
        if isinstance(statement, nodes.ImportFrom):
            originals = [old for old, new in statement.names if (new or old) == name]
        elif isinstance(statement, nodes.ImportAll):
            originals = [name]
        else:
            continue
        home, _ = correct_relative_import(
            module.fullname, statement.relative, statement.id, module.is_package_init_file()
        )
        source = api.modules.get(home)
        if source and statement.is_top_level and not statement.is_unreachable:
            yield from [(source, original) for original in originals if original in source.names]
