"""The marks that keep text from becoming a formula, a number or a date in a spreadsheet.

An apostrophe goes before such a cell. A spreadsheet that splits rows at another delimiter than
the file's would find cells within a cell, so a formula there gets a mark too. That one is U+02BC,
which looks like an apostrophe, and which no text has in such a place by chance.
"""

from __future__ import annotations

import re

import pyarrow as pa
import pyarrow.compute as pc

from .kernels import SPACE, Mask, edited, mask_of, matches

DELIMITERS = ",;\t|"
NAN_WORDS = r"-?nan|#?n/a|na|<na>|null"
WORDS = rf"(?i:{NAN_WORDS}|[+-]?inf(inity)?|true|false)"

INNER_MARK = "\N{MODIFIER LETTER APOSTROPHE}"
_FORMULA = r"[=+\-@]"
_S, _D = SPACE, r"\p{Nd}"
_GAP = r"[\t\v-\r\x1c-\x1f\x85\p{Z}./-]*"  # on one line
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_RISKS = [
    rf"[{_S}]*({_FORMULA}|[\[{{]).*",
    r"[\t\r].*",
    rf"[{_D}{_S}.,:/%$€£¥()-]*",
    rf"[{_S}]*([{_D}.,]+e[+-]?{_D}+|{WORDS})[{_S}]*",
    rf"{_D}{{4}}-{_D}{_D}-{_D}{_D}[T ]{_D}.*",
    rf"[{_D}{_S}:/-]+[ap]m[{_S}]*",
    rf"({_GAP}{_D}[{_D}{_S}./-]*{_MONTH}|{_GAP}{_MONTH}({_GAP},)*{_GAP}{_D})[{_D}{_S}.,/-]*",
]
_AT_RISK = f"(?is)'*({'|'.join(_RISKS)})"
"""Saved files depend on this. With any change, some of their cells would read differently."""
_ODD_NAME = rf"(?s)'*([{_S}\x{{feff}}].*|.*[{_S}]|sep=.)"
"""What would not come back from a header as it is."""


def at_risk(cells: pa.Array, *, names: bool = False) -> Mask:
    """Which cells need an apostrophe."""
    return matches(cells, _AT_RISK) | (names and matches(cells, _ODD_NAME))


def with_inner_marks(cells: pa.Array, delimiter: str) -> pa.Array:
    """A mark before each formula that another delimiter, or the end of a line, would expose."""
    pattern = rf"({_before_formula(delimiter)})({INNER_MARK}*{_FORMULA})"
    found = mask_of(pc.match_substring_regex(cells, pattern))
    return edited(
        cells, found, lambda some: pc.replace_substring_regex(some, pattern, rf"\1{INNER_MARK}\2")
    )


def without_inner_marks(cells: pa.Array, delimiter: str) -> pa.Array:
    """The inverse of `with_inner_marks`."""
    pattern = rf"({_before_formula(delimiter)}){INNER_MARK}({INNER_MARK}*{_FORMULA})"
    return pc.replace_substring_regex(cells, pattern, r"\1\2")


def _before_formula(delimiter: str) -> str:
    return rf"""[{DELIMITERS.replace(delimiter, "")}\r\n][{_S}"]*"""


def seems_marked(cells: pa.Array, *, names: bool = False) -> Mask:
    """Which cells start with an apostrophe that we would have put there."""
    mask = mask_of(pc.starts_with(cells, "'"))
    if mask.any():
        mask[mask] = at_risk(_behind_mark(cells.filter(mask)), names=names)
    return mask


def unmarked(cells: pa.Array, mask: Mask) -> pa.Array:
    """Some cells without their apostrophes."""
    return edited(cells, mask, _behind_mark)


def _behind_mark(cells: pa.Array) -> pa.Array:
    return pc.utf8_slice_codeunits(cells, 1)


class Authorship:
    """Whether a file's apostrophes are our marks, or are part of its text.

    We end lines with CRLF, and quote a marked cell but no plain name. Early files have only the
    first of these signs, and git may take it away.
    """

    _FREELY_QUOTED = rb"""(?:[^",;\t|\r\n]*)"(?![^\r\n,\t])"""
    _SIGN = re.compile(rb""""'(?<![^\r\n,\t]"')""" + _FREELY_QUOTED)
    _FOREIGN = re.compile(rb"""^[,\t]|(?<![^,\t])"(?!')""" + _FREELY_QUOTED)

    def __init__(self, header: bytes) -> None:
        """From the text of the header's row."""
        self.is_possible = not self._FOREIGN.search(header)
        self.is_certain = False
        self._has_crlf = header.endswith(b"\r\n")

    def look_at(self, text: bytes) -> bool:
        """Whether the file is ours, given some of its text that has apostrophes."""
        self.is_certain = self.is_certain or (self.is_possible and bool(self._SIGN.search(text)))
        return self.is_certain or (self.is_possible and self._has_crlf)
