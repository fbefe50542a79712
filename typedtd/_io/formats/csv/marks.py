"""The marks that keep text from becoming a formula, a number or a date in a spreadsheet.

An apostrophe goes before such a cell. A spreadsheet that splits rows at another delimiter than
the file's would find cells within a cell, so a formula there gets a mark too. That one is U+02BC,
which looks like an apostrophe, and which no text has in such a place by chance.
"""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from .kernels import SPACE, Mask, edited, mask_of, matches, may_hold

DELIMITERS = ",;\t|"
NAN_WORDS = r"-?nan|#?n/a|na|<na>|null"
WORDS = rf"(?i:{NAN_WORDS}|[+-]?inf(inity)?|true|false)"

INNER_MARK = "\N{MODIFIER LETTER APOSTROPHE}"
MINUS = "\N{MINUS SIGN}"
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
_SIGN = f"[+{MINUS}-]?"
_MINUS = rf"'*[{_S}]*{_SIGN}({_D}+([.,]{_D}*)?|[.,]{_D}+)([eE]{_SIGN}\d+)?[{_S}]*"
"""A number. One with U+2212 has no mark in early files."""
_ODD_NAME = rf"(?s)'*([{_S}\x{{feff}}].*|.*[{_S}]|sep=.)"
"""What would not come back from a header as it is."""


def at_risk(cells: pa.Array, *, names: bool = False, early: bool = False) -> Mask:
    """Which cells need an apostrophe; if `early`, in a file of the early form."""
    mask = matches(cells, _AT_RISK) | (names and matches(cells, _ODD_NAME))
    return mask | (not early and may_hold(cells, MINUS) and matches(cells, _MINUS))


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


def seems_marked(cells: pa.Array, *, names: bool = False, early: bool = False) -> Mask:
    """Which cells start with an apostrophe that we would have put there."""
    mask = mask_of(pc.starts_with(cells, "'"))
    if mask.any():
        mask[mask] = at_risk(_behind_mark(cells.filter(mask)), names=names, early=early)
    return mask


def unmarked(cells: pa.Array, mask: Mask) -> pa.Array:
    """Some cells without their apostrophes."""
    return edited(cells, mask, _behind_mark)


def _behind_mark(cells: pa.Array) -> pa.Array:
    return pc.utf8_slice_codeunits(cells, 1)
