"""The writes that are computed from what a record holds. On a store, none undoes another's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from torch import Tensor
from typing_extensions import Self

from .._base.keys import Path
from .._leaves import Index, Step
from .._storage.views import Indexed, Live
from .masking import Masking
from .pointwise import Function, Options
from .record import Record
from .rekeying import Rekeying
from .storage import Mode

T = TypeVar("T")


class Revising(Masking, Rekeying):
    """Each is made in the ordinary way, and again if others have changed a store meanwhile."""

    __slots__ = ()

    def _combine_in_place(
        self, fn: Function, operands: Sequence[Any], options: Options, mode: Mode
    ) -> list[Step]:
        if not _is_contended(self):
            return super()._combine_in_place(fn, operands, options, mode)
        return self._revised(partial(super()._combine_in_place, fn, operands, options, mode))

    def _moves(self, moves: Mapping[Path, Path], overwriting: bool) -> list[Step]:
        return self._revised(partial(super()._moves, moves, overwriting))

    def _merge_tensors(self, join: Any, keys: Any, out_key: Any, dim: int, keep: bool) -> Self:
        return self._undisturbed(partial(super()._merge_tensors, join, keys, out_key, dim, keep))

    def masked_fill_(self, mask: Tensor, value: complex) -> Self:
        """`masked_fill`, in place."""
        if isinstance(mask, Tensor) and mask.shape == self._batch[: mask.ndim]:
            return super().masked_fill_(mask, value)  # whole rows, whatever they held
        return self._undisturbed(partial(super().masked_fill_, mask, value))

    def _put_rows(self, index: Index, rows: Any, mode: Mode) -> list[Step]:
        if isinstance(rows, Record) and _is_contended(rows):
            from .._store.revisions import is_assigned_to_itself

            if is_assigned_to_itself(self, index, rows):
                return []
        return super()._put_rows(index, rows, mode)

    def _revised(self, stage: Callable[[], list[Step]]) -> list[Step]:
        """Stage a write that reads this record. A local one leaves that to its nested records."""
        if not _is_contended(self):
            return stage()
        from .._store.revisions import revised

        return revised(self, _contended_in(self), stage)

    def _undisturbed(self, write: Callable[[], T]) -> T:
        """Carry out a write that reads this record, and any store that is nested in it."""
        if not (storages := _contended_in(self)):
            return write()
        from .._store.revisions import undisturbed

        return undisturbed(storages, write)


def behind(record: Any) -> Any:
    """The record that a live view stands on; any other is itself."""
    while type(record._data) is not dict and isinstance(record._data, (Indexed, Live)):
        record = record._data._source
    return record


def _is_contended(record: Record) -> bool:
    if type(record._data) is dict:
        return False
    storage = behind(record)._data
    return type(storage) is not dict and storage.is_contended


def _contended_in(record: Record) -> list[Any]:
    """The storages through which a record's values come from stores."""
    record = behind(record)
    own = [record._data] if _is_contended(record) else []
    children = [] if record._is_remote else record._children()
    return own + [storage for child in children for storage in _contended_in(child)]
