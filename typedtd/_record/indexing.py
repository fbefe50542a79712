"""Square brackets: keys, and every index that torch takes."""

from __future__ import annotations

from collections.abc import Iterator
from operator import itemgetter
from types import EllipsisType
from typing import Any, Generic, SupportsIndex, TypeAlias, TypeVar, overload

import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import Self, Unpack

from .._keys import NestedKey, is_key, nest, to_path
from .._leaves import Index, Leaf, Names, Rebatch, describe, run
from .._storage import Mode
from .core import read
from .entries import Entries
from .views import Indexed, Selection
from .writes import ASSIGNING

_Item: TypeAlias = (
    SupportsIndex | slice | EllipsisType | Tensor | NDArray[Any] | list[Any] | range | None
)
RowIndex: TypeAlias = _Item | tuple[_Item | tuple[int, ...], ...]
"""Whatever addresses rows, as opposed to a key."""

_Record = TypeVar("_Record", bound="Indexing")

_ROW_WRITE = Mode(whole_rows=True, creating=True)


def _without_first(names: Names) -> Names:
    return names[1:]


class Indexing(Entries):
    """Indices address batch dimensions only, and reach every field."""

    __slots__ = ()

    @overload
    def __getitem__(self, index: str | tuple[str, Unpack[tuple[NestedKey, ...]]], /) -> Any: ...
    @overload
    def __getitem__(self, index: RowIndex, /) -> Self: ...
    @overload
    def __getitem__(self, index: NestedKey, /) -> Any: ...
    def __getitem__(self, index: Any, /) -> Any:
        """The value at a key, or the rows at an index.

        As with tensors, integers and slices give views, and index tensors give copies. A boolean
        mask gives a copy whose assignments and in-place methods also write to this record.
        """
        kind = type(index)
        if kind is str:
            try:
                entry = self._data[index]
            except KeyError:
                entry = self._find((index,))
            return entry._read() if isinstance(entry, Leaf) else entry
        if batch := self._batch:  # the commonest indices need no parsing
            if kind is int:
                return self._rebatch(Rebatch(itemgetter(index), _without_first), batch[1:])
            if kind is slice:
                return self._rebatch(Rebatch(itemgetter(index)))
            if kind is Tensor and index.dtype is torch.int64 and index.ndim == 1 and index.is_cpu:
                return self._rebatch(
                    Rebatch(itemgetter(index), copies=True), (index.numel(),) + batch[1:]
                )
        if is_key(index):
            return read(self._find(to_path(index)))
        rows = Index.parse(index, self._batch)
        picked = self._rebatch(rows.rebatch())
        return Selection.tie(picked, self, rows.detached()) if rows.is_mask else picked

    def __setitem__(self, index: NestedKey | RowIndex, value: Any, /) -> None:
        """Bind a key, or write rows in place from a record, a mapping or a number."""
        if is_key(index):
            run(self._bind(nest([(index, value)]), ASSIGNING))
        else:
            run(self._put_rows(Index.parse(index, self._batch), value, _ROW_WRITE))

    @property
    def at(self) -> At[Self]:
        """`record.at[index]` is a live, writable view of some rows, for every kind of index."""
        return At(self)

    def masked_select(self, mask: Tensor) -> Self:
        """An independent copy of the rows that a boolean mask marks."""
        if not isinstance(mask, Tensor) or mask.dtype is not torch.bool:
            raise TypeError(f"a mask must be a boolean tensor, not {describe(mask)}")
        return self._rebatch(Index.parse(mask, self._batch).rebatch())

    def __len__(self) -> int:
        return self._batch[0] if self._batch else 0

    def __iter__(self) -> Iterator[Self]:
        if not self._batch:
            raise TypeError("a record of batch size [] has no rows to iterate over; see keys()")
        return (self[row] for row in range(self._batch[0]))

    def __bool__(self) -> bool:
        raise RuntimeError("a record is neither true nor false; use len(), all() or `is None`")


class At(Generic[_Record]):
    """What `record.at` gives. Index it."""

    __slots__ = ("_record",)

    def __init__(self, record: _Record) -> None:
        self._record = record

    def __getitem__(self, index: RowIndex, /) -> _Record:
        rows = Index.parse(index, self._record._batch).detached()
        return Indexed.view(self._record, rows)  # type: ignore[no-any-return]

    def __setitem__(self, index: RowIndex, value: Any, /) -> None:
        run(self._record._put_rows(Index.parse(index, self._record._batch), value, _ROW_WRITE))
