"""Copies."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from typing_extensions import Self

from .._record import Record

if TYPE_CHECKING:
    from .collection import TensorDict


class Conversion(Record):
    """None of these methods runs `__post_init__` again."""

    __slots__ = ()

    def clone(self, recurse: bool = True) -> Self:
        """A copy of every tensor and editable value; without `recurse`, the same as `copy()`."""
        return self._transferred(torch.clone) if recurse else self.__copy__()

    def copy(self) -> Self:
        """New records, nested ones too, around the same tensors."""
        return self.__copy__()

    def __copy__(self) -> Self:
        return self._copy()  # type: ignore[no-any-return]

    def contiguous(self) -> Self:
        """An ordinary record of contiguous tensors, which copies only those that it must."""
        if type(self._data) is not dict and (block := self._storage.block):
            return block.unpacked(self._derived_traits())  # type: ignore[no-any-return]
        return self._densified(torch.strided)._map(Tensor.contiguous)  # type: ignore[no-any-return]

    def densify(self, layout: torch.layout = torch.strided) -> Self:
        """The record with its lazy stacks, at any depth, stacked.

        With `torch.jagged`, what differs in length between the members becomes ragged: a batch
        dimension, or a field of a record that is then plain.
        """
        return self._densified(layout)  # type: ignore[no-any-return]

    def to_tensordict(self) -> TensorDict:
        """A copy of every tensor, in plain records."""
        return self._densified(torch.strided)._map(torch.clone)._copy(plain=True)  # type: ignore[no-any-return]
