"""The public records that are made of other records: lazy stacks and ragged batches."""

from __future__ import annotations

from collections.abc import Iterable, KeysView, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from .._base.errors import brief, mismatch
from .._base.keys import NestedKey, to_path
from .._leaves import describe
from .._record import BatchSize, Device, Record, to_batch, to_device, traits_of
from .._record.arguments import to_sizes
from .._record.entries import IsLeaf
from .._record.forms import Form, get_in_form, in_form
from .._record.joins import lazy_stack
from .._schema import UNSET
from .._storage.jagged import RaggedBatch
from .._storage.lazy.record import LazyStack
from .collection import TensorCollection, TensorDict
from .conversion import Framing
from .keys import Keys


class LazyStackedTensorDict(LazyStack, TensorCollection):
    """Records side by side along a new dimension, without a copy. `lazy_stack` makes one too.

    A write reaches the members. Reading a key stacks a copy of their values.
    Where their batch sizes differ, this one's has -1.

    Args:
        tensordicts: The members. Without any, the stack is empty until `append` gives it one.
        stack_dim: Where the new dimension goes.
        batch_size: The stack's, which is checked. For an empty stack, that of a member.
        device: Where the members' tensors are, which is checked. None is moved.
        names: Those of the stack's dimensions. For an empty stack, a member's will do.
        stack_dim_name: The name of the new dimension.
        strict_shape: Refuse members whose batch sizes differ.
        hook_in: Must be None. What goes member by member would pass a hook by.
        hook_out: Must be None too.
    """

    __slots__ = ()

    _kind = "lazy"
    _dense_class = TensorDict

    def __new__(
        cls,
        *tensordicts: TensorCollection,
        stack_dim: int = 0,
        batch_size: BatchSize | None = None,
        device: Device | None = None,
        names: Sequence[str | None] | None = None,
        stack_dim_name: str | None = None,
        strict_shape: bool = False,
        hook_in: None = None,
        hook_out: None = None,
    ) -> Self:
        """Stack records lazily."""
        if (hook_in, hook_out) != (None, None):
            raise NotImplementedError("a lazy stack has no hooks; use apply(), or torch.vmap on it")
        record: Any
        if tensordicts:
            if not isinstance(tensordicts[0], Record):
                raise mismatch("a record as member 0", describe(tensordicts[0]))
            record = lazy_stack(tensordicts, stack_dim, device=device, strict_shape=strict_shape)
            if batch_size is not None and to_sizes((batch_size,)) != record._batch:
                raise mismatch(f"members that give batch size {batch_size}", describe(record))
        else:
            place = None if device is None else to_device(device)
            inner = () if batch_size is None else to_batch(batch_size)
            record = cls._without_members(inner, stack_dim, traits_of(None, place))
            record._data.can_grow = True
        if names is not None or stack_dim_name is not None:
            given, dim = list(record._all_names() if names is None else names), record._data.dim
            if not tensordicts and len(given) == len(record._inner):
                given.insert(dim, None)
            if stack_dim_name is not None:
                given[dim : dim + 1] = [stack_dim_name]
            record._name_dims(given)
        return record  # type: ignore[no-any-return]

    def __init__(
        self,
        *tensordicts: TensorCollection,
        stack_dim: int = 0,
        batch_size: BatchSize | None = None,
        device: Device | None = None,
        names: Sequence[str | None] | None = None,
        stack_dim_name: str | None = None,
        strict_shape: bool = False,
        hook_in: None = None,
        hook_out: None = None,
    ) -> None:
        pass

    @classmethod
    def from_dict(  # type: ignore[override]
        cls,
        input_dict: Sequence[Mapping[Any, Any]] | Mapping[str, Any],
        *,
        batch_size: BatchSize | None = None,
        device: Device | None = None,
        names: Sequence[str | None] | None = None,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        stack_dim: int = 0,
        stack_dim_name: str | None = None,
    ) -> Self:
        """A stack of mappings, which are in a list, or under the keys "0", "1" and so on.

        `names` are those of the stack. The other keywords of `TensorDict.from_dict` describe a
        member.
        """
        if names is not None and stack_dim_name is not None:
            raise ValueError("give names or stack_dim_name, not both")
        if isinstance(input_dict, Mapping):
            keys = [str(at) for at in range(len(input_dict))]
            if set(input_dict.keys()) != set(keys):
                raise mismatch('members under "0", "1" and so on', brief(list(input_dict.keys())))
            input_dict = [input_dict[key] for key in keys]
        each = Framing(
            batch_size=batch_size,
            device=device,
            auto_batch_size=auto_batch_size,
            batch_dims=batch_dims,
        )
        members = [TensorDict.from_dict(member, **each) for member in input_dict]
        return cls(
            *members,
            stack_dim=stack_dim,
            batch_size=None if members else batch_size,
            device=device,
            names=names,
            stack_dim_name=stack_dim_name,
        )

    @classmethod
    def lazy_stack(cls, items: Iterable[Any], dim: int = 0, **options: Any) -> Any:  # type: ignore[override]
        """The same as `typedtd.lazy_stack`."""
        return super().lazy_stack(items, dim, **options)

    @classmethod
    def maybe_dense_stack(
        cls, items: Iterable[Any], dim: int = 0, out: Any = None, strict: bool = False
    ) -> Any:
        """The same as `typedtd.maybe_dense_stack`."""
        return super().maybe_dense_stack(items, dim, out, strict)

    @property
    def tensordicts(self) -> list[Any]:
        """The members, in a new list."""
        return list(self._members)

    @property
    def stack_dim(self) -> int:
        """The dimension along which the members lie."""
        return self._data.dim

    @property
    def hook_in(self) -> None:
        """None, as it is in tensordict outside `vmap`."""

    @property
    def hook_out(self) -> None:
        """None, as it is in tensordict outside `vmap`."""

    def insert(self, index: int, tensordict: TensorCollection) -> None:
        """Add a member before a position. It needs the batch size and device of the others."""
        self._add_members(index, [tensordict])

    def append(self, tensordict: TensorCollection) -> None:
        """Add a member at the end."""
        self._add_members(len(self._members), [tensordict])

    def extend(self, tensordict: Iterable[TensorCollection]) -> None:
        """Add members at the end. One record is taken apart along the stacked dimension."""
        if isinstance(tensordict, Record):
            dim = self._data.dim if self._members else self._data.first_dim
            tensordict = tensordict._unbind_batch(tensordict._dim(dim))  # type: ignore[assignment]
        self._add_members(len(self._members), list(tensordict))

    def __contains__(self, key: object) -> bool:
        """Whether every member has a key, or whether a record is itself a member."""
        if isinstance(key, Record):
            return any([key is member for member in self._members])
        return super().__contains__(key)

    def get(self, key: NestedKey, default: Any = UNSET, **form: Unpack[Form]) -> Any:
        """The value at a key. For tensors of several shapes, ask for a list, or a tensor's form."""
        return get_in_form(self, to_path(key), default, form)

    def get_nestedtensor(
        self, key: NestedKey, default: Any = UNSET, *, layout: torch.layout | None = None
    ) -> Any:
        """The members' tensors as a nested tensor, which is strided unless `layout` says otherwise.

        A tensor as `default` stands in for a member that lacks the key. Any other is returned.
        """
        if self._data.dim:
            hint = "Use get(key, as_nested_tensor=True), which puts the members first"
            raise mismatch("a stack along dimension 0", f"one along {self._data.dim}", hint)
        path = to_path(key)
        if not self._has(path) and not (isinstance(default, Tensor) and self._members):
            return self._value_at(path, False) if default is UNSET else default
        values = [member._get(path, default, False) for member in self._members]
        return in_form(values, 0, {"as_nested_tensor": True, "layout": layout or torch.strided})

    def valid_keys(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: IsLeaf = None,
        *,
        sort: bool = False,
    ) -> KeysView[Any]:
        """The same as `keys`."""
        return LazyStackedTensorDict.keys(self, include_nested, leaves_only, is_leaf, sort=sort)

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
        return Keys(dict.fromkeys(self._shared_keys()), False)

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
