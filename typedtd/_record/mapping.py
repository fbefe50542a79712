"""The map primitive: a function of each tensor, and the copies and moves that are made of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._base import kernel
from .._base.torch import CPU, can_fuse, foreach, is_compiling
from .._leaves import (
    Entry,
    Leaf,
    as_leaf,
)
from .._leaves.ops import Transfer
from .arguments import Device, to_device
from .state import State, _set, new, traits_of

_ON_CPU = traits_of(None, CPU)
_clone_all = foreach("clone")  # not in every release
_FEWEST_FUSED = 12


class MapPrimitives(State):
    """New records of the same rows and keys."""

    __slots__ = ()

    def _map(self, fn: Callable[[Tensor], Tensor]) -> Self:
        source = self._data if type(self._data) is dict else self._make_dense()._data
        data = {
            key: fn(entry) if isinstance(entry, Tensor) else entry._map(fn)
            for key, entry in source.items()
        }
        traits = None if self._traits is None else self._derived_traits()
        return new(type(self), data, self._batch, traits)

    def _transfer_bytes(self, fn: Callable[[Tensor], Tensor]) -> Self:
        """`_map`, for a function that only copies bytes, and so can take a buffer whole."""
        if type(self._data) is not dict:
            record = self._storage.transfer(
                fn, lambda e, _: as_leaf(e)._map(fn), self._derived_traits()
            )
            if record is not None:
                return record  # type: ignore[no-any-return]
        return self._map(fn)

    def _clone(self) -> Self:
        """A copy of every tensor."""
        data = self._data
        if type(data) is not dict:
            return self._transfer_bytes(torch.clone)
        copies = _cloned_together(data) if len(data) >= _FEWEST_FUSED else None
        if copies is None:
            copies = {k: e.clone() if type(e) is Tensor else _cloned(e) for k, e in data.items()}
        return new(type(self), copies, self._batch, self._traits and self._derived_traits())

    def _map_aliasing(self, fn: Callable[[Tensor], Tensor]) -> Self:
        data = {
            key: as_leaf(entry)._map_aliasing(fn) for key, entry in self._make_dense()._data.items()
        }
        return new(type(self), data, self._batch, self._derived_traits())

    def _move_tensors(self, device: torch.device, non_blocking: bool = False) -> Self:
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=non_blocking)

        if non_blocking:
            move = Transfer(move)

        if type(self._data) is not dict:

            def other(entry: Entry, stays: bool) -> Entry:
                if isinstance(entry, MapPrimitives):
                    return entry._move_tensors(device, non_blocking)
                return as_leaf(entry)._map_aliasing(move) if stays else as_leaf(entry)._map(move)

            if (
                whole := self._storage.transfer(move, other, traits_of(self._names, device))
            ) is not None:
                return whole  # type: ignore[no-any-return]
            if (local := self._fetch_local()) is not self:
                return local._move_tensors(device, non_blocking)
        stays = all([tensor.device == device for tensor in self._tensors()])
        record = self._copy() if stays else self._map(move)
        record._label(device)
        return record

    def _copy_if_on(self, device: torch.device) -> Self | None:
        """`_move_tensors` in one pass, if it is on ordinary storage and has nothing to move."""
        if type(self._data) is not dict:
            return None
        is_cpu = device is CPU
        if not is_cpu or (data := kernel.copy_if_plain(self._data)) is None:
            data = self._data.copy()
            if not _copy_entries_if_on(data, device):
                return None
        traits = _ON_CPU if is_cpu and self._traits is None else traits_of(self._names, device)
        return new(type(self), data, self._batch, traits)

    def _label(self, device: torch.device | None) -> None:
        """Give a record, and its nested ones, the device that their tensors are on."""
        self._change_traits(device=device)
        if type(self._data) is not dict:
            self._storage.relabelled(self._derived_traits())
        for child in self._children():
            child._label(device)

    def _copy(self, plain: bool = False) -> Any:
        """New records, nested ones too, around the same leaves."""
        if type(self._data) is not dict and not plain:
            whole = self._storage.transfer(lambda buffer: buffer, _shallow, self._derived_traits())
            if whole is not None:
                return whole
        data = dict(self._data if type(self._data) is dict else self._make_dense()._data)
        for key, entry in data.items():
            if type(entry) is not Tensor and isinstance(entry, Leaf):
                data[key] = (
                    entry._copy(plain)
                    if isinstance(entry, MapPrimitives)
                    else entry._copy_shallowly()
                )
        traits = self._traits and self._derived_traits()
        return new(State._classes.plain if plain else type(self), data, self._batch, traits)

    def _copy_shallowly(self) -> Entry:
        return self._copy()

    def _separate_from(self, source: MapPrimitives) -> Self:
        """This result, so that a row write reaches all of its source's row or none of it."""
        theirs = {id(tensor) for tensor in source._tensors()}
        if all([id(tensor) in theirs for tensor in self._tensors()]):
            return self
        return self._map(lambda tensor: tensor.clone() if id(tensor) in theirs else tensor)

    def _drop(self, unwanted: Callable[[Entry], bool]) -> None:
        """Remove entries, at any depth, from a new plain record."""
        for child in self._children():
            child._drop(unwanted)
        _set(self, "_data", {k: e for k, e in self._data.items() if not unwanted(e)})

    def _place_on(self, device: Device) -> Self:
        """`_move_tensors`, unless it is there already."""
        device = to_device(device)
        if self._traits is not None and device == self._traits.device and type(self._data) is dict:
            return self
        record = self._copy_if_on(device)
        return self._move_tensors(device) if record is None else record

    def _make_contiguous(self) -> Self:
        """An ordinary record of contiguous tensors."""
        if type(self._data) is not dict and (record := self._storage.unpack(self)) is not None:
            return record  # type: ignore[no-any-return]
        data = kernel.copy_if_plain(self._data)
        if data and all(map(Tensor.is_contiguous, data.values())):
            return new(type(self), data, self._batch, self._traits and self._derived_traits())
        dense: Self = self if data else self._densify_deeply(torch.strided)
        return dense._map(Tensor.contiguous)


def _copy_entries_if_on(data: dict[str, Entry], device: torch.device) -> bool:
    """Replace entries of any kind by shallow copies, until one is not known to be on a device."""
    for key, entry in data.items():
        if isinstance(entry, Tensor):
            if entry.device != device:
                return False
        elif isinstance(entry, MapPrimitives):
            if (child := entry._copy_if_on(device)) is None:
                return False
            data[key] = child
        elif (payload := as_leaf(entry)._payload()) is None or payload.device == device:
            data[key] = _shallow(entry, True)
        else:
            return False
    return True


def _cloned(entry: Entry) -> Entry:
    if isinstance(entry, MapPrimitives) and type(entry._data) is dict:
        return entry._clone()
    return torch.clone(entry) if isinstance(entry, Tensor) else entry._map(torch.clone)


def _cloned_together(data: dict[str, Entry]) -> dict[str, Entry] | None:
    """Copies of entries, the dense ones in one call, if that is the same. It saves a fifth."""
    if _clone_all is None or is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return None
    tensors = [entry for entry in data.values() if type(entry) is Tensor]
    if not (tensors and can_fuse(tensors)):
        return None
    copies = iter(_clone_all(tensors))
    return {k: next(copies) if type(e) is Tensor else _cloned(e) for k, e in data.items()}


def _shallow(entry: Entry, _: bool) -> Entry:
    return entry._copy_shallowly() if isinstance(entry, Leaf) else entry
