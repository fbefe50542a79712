"""The public records that are made of other records: lazy stacks and ragged batches."""

from __future__ import annotations

from collections.abc import Iterable, KeysView
from typing import Any

import torch
from typing_extensions import Self

from .._base.errors import mismatch
from .._base.keys import NestedKey, to_path
from .._record.entries import IsLeaf
from .._record.joins import lazy_stack
from .._schema import UNSET
from .._storage.jagged import RaggedBatch
from .._storage.lazy.record import LazyStack
from .._storage.lazy.storage import ragged_leaf
from .collection import TensorCollection, TensorDict


class LazyStackedTensorDict(LazyStack, TensorCollection):
    """Records side by side along a new dimension, without a copy. `lazy_stack` makes one too.

    A write reaches the members. Reading a key stacks a copy of their values.
    Where their batch sizes differ, this one's has -1.
    """

    __slots__ = ()

    _kind = "lazy"
    _dense_class = TensorDict

    def __new__(
        cls, *tensordicts: TensorCollection, stack_dim: int = 0, stack_dim_name: str | None = None
    ) -> Self:
        """Stack records lazily."""
        return lazy_stack(tensordicts, stack_dim, stack_dim_name=stack_dim_name)  # type: ignore[return-value]

    def __init__(
        self, *tensordicts: TensorCollection, stack_dim: int = 0, stack_dim_name: str | None = None
    ) -> None:
        pass

    @property
    def tensordicts(self) -> list[Any]:
        """The members, in a new list."""
        return list(self._members)

    @property
    def stack_dim(self) -> int:
        """The dimension along which the members lie."""
        return self._data.dim

    def insert(self, index: int, tensordict: TensorCollection) -> None:
        """Add a member before a position."""
        self._restack([*self._members[:index], tensordict, *self._members[index:]])

    def append(self, tensordict: TensorCollection) -> None:
        """Add a member at the end."""
        self._restack([*self._members, tensordict])

    def extend(self, tensordict: Iterable[TensorCollection]) -> None:
        """Add members at the end."""
        self._restack([*self._members, *tensordict])

    def _restack(self, members: list[Any]) -> None:
        self._check_unlocked(["tensordicts"])
        if not self._data.can_grow:
            hint = "Make another with lazy_stack([*stack.tensordicts, ...])"
            raise mismatch("a stack straight from lazy_stack()", "a nested or derived one", hint)
        other = self._from_members(members, self._data.dim, self._names)
        other._data.can_grow = True
        if type(other) is not type(self):
            raise mismatch(f"members of the class {self._kin.__name__}", "another class")
        self._data, self._batch = other._data, other._batch
        self._change_traits(device=other._device)

    def get(
        self,
        key: NestedKey,
        default: Any = UNSET,
        *,
        as_list: bool = False,
        as_nested_tensor: bool = False,
        as_padded_tensor: bool = False,
        padding_value: float = 0.0,
        layout: torch.layout = torch.jagged,
    ) -> Any:
        """The value at a key. For values of several shapes, ask for a list, or a tensor's form."""
        path = to_path(key)
        if not (as_list or as_nested_tensor or as_padded_tensor) or not self._has(path):
            return self._get(path, default)
        values = [member._value_at(path, False) for member in self._members]
        if as_list:
            return values
        if as_nested_tensor and layout is not torch.jagged:
            return torch.nested.as_nested_tensor(values, layout=layout)
        leaf = ragged_leaf(values, (len(values),))
        if as_nested_tensor:
            return leaf._read()
        return leaf.padded(padding_value).movedim(0, self._data.dim)

    def keys(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: IsLeaf = None,
        *,
        sort: bool = False,
    ) -> KeysView[Any]:
        """The keys that every member has. See `TensorDict.keys`."""
        if include_nested or leaves_only or sort:
            return super().keys(include_nested, leaves_only, is_leaf, sort=sort)
        return dict.fromkeys(self._shared_keys()).keys()

    @property
    def sorted_keys(self) -> list[str]:
        """The keys that every member has, in alphabetical order."""
        return sorted(self._shared_keys())


class Jagged(RaggedBatch, TensorDict):
    """A plain record whose batch size has -1. Its rows lie end to end in a flat record.

    Operations move whole runs of rows, and cannot address the ragged dimension.
    """

    __slots__ = ()
    _kind = "jagged"
