"""Choosing between values by a mask."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._api.arithmetic import matched
from .._base.errors import mismatch
from .._leaves import Entry, Index, Join, Leaf, as_leaf, describe, run
from .._leaves.dense import from_number
from .._leaves.ops import broadcasts, positions
from .entries import Entries
from .pointwise import Pointwise
from .record import Record, holds_values, new, unsupported
from .writes import BINDING

if TYPE_CHECKING:
    from .._api.collection import TensorCollection


class Masking(Pointwise, Entries):
    """A mask lines up with the first dimensions, unlike an operand of arithmetic."""

    __slots__ = ()

    def masked_select(self, mask: Tensor) -> Self:
        """A copy of the rows that a boolean mask marks."""
        return self._rebatch(Index.parse(_checked(mask), self._batch).rebatch())

    def masked_fill(self, mask: Tensor, value: complex) -> Self:
        """A copy in which every tensor has `value` where the mask is true."""
        return self._where(~_checked(mask), value)

    def masked_fill_(self, mask: Tensor, value: complex) -> Self:
        """`masked_fill`, in place."""
        marks_rows = not _checked(mask).is_nested and mask.shape == self._batch[: mask.ndim]
        if marks_rows and not _has_uneven(self):
            run(self._put_rows(Index.parse(mask, self._batch), _filling(self, value), BINDING))
            return self
        return self._write(self._where(~mask, value))

    def where(
        self,
        condition: Tensor,
        other: TensorCollection | Tensor | complex,
        *,
        out: TensorCollection | None = None,
        pad: float | None = None,
        update_batch_size: bool = False,
    ) -> Self:
        """This record where the condition is true, and `other` elsewhere.

        Args:
            condition: A mask. If it has more dimensions than the batch, every tensor needs them.
            other: A record, whose ragged and per-row values are chosen too, or a number or tensor.
            out: A record to update with the result, and return.
            pad: Stands in for a tensor that only one of the records has.
            update_batch_size: Let a plain `out` take the result's batch size and entries.
        """
        record = self
        if pad is not None and isinstance(other, Record):
            record, other = (
                matched(self, other, pad, promoting=False),
                matched(other, self, pad, promoting=False),
            )
        if isinstance(other, Record):
            record = record._widened([other])
        result = record._where(_checked(condition), other)
        return result if out is None else out._receive(result, update_batch_size)  # type: ignore[return-value]

    def _where(self, condition: Tensor, other: Any) -> Self:
        [other] = self._lined_up([other]) if isinstance(other, Record) else [other]
        rank = len(self._batch)
        head = (*condition.shape[:rank], *[1] * (rank - condition.ndim))
        if not broadcasts(head, self._batch):
            raise mismatch(f"a mask that starts with {list(self._batch)}", describe(condition))

        def choose(key: str, entry: Entry) -> Entry:
            theirs = other._data.get(key, entry) if isinstance(other, Record) else other
            try:
                if isinstance(entry, Masking):
                    return entry._where(condition, theirs)
                return self._chosen(condition, as_leaf(entry), theirs, isinstance(other, Record))
            except RuntimeError as error:
                raise unsupported(entry, error) from error

        data = self._compute(choose, self._batch)
        return new(type(self), data, self._batch, self._derived_traits())._rechecked()

    def _chosen(self, condition: Tensor, leaf: Leaf, theirs: Any, is_entry: bool) -> Entry:
        batch, payload = self._batch, leaf._payload()
        if is_entry and leaf._kind != "tensor":  # whole rows, from the two laid end to end
            both = leaf._join([leaf, theirs], Join(0, stacking=True), [batch, batch])
            if both._extent() is None:
                return both._map(Tensor.clone)
            flags = condition[(..., *[None] * (len(batch) - condition.ndim))].expand(batch).cpu()
            places = torch.unravel_index(positions(batch), batch) if batch else ()
            return both._rebatch(Index(((~flags).long()[...], *places), (2, *batch)).rebatch())
        if payload is None or leaf._extent() is None:
            return leaf._map(Tensor.clone)
        if is_entry:
            theirs = leaf._operand(theirs, batch)
        elif not isinstance(theirs, Tensor):
            theirs = from_number(theirs, payload.dtype, payload.device)
        elif theirs.ndim:
            theirs = leaf._spread(theirs)
        mask = leaf._spread(condition.to(payload.device))
        if mask.ndim > payload.ndim:
            raise mismatch(f"a shape that starts with {list(condition.shape)}", leaf._describe())
        return leaf._with_payload(torch.where(mask, payload, theirs))


def _has_uneven(record: Record) -> bool:
    """Whether it is or holds a lazy stack whose members differ, which one dict cannot fill."""
    return any([as_leaf(entry)._kind == "uneven" for _, entry in record._walk()])


def _filling(record: Record, value: complex) -> dict[str, Any]:
    """A number for every tensor that has rows."""
    return {
        key: _filling(entry, value) if isinstance(entry, Record) else value
        for key, entry in record._data.items()
        if holds_values(entry) and as_leaf(entry)._extent() is not None
    }


def _checked(mask: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype is not torch.bool:
        raise TypeError(f"a mask must be a boolean tensor, not {describe(mask)}")
    return mask
