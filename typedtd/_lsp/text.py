"""Places in a file. Python counts bytes, a dry run characters, and an editor what it likes."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from lsprotocol import types

from .._dryrun.marks import column_of, lines_of

_UNITS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}


class Span(NamedTuple):
    """Part of one line. Lines and characters count from 0."""

    line: int
    start: int
    end: int

    def holds(self, line: int, column: int) -> bool:
        """Whether a cursor is in it, or at either end."""
        return line == self.line and self.start <= column <= self.end


class Text:
    """A file's lines, in the encoding by which the editor counts columns."""

    def __init__(self, source: str, encoding: str) -> None:
        self.source, self.lines = source, lines_of(source)
        self._codec, self._width = _UNITS[encoding]

    def line(self, number: int) -> str:
        """A line, which is empty past the end of the file."""
        return self.lines[number] if number < len(self.lines) else ""

    def position(self, line: int, column: int) -> types.Position:
        """A place, for the editor."""
        before = self.line(line)[:column].encode(self._codec, "replace")
        return types.Position(line, len(before) // self._width)

    def range(self, span: Span) -> types.Range:
        """A span, for the editor."""
        return types.Range(self.position(span.line, span.start), self.position(span.line, span.end))

    def column(self, position: types.Position) -> int:
        """The characters before a place that the editor names."""
        encoded = self.line(position.line).encode(self._codec, "replace")
        return len(encoded[: position.character * self._width].decode(self._codec, "ignore"))

    def around(self, position: types.Position) -> tuple[str, str]:
        """All that is before a place, and all that is after it."""
        at, column, line = position.line, self.column(position), self.line(position.line)
        before, after = [*self.lines[:at], line[:column]], [line[column:], *self.lines[at + 1 :]]
        return "\n".join(before), "\n".join(after)

    def spelled(self, node: ast.expr | ast.keyword, name: str) -> Span | None:
        """Where a node spells a name. A string with escapes, or in pieces, does not."""
        first, last = node.lineno, node.end_lineno or node.lineno
        start = column_of(self.lines, first, node.col_offset) - 1
        end = column_of(self.lines, last, node.end_col_offset or 0) - 1
        if isinstance(node, ast.Attribute):
            first, start = last, end - len(name)
        elif isinstance(node, ast.Constant):
            literal = rf"([rRuU]?('''|\"\"\"|'|\")){re.escape(name)}\2"
            if first != last or not (
                match := re.fullmatch(literal, self.line(last - 1)[start:end])
            ):
                return None
            start += len(match[1])
        span = Span(first - 1, start, start + len(name))
        return span if self.line(span.line)[span.start : span.end] == name else None
