"""Rows and cells that are not data: totals, units, and numbers that only people can read."""

from __future__ import annotations

import contextlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...._base.errors import ValidationError, brief
from ...._base.keys import Path
from ...damage import Damage
from ...table import Table
from .cells import CODE, NUMBER
from .kernels import matches
from .marks import WORDS

_MEAN = r"(?i:\s*(average|avg|mean)\s*:?\s*)"
_SUMS = "totals?|sum|summe|gesamt(summe)?|totale|totaal|somme|suma"
TOTAL = rf"{_MEAN}|(?i:\s*(grand |sub-?)?({_SUMS})\s*:?\s*)"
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


def label_of_totals(table: Table) -> tuple[Path, str] | None:
    """The column and the cell in which a table's last row is called a total."""
    row = pa.concat_arrays([cells[-1:] for cells in table.columns.values()])
    found = matches(row, TOTAL)
    at = int(found.argmax())
    return (list(table.columns)[at], str(row[at])) if found.any() else None


@dataclass
class _Sum:
    """The numbers of a column, in the rows that are not called totals."""

    total: float = 0
    count: int = 0
    least: float = math.inf
    most: float = -math.inf
    is_whole: bool = True

    def add(self, numbers: NDArray[np.float64]) -> None:
        numbers = numbers[np.isfinite(numbers)]
        self.total += float(numbers.sum())
        self.count += len(numbers)
        self.least, self.most = numbers.min(initial=self.least), numbers.max(initial=self.most)
        self.is_whole &= bool((numbers % 1 == 0).all())

    def explains(self, label: str, cell: str, number: float) -> bool:
        """Whether a cell has the sum or the mean, in a way that chance would hardly give."""
        is_mean = bool(re.fullmatch(_MEAN, label))
        is_constant = self.least == self.most and (is_mean or self.count == 1)
        if is_constant or not (number and self.total):
            return False
        digits = len(re.sub(r"^[^.,]*[.,]?", "", cell.strip()))
        half = 0.1**digits / 2
        # The rows may be rounded as this cell is. Their errors mostly cancel.
        drift = half * min(self.count, 2 * self.count**0.5) if digits and not self.is_whole else 0
        if not is_mean:
            slack = drift + half if digits else 0
            return math.isclose(number, self.total, abs_tol=slack)
        # In lower case it is as often the name of a method, so a near miss or a tie is not enough.
        slack = half * 0.999 * bool(digits) if label.islower() else half + drift / self.count
        return math.isclose(number, self.total / self.count, abs_tol=slack * 1.000001)


def check_totals(column: Path, tables: Iterable[Table], read: Callable[[pa.Array], object]) -> None:
    """Refuse a row at the end that alone has its label in a column, if it sums up another."""
    sums: dict[Path, _Sum] = defaultdict(_Sum)
    labels: Counter[str] = Counter()
    ending: dict[str, tuple[Table, int]] = {}
    for table in tables:
        cells = table.columns.get(column, pa.repeat("", table.count))
        is_data = ~matches(cells, TOTAL)
        labels.update(cells.filter(~is_data).to_pylist())
        start = int(np.flatnonzero(is_data).max(initial=-1)) + 1
        if start:
            ending.clear()
        ending |= {label: (table, at) for at, label in enumerate(cells[start:].to_pylist(), start)}
        for name, cells in table.columns.items():
            sums[name].add(_numbers(cells.filter(is_data), read))
    for label, (table, at) in ending.items():
        for name, cells in table.columns.items() if labels[label] == 1 else ():
            [number] = _numbers(cells[at : at + 1], read)
            if sums[name].explains(label, str(cells[at]), number):
                raise Damage(
                    f"line {table.lines[at]} has {brief(label)}, and its {brief(name[0])} sums up "
                    "the rows above it. Remove that row, or if it is data move it above them"
                )


def _numbers(cells: pa.Array, read: Callable[[pa.Array], object]) -> NDArray[np.float64]:
    """NaN for a cell that is no number."""
    found = np.full(len(cells), math.nan)
    is_number = matches(cells, rf"\s*{NUMBER}\s*")
    with contextlib.suppress(ValidationError):
        if is_number.any() and isinstance(numbers := read(cells.filter(is_number)), pa.DoubleArray):
            found[is_number] = numbers.to_numpy()
    return found
