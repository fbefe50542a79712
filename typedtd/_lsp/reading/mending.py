"""Making a file parse while it is being typed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Final

from ..._dryrun.marks import lines_of
from .scopes import parse

CURSOR: Final = "typedtd_cursor_"
"""Text that is valid in a name and in a string, and so marks the cursor in the parsed file."""

_MOST_BROKEN_LINES = 5
_TOKEN = re.compile(
    r"""
    \#.* | [][(){}]
    | "{3}(?:\\[\s\S]|[^\\])*?"{3} | '{3}(?:\\[\s\S]|[^\\])*?'{3}
    | "(?:\\[\s\S]|[^\\"\n])*" | '(?:\\[\s\S]|[^\\'\n])*'
    | (?P<quote>["']).*
    """,
    re.VERBOSE,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def mended(source: str, most: int = _MOST_BROKEN_LINES) -> str | None:
    """The source with its broken lines blanked, if there are few and none holds the cursor."""
    lines = lines_of(source)
    for _ in range(most + 1):
        try:
            parse(source)
        except SyntaxError as error:
            at = min(error.lineno or 1, len(lines)) - 1
            if CURSOR in (line := lines[at]):
                return None
            indent = line[: len(line) - len(line.lstrip())]
            lines[at] = indent + ("if ...:" if line.rstrip().endswith(":") else "...")
            source = "\n".join(lines)
        else:
            return source
    return None


def with_cursor(before: str, after: str) -> str | None:
    """A source that parses, with `CURSOR` between two parts. The cursor's line may be cut there."""
    attempts = list(_attempts(before + CURSOR, after))
    for most in (0, _MOST_BROKEN_LINES):
        for attempt in attempts:
            if (source := mended(attempt, most)) is not None:
                return source
    return None


def _attempts(before: str, after: str) -> Iterator[str]:
    """What follows the cursor may close its brackets, some of them, or none."""
    yield before + after
    yield before + re.sub(r"^\w*", r"\g<0>=...", after)  # after a keyword, only keywords parse
    quote, closers = _left_open(before)
    later_lines = after[re.search(r"[\r\n]|$", after).start() :]  # type: ignore[union-attr]
    for count in range(len(closers[:6]), -1, -1):
        for value in {"}": ["", ": ..."], ")": ["", "=..."]}.get(closers[:1], [""]):
            line = before + quote + value + closers[:count]
            yield from [line + end + later_lines for end in ("", ":", ": ...", ",", " else ...")]
    yield before + quote + closers


def _left_open(text: str) -> tuple[str, str]:
    """What closes the string, and the brackets, in which a text ends."""
    quote, closers = "", ""
    for token in _TOKEN.finditer(text):
        if token[0] in _CLOSERS:
            closers = _CLOSERS[token[0]] + closers
        elif token[0] in _CLOSERS.values():
            closers = closers[1:]
        elif token.end() == len(text):
            quote = token["quote"] or ""
    return quote, closers
