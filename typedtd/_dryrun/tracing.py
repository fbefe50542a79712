"""Following a function line by line: where it returns, and what its variables hold."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from .._base.torch import without_modes
from .describing import described, fields_of
from .marks import SCOPES, Function, column_of
from .results import Local
from .sizes import Dimensions


class Trace:
    """For one call. With `dimensions`, it describes the variables."""

    def __init__(
        self, code: CodeType, node: Function, lines: list[str], dimensions: Dimensions | None
    ) -> None:
        self._code, self._node, self._lines, self._dimensions = code, node, lines, dimensions
        self._statements = {
            line: statement
            for statement in _statements(node)
            for line in range(statement.lineno, (statement.end_lineno or 0) + 1)
        }
        self._current: ast.stmt | None = None
        self._seen: set[tuple[ast.stmt, bool]] = set()
        self.returned: ast.Return | None = None
        self.has_begun = False
        self.variables: list[Local] = []

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Within this, the function is followed."""
        before = sys.gettrace()
        sys.settrace(lambda frame, *_: self._step if frame.f_code is self._code else None)
        try:
            yield
        finally:
            sys.settrace(before)

    def _step(self, frame: FrameType, event: str, _: Any) -> Any:
        statement = self._statements.get(frame.f_lineno) if event == "line" else None
        if event == "exception":
            self._current = None  # it has assigned nothing
        elif statement is not self._current or not self.has_begun:
            self._note(self._current if self.has_begun else self._node, frame, True)
            self._note(statement, frame, False)
            self._current, self.has_begun = statement, True
            self.returned = statement if isinstance(statement, ast.Return) else self.returned
        return self._step

    def _note(self, statement: ast.stmt | None, frame: FrameType, is_done: bool) -> None:
        """What a statement reads is noted before it, and what it assigns after it."""
        if self._dimensions is None or statement is None or (statement, is_done) in self._seen:
            return
        self._seen.add((statement, is_done))
        values = frame.f_locals
        for name, node in _names(statement, statement is self._node):
            is_assigned = not isinstance(getattr(node, "ctx", None), ast.Load)
            if is_assigned is is_done and name in values:
                with without_modes():
                    text = described(values[name], self._dimensions)
                    fields = fields_of(values[name], self._dimensions)
                column = column_of(self._lines, node.lineno, node.col_offset)
                is_new = is_assigned and isinstance(node, ast.Name)
                self.variables += [Local(name, node.lineno, column, is_new, text, fields)] * bool(
                    text
                )


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    """Each before those within it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, (ast.expr, *SCOPES)):
            yield from _statements(child)


def _names(node: ast.AST, is_header: bool) -> Iterator[tuple[str, Any]]:
    """Those that a statement spells itself, outside the statements and scopes in it."""
    inner = (ast.stmt, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.arg) and is_header:
            yield child.arg, child
        elif isinstance(child, ast.Name):
            yield child.id, child
        elif not isinstance(child, inner):
            yield from _names(child, is_header)
