"""The values behind a `Rows` and its views: a list, or encoded values that stand for one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from .._base.torch import has_storage
from .._base.torch.backports import listed
from .._values.encoded import Decoded, Encoded, Positions, in_form_of

Values: TypeAlias = list[Any] | Encoded
"""One for each row, counting through the batch."""


class Page:
    """Values, out of the sight of Dynamo, which would recompile whenever one differs."""

    __slots__ = ("items",)

    def __init__(self, items: Values) -> None:
        self.items = items

    def decode(self) -> list[Any]:
        """The values as the list that they are from here on."""
        if isinstance(self.items, Encoded):
            self.items = in_form_of([self.items], self.items.decode())
        return self.items

    def read(self, places: Tensor) -> list[Any]:
        """The values at these places. An edit of one is an edit of the page."""
        items = self.items
        if isinstance(items, Encoded):
            if not items.is_editable:
                return items.pick(_numbers(places))
            items = self.decode()
        return [items[at] for at in places.reshape(-1).tolist()]

    def share(self) -> None:
        """Prepare for others to hold the very values that the page does."""
        if isinstance(self.items, Encoded) and self.items.is_editable:
            self.decode()

    def take(self, places: Tensor, *, lend: bool = False) -> Values:
        """The same, encoded if the page is: in memory of their own, unless it may `lend` all."""
        items = self.items
        if not isinstance(items, Encoded):
            values = [items[at] for at in places.reshape(-1).tolist()]
            return Decoded(values, items.form) if type(items) is Decoded else values
        rows = _numbers(places)
        is_lent = lend and len(rows) == len(items) and (rows == np.arange(len(rows))).all()
        return items if is_lent else items.take(rows)


class JoinedPage(Page):
    """A join that compiled code has put off: the values at some places of some pages."""

    __slots__ = ("_joined", "_sources")

    def __init__(self, sources: list[tuple[Page, Tensor]]) -> None:
        self._sources = sources
        self._joined: Values = []

    @property
    def items(self) -> Values:
        """The values, which are picked on first use."""
        if self._sources:
            self.items = end_to_end([page.take(places) for page, places in self._sources])
        return self._joined

    @items.setter
    def items(self, items: Values) -> None:
        self._joined, self._sources = items, []


class Cells:
    """The page that a `Rows` and its views share.

    Compiled code cannot pick objects by a tensor's values, so there a copy is put off: it borrows
    the page, and the first eager use of either side separates the two.
    """

    __slots__ = ("borrowed", "fixed", "is_copy", "lent", "page")

    def __init__(self, items: Values | Page, borrowed: bool = False) -> None:
        self.page = items if isinstance(items, Page) else Page(items)
        self.borrowed = borrowed
        self.lent = False
        self.fixed = False
        """The record's tensors are in a file or shared, where a write to these would not show."""
        self.is_copy = False
        """They stand for another container's, which a write to a view of these would not reach."""

    def for_view(self) -> Cells:
        """The cells of a view."""
        if not self.is_copy:
            return self
        cells = Cells(self.page)
        cells.fixed = True
        return cells

    def write(self, places: list[int], values: list[Any]) -> None:
        """Put a value at each place."""
        if self.lent:
            lent = self.page.items
            self.page, self.lent = Page(in_form_of([lent], list(lent))), False
        items = self.page.decode()
        for at, value in zip(places, values, strict=True):
            items[at] = value


class Relayed(Cells):
    """Values that were gathered from elsewhere, and pass each write on to there."""

    __slots__ = ("_send",)

    def __init__(self, items: list[Any], send: Callable[[list[int], list[Any]], None]) -> None:
        """`send` takes the places that are written, and all the values as they are to be."""
        super().__init__(items)
        self._send = send

    def write(self, places: list[int], values: list[Any]) -> None:
        after = Cells(list(self.page.decode()))
        after.write(places, values)
        self._send(places, after.page.decode())
        super().write(places, values)


def end_to_end(parts: Sequence[Values]) -> Values:
    """The values of all parts, encoded if those that have any are encoded alike."""
    first, *others = [part for part in parts if len(part)] or parts[:1]
    if isinstance(first, Encoded) and all([type(part) is type(first) for part in others]):
        joined = first.join(others)
        if joined is not None:
            return joined
    return in_form_of(parts, [item for part in parts for item in part])


def _numbers(places: Tensor) -> Positions:
    flat = places.reshape(-1)  # which has no storage inside torch.func's transforms
    return flat.numpy() if has_storage(flat) else np.array(listed(flat), np.int64)
