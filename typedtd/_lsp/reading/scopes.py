"""One file's scopes, and which bindings of a name may reach a place where it is used."""

from __future__ import annotations

import ast
import functools
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)

Point: TypeAlias = tuple[int, int]
"""A line and an offset, as `ast` counts them."""


def start_of(node: Any) -> Point:
    """Where a node starts."""
    return node.lineno, node.col_offset


def end_of(node: Any) -> Point:
    """Where a node ends."""
    return node.end_lineno, node.end_col_offset


def parse(source: str) -> ast.Module:
    """`ast.parse`, which here raises nothing but `SyntaxError`, and does not warn."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error)) from None


class Binding(NamedTuple):
    """One place where a name gets a value."""

    node: ast.AST
    """A target, a parameter, an import's alias, a definition, or an `isinstance` test."""
    start: Point
    end: Point
    """Between these two points, it has surely happened."""


class Scope:
    """A module, a class, a function or a comprehension."""

    def __init__(self, node: Any, parent: Scope | None, module: Module) -> None:
        self.node, self.parent, self.module = node, parent, module
        self.bindings: dict[str, list[Binding]] = defaultdict(list)
        self.borrowed: set[str] = set()
        """The names that are declared `global` or `nonlocal`."""
        self.lent: set[str] = set()
        """The names that an inner function may rebind at any time."""
        self.attributes: list[ast.Attribute] = []
        """Of a class, those that its methods assign."""
        self.results: list[ast.Return | ast.Yield | ast.YieldFrom] = []

    @property
    def is_class(self) -> bool:
        """Whether it is a class's body."""
        return isinstance(self.node, ast.ClassDef)

    def all_of(self, name: str) -> list[Binding]:
        """Every binding of a name."""
        return [each for each in self.bindings.get(name, ()) if not _is_test(each)]

    def find(self, name: str, point: Point | None) -> tuple[list[Binding], list[Binding]]:
        """The bindings that may reach a point: earlier ones, and later ones in a loop around it."""
        scope: Scope | None = self
        while scope is not None:
            if (scope is self or not scope.is_class) and name not in scope.borrowed:
                if point is None or name in scope.lent:
                    found: tuple[list[Binding], list[Binding]] = scope.all_of(name), []
                else:
                    found = scope._reaching(name, point)
                if found[0] or (scope.all_of(name) and not scope.is_class):
                    return found
            if isinstance(scope.node, (*FUNCTIONS, ast.Lambda)):
                point = None  # it may be called at any time
            scope = scope.parent
        return [], []

    def _reaching(self, name: str, point: Point) -> tuple[list[Binding], list[Binding]]:
        sure = [each for each in self.bindings.get(name, ()) if each.start <= point <= each.end]
        since = max((each.start for each in sure), default=(0, 0))
        loops = [loop for loop in self.module.loops if since < start_of(loop) <= point]
        until = max([point, *map(end_of, loops)])
        earlier = [each for each in sure if each.start == since]
        others = [each for each in self.all_of(name) if since < each.start <= until]
        earlier += [each for each in others if each.start <= point]
        return earlier, [each for each in others if each.start > point]


def _is_test(binding: Binding) -> bool:
    return isinstance(binding.node, ast.Call)


class Module:
    """A parsed file."""

    def __init__(self, path: Path, tree: ast.Module) -> None:
        self.path, self.tree = path, tree
        self.scope = Scope(tree, None, self)
        self.parents: dict[ast.AST, Any] = {}
        self.scopes: dict[ast.AST, Scope] = {}
        """The scope in which each node is evaluated."""
        self.bodies: dict[ast.AST, Scope] = {}
        """The scope that each definition opens."""
        self.loops: list[ast.AST] = []
        waiting: list[tuple[ast.AST, Scope]] = [(tree, self.scope)]
        while waiting:
            node, scope = waiting.pop()
            self.scopes[node] = scope
            if isinstance(node, (*FUNCTIONS, *_COMPREHENSIONS, ast.Lambda, ast.ClassDef)):
                self.bodies[node] = Scope(node, scope, self)
            self._note(node, scope)
            for child in reversed(list(ast.iter_child_nodes(node))):
                self.parents[child] = node
                waiting.append((child, self._scope_of(child, node, scope)))

    def _scope_of(self, child: ast.AST, parent: Any, scope: Scope) -> Scope:
        if isinstance(parent, ast.comprehension):
            is_outside = child is scope.node.generators[0].iter
            return scope.parent if is_outside and scope.parent else scope
        if isinstance(parent, ast.Lambda):
            is_inside = child is parent.body
        else:
            is_inside = isinstance(parent, _COMPREHENSIONS) or isinstance(child, ast.stmt)
        return self.bodies.get(parent, scope) if is_inside else scope

    def _note(self, node: Any, scope: Scope) -> None:
        match node:
            case ast.Name(ctx=ast.Store()) if not isinstance(self.parents[node], ast.AugAssign):
                self._bind(node.id, node, scope)
            case ast.arg():
                function = self.parents[self.parents[node]]
                binding = Binding(node, start_of(function), end_of(function))
                self.bodies[function].bindings[node.arg].append(binding)
            case ast.alias():
                self._bind(node.asname or node.name.partition(".")[0], node, scope)
            case ast.Global() | ast.Nonlocal():
                scope.borrowed.update(node.names)
                outer = scope.parent
                while outer is not None:
                    outer.lent.update(node.names)
                    outer = outer.parent
            case ast.Attribute(ctx=ast.Store()) if scope.parent and scope.parent.is_class:
                scope.parent.attributes.append(node)
            case ast.Return() | ast.Yield() | ast.YieldFrom():
                scope.results.append(node)
            case ast.Call(func=ast.Name("isinstance"), args=[ast.Name(name), _]):
                if isinstance(self.parents[node], (ast.If, ast.Assert)):
                    scope.bindings[name].append(Binding(node, *self._extent(node)))
            case ast.For() | ast.AsyncFor() | ast.While():
                self.loops.append(node)
            case ast.MatchMapping(rest=str(name)):
                self._bind(name, node, scope)
            case _ if isinstance(getattr(node, "name", None), str):  # def, class, except, case
                self._bind(node.name, node, scope)

    def _bind(self, name: str, node: ast.AST, scope: Scope) -> None:
        is_walrus = isinstance(self.parents[node], ast.NamedExpr)
        while scope.parent and (
            name in scope.borrowed or (is_walrus and isinstance(scope.node, _COMPREHENSIONS))
        ):
            scope = scope.parent
        scope.bindings[name].append(Binding(node, *self._extent(node)))

    def _extent(self, node: Any) -> tuple[Point, Point]:
        """From where to where a binding has surely happened."""
        inner = node
        while not isinstance(node, (ast.stmt, ast.excepthandler, ast.match_case)):
            inner, node = node, self.parents[node]
            if isinstance(node, ast.comprehension) and inner is node.target:
                return start_of(self.parents[node]), end_of(self.parents[node])
            if isinstance(node, ast.NamedExpr):
                return end_of(node), end_of(node)
        if isinstance(node, (ast.With, ast.AsyncWith)):
            return end_of(inner.optional_vars), self._end_of_block(node)
        if isinstance(node, (*_LOOPS, ast.If, ast.excepthandler, ast.match_case)):
            return start_of(node.body[0]), end_of(node.body[-1])  # type: ignore[union-attr]
        return end_of(node), self._end_of_block(node)

    def _end_of_block(self, statement: ast.AST) -> Point:
        parent = self.parents[statement]
        if isinstance(parent, (ast.With, ast.AsyncWith)):
            return self._end_of_block(parent)
        blocks = [getattr(parent, name, []) for name in ("body", "orelse", "finalbody")]
        return end_of(next(block for block in blocks if statement in block)[-1])


@functools.lru_cache(maxsize=256)
def module_of(path: Path, source: str) -> Module:
    """A file, which is parsed again only if it has changed. It raises `SyntaxError`."""
    return Module(path, parse(source))
