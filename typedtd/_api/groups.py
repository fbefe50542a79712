"""Grouping rows by a key, and giving what is computed for a group back to its rows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.errors import mismatch, plural
from .._leaves import Entry, Shape, as_leaf, describe
from .._leaves.dense import is_dense
from .._leaves.ops import bad_rows


class Groups:
    """What `groups` gives: which rows belong together. Its `len` is the number of groups.

    Each method gives every row the result of its group, so the results line up with the record.
    `values` start with the batch size, and further dimensions are kept apart. Rows where `mask`
    is false do not count. A NaN that counts spoils only its own group.

    Attributes:
        keys: The distinct keys: a tensor of numbers in rising order, or a list of other values in
            the order in which they first appear.
        index: For each row, the place of its key in `keys`.
    """

    def __init__(self, keys: Any, index: Tensor) -> None:
        self.keys: Any = keys
        self.index: Tensor = index

    def __len__(self) -> int:
        return len(self.keys)

    def __repr__(self) -> str:
        return f"Groups({len(self)} of {plural(self.index.numel(), 'row')})"

    def count(self, mask: Tensor | None = None) -> Tensor:
        """The number of rows in the group, or of those where `mask` is true."""
        return self._total(self._check_mask(mask, self.index).long())

    def any(self, mask: Tensor) -> Tensor:
        """Whether `mask` is true for some row of the group."""
        return self.count(mask) > 0

    def all(self, mask: Tensor) -> Tensor:
        """Whether `mask` is true for every row of the group."""
        return ~self.any(~self._check_mask(mask, self.index))

    def mean(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """The group's mean; NaN if none of its rows counts."""
        mean, _, counts = self._centre(values, mask)
        return _like(mean.where(counts > 0, math.nan), values)

    def std(self, values: Tensor, mask: Tensor | None = None, *, correction: float = 1) -> Tensor:
        """The group's standard deviation: exactly 0 for equal values, and for too few rows."""
        _, deviations, counts = self._centre(values, mask)
        return _like(self._spread(deviations, counts - correction), values)

    def normalize(
        self,
        values: Tensor,
        mask: Tensor | None = None,
        *,
        correction: float = 1,
        eps: float = 1e-6,
    ) -> Tensor:
        """`(values - mean) / (std + eps)`; 0 where the divisor is 0, or the row does not count."""
        _, deviations, counts = self._centre(values, mask)
        scale = self._spread(deviations, counts - correction)
        is_flat = scale == 0
        return _like((deviations / (scale + eps).masked_fill(is_flat, 1)) * ~is_flat, values)

    def _centre(self, values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """For each row its group's mean, its own distance from that, and its group's count."""
        batch = self.index.shape
        if not is_dense(values) or values.shape[: len(batch)] != batch or values.is_complex():
            expected = f"real numbers of a shape that starts with {list(batch)}"
            raise mismatch(expected, describe(values))
        counted = self._check_mask(mask, values).to(values.device)
        counted = counted[(..., *[None] * (values.ndim - counted.ndim))].expand(values.shape)
        wide = values.to(torch.float32 if values.is_mps else torch.float64)
        # Measured from one of their own, equal values cancel exactly, and large ones lose nothing.
        largest = self._total(wide.detach().where(counted, -math.inf), "amax")
        origin = largest.nan_to_num(0, 0, 0)
        distances, counts = (wide - origin).where(counted, 0), self._total(counted.long())
        shift = self._total(distances) / counts.clamp(min=1)
        return origin + shift, (distances - shift).where(counted, 0), counts

    def _spread(self, deviations: Tensor, freedom: Tensor) -> Tensor:
        variance = self._total(deviations.square()) / freedom.where(freedom > 0, math.inf)
        is_flat = variance == 0  # where the root has no gradient
        return variance.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0)

    def _total(self, values: Tensor, reduce: str = "sum") -> Tensor:
        index, rest = self.index.reshape(-1).to(values.device), values.shape[self.index.ndim :]
        rows = values.reshape(len(index), math.prod(rest))
        totals = rows.new_zeros(len(self), rows.shape[1]).scatter_reduce(
            0, index[:, None].expand(rows.shape), rows, reduce, include_self=False
        )
        return totals.index_select(0, index).view(values.shape)

    def _check_mask(self, mask: Tensor | None, like: Tensor) -> Tensor:
        """A mask of the batch's shape, or of that of a tensor."""
        if mask is None:
            return torch.ones(self.index.shape, dtype=torch.bool, device=like.device)
        shapes = (self.index.shape, like.shape)
        if not is_dense(mask) or mask.dtype is not torch.bool or mask.shape not in shapes:
            raise mismatch(f"a boolean mask of shape {list(self.index.shape)}", describe(mask))
        return mask


def _like(result: Tensor, values: Tensor) -> Tensor:
    return result.to(values.dtype if values.is_floating_point() else torch.get_default_dtype())


def groups_of(entry: Entry, batch: Shape, device: torch.device | None) -> Groups:
    """The groups of the rows that are equal in an entry."""
    if is_dense(entry) and entry.shape == batch:
        if entry.is_floating_point() and entry.isnan().any():
            raise bad_rows(entry.isnan(), "a key that equals itself", "NaN")
        return Groups(*torch.unique(entry, return_inverse=True))
    rows = None if entry is None else as_leaf(entry)._as_rows(batch)
    if rows is None or rows.shape != batch:
        raise mismatch("one number or other value for each row", describe(entry))
    items = rows._flat()
    try:
        keys = list(dict.fromkeys(items))
    except TypeError as error:
        raise mismatch("values that can be hashed, such as strings", str(error)) from None
    if any([issubclass(kind, Tensor) for kind in set(map(type, keys))]):  # hashed by identity
        raise mismatch("values that can be hashed, such as strings", "tensors")
    places = dict(zip(keys, range(len(keys)), strict=True))
    index = torch.from_numpy(np.fromiter(map(places.__getitem__, items), np.int64, len(items)))
    return Groups(keys, index.view(batch).to(device or "cpu"))
