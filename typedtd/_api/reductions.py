"""Reductions."""

from __future__ import annotations

import builtins
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor
from typing_extensions import Self

from .._record.reducing import Dim, Extremes, KeyTransform, Reducing

if TYPE_CHECKING:
    from .collection import TensorDict


class Reductions(Reducing):
    """Each gives a plain record, or with `reduce=True` one tensor for all fields together.

    `dim` is None for every element, one or more batch dimensions, or "feature" for all those after
    the batch. `key_transform` renames each key of the result, at every depth.
    """

    __slots__ = ()

    @overload
    def sum(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: Literal[True],
    ) -> Tensor: ...
    @overload
    def sum(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: Literal[False] | None = None,
        key_transform: KeyTransform = None,
    ) -> TensorDict: ...
    def sum(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: bool | None = None,
        key_transform: KeyTransform = None,
    ) -> Any:
        """The sum."""
        return self._reduction(_in(dtype, Tensor.sum), dim, keepdim, reduce, key_transform)

    @overload
    def nansum(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: Literal[True],
    ) -> Tensor: ...
    @overload
    def nansum(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: Literal[False] | None = None,
        key_transform: KeyTransform = None,
    ) -> TensorDict: ...
    def nansum(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: bool | None = None,
        key_transform: KeyTransform = None,
    ) -> Any:
        """The sum, with NaN as zero."""
        return self._reduction(_in(dtype, Tensor.nansum), dim, keepdim, reduce, key_transform)

    @overload
    def prod(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: Literal[True],
    ) -> Tensor: ...
    @overload
    def prod(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: Literal[False] | None = None,
        key_transform: KeyTransform = None,
    ) -> TensorDict: ...
    def prod(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: bool | None = None,
        key_transform: KeyTransform = None,
    ) -> Any:
        """The product."""
        return self._reduction(_in(dtype, Tensor.prod), dim, keepdim, reduce, key_transform)

    @overload
    def mean(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: Literal[True],
    ) -> Tensor: ...
    @overload
    def mean(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: Literal[False] | None = None,
        key_transform: KeyTransform = None,
    ) -> TensorDict: ...
    def mean(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: bool | None = None,
        key_transform: KeyTransform = None,
    ) -> Any:
        """The mean."""
        return self._reduction(_in(dtype, Tensor.mean), dim, keepdim, reduce, key_transform)

    @overload
    def nanmean(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: Literal[True],
    ) -> Tensor: ...
    @overload
    def nanmean(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: Literal[False] | None = None,
        key_transform: KeyTransform = None,
    ) -> TensorDict: ...
    def nanmean(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: bool | None = None,
        key_transform: KeyTransform = None,
    ) -> Any:
        """The mean of what is not NaN."""
        return self._reduction(_in(dtype, Tensor.nanmean), dim, keepdim, reduce, key_transform)

    @overload
    def std(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        correction: float = 1,
        reduce: Literal[True],
    ) -> Tensor: ...
    @overload
    def std(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        correction: float = 1,
        reduce: Literal[False] | None = None,
        key_transform: KeyTransform = None,
    ) -> TensorDict: ...
    def std(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        correction: float = 1,
        reduce: bool | None = None,
        key_transform: KeyTransform = None,
    ) -> Any:
        """The standard deviation."""
        return self._reduction(
            _corrected(correction, torch.std), dim, keepdim, reduce, key_transform
        )

    @overload
    def var(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        correction: float = 1,
        reduce: Literal[True],
    ) -> Tensor: ...
    @overload
    def var(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        correction: float = 1,
        reduce: Literal[False] | None = None,
        key_transform: KeyTransform = None,
    ) -> TensorDict: ...
    def var(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        correction: float = 1,
        reduce: bool | None = None,
        key_transform: KeyTransform = None,
    ) -> Any:
        """The variance."""
        return self._reduction(
            _corrected(correction, torch.var), dim, keepdim, reduce, key_transform
        )

    @overload
    def quantile(
        self,
        q: float | Tensor,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
        reduce: Literal[True],
    ) -> Tensor: ...
    @overload
    def quantile(
        self,
        q: float | Tensor,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
        reduce: Literal[False] | None = None,
        key_transform: KeyTransform = None,
    ) -> TensorDict: ...
    def quantile(
        self,
        q: float | Tensor,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
        reduce: bool | None = None,
        key_transform: KeyTransform = None,
    ) -> Any:
        """A quantile. Several, as a tensor `q`, lie along a new first dimension."""

        def quantile(tensor: Tensor, *where: Any) -> Tensor:
            at = q.to(tensor) if isinstance(q, Tensor) else q
            return torch.quantile(tensor, at, *where, interpolation=interpolation)

        lead = tuple(q.shape) if isinstance(q, Tensor) else ()
        return self._reduction(quantile, dim, keepdim, reduce, key_transform, lead)

    @overload
    def amax(self, dim: Dim = None, keepdim: bool = False, *, reduce: Literal[True]) -> Tensor: ...
    @overload
    def amax(
        self, dim: Dim = None, keepdim: bool = False, *, reduce: Literal[False] | None = None
    ) -> TensorDict: ...
    def amax(self, dim: Dim = None, keepdim: bool = False, *, reduce: bool | None = None) -> Any:
        """The greatest value."""
        return self._reduction(torch.amax, dim, keepdim, reduce)

    @overload
    def amin(self, dim: Dim = None, keepdim: bool = False, *, reduce: Literal[True]) -> Tensor: ...
    @overload
    def amin(
        self, dim: Dim = None, keepdim: bool = False, *, reduce: Literal[False] | None = None
    ) -> TensorDict: ...
    def amin(self, dim: Dim = None, keepdim: bool = False, *, reduce: bool | None = None) -> Any:
        """The least value."""
        return self._reduction(torch.amin, dim, keepdim, reduce)

    @overload
    def max(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        reduce: Literal[True],
        return_indices: bool = True,
    ) -> Any: ...
    @overload
    def max(
        self, dim: None = None, keepdim: bool = False, *, reduce: Literal[False] | None = None
    ) -> TensorDict: ...
    @overload
    def max(
        self,
        dim: Dim,
        keepdim: bool = False,
        *,
        reduce: Literal[False] | None = None,
        return_indices: Literal[False],
    ) -> TensorDict: ...
    @overload
    def max(
        self,
        dim: int | Literal["feature"],
        keepdim: bool = False,
        *,
        reduce: Literal[False] | None = None,
        return_indices: Literal[True] = True,
    ) -> Extremes: ...
    def max(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        reduce: bool | None = None,
        return_indices: bool = True,
    ) -> Any:
        """The greatest value; along a dimension, with its index."""
        return self._extreme(torch.max, dim, keepdim, reduce, return_indices)

    @overload
    def cummax(self, dim: int, *, reduce: Literal[True], return_indices: bool = True) -> Any: ...
    @overload
    def cummax(
        self, dim: int, *, reduce: Literal[False] | None = None, return_indices: Literal[False]
    ) -> TensorDict: ...
    @overload
    def cummax(
        self,
        dim: int,
        *,
        reduce: Literal[False] | None = None,
        return_indices: Literal[True] = True,
    ) -> Extremes: ...
    def cummax(self, dim: int, *, reduce: bool | None = None, return_indices: bool = True) -> Any:
        """The greatest value so far along a batch dimension, with its index."""
        return self._running(torch.cummax, dim, reduce, return_indices)

    @overload
    def min(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        reduce: Literal[True],
        return_indices: bool = True,
    ) -> Any: ...
    @overload
    def min(
        self, dim: None = None, keepdim: bool = False, *, reduce: Literal[False] | None = None
    ) -> TensorDict: ...
    @overload
    def min(
        self,
        dim: Dim,
        keepdim: bool = False,
        *,
        reduce: Literal[False] | None = None,
        return_indices: Literal[False],
    ) -> TensorDict: ...
    @overload
    def min(
        self,
        dim: int | Literal["feature"],
        keepdim: bool = False,
        *,
        reduce: Literal[False] | None = None,
        return_indices: Literal[True] = True,
    ) -> Extremes: ...
    def min(
        self,
        dim: Dim = None,
        keepdim: bool = False,
        *,
        reduce: bool | None = None,
        return_indices: bool = True,
    ) -> Any:
        """The least value; along a dimension, with its index."""
        return self._extreme(torch.min, dim, keepdim, reduce, return_indices)

    @overload
    def cummin(self, dim: int, *, reduce: Literal[True], return_indices: bool = True) -> Any: ...
    @overload
    def cummin(
        self, dim: int, *, reduce: Literal[False] | None = None, return_indices: Literal[False]
    ) -> TensorDict: ...
    @overload
    def cummin(
        self,
        dim: int,
        *,
        reduce: Literal[False] | None = None,
        return_indices: Literal[True] = True,
    ) -> Extremes: ...
    def cummin(self, dim: int, *, reduce: bool | None = None, return_indices: bool = True) -> Any:
        """The least value so far along a batch dimension, with its index."""
        return self._running(torch.cummin, dim, reduce, return_indices)

    @overload
    def all(self, dim: None = None) -> bool: ...
    @overload
    def all(self, dim: int) -> TensorDict: ...
    def all(self, dim: int | None = None) -> Any:
        """Whether every element of every tensor is true, as after `a == b`, or along `dim`."""
        if dim is None:
            return builtins.all(tensor.all() for tensor in self._tensors())
        return self._reduction(torch.all, dim)

    @overload
    def any(self, dim: None = None) -> bool: ...
    @overload
    def any(self, dim: int) -> TensorDict: ...
    def any(self, dim: int | None = None) -> Any:
        """Whether any element of any tensor is true, or along `dim`."""
        if dim is None:
            return builtins.any(tensor.any() for tensor in self._tensors())
        return self._reduction(torch.any, dim)

    def norm(
        self, *, dtype: torch.dtype | None = None, key_transform: KeyTransform = None
    ) -> TensorDict:
        """The Euclidean norm of each tensor."""
        norm = partial(torch.linalg.vector_norm, dtype=dtype)
        return self._reduction(norm, None, key_transform=key_transform)  # type: ignore[no-any-return]

    def logsumexp(self, dim: Dim = None, keepdim: bool = False) -> TensorDict:
        """The log of the sum of exponentials, by default over the batch dimensions."""
        dim = range(len(self._batch)) if dim is None else dim
        return self._reduction(_logsumexp, dim, keepdim)  # type: ignore[no-any-return]

    def softmax(self, dim: int, dtype: torch.dtype | None = None) -> Self:
        """The softmax of each tensor along a batch dimension."""
        return self._along(partial(torch.softmax, dim=self._dim(dim), dtype=dtype), False)  # type: ignore[no-any-return]


def _in(dtype: torch.dtype | None, fn: Any) -> Any:
    return fn if dtype is None else partial(fn, dtype=dtype)


def _corrected(correction: float, fn: Any) -> Any:
    return lambda t, dim=None, keepdim=False: fn(t, dim, correction=correction, keepdim=keepdim)


def _logsumexp(tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return tensor.reshape(-1).logsumexp(0) if dim is None else tensor.logsumexp(dim, keepdim)
