"""A list of rows that passes assignments on to where the rows are."""

from __future__ import annotations

import abc
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

from .._base.errors import mismatch


class LinkedList(list[Any], metaclass=abc.ABCMeta):
    """What `tolist(as_linked_list=True)` gives: assigning to an item writes that row too.

    Any other change, such as `append` or `sort`, is to the list alone, and its items can then no
    longer be assigned to. Every `Rows` counts as an instance.
    """

    def __init__(self, values: Iterable[Any] = (), td: Any = None) -> None:
        """`td` is the record, or the per-row values, that has a row for each of `values`."""
        super().__init__(values)
        self._link(td, ())

    def _link(self, target: Any, prefix: tuple[int, ...]) -> None:
        self._target, self._prefix = target, prefix
        if target is not None and len(prefix) + 1 < len(target.shape):
            for at, values in enumerate(self):
                inner = LinkedList(values)
                inner._link(target, (*prefix, at))
                super().__setitem__(at, inner)
        self._in_order = tuple(self)

    def tolist(self) -> list[Any]:
        """The same items in ordinary lists."""
        return [item.tolist() if type(item) is LinkedList else item for item in self]

    def __setitem__(self, index: Any, value: Any) -> None:
        if self._target is None:
            return super().__setitem__(index, value)
        if len(self) != len(self._in_order) or not all(map(operator.is_, self, self._in_order)):
            hint = "Call tolist() for a list of your own"
            raise mismatch("a LinkedList with an item for each row", "one that has changed", hint)
        value = list(value) if isinstance(index, slice) else value
        if isinstance(index, slice) and len(value) != len(self[index]):
            raise mismatch(f"{len(self[index])} values, one for each row", str(len(value)))
        self._target[(*self._prefix, index)] = value
        super().__setitem__(index, value)
        self._link(self._target, self._prefix)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return list, (self.tolist(),)

    def __repr__(self) -> str:
        return f"LinkedList({self.tolist()!r})"
