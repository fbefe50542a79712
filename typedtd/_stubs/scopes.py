"""Which names a piece of source binds, and in which scope."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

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
