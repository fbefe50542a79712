"""Whether a file's apostrophes are our marks, or are part of its text.

We end lines with CRLF, and quote a marked cell but no plain name. Files of the early form have only
the first of these signs, which Python's `csv.writer` has too, and which git may take away.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import pyarrow as pa

from ...table import Table
from .blocks import Block
from .kernels import matches
from .marks import DELIMITERS, INNER_MARK, MINUS, at_risk, seems_marked

_VALUE = (
    r"(?s)|-?(0|[1-9]\d*)(\.(0|\d*[1-9]))?|-?\d(\.\d+)?e[+-]?\d+"
    r"|true|false|NaN|-?Infinity|\[.*\]|\{.*\}"
)
"""How we spell what is not text."""
_PYTHONS = r"True|False|nan|-?inf"
"""How neither we nor a spreadsheet would."""


class Verdict(NamedTuple):
    """What a whole file shows."""

    has_marks: bool
    is_early: bool = True
    """Whether it lacks the marks that only the present form has."""
    doubt: str | None = None
    """A cell that we would not have written, though someone may have edited our file."""


class Authorship:
    """The signs that a file is ours."""

    def __init__(self, header: bytes, delimiter: str) -> None:
        """From the text of the header's row."""
        own, others = re.escape(delimiter), re.escape(DELIMITERS.replace(delimiter, ""))
        edges = rf"\r\n,\t{own}"
        freely_quoted = rf"""[^"{DELIMITERS}\r\n]*"(?![^{edges}])"""
        foreign = rf"""^[{edges}]|(?<![^{edges}])"(?!'){freely_quoted}"""
        inner = rf"""[^"{own}\r\n]*{INNER_MARK}[=+@-][^"{own}\r\n]*"(?![^{edges}])"""
        self._sign = re.compile(rf""""(?<![^{edges}]")(?:'{freely_quoted}|{inner})""".encode())
        bare = rf"'(?<![^{edges}]')'*(?:[ \d.-]*|[ \d.eE+]*{MINUS}[\d.eE+-]+)(?![^{edges}])"
        self._early = re.compile(f"[{others}]|{bare}".encode())
        self.is_possible = not re.search(foreign.encode(), header)
        self.is_likely = self.is_possible and header.endswith(b"\r\n")
        self._is_header_signed = self.is_signed(header)

    def is_signed(self, text: bytes) -> bool:
        """Whether some of the file has quotes around a marked cell that needs none."""
        return self.is_possible and bool(self._sign.search(text))

    def judge(
        self, parts: Iterable[tuple[Block, Table]], is_text: Callable[[str], bool]
    ) -> Verdict:
        """Read as much of the file as it takes. `is_text` tells the columns that have only text."""
        if self._is_header_signed or not self.is_possible:
            return Verdict(self.is_possible, is_early=not self.is_possible)
        is_ours, is_early, doubt = self.is_likely, False, None
        marked: set[str] = set()
        bare: dict[str, str] = {}
        for block, table in parts:
            if self.is_signed(block.text):
                return Verdict(True, is_early=False)
            is_early = is_early or not is_ours or block.has_unquoted(self._early)
            for (name,), cells in table.columns.items() if is_ours else ():
                odd = cells.filter(~matches(cells, _VALUE))
                is_ours = is_ours and not matches(odd, _PYTHONS).any()
                doubt = doubt or _first_unmarked(odd)
                if is_text(name):
                    marked |= {name} if seems_marked(cells, early=True).any() else set()
                    bare[name] = bare.get(name) or _first_unmarked(cells)
        doubt = doubt or next(filter(None, map(bare.get, sorted(marked))), None)
        return Verdict(True, is_early or bool(doubt), doubt) if is_ours else Verdict(False)


def _first_unmarked(cells: pa.Array) -> str:
    """The first cell that would have a mark if it were our text; else the empty string."""
    found = at_risk(cells, early=True) & ~matches(cells, "(?s)|'.*")
    return str(cells[int(found.argmax())]) if found.any() else ""
