"""Rows and cells that are not data: totals, units, and numbers that only people can read."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from ...._base.errors import ValidationError, brief
from ...damage import Damage
from ...table import Table
from .cells import CODE, NUMBER
from .kernels import matches
from .marks import WORDS

_MEAN = r"(?i)\s*(average|avg|mean):?\s*"
TOTAL = rf"{_MEAN}|\s*(grand |sub-?)?(totals?|sum|summe|gesamt|totale|totaal|somme|suma)\b.*"
"""The label of a row of totals."""

_DECORATED = rf"[(<>~≈≤≥$€£¥\s+-]*{NUMBER}\s*([)%$€£¥*+-]|CR|DR)*"
_PLACEHOLDER = r"[-–—?.*/]+|#[A-Z/0]+[!?]"  # noqa: RUF001
_FEW = 2
"""Cells of text that are taken for strays among numbers, whatever they say."""


@dataclass
class Tally:
    """What a column has in a file without a class, where one word would make it all text."""

    numbers: int = 0
    texts: int = 0
    has_codes: bool = False
    has_words: bool = False
    """Whether some text is neither a decorated number nor a placeholder."""
    starts_with_text: bool = False
    first: str = ""
    """The first cell of text, and its line."""

    def add(self, cells: pa.Array, lines: Sequence[int]) -> None:
        """Count the cells of the next rows."""
        if self.has_words and self.texts > _FEW:
            return
        text = pc.utf8_trim_whitespace(cells)
        is_number = matches(text, NUMBER)
        is_text = ~is_number if is_number.all() else ~(is_number | matches(text, f"|{WORDS}"))
        if is_text.any():
            self.has_words |= not matches(
                text.filter(is_text), f"{_DECORATED}|{_PLACEHOLDER}"
            ).all()
            if not self.texts and not (self.has_words and is_text.sum() > _FEW):
                at = int(is_text.argmax())
                self.starts_with_text = not (self.numbers or is_number[:at].any())
                self.first = f"line {lines[at]} has {brief(text[at].as_py())}"
        self.has_codes |= bool(matches(cells, CODE).any())
        self.numbers += int(is_number.sum())
        self.texts += int(is_text.sum())

    def check(self, name: str) -> None:
        """Refuse a column of numbers with stray text."""
        is_few = self.texts <= _FEW and self.texts < self.numbers + self.starts_with_text
        if self.numbers and self.texts and not self.has_codes and (is_few or not self.has_words):
            fix = (
                "Remove that row if it is not data"
                if self.has_words
                else "Write a plain number or NA"
            )
            raise Damage(
                f"{self.first} among the numbers of the column {brief(name)}. {fix}, "
                "or load the file with a class in which the column is NonTensor[str]"
            )


def label_of_totals(table: Table) -> str | None:
    """The cell of a table's last row that calls it a total."""
    row = pa.concat_arrays([cells[-1:] for cells in table.columns.values()])
    labels = row.filter(matches(row, TOTAL))
    return str(labels[0]) if len(labels) else None


def check_totals(
    last: Table, label: str, tables: Iterable[Table], read: Callable[[pa.Array], object]
) -> None:
    """Refuse a last row that alone has such a label, if it has the sum or the mean of a column."""
    sums, rows, labels = dict.fromkeys(last.columns, 0.0), 0, 0
    for table in tables:
        rows += table.count
        for name, cells in table.columns.items():
            labels += pc.sum(pc.equal(cells, label), min_count=0).as_py()
            sums[name] = sums.get(name, 0.0) + _sum(cells, read)
    for name, cells in last.columns.items() if rows > 1 and labels == 1 else ():
        own = _sum(cells[-1:], read)
        above = sums[name] - own
        # Each row may have been rounded to the digits that the last one shows.
        digits = len(re.sub(r"^[^.,]*[.,]?", "", str(cells[-1]).strip()))
        is_mean = re.fullmatch(_MEAN, label)
        slack = rows * 0.1**digits / 2 if digits or is_mean else 0
        if own and math.isclose(own * (rows - 1 if is_mean else 1), above, abs_tol=slack):
            raise Damage(
                f"line {last.lines[last.count - 1]} has {brief(label)}, and its "
                f"{brief(name[0])} sums up the rows above it. Remove that row"
            )


def _sum(cells: pa.Array, read: Callable[[pa.Array], object]) -> float:
    with contextlib.suppress(ValidationError):
        numbers = read(cells)
        if isinstance(numbers, pa.DoubleArray):
            return float(pc.sum(numbers.filter(pc.is_finite(numbers)), min_count=0).as_py())
    return math.nan
