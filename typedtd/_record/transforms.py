"""What a record keeps through `torch.vmap` that its pytree alone cannot tell.

Only `vmap` knows which dimension it takes away, and where it puts it back.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._base.errors import DimensionError
from .._base.torch.patches import VmapCall
from .._leaves import Names
from .base import RecordBase


class Crossing(VmapCall):
    """Carries dimension names, locks and laziness over one call of `vmap`."""

    def __init__(self, in_dims: Any, out_dims: Any, args: tuple[Any, ...]) -> None:
        self.in_dims, self.out_dims, self.args = _from_start(in_dims, args), out_dims, args
        self.outputs: Any = None
        self.stacks: list[tuple[Any, int, int]] = []
        """For each lazy stack: the record inside, the mapped dimension, and the stack's own."""

    def enter(self, inputs: tuple[Any, ...]) -> None:
        """Finish the records that the function is given."""
        _visit(self._go_in, self.in_dims, self.args, inputs)

    def leave(self, outputs: Any) -> Any:
        """torch takes `out_dims=(0,)` for a single output only if that is a tensor."""
        self.outputs = outputs
        return (outputs,) if self._is_wrapped() else outputs

    def finish(self, results: Any) -> Any:
        """Finish the records that the caller is given."""
        if self._is_wrapped():
            return _visit(self._come_out, self.out_dims[0], self.outputs, results[0])
        return _visit(self._come_out, self.out_dims, self.outputs, results)

    def _is_wrapped(self) -> bool:
        is_single = isinstance(self.out_dims, tuple) and len(self.out_dims) == 1
        return is_single and isinstance(self.outputs, RecordBase)

    def _go_in(self, dim: int, outer: Any, inner: Any) -> Any:
        if _has_one_more(outer, inner, dim):
            _pass_names(outer, inner, lambda names: names[:dim] + names[dim + 1 :])
            if outer._is_lazy:
                self.stacks.append((inner, dim, outer._data.dim))
        if outer._traits is not None and outer._traits.locked:
            _mark_locked(inner)
        return inner

    def _come_out(self, dim: int, inner: Any, outer: Any) -> Any:
        if not _has_one_more(outer, inner, dim):
            return outer
        _pass_names(inner, outer, lambda names: (*names[:dim], None, *names[dim:]))
        for source, mapped, own in self.stacks:
            if source is inner:
                within = own - (own > mapped)
                return _restacked(outer, dim if own == mapped else within + (within >= dim))
        return outer


def _from_start(dims: Any, value: Any) -> Any:
    """`in_dims`, in which a negative one counts from the end of a record's batch.

    torch would count from the end of each tensor. What does not fit is left for it to refuse.
    """
    if dims is None or (isinstance(dims, int) and dims >= 0):
        return dims
    if isinstance(value, RecordBase):
        rank = len(value._batch)
        if not isinstance(dims, int) or not rank:
            return dims
        if dims < -rank:
            raise DimensionError(f"in_dims is {dims}, but the batch size is {list(value._batch)}")
        return dims + rank
    is_one = isinstance(dims, int)
    if type(value) is dict and (is_one or (type(dims) is dict and dims.keys() == value.keys())):
        return {key: _from_start(dims if is_one else dims[key], value[key]) for key in value}
    if isinstance(value, (tuple, list)) and type(value) in (tuple, list):
        each = [dims] * len(value) if is_one else dims
        if (is_one or type(dims) is type(value)) and len(each) == len(value):
            return type(value)([_from_start(each[at], item) for at, item in enumerate(value)])
    return dims


def _visit(step: Callable[[int, Any, Any], Any], dims: Any, before: Any, after: Any) -> Any:
    """`after`, with `step` of each mapped record, its dimension, and what it was made from."""
    if isinstance(after, RecordBase):
        is_mapped = isinstance(dims, int) and isinstance(before, RecordBase)
        return step(dims, before, after) if is_mapped else after
    if dims is None or not isinstance(after, (tuple, list, dict)):
        return after
    places: Any = list(after) if isinstance(after, dict) else range(len(after))
    changed = {}
    for at in places:
        new = _visit(step, dims if isinstance(dims, int) else dims[at], before[at], after[at])
        if isinstance(new, (RecordBase, tuple, list, dict)) and new is not after[at]:
            changed[at] = new
    if not changed or type(after) not in (tuple, list, dict):
        return after
    if isinstance(after, dict):
        return after | changed
    return type(after)([changed.get(at, after[at]) for at in places])


def _has_one_more(outer: Any, inner: Any, dim: int) -> bool:
    """Whether the mapped dimension is the batch's. A negative `out_dims` counts in each tensor."""
    return 0 <= dim < len(outer._batch) == len(inner._batch) + 1


def _pass_names(source: Any, target: Any, rename: Callable[[Names], Names]) -> None:
    if source._names is not None:
        target._name_dims(rename(source._names))
    if type(source._data) is not dict:
        if source._names is not None:
            target._rename(target._names)
        return
    for key, child in source._data.items():
        if isinstance(child, RecordBase):
            own = target._data[key]
            if len(own._batch) - len(child._batch) == len(target._batch) - len(source._batch):
                _pass_names(child, own, rename)


def _mark_locked(record: Any) -> None:
    """`_lock` without its weak references, which do not compile."""
    record._change_traits(locked=True)
    for child in record._children():
        _mark_locked(child)


def _restacked(record: Any, dim: int) -> Any:
    """A lazy stack of views, for one that the function has returned as it was given it."""
    members = list(RecordBase._classes.collection.unbind(record, dim))
    return (
        RecordBase._classes.lazy._from_members(members, dim, record._names) if members else record
    )
