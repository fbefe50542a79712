"""Reading and writing some rows of an array, in as few requests as its library allows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..._leaves import Shape
from .backend import Backend, Key

_LONG_RUN = 16  # a slice is worth a request of its own from this length on
_LIST = 1024  # HDF5 takes more than linear time to select a list of positions

_Block: TypeAlias = tuple[Key, Shape]
"""A request, and the sizes that it gives to the dimensions that it names."""


class Part:
    """Some rows of a batch, by their numbers. They may come in any order, and more than once."""

    def __init__(self, batch: Shape, places: Tensor) -> None:
        self.batch, self.places = batch, places
        numbers = places.reshape(-1).numpy()
        self.order: NDArray[Any] | None = None
        """Where each of them is among the distinct ones, unless they are distinct and rise."""
        if not (numbers[1:] > numbers[:-1]).all():
            numbers, self.order = np.unique(numbers, return_inverse=True)
        self.count = len(numbers)
        self.blocks: list[_Block] = []
        """They cover the distinct rows in order."""
        if self.count == math.prod(batch):
            self.blocks = [((), batch)]
        elif self.count:
            self.blocks = list(_blocks(np.unravel_index(numbers, batch)))


def _blocks(places: tuple[NDArray[Any], ...]) -> Iterator[_Block]:
    """For distinct rows in order, given by where each lies along each dimension."""
    axes = [np.unique(along) for along in places] if len(places) > 1 else list(places)
    sizes, key = tuple(map(len, axes)), tuple(map(_progression, axes))
    lists = [dim for dim, item in enumerate(key) if not isinstance(item, slice)]
    first = next((dim for dim, size in enumerate(sizes) if size > 1), 0)
    if math.prod(sizes) != len(places[0]) or len(lists) > 1:
        cuts = np.flatnonzero(np.diff(places[first])) + 1
        for group in zip(*[np.split(along, cuts) for along in places], strict=True):
            yield from _blocks(group)
    elif lists == [first]:
        for some in _runs(axes[first]):
            block = (*key[:first], _progression(some), *key[first + 1 :])
            yield block, (*sizes[:first], len(some), *sizes[first + 1 :])
    else:
        yield key, sizes


def _runs(positions: NDArray[Any]) -> list[NDArray[Any]]:
    cuts = np.flatnonzero(np.diff(positions) > 1) + 1
    are_long = len(positions) >= _LONG_RUN * (len(cuts) + 1)
    return np.split(positions, cuts if are_long else np.arange(_LIST, len(positions), _LIST))


def _progression(positions: NDArray[Any]) -> slice | NDArray[Any]:
    """A slice, if the positions are evenly spaced."""
    step = int(positions[1] - positions[0]) if len(positions) > 1 else 1
    if len(positions) > 2 and (np.diff(positions) != step).any():
        return positions
    return slice(int(positions[0]), int(positions[-1]) + 1, step)


class Array(NamedTuple):
    """A library's array, or a field of its compound type."""

    backend: Backend
    item: Any
    shape: Shape
    dtype: np.dtype[Any]
    fields: tuple[str, ...] = ()

    @staticmethod
    def of(backend: Backend, item: Any) -> Array:
        """A whole array."""
        dtype = np.dtype(item.dtype)
        return Array(backend, item, (*item.shape, *dtype.shape), dtype.base)

    def field(self, name: str) -> Array:
        """One field of it."""
        dtype = self.dtype[name]
        shape = (*self.shape, *dtype.shape)
        return self._replace(shape=shape, dtype=dtype.base, fields=(*self.fields, name))

    def read(self, part: Part | None = None) -> NDArray[Any]:
        """Some rows in the shape of their places, or all."""
        if part is None:
            return self._get(())
        row = self.shape[len(part.batch) :]
        found = [
            self._get(key).reshape(math.prod(sizes), *row)
            for key, sizes in (part.blocks if 0 not in row else ())
        ] or [np.empty((part.count, *row), self.dtype)]
        rows = found[0] if len(found) == 1 else np.concatenate(found)
        return (rows if part.order is None else rows[part.order]).reshape(
            (*part.places.shape, *row)
        )

    def write(self, part: Part | None, data: NDArray[Any]) -> None:
        """The inverse of `read`. A row that is named twice gets the later value."""
        if not data.size:
            return
        if part is None:
            self._set((), data)
            return
        row = self.shape[len(part.batch) :]
        rows, at = data.reshape(-1, *row), 0
        if part.order is not None:
            given, rows = rows, np.empty((part.count, *row), rows.dtype)
            rows[part.order] = given
        for key, sizes in part.blocks:
            self._set(key, rows[at : (at := at + math.prod(sizes))].reshape((*sizes, *row)))

    def _within(self, block: NDArray[Any]) -> NDArray[Any]:
        for name in self.fields:
            block = block[name]
        return block

    def _get(self, key: Key) -> NDArray[Any]:
        rank = len(self.item.shape)
        block = self._within(self.backend.get(self.item, key[:rank]))
        return block[(*[slice(None)] * rank, *key[rank:])] if key[rank:] else block

    def _set(self, key: Key, data: NDArray[Any]) -> None:
        rank = len(self.item.shape)
        if self.fields or len(self.shape) > rank:  # the library writes whole elements
            block = self.backend.get(self.item, key[:rank])
            self._within(block)[(*[slice(None)] * rank, *key[rank:], ...)] = data
            data = block
        self.backend.set(self.item, key[:rank], data)
