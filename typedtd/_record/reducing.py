"""The reduce primitive, and other operations that mix rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from .._base.errors import gather, mismatch
from .._base.keys import NestedKey
from .._leaves import Entry, Reduction, as_leaf, describe
from .base import RecordBase
from .state import holds_values, new, traits_of, unsupported

Dim: TypeAlias = int | Sequence[int] | Literal["feature"] | None
"""What to reduce: batch dimensions, each tensor's own dimensions, or with None all."""
KeyTransform: TypeAlias = Callable[[str], NestedKey] | None


class ReducePrimitives(RecordBase):
    """The reduce primitive."""

    __slots__ = ()

    def _run_reduction(
        self,
        fn: Callable[..., Any],
        dim: Any,
        keepdim: bool = False,
        reduce: bool | None = None,
        key_transform: KeyTransform = None,
        lead: tuple[int, ...] = (),
    ) -> Any:
        op = Reduction(fn, self._reduced_dims(dim), keepdim, lead)
        if reduce:
            return self._reduce_together(op)
        record = self._reduce(op, ())
        return record if key_transform is None else _rekeyed(record, key_transform)

    def _reduced_dims(self, dim: Any) -> Any:
        if dim is None or dim == "feature":
            return dim
        if isinstance(dim, str):
            raise ValueError(f"dim is an integer, several, 'feature' or None, not {dim!r}")
        dims = sorted([self._dim(at) for at in (dim if isinstance(dim, Sequence) else [dim])])
        if len(set(dims)) < len(dims):
            raise ValueError(f"a dimension is repeated in {dim}")
        return tuple(dims)

    def _reduce(self, op: Reduction, batch: tuple[int, ...]) -> Any:
        own = self._batch
        whole = op.fn if op.dims is None and not op.keepdim else None

        def reduced(key: str, entry: Entry) -> Entry:
            try:
                if whole and type(entry) is Tensor:
                    return whole(entry)
                return as_leaf(entry)._reduce(op, own)
            except (RuntimeError, IndexError) as error:
                raise unsupported(entry, error) from error

        data = gather(self._data.items(), reduced, type(self).__name__)
        lead, traits = op.lead * (op.dims is not None), self._traits
        if traits is not None:
            names = traits.names and (None,) * len(lead) + op.left_of(traits.names)
            traits = traits_of(names, traits.device)
        return new(RecordBase._classes.plain, data, lead + op.left_of(own, 1), traits)

    def _reduce_together(self, op: Reduction) -> Tensor:
        """Reduce the elements of all tensors as if they were one."""
        if op.dims is None:
            return op.of(torch.cat([tensor.reshape(-1) for tensor in self._tensors()]), 0)
        rank, tensors = len(self._batch), self._batched_tensors()
        if op.dims == "feature":
            return op.of(torch.cat([t[..., None].flatten(rank) for t in tensors], rank), rank)
        return op.of(torch.cat(tensors, op.dims[0]), rank)

    def _batched_tensors(self) -> list[Tensor]:
        """The tensors at every depth, which must all be dense and have the batch dimensions."""
        leaves = [(".".join(p), e) for p, e in self._walk() if not isinstance(e, RecordBase)]
        tensors = gather([item for item in leaves if holds_values(item[1])], lambda _, e: _dense(e))
        return list(tensors.values())

    def _map_along(self, fn: Callable[[Tensor], Tensor], plain: bool) -> Any:
        """A record of a function that mixes rows, and keeps the shape."""

        def along(key: str, entry: Entry) -> Entry:
            if isinstance(entry, ReducePrimitives):
                return entry._map_along(fn, plain)
            if as_leaf(entry)._extent() is None or not holds_values(entry):
                return entry._map(Tensor.clone)
            try:
                return fn(_dense(entry))
            except RuntimeError as error:
                raise unsupported(entry, error) from error

        record = self._make_dense()
        data = record._compute(along, None if plain else self._batch)
        cls = RecordBase._classes.plain if plain else type(record)
        return new(cls, data, self._batch, self._derived_traits())._recheck()


def _dense(entry: Entry) -> Tensor:
    if not isinstance(entry, Tensor):
        raise mismatch("a dense tensor with batch dimensions", describe(entry), "exclude() it")
    return entry


def _rekeyed(record: Any, key_transform: Callable[[str], NestedKey]) -> Any:
    pairs = [
        (
            key_transform(key),
            _rekeyed(entry, key_transform) if isinstance(entry, RecordBase) else entry,
        )
        for key, entry in record._data.items()
    ]
    return record._plain_of(pairs)
