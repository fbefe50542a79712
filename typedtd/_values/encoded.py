"""Many values in a form that is not Python objects, and that is decoded only when read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from .types import ValueType

Positions: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]
"""Row numbers in one dimension. They may repeat, and none is negative."""


class Encoded:
    """Stands for a list of values, one for each row. It never changes."""

    __slots__ = ()

    @property
    def is_editable(self) -> bool:
        """Whether a value could be changed in place, as a list can. Rows keep those once read."""
        return True

    def __len__(self) -> int:
        raise NotImplementedError

    def take(self, positions: Positions) -> Encoded:
        """These rows, in memory of their own."""
        raise NotImplementedError

    def join(self, others: Sequence[Any]) -> Encoded | None:
        """These rows and then those of others of this class; None if they have no common form."""
        raise NotImplementedError

    def decode(self) -> list[Any]:
        """Every value."""
        raise NotImplementedError

    def is_surely(self, declared: ValueType) -> bool:
        """Whether the form alone shows that every value is of a type."""
        raise NotImplementedError

    def emptied(self) -> Encoded:
        """No rows, in this form."""
        return self.take(np.zeros(0, np.int64))

    def pick(self, positions: Positions) -> list[Any]:
        """The values of these rows."""
        return self.take(positions).decode()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.decode())

    def __getitem__(self, row: int) -> Any:
        return self.pick(np.array([range(len(self))[row]], np.int64))[0]


class Decoded(list[Any]):
    """Values that were encoded, and may have been edited since. Writers try that form first."""

    __slots__ = ("form",)

    def __init__(self, values: Iterable[Any], form: Encoded) -> None:
        super().__init__(values)
        self.form = form
        """It has no rows."""


def in_form_of(sources: Iterable[Any], values: list[Any]) -> list[Any]:
    """Values that were taken from others, with the form of the first of those that has one."""
    for source in sources:
        if isinstance(source, Decoded):
            return Decoded(values, source.form)
        if isinstance(source, Encoded):
            return Decoded(values, source.emptied())
    return values
