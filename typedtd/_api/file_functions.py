"""Saving, loading and mapping, as functions."""

from __future__ import annotations

from typing import Literal, TypeVar

from .._io.paths import FilePath
from .._record import (
    Device,
)
from .._storage.packed import Layout
from .collection import TensorCollection, TensorDict

_Record = TypeVar("_Record", bound=TensorCollection)


def load(
    path: FilePath,
    *,
    device: Device | None = None,
    mmap: bool = False,
    verify: bool = True,
    allow_pickle: bool = False,
) -> TensorDict:
    """Read a record file, or any data file, without a class. See `TensorDict.load`."""
    return TensorDict.load(path, device=device, mmap=mmap, verify=verify, allow_pickle=allow_pickle)


def load_memmap(prefix: FilePath, *, verify: bool = True, allow_pickle: bool = False) -> TensorDict:
    """The same as `TensorDict.load_memmap`."""
    return TensorDict.load_memmap(prefix, verify=verify, allow_pickle=allow_pickle)


def save(
    data: _Record,
    path: FilePath,
    *,
    layout: Layout = "fields",
    format: Literal["typedtd", "tensordict"] = "typedtd",
) -> _Record:
    """The same as `data.save`."""
    return TensorCollection.save(data, path, layout=layout, format=format)


def memmap(
    data: _Record,
    prefix: FilePath | None = None,
    *,
    layout: Layout = "fields",
    existsok: bool = True,
) -> _Record:
    """The same as `data.memmap`."""
    return TensorCollection.memmap(data, prefix, layout=layout, existsok=existsok)
