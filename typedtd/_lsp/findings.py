"""A dry run's report, as diagnostics, hovers and inlay hints."""

from __future__ import annotations

import difflib
from typing import NamedTuple

from lsprotocol import types

from .._dryrun import Local, Outcome, Report
from .text import Span, Text


class Findings(NamedTuple):
    """A report, and the text that it is about. Each method takes the text as it is now."""

    text: Text
    report: Report

    def diagnostics(self, now: Text) -> list[types.Diagnostic]:
        """They move with their lines, and go when one of those is edited."""
        outcomes = [each for each in self.report.outcomes if each.status != "passed"]
        if not outcomes:
            return []
        blocks = difflib.SequenceMatcher(None, self.text.lines, now.lines).get_matching_blocks()
        found = []
        for outcome in outcomes:
            where = self._range(outcome)
            for old, new, count in blocks:
                if old <= where.start.line and where.end.line < old + count:
                    found.append(_diagnostic(outcome, _moved(where, new - old)))
        return found

    def _range(self, outcome: Outcome) -> types.Range:
        line = outcome.line - 1
        last, column = outcome.end or (outcome.line, len(self.text.line(line).rstrip()) + 1)
        indent = len(self.text.line(line)) - len(self.text.line(line).lstrip())
        start = self.text.position(line, max(outcome.column - 1, indent))
        return types.Range(start, self.text.position(last - 1, column - 1))

    def _variables(self, now: Text) -> dict[Span, Local]:
        """Any edit may change any shape, so after one there are none."""
        variables = self.report.variables if now.lines == self.text.lines else []
        return {Span(v.line - 1, v.column - 1, v.column - 1 + len(v.name)): v for v in variables}

    def hover(self, now: Text, position: types.Position) -> types.Hover | None:
        """The dtype and shape of a variable, and of a record's fields."""
        for span, variable in self._variables(now).items():
            if span.holds(position.line, now.column(position)):
                lines = [f"{variable.name}: {variable.description}", *variable.fields]
                shown = "```text\n" + "\n  ".join(lines) + "\n```"
                content = types.MarkupContent(types.MarkupKind.Markdown, shown)
                return types.Hover(content, now.range(span))
        return None

    def hints(self, now: Text, shown: types.Range) -> list[types.InlayHint]:
        """One after each variable where it is assigned."""
        return [
            types.InlayHint(position, f": {variable.description}", types.InlayHintKind.Type)
            for span, variable in sorted(self._variables(now).items())
            if variable.is_assigned
            and shown.start <= (position := now.position(span.line, span.end)) <= shown.end
        ]


def _moved(where: types.Range, lines: int) -> types.Range:
    ends = [types.Position(end.line + lines, end.character) for end in (where.start, where.end)]
    return types.Range(*ends)


def _diagnostic(outcome: Outcome, where: types.Range) -> types.Diagnostic:
    if outcome.status == "error":
        severity, message = types.DiagnosticSeverity.Error, outcome.message
    else:
        severity = types.DiagnosticSeverity.Hint
        message = f"skipped `{outcome.function}`: {outcome.message}"
    return types.Diagnostic(where, message, severity, source="typedtd")
