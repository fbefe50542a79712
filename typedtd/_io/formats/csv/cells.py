"""What the text in a cell means. Where it could mean two things, that is an error.

Arrow converts a column as it stands if it can, and else once its numbers are spelled plainly.
Python values are made only for what is left: JSON, mixed types, and cells that will be refused.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ...._base.dtypes import Floating, Integer
from ...._base.errors import Fault, ValidationError, brief, mismatch
from ...._leaves.ops import bad_rows
from ...._leaves.rows import map_rows
from ...._schema import UNSET, MetaSpec, RowsSpec
from ...._typed.loose import TAG
from ...._values import ANY, ValueType
from ...table import Cells
from ..json import loosely
from .authorship import Verdict
from .kernels import Mask, bytes_of, edited, is_blank, mask_of, matches, may_hold
from .marks import INNER_MARK, MINUS, NAN_WORDS, WORDS, seems_marked, unmarked, without_inner_marks

NUMBER = r"[+\-−]?(\p{Nd}+([.,]\p{Nd}*)?|[.,]\p{Nd}+)([eE][+\-−]?\d+)?"  # noqa: RUF001
CODE = r"0\d+|\+[1-9]\d{7,14}"
"""An identifier or a telephone number, which would not survive as a number."""

_LONG = r"[+-]?(\d+([.,]\d*)?[eE]\+?0*[1-9]\d|\d{16,20}[.,]\d*[1-9]\d*)"
"""A number that may be an integer, and that a float may not hold."""
_THOUSANDS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_GROUPED = r"[+-]?\d{1,3}([,.'\s\p{Z}]\d{3})+([.,]\d+)?"
_UNGROUP = "Save the file without thousands separators"
_WORD_VALUES = {"true": True, "false": False}
_EXACT = 2**53
_SAMPLE = 256
"""How many cells of a column tell whether most are numbers."""
_PROBE = 16
"""Arrow is slow to fail on each cell of a column, so it tries this many first."""

_INT, _UINT, _FLOAT, _BOOL = pa.int64(), pa.uint64(), pa.float64(), pa.bool_()
_CASTS: dict[Any, tuple[pa.DataType, ...]] = {
    **dict.fromkeys([Floating, *Floating.members, float, float | None], (_FLOAT,)),
    **dict.fromkeys([Integer, *Integer.members, int, int | None], (_INT,)),
    torch.float32: (pa.float32(),),  # to round once, and not by way of float64
    torch.uint64: (_UINT,),
    torch.bool: (_BOOL,),
    None: (_INT, _UINT, _FLOAT, _BOOL),
}
"""The types that Arrow converts to, for a dtype or a declared type."""


class CellReader:
    """Reads the cells of one file, learning its decimal mark from those that leave no doubt."""

    def __init__(
        self,
        delimiter: str,
        verdict: Callable[[], Verdict],
        all_columns: Callable[[], Iterable[pa.Array]],
    ) -> None:
        """`all_columns` reads the file's numbers anew, for when those so far leave a doubt."""
        self._delimiter, self._verdict, self._all_columns = delimiter, verdict, all_columns
        self._marks: set[str] = set()
        self._has_looked_ahead = False

    def learn(self, cells: pa.Array) -> None:
        """Look at a column of numbers before any is decoded."""
        unknown = [mark for mark in ".," if mark not in self._marks and may_hold(cells, mark)]
        if unknown and _is_numeric(cells):
            self._marks |= {mark for mark in unknown if _shows_mark(cells, mark)}

    def decode(self, source: bytes, cells: pa.Array, spec: Any) -> Cells:
        """A column's values for a field, or without one for inference. `source` is its block."""
        if isinstance(spec, (MetaSpec, RowsSpec)):
            return self._read_objects(source, cells, spec.type)
        if spec is not None:
            return self.read_numbers(cells, getattr(spec, "dtype", None))
        text = pc.utf8_trim_whitespace(cells)
        if matches(text, rf"(?s)|{NUMBER}|{_GROUPED}|{WORDS}|[\[{{].*").all():
            values = None if matches(cells, CODE).any() else self.read_numbers(cells, None)
            if isinstance(values, pa.Array) or (values and str not in map(type, values)):
                return values
        # With its marks, as inference would take the text `NaN` for JSON's spelling of a number.
        return _with_nulls(cells, cells)

    def read_numbers(self, cells: pa.Array, dtype: Any) -> Cells:
        """Numbers, booleans or JSON; else the text itself, for its field to take or refuse."""
        kinds = _CASTS.get(dtype, _CASTS[None])
        if (values := self._cast_directly(cells, kinds)) is not None:
            return values
        if (values := _cast_lists(cells, kinds)) is not None:
            return values
        try:
            plain, is_number = self._spell_plainly(cells, is_whole=kinds in [(_INT,), (_UINT,)])
        except ValidationError as error:  # and so the field will not see its other cells
            others = _faults_of_words(cells) if dtype else []
            raise ValidationError([*error.errors, *others]) from None
        values = _cast(plain, kinds)
        return _python_values(cells, plain, is_number, ANY) if values is None else values

    def _cast_directly(self, cells: pa.Array, kinds: tuple[pa.DataType, ...]) -> pa.Array | None:
        is_clear = self._marks == {"."} or not may_hold(cells, ".")
        return _cast(cells, kinds) if is_clear else None

    def _read_text(self, source: bytes, cells: pa.Array, blank: str | None) -> pa.Array:
        text = cells
        if seems_marked(cells).any() and (verdict := self._verdict()).has_marks:
            marked = seems_marked(cells, early=verdict.is_early)
            if verdict.doubt:
                hint = (
                    "Its apostrophe may be typedtd's mark for text, or part of the text, as "
                    f"typedtd would not have written {brief(verdict.doubt)}. "
                    "Remove the apostrophes, or to keep them save the file with LF line ends"
                )
                _refuse(_faults(cells, marked, "text with one meaning", hint))
            text = unmarked(cells, marked)
        if INNER_MARK.encode()[0] in source:
            plain = without_inner_marks(text, self._delimiter)
            text = text if plain.equals(text) or self._verdict().is_early else plain
        return _with_nulls(cells, text) if blank is None else text

    def _read_objects(self, source: bytes, cells: pa.Array, declared: ValueType) -> Cells:
        is_nullable = declared.accepts(None)
        blank = None if is_nullable else "" if declared.accepts("") else UNSET
        if declared.hint in (str, str | None):
            return self._read_text(source, cells, None if is_nullable else "")
        if declared.hint in (int, float, int | None, float | None):
            given = pc.if_else(pc.equal(cells, ""), None, cells)
            if (numbers := self._cast_directly(given, _CASTS[declared.hint])) is not None:
                return numbers
        plain, is_number = self._spell_plainly(cells, is_whole=declared.hint in (int, int | None))
        values = _python_values(cells, plain, is_number, declared)
        if declared.hint in (Decimal, Decimal | None):
            values = np.where(
                is_number, plain.to_numpy(False), np.fromiter(values, object)
            ).tolist()

        def read(cell: str, text: str, value: Any, is_code: bool) -> Any:
            if not cell:
                return blank
            if type(value) is str:
                return value if text == cell else text
            if declared.accepts(value) and not is_code:
                return value
            if declared.accepts(cell):
                return cell
            return None if is_nullable and value != value else value

        texts = self._read_text(source, cells, "").to_pylist()
        return list(map(read, cells.to_pylist(), texts, values, matches(cells, CODE).tolist()))

    def _spell_plainly(self, cells: pa.Array, *, is_whole: bool) -> tuple[pa.Array, Mask]:
        """The cells with numbers as Arrow spells them, and null for a blank; and those numbers."""
        text = pc.utf8_trim_whitespace(cells)
        is_number = matches(text, NUMBER)
        if may_hold(text, MINUS):
            text = pc.replace_substring(text, MINUS, "-")
        faults = self._check_marks(text) if self._marks != {"."} or may_hold(text, ",") else []
        if not is_number.all():
            faults += _faults(
                text, matches(text, _GROUPED) & ~is_number, "a plain number", _UNGROUP
            )
            text = edited(
                text, matches(text, f"(?i:{NAN_WORDS})"), lambda some: pa.repeat("nan", len(some))
            )
            is_number |= matches(text, "(?i:nan|[+-]?inf(inity)?)")
        if is_whole and (is_long := matches(text, _LONG)).any():
            spelled = [_all_digits(cell) for cell in text.filter(is_long).to_pylist()]
            exact = pc.replace_with_mask(text, is_long, pa.array(spelled, text.type))
            hint = "A spreadsheet has rounded it, or it was a float. Save it again with all digits"
            faults += _faults(
                text, mask_of(exact.is_null()), "an integer with all its digits", hint
            )
            text = exact
        _refuse(faults)

        def plainly(numbers: pa.Array) -> pa.Array:
            numbers = pc.utf8_ltrim(pc.replace_substring(numbers, ",", "."), "+")
            # A float would round the long ones.
            whole = matches(numbers, r"-?\d+\.0*" if is_whole else r"-?\d{16,19}\.0*")
            return edited(numbers, whole, lambda some: pc.utf8_rtrim(pc.utf8_rtrim(some, "0"), "."))

        return pc.if_else(is_blank(text), None, edited(text, is_number, plainly)), is_number

    def _check_marks(self, text: pa.Array) -> list[Fault]:
        unclear = matches(text, _THOUSANDS)
        if unclear.any() and not (self._marks or self._has_looked_ahead):
            self._has_looked_ahead = True
            for column in self._all_columns():
                self.learn(column)
                if self._marks:
                    break
        usual = set() if self._delimiter == ";" else {"."}
        faults = []
        for mark in ",." if unclear.any() else "":
            if (self._marks or usual) != {mark}:
                hint = f"Its {mark!r} may mark decimals or thousands. {_UNGROUP}"
                has_mark = mask_of(pc.match_substring(text, mark))
                faults += _faults(text, unclear & has_mark, "a number with one meaning", hint)
        return faults


def reads_numbers(spec: Any) -> bool:
    """Whether a field takes a cell such as `1.0` for a number."""
    if not isinstance(spec, (MetaSpec, RowsSpec)):
        return True
    return any(map(spec.type.accepts, (1, 1.0, Decimal(1))))


def reads_only_text(spec: Any) -> bool:
    """Whether a field takes every cell for text."""
    return isinstance(spec, (MetaSpec, RowsSpec)) and spec.type.hint in (str, str | None)


def _with_nulls(cells: pa.Array, text: pa.Array) -> pa.Array:
    is_empty = mask_of(pc.equal(cells, ""))
    return pc.if_else(is_empty, None, text) if is_empty.any() else text


def _all_digits(cell: str) -> str | None:
    """A long integer in full. None if it has a fraction, or was cut to fit a cell or a float."""
    number = Decimal(cell.replace(",", "."))
    _, digits, zeros = number.as_tuple()
    is_cut = int(zeros) > 0 and number.adjusted() > 10 and len(digits) > (1 if "E+" in cell else 5)
    return None if is_cut or number != number.to_integral_value() else f"{number:.0f}"


def _shows_mark(cells: pa.Array, mark: str) -> bool:
    """Whether some number has a mark that cannot be for thousands."""
    for part in (cells[:_PROBE], cells):
        some = pc.utf8_trim_whitespace(part.filter(pc.match_substring(part, mark)))
        if (matches(some, NUMBER) & ~matches(some, _THOUSANDS)).any():
            return True
    return False


def _is_numeric(cells: pa.Array) -> bool:
    sample = cells.take(np.arange(0, len(cells), len(cells) // _SAMPLE + 1))
    return bool(2 * matches(sample, rf"\s*{NUMBER}\s*").sum() > len(sample))


def _faults(cells: pa.Array, wrong: Mask, expected: str, hint: str = "") -> list[Fault]:
    if not wrong.any():
        return []
    found = brief(cells[int(wrong.argmax())].as_py())
    return list(bad_rows(torch.from_numpy(wrong), expected, found, hint).errors)


def _faults_of_words(cells: pa.Array) -> list[Fault]:
    """Of the cells that are no number in any spelling."""
    text = pc.utf8_trim_whitespace(cells)
    is_word = ~matches(text, rf"(?s)|{NUMBER}|{_GROUPED}|{WORDS}|\[.*")
    return _faults(text, is_word, "a number") + _faults(text, is_blank(text), "a value")


def _refuse(faults: list[Fault]) -> None:
    if faults:
        raise ValidationError(faults)


def _cast(cells: pa.Array, kinds: tuple[pa.DataType, ...]) -> pa.Array | None:
    """The cells as the first type that holds them all as they are written."""
    for kind in kinds:
        with contextlib.suppress(pa.ArrowInvalid):
            cells[:_PROBE].cast(kind)
            values = cells.cast(kind)
            if _is_faithful(cells, values, is_declared=len(kinds) == 1):
                return values
    return None


def _is_faithful(cells: pa.Array, values: pa.Array, *, is_declared: bool) -> bool:
    if values.type in (_INT, _UINT):  # Arrow reads 0x1F too
        return bool(bytes_of(cells).max(initial=0) <= ord("9"))
    if values.type == _BOOL:  # and 1 as true
        return is_declared or bool(bytes_of(cells).min(initial=255) > ord("9"))
    if not is_declared and may_hold(cells, "+") and matches(cells, r"[+-]?\d+").all():
        return False  # and +1 only as a float
    sizes = np.abs(values.to_numpy(zero_copy_only=False))
    large = sizes == math.inf if is_declared else sizes >= _EXACT
    if not large.any():
        return True
    some, is_infinite = cells.filter(large), sizes[large] == math.inf
    return bool(
        (matches(some, r"(?i:.*inf.*)") | (matches(some, ".*[.eE].*") & ~is_infinite)).all()
    )


def _cast_lists(cells: pa.Array, kinds: tuple[pa.DataType, ...]) -> pa.Array | None:
    """Cells that are all lists of one depth, spaced evenly, whose items `_cast` takes."""
    if not (mask_of(pc.starts_with(cells, "[")) & mask_of(pc.ends_with(cells, "]"))).all():
        return None
    text = pc.utf8_slice_codeunits(cells, 1, -1)
    depth = int(pc.max(pc.find_substring_regex(text, r"[^\[]")).as_py() or 0)
    if depth > _PROBE or may_hold(text, "\n"):
        return None
    end = "]" * max(depth, 0)
    if end:
        text = pc.replace_substring(text, f"{end},", f"{end}\n")
    lists = pc.split_pattern(pc.if_else(pc.equal(text, ""), None, text), "\n" if end else ",")
    items = pc.ascii_trim(lists.values, " ")
    values = _cast_lists(items, kinds) if end else _cast(items, kinds)
    return None if values is None else pa.ListArray.from_arrays(lists.offsets, values)


def _python_values(
    cells: pa.Array, plain: pa.Array, is_number: Mask, declared: ValueType
) -> list[Any]:
    rows = list(zip(cells.to_pylist(), plain.to_pylist(), is_number.tolist(), strict=True))
    return map_rows(lambda row: _value(declared, *row), rows, (len(rows),))


def _value(declared: ValueType, cell: str, plain: str | None, is_number: bool) -> Any:
    if plain is None:
        return UNSET
    if not is_number:
        return _json(cell, declared) if plain[0] in "[{" else _WORD_VALUES.get(plain.lower(), cell)
    with contextlib.suppress(ValueError):
        return int(plain)
    number = float(plain)
    if math.isinf(number) and "inf" not in plain.lower():
        raise mismatch("a number that float64 can hold", brief(cell))
    return number


def _json(cell: str, declared: ValueType) -> Any:
    """One that is not JSON stays text."""
    data = loosely(cell)
    if type(data) is not dict or data.keys() != {TAG}:
        return data
    try:
        return declared.restore(data[TAG])
    except ValueError:
        raise mismatch("a value as typedtd tags it", brief(cell)) from None
