"""Square brackets: keys, and every index that torch takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter, methodcaller
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, TypeAlias, TypeVar, overload

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from .._compat import is_compiling
from .._keys import NestedKey, is_key, nest, to_path
from .._leaves import Index, Leaf, Names, Rebatch, run
from .._leaves.dense import innermost
from .._schema import UNSET
from .._storage import Mode
from .core import Core, entries_of
from .entries import Entries
from .shortcuts import put_quickly, rows_quickly, set_quickly
from .views import Indexed, Selection
from .writes import ASSIGNING, BINDING

if TYPE_CHECKING:
    from .collection import TensorCollection

_Item: TypeAlias = (
    SupportsIndex | slice | EllipsisType | Tensor | np.ndarray[Any, Any] | list[Any] | range | None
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
                return self._value_at((index,), False)
            return self._value(index, entry, False) if isinstance(entry, Leaf) else entry
        if batch := self._batch:  # the commonest indices need no parsing
            if (kind is int or kind is slice) and (rows := rows_quickly(self, index)) is not None:
                return rows
            if kind is int:
                return self._rebatch(Rebatch(itemgetter(index), _without_first), batch[1:])
            if kind is slice:
                return self._rebatch(Rebatch(itemgetter(index)))
            if kind is Tensor and index.dtype is torch.int64 and index.ndim == 1 and index.is_cpu:
                return self._rows_at(index)
        if is_key(index):
            return self._value_at(to_path(index), False)
        parsed = Index.parse(index, self._batch)
        picked = self._rebatch(parsed.rebatch())
        return self._selected(picked, parsed.detached()) if parsed.is_mask else picked

    def _rows_at(self, index: Tensor) -> Self:
        batch = (index.numel(),) + self._batch[1:]
        if not is_compiling():
            try:  # quicker, but it takes no negative positions, and no index from another device
                select = methodcaller("index_select", 0, index)
                return self._rebatch(Rebatch(select, copies=True), batch)
            except (IndexError, RuntimeError):
                pass
        return self._rebatch(Rebatch(itemgetter(index), copies=True), batch)

    def __getitems__(self, indices: Sequence[int]) -> Self:
        """The rows of a `DataLoader`'s batch, in one call."""
        return self[torch.as_tensor(indices, dtype=torch.int64)]

    def __setitem__(self, index: NestedKey | RowIndex, value: Any, /) -> None:
        """Bind a key, or write rows in place from a record, a mapping or a number."""
        if type(index) is not str and not is_key(index):
            self._set_rows(index, value)
        elif not set_quickly(self, index, value):
            run(self._bind(nest([(index, value)]), ASSIGNING))

    def _set_rows(self, index: Any, rows: Any) -> None:
        if isinstance(rows, Core) and put_quickly(self, index, rows):
            return
        if type(rows) is list and isinstance(innermost(rows), Core):
            rows = self._listed_records(rows)
        run(self._put_rows(Index.parse(index, self._batch).detached(), rows, _ROW_WRITE))

    @property
    def at(self) -> At[Self]:
        """`record.at[index]` is a live, writable view of some rows, for every kind of index."""
        return At(self)

    def _at(self, index: Index) -> Any:
        return Indexed.view(self, index)

    def _selected(self, snapshot: Any, index: Index) -> Any:
        """The rows that were just read at a mask, tied to this record."""
        return Selection.tie(snapshot, self, index)

    def get_at(self, key: NestedKey, index: RowIndex, default: Any = UNSET) -> Any:
        """Some rows of the value at a key."""
        path = to_path(key)
        if not self._has(path):
            return self._get(path, default)
        if self._is_remote:
            return self._at(Index.parse(index, self._batch))._value_at(path, False)
        return self._kept([path], True, True)[index]._value_at(self._stored_path(path), False)

    def set_at_(self, key: NestedKey, value: Any, index: RowIndex) -> Self:
        """Copy a value into some rows of an entry."""
        return self._write_at(nest([(key, value)]), index)

    def update_at_(
        self,
        input_dict_or_td: Mapping[Any, Any] | TensorCollection,
        idx: RowIndex,
        *,
        keys_to_update: Sequence[NestedKey] | None = None,
    ) -> Self:
        """Copy values into some rows of existing entries."""
        return self._write_at(self._only(entries_of(input_dict_or_td), keys_to_update), idx)

    def copy_at_(self, tensordict: TensorCollection, idx: RowIndex) -> Self:
        """The same as `update_at_`."""
        return self._write_at(tensordict, idx)

    def _write_at(self, values: Any, index: Any) -> Self:
        run(self._put_rows(Index.parse(index, self._batch).detached(), values, BINDING))
        return self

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
        return self._record._at(rows)  # type: ignore[no-any-return]

    def __setitem__(self, index: RowIndex, value: Any, /) -> None:
        self._record._set_rows(index, value)
