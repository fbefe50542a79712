"""What the text in a CSV cell means. Where it could mean two things, that is an error."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from ..._base.dtypes import Integer
from ..._base.errors import ValidationError, brief, mismatch
from ..._leaves.rows import map_rows
from ..._schema import UNSET, MetaSpec, RowsSpec
from ..._values import ValueType
from .json import loosely

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_INTEGER = re.compile(r"[+-]?\d{1,4000}")
_LONG_INTEGER = re.compile(r"([+-]?\d{16,19})[.,]0*")  # which a float would round
_SHORTENED = re.compile(r"[+-]?\d[.,]\d{1,5}E\+1[1-9]")  # as a spreadsheet shows a long integer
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
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_NOT_TEXT = re.compile(
    rf"""'*(
        \s*[=+\-@\[{{] | [\t\r]
        | [\d\s.,:/%$€£¥()-]*$ | \s*[\d.,]+e[+-]?\d+\s*$
        | \d{{4}}-\d\d-\d\d[T\ ]\d | [\d\s:/-]+[ap]m\s*$
        | (?=.*\d)[\d\s./-]*{_MONTH}[\d\s.,/-]*$
    )""",
    re.IGNORECASE | re.VERBOSE,
)


def is_number(cell: str) -> bool:
    """Whether a cell is a number, with either decimal mark."""
    return bool(_NUMBER.fullmatch(cell.strip()))


def guarded(text: str) -> str:
    """Text as a cell that stays text: after an apostrophe, if it would not otherwise."""
    at_risk = _NOT_TEXT.match(text) or text.lstrip("'").strip().lower() in _WORDS
    return f"'{text}" if at_risk else text


def unguarded(cell: str) -> str:
    """The inverse of `guarded`."""
    return cell[1:] if cell[:1] == "'" and guarded(cell[1:]) == cell else cell


class CellReader:
    """Reads the cells of one file, learning its decimal mark from those that leave no doubt."""

    def __init__(self, delimiter: str, all_columns: Callable[[], Iterable[list[str]]]) -> None:
        self._delimiter = delimiter
        self._marks: set[str] = set()
        self._all_columns = all_columns
        """Reads the file anew, for when the rows so far leave the mark in doubt."""
        self._looked_ahead = False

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
        if isinstance(spec, (MetaSpec, RowsSpec)):
            return self._each(self._object_reader(spec.type), cells)
        dtype = getattr(spec, "dtype", None)
        integral = dtype is Integer or dtype in Integer.members
        return self._each(self._integer if integral else self._value, cells)

    def _object_reader(self, declared: ValueType) -> Callable[[str], Any]:
        nullable, only_text = declared.accepts(None), declared.hint in (str, str | None)
        blank = None if nullable else "" if declared.accepts("") else UNSET

        def read(cell: str) -> Any:
            if not cell:
                return blank
            if only_text or unguarded(cell) != cell:
                return unguarded(cell)
            value = self._value(cell)
            if declared.accepts(value) and not _CODE.fullmatch(cell):
                return value
            if declared.accepts(cell):
                return cell
            return None if nullable and value is math.nan else value

        return read

    def _integer(self, cell: str) -> Any:
        if "E" in cell and _SHORTENED.fullmatch(cell.strip()):
            hint = "A spreadsheet has rounded it. Format the column as a number, and save again"
            raise mismatch("an integer with all its digits", brief(cell), hint)
        return self._value(cell)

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
            return self._decimal(text)
        if _GROUPED.fullmatch(text):
            raise mismatch("a plain number", brief(text), _UNGROUP)
        if text[:1] in ("[", "{"):
            return cell if (value := loosely(text)) is text else value
        return _WORDS.get(text.lower(), cell) if text else UNSET

    def _decimal(self, text: str) -> float:
        if _THOUSANDS.fullmatch(text):
            self._check_mark(text)
        number = float(text.replace(",", "."))
        if abs(number) < 2**53:
            return number
        if math.isinf(number):
            raise mismatch("a number that float64 can hold", brief(text))
        whole = _LONG_INTEGER.fullmatch(text)
        return int(whole[1]) if whole else number

    def _check_mark(self, text: str) -> None:
        if not (self._marks or self._looked_ahead):
            self._looked_ahead = True
            for column in self._all_columns():
                self.learn(column)
                if self._marks:
                    break
        mark = "," if "," in text else "."
        usual = mark == "." and self._delimiter != ";"
        if self._marks != {mark} and (self._marks or not usual):
            hint = f"Its {mark!r} may mark decimals or thousands. {_UNGROUP}"
            raise mismatch("a number with one meaning", brief(text), hint)
