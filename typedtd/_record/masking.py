"""The primitive that chooses between values by a mask."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import mismatch
from .._leaves import Entry, Index, Join, as_leaf, describe
from .._leaves.dense import from_number
from .._leaves.ops import broadcasts, positions
from .base import RecordBase
from .pointwise import PointwisePrimitives
from .state import new, unsupported


class MaskPrimitives(PointwisePrimitives):
    """A mask lines up with the first dimensions, unlike an operand of arithmetic."""

    __slots__ = ()

    def _choose_where(self, condition: Tensor, other: Any) -> Self:
        [other] = self._line_up([other]) if isinstance(other, RecordBase) else [other]
        rank = len(self._batch)
        head = (*condition.shape[:rank], *[1] * (rank - condition.ndim))
        if not broadcasts(head, self._batch):
            raise mismatch(f"a mask that starts with {list(self._batch)}", describe(condition))

        def choose(key: str, entry: Entry) -> Entry:
            theirs = other._data.get(key, entry) if isinstance(other, RecordBase) else other
            try:
                if isinstance(entry, MaskPrimitives):
                    return entry._choose_where(condition, theirs)
                return self._choose_entry(condition, entry, theirs, isinstance(other, RecordBase))
            except RuntimeError as error:
                raise unsupported(entry, error) from error

        data = self._compute(choose, self._batch)
        return new(type(self), data, self._batch, self._derived_traits())._recheck()

    def _choose_entry(self, condition: Tensor, entry: Entry, theirs: Any, is_entry: bool) -> Entry:
        leaf = as_leaf(entry)
        batch, payload = self._batch, leaf._payload()
        if is_entry and not isinstance(entry, Tensor):  # whole rows, from the two laid end to end
            both = leaf._join([leaf, theirs], Join(0, stacking=True), [batch, batch])
            if both._extent() is None:
                return both._map(Tensor.clone)
            flags = condition[(..., *[None] * (len(batch) - condition.ndim))].expand(batch).cpu()
            places = torch.unravel_index(positions(batch), batch) if batch else ()
            return both._rebatch(Index(((~flags).long()[...], *places), (2, *batch)).rebatch())
        if payload is None or leaf._extent() is None:
            return leaf._map(Tensor.clone)
        if is_entry:
            theirs = leaf._line_up_entry(theirs, batch)
        elif not isinstance(theirs, Tensor):
            theirs = from_number(theirs, payload.dtype, payload.device)
        elif theirs.ndim:
            theirs = leaf._spread(theirs)
        mask = leaf._spread(condition.to(payload.device))
        if mask.ndim > payload.ndim:
            raise mismatch(f"a shape that starts with {list(condition.shape)}", leaf._describe())
        return leaf._with_payload(torch.where(mask, payload, theirs))
