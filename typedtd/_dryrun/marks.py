"""What a file's text tells: which functions are marked, and which lines are silenced."""

from __future__ import annotations

import ast
import io
import re
import tokenize
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Marked(NamedTuple):
    """A function with a decorator of ours."""

    node: Function
    scopes: tuple[Function | ast.ClassDef, ...]
    """The classes and functions that it is defined in, from the outermost."""

    @property
    def name(self) -> str:
        """Its dotted name."""
        return ".".join([scope.name for scope in (*self.scopes, self.node)])


def marked_functions(tree: ast.Module, mark: str = "checked") -> list[Marked]:
    """In the order of the file. The decorator counts under any name that it is imported as."""
    imports = [node for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom))]
    spellings = set()
    for node in imports:
        for alias in node.names:
            if isinstance(node, ast.Import) and alias.name.partition(".")[0] == "typedtd":
                spellings.add(f"{alias.asname or 'typedtd'}.{mark}")
            elif isinstance(node, ast.ImportFrom) and alias.name in (mark, "*"):
                spellings.add(alias.asname or mark)

    def is_marked(node: Function) -> bool:
        called = [getattr(each, "func", each) for each in node.decorator_list]
        return not spellings.isdisjoint(map(ast.unparse, called))

    return [found for found in _functions(tree, ()) if is_marked(found.node)]


def _functions(node: ast.AST, scopes: tuple[Function | ast.ClassDef, ...]) -> Iterator[Marked]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef)):
            yield Marked(child, scopes)
        if not isinstance(child, ast.expr):
            yield from _functions(child, (*scopes, child) if isinstance(child, SCOPES) else scopes)


def silenced_lines(source: str) -> set[int]:
    """The lines of each statement that has the comment `# typedtd: ignore` on any of them."""
    lines: set[int] = set()
    first, is_silenced = None, False
    for token in tokenize.generate_tokens(io.StringIO(source, newline=None).readline):
        if token.type == tokenize.COMMENT:
            is_silenced |= bool(first and re.search(r"#\s*typedtd:\s*ignore\b", token.string))
        elif token.type == tokenize.NEWLINE:
            lines.update(range(first, token.start[0] + 1) if first and is_silenced else ())
            first, is_silenced = None, False
        elif first is None and token.string.strip():
            first = token.start[0]
    return lines


def lines_of(source: str) -> list[str]:
    """As Python numbers them, whereas `str.splitlines` knows more ends."""
    return re.split(r"\r\n?|\n", source)


def column_of(lines: list[str], line: int, offset: int) -> int:
    """The column, in characters and from 1, of what Python counts in bytes."""
    return len(lines[line - 1].encode()[:offset].decode(errors="ignore")) + 1
