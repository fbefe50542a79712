"""Facts about a record's tensors, and autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.keys import NestedKey, to_path
from .._record import Record


class PropertyMethods(Record):
    """Each looks at the tensors at every depth."""

    __slots__ = ()

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype that all tensors have, if there is one."""
        dtypes = {tensor.dtype for tensor in self._tensors()}
        return dtypes.pop() if len(dtypes) == 1 else None

    @property
    def depth(self) -> int:
        """How many levels of nested records there are."""
        return max([len(path) - 1 for path, _ in self._walk()], default=0)

    def is_empty(self) -> bool:
        """Whether it holds nothing but empty records."""
        return self._is_empty()

    def is_floating_point(self) -> bool:
        """Whether every tensor is."""
        return all([tensor.is_floating_point() for tensor in self._tensors()])

    def is_contiguous(self) -> bool:
        """Whether every tensor is contiguous, and can be read without a copy."""
        return (
            type(self._data) is dict
            and all([tensor.is_contiguous() for tensor in self._tensors()])
            and all([PropertyMethods.is_contiguous(child) for child in self._children()])
        )

    def param_count(self, *, count_duplicates: bool = True) -> int:
        """The number of elements in all tensors."""
        return sum([tensor.numel() for tensor in _counted(self._tensors(), count_duplicates)])

    def bytes(self, *, count_duplicates: bool = True) -> int:
        """The number of bytes in the elements of all tensors, their gradients and their offsets."""
        tensors = self._memory()
        tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
        return sum([t.numel() * t.element_size() for t in _counted(tensors, count_duplicates)])

    def get_item_shape(self, key: NestedKey) -> torch.Size:
        """The shape of an entry. It has -1 where a lazy stack's members differ.

        One that the batch shares has the batch size.
        """
        return torch.Size(self._shape_at(to_path(key)))

    def entry_class(self, key: NestedKey) -> type[Any]:
        """The class of what `get` gives."""
        return type(self._value_at(to_path(key), True))

    # Autograd

    @property
    def requires_grad(self) -> bool:
        """Whether any tensor does."""
        return any([tensor.requires_grad for tensor in self._tensors()])

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` of every floating or complex tensor."""
        for tensor in self._tensors():
            if tensor.is_floating_point() or tensor.is_complex():
                tensor.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> Self:
        """Remove every tensor's gradient, or fill it with zeros."""
        for tensor in self._tensors():
            if set_to_none:
                tensor.grad = None
            elif tensor.grad is not None:
                tensor.grad.zero_()
        return self

    def backward(
        self,
        gradient: Record | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Record | Any = None,
    ) -> None:
        """`torch.autograd.backward` of the tensors that require it, such as a record of losses."""
        outputs, gradients = self._pair_gradients(gradient)
        if isinstance(inputs, Record):
            inputs = [tensor for tensor in inputs._tensors() if tensor.requires_grad]
        torch.autograd.backward(outputs, gradients, retain_graph, create_graph, inputs=inputs)

    def _pair_gradients(self, gradient: Any) -> tuple[list[Tensor], list[Any]]:
        """The tensors that require grad, and what a record of gradients has for each."""
        tensors = self._tensors()
        seeds = [None] * len(tensors) if gradient is None else self._pair_tensors(gradient)
        pairs = [pair for pair in zip(tensors, seeds, strict=True) if pair[0].requires_grad]
        return [tensor for tensor, _ in pairs], [seed for _, seed in pairs]

    @property
    def data(self) -> Self:
        """The record of each tensor's `data`."""
        return self._map_aliasing(lambda tensor: tensor.data)

    def detach(self) -> Self:
        """The same tensors, without their autograd history."""
        return self._map_aliasing(torch.detach)

    def detach_(self) -> Self:
        """Remove every tensor's autograd history, in place."""
        for tensor in self._tensors():
            tensor.detach_()
        return self


def _counted(tensors: list[Tensor], duplicates: bool) -> list[Tensor]:
    return tensors if duplicates else list({id(tensor): tensor for tensor in tensors}.values())
