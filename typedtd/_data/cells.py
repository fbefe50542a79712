"""What the text in a CSV cell means. Where it could mean two things, that is an error."""

from __future__ import annotations

import json
import math
import re
from typing import Any

from .._errors import ValidationError, brief, mismatch
from .._leaves.rows import map_rows
from .._schema import UNSET, MetaSpec, RowsSpec

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_INTEGER = re.compile(r"[+-]?\d{1,4000}")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[+-]?\d{1,3}([,.'\s]\d{3})+([.,]\d+)?")
_UNGROUP = "Save the file without thousands separators"
_CODE = re.compile(r"0\d+|\d{19,}")  # an identifier, which would not survive as a number
_WORDS: dict[str, Any] = {
    **dict.fromkeys(["nan", "-nan", "na", "n/a", "#n/a", "<na>", "null"], math.nan),
    **dict.fromkeys(["inf", "+inf", "infinity", "+infinity"], math.inf),
    **dict.fromkeys(["-inf", "-infinity"], -math.inf),
    "true": True,
    "false": False,
}
# What a spreadsheet would run as a formula, or turn into a number, a date or a time.
_NOT_TEXT = re.compile(
    r"'*(\s*[=+\-@\[{]|[\t\r]|[\d\s.,:/%$()-]*$|\s*[\d.]+[eE][+-]?\d+\s*$|\d{4}-\d\d-\d\d[T ]\d)"
)


def guarded(text: str) -> str:
    """Text as a cell that stays text: after an apostrophe, if it would not otherwise."""
    return (
        f"'{text}" if _NOT_TEXT.match(text) or text.lstrip("'").strip().lower() in _WORDS else text
    )


def unguarded(cell: str) -> str:
    """The inverse of `guarded`."""
    return cell[1:] if cell[:1] == "'" and guarded(cell[1:]) == cell else cell


class Cells:
    """Reads the cells of one file, learning its decimal mark from those that leave no doubt."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter
        self._marks: set[str] = set()

    def learn(self, cells: list[str]) -> None:
        """Look at a column before any is decoded."""
        numbers = [text for text in map(str.strip, cells) if _NUMBER.fullmatch(text)]
        if 2 * len(numbers) > len(cells):
            sure = "".join(text for text in numbers if not _THOUSANDS.fullmatch(text))
            self._marks |= {mark for mark in ".," if mark in sure}

    def decode(self, cells: list[str], spec: Any) -> list[Any]:
        """A column's values for a field, or without one for inference."""
        if spec is None:
            if any(map(self._is_text, cells)):
                return [unguarded(cell) if cell else UNSET for cell in cells]
            return self._each(self._value, cells)
        if not isinstance(spec, (MetaSpec, RowsSpec)):
            return self._each(self._value, cells)
        takes = set(spec.type.builtins)
        blank = None if type(None) in takes else "" if spec.type.accepts("") else UNSET
        only_text = spec.type.hint in (str, str | None)

        def decode(cell: str) -> Any:
            if not cell or only_text or unguarded(cell) != cell:
                return unguarded(cell) if cell else blank
            value = self._value(cell)
            return value if spec.type.accepts(value) or not spec.type.accepts(cell) else cell

        return self._each(decode, cells)

    def _is_text(self, cell: str) -> bool:
        try:
            return bool(_CODE.fullmatch(cell)) or type(self._value(cell)) is str
        except ValidationError:  # a number, though an unclear one
            return False

    @staticmethod
    def _each(decode: Any, cells: list[str]) -> list[Any]:
        return map_rows(decode, cells, (len(cells),))

    def _value(self, cell: str) -> Any:
        """A number, a boolean or JSON; else the text itself, for its field to take or refuse."""
        text = cell.strip().replace("\N{MINUS SIGN}", "-")
        if _INTEGER.fullmatch(text):
            return int(text)
        if _NUMBER.fullmatch(text):
            if _THOUSANDS.fullmatch(text):
                self._check_decimal(text)
            return float(text.replace(",", "."))
        if _GROUPED.fullmatch(text):
            raise mismatch("a plain number", brief(text), _UNGROUP)
        if text[:1] in ("[", "{"):
            try:
                return json.loads(text)
            except (ValueError, RecursionError):
                return cell
        return _WORDS.get(text.lower(), cell) if text else UNSET

    def _check_decimal(self, text: str) -> None:
        mark = "," if "," in text else "."
        usual = mark == "." and self._delimiter != ";"
        if self._marks != {mark} and (self._marks or not usual):
            hint = f"Its {mark!r} may mark decimals or thousands. {_UNGROUP}"
            raise mismatch("a number with one meaning", brief(text), hint)
