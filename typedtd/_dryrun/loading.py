"""Running as much of a file as its marked functions need, and no more.

A script may train a model at its top level. So its imports and definitions run, and of the other
statements only those that call nothing, or that give a value to a name which is needed.
"""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from .._base.imports import module_name
from .marks import SCOPES, marked_functions

_SETTING = re.compile(r"sys\.path\b|os\.environ\b|torch\.set_|[\w.]*alias_tensordict\(")
_TRAINING = re.compile(r"^while |\.(backward|step|fit|train)\(|\bepoch")
_CHANGING = re.compile(
    r"append|extend|insert|add\w*|update|set_?defaults?|register\w*|eval|to|float|half|double|\w+_"
)
"""The methods that finish making an object."""


def compiled(tree: ast.Module, statement: ast.stmt, path: Path) -> CodeType:
    """One statement of a file, under the file's `from __future__` imports."""
    flags = 0
    for node in tree.body[:10]:
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            for alias in node.names:
                flags |= getattr(__future__, alias.name).compiler_flag
    code: CodeType = compile(ast.Module([statement], []), str(path), "exec", flags, True)
    return code


def load(
    path: Path, tree: ast.Module, run: Callable[[ast.stmt, Callable[[], Any], bool], None]
) -> ModuleType:
    """The file as a module.

    `run` is given each statement, a function that executes it, and whether it is needed.
    """
    folder, name = module_name(path)
    sys.path.insert(0, str(folder))  # as for a script, so that it finds its neighbours
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    if package not in ("", name):
        run(tree.body[0], functools.partial(importlib.import_module, package), True)
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]  # its package, or an example's file, has imported it
    if name in sys.modules or name in sys.stdlib_module_names:  # as for a file called tokenize.py
        name = f"_typedtd_target_{len(sys.modules)}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = str(path), package
    if path.stem == "__init__":
        module.__path__ = [str(path.parent)]
    guarded = [inner for each in tree.body if _is_main(each) for inner in each.body]  # type: ignore[attr-defined]
    statements = sorted([*tree.body, *guarded], key=lambda statement: statement.lineno)
    codes = {statement: compiled(tree, statement, path) for statement in statements}
    needed = _needed(tree, codes)
    for statement, code in codes.items():
        if statement in needed or (statement not in guarded and _is_harmless(statement)):
            run(statement, functools.partial(exec, code, vars(module)), statement in needed)
    return module


def _needed(tree: ast.Module, codes: dict[ast.stmt, CodeType]) -> set[ast.stmt]:
    marked = marked_functions(tree) + marked_functions(tree, "example")
    waiting = [(*each.scopes, each.node)[0].name for each in marked]
    givers: dict[str, list[ast.stmt]] = {}
    for statement in tree.body:
        for name in _given(statement):
            givers.setdefault(name, []).append(statement)
    outside = {*givers}  # what `if __name__ == "__main__"` does counts only for other names
    for statement in codes.keys() - tree.body:
        for name in set(_given(statement)) - outside:
            givers.setdefault(name, []).append(statement)
    waiting += ["*"]
    needed: set[ast.stmt] = set()
    while waiting:
        for statement in givers.pop(waiting.pop(), ()):
            if statement not in needed:
                needed.add(statement)
                waiting += [*_globals_in(codes[statement]), *_annotated_in(statement)]
    return needed


def _is_main(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _outside_definitions(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not (_is_main(node) or isinstance(node, (*SCOPES, ast.Lambda, ast.comprehension))):
        for child in ast.iter_child_nodes(node):
            yield from _outside_definitions(child)


def _given(statement: ast.stmt) -> Iterator[str]:
    """The names whose values a statement makes or changes; `*` if it may matter to any."""
    if isinstance(statement, (ast.Expr, ast.Assign)) and _SETTING.match(ast.unparse(statement)):
        yield "*"
    called = getattr(statement.value, "func", None) if isinstance(statement, ast.Expr) else None
    if isinstance(called, ast.Attribute) and _CHANGING.fullmatch(called.attr):
        yield _root(called)
    nodes = list(_outside_definitions(statement))
    loops = [node for node in nodes if isinstance(node, (ast.For, ast.While))]
    if any(_TRAINING.search(ast.unparse(loop)) for loop in loops):
        return
    for node in nodes:
        if isinstance(node, SCOPES):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield from (
                () if loops and isinstance(node, ast.Name) else [_root(node)]
            )  # may fill a table


def _root(node: Any) -> str:
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return getattr(node, "id", "")


def _is_harmless(statement: ast.stmt) -> bool:
    """Another module may import such a statement's names, or need what its decorators register."""
    doing = (ast.Call, ast.For, ast.While, ast.With, ast.Raise)
    return not any(isinstance(node, doing) for node in _outside_definitions(statement))


def _globals_in(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            yield step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_in(constant)


def _annotated_in(statement: ast.stmt) -> Iterator[str]:
    """The names in annotations. In text, only a capital tells a class from a dimension."""
    for node in ast.walk(statement):
        if hint := getattr(node, "annotation", None) or getattr(node, "returns", None):
            yield from [part.id for part in ast.walk(hint) if isinstance(part, ast.Name)]
            yield from re.findall(r"\b[A-Z]\w+", ast.unparse(hint))
