"""Dimension names."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

from typing_extensions import Self

from .._base.errors import mismatch, suggest
from .._record import Record


class Naming(Record):
    """Names follow every operation, and reach nested records."""

    __slots__ = ()

    @property
    def names(self) -> list[str | None]:
        """A name, or None, for each batch dimension."""
        return list(self._all_names())

    @names.setter
    def names(self, names: Sequence[str | None] | None) -> None:
        self._rename(names)

    def rename(self, *names: str | None, **rename_map: str | None) -> Self:
        """A shallow copy with other names: all of them, some by keyword, or with `None` none."""
        record: Self = self._copy()
        record._rename(self._renamed(names, rename_map))
        return record

    def rename_(self, *names: str | None, **rename_map: str | None) -> Self:
        """`rename`, in place."""
        self._rename(self._renamed(names, rename_map))
        return self

    def _renamed(self, names: tuple[Any, ...], changes: dict[str, Any]) -> Any:
        own = self._all_names()
        if names and changes:
            raise TypeError("give all the names, or some by keyword, but not both")
        for old in changes:
            if old not in own:
                hint = suggest(old, filter(None, own))
                raise mismatch(f"one of the names {list(own)}", repr(old), hint)
        if changes:
            return [changes.get(name or "", name) for name in own]
        return None if names == (None,) else names

    def refine_names(self, *names: str | EllipsisType | None) -> Self:
        """Name dimensions that have no name, in place. `...` stands for those left as they are."""
        own, given = self._all_names(), list(names)
        if ... in given:
            at = given.index(...)
            given[at : at + 1] = own[at : len(own) - (len(given) - at - 1)]
        if len(given) != len(own) or any(
            [old not in (None, new) for old, new in zip(own, given, strict=True)]
        ):
            raise mismatch(f"names that refine {list(own)}", str(list(names)))
        self._rename(given)  # type: ignore[arg-type]
        return self
