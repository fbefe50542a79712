"""Saving, loading and mapping, as functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from .._base.keys import NestedKey
from .._io import SHARD_BYTES
from .._io.maps import Mode
from .._io.paths import FilePath, FilePaths, StorageOptions, place, resolve
from .._record import Device, to_device
from .._storage.packed import Layout
from .collection import TensorCollection, TensorDict

_Record = TypeVar("_Record", bound=TensorCollection)


def load(
    path: FilePaths | None = None,
    device: Device | None = None,
    non_blocking: bool = False,
    *,
    keys: Sequence[NestedKey] | None = None,
    mmap: bool = False,
    prefix: FilePath | None = None,
    out: Any = None,
    robust_key: bool | None = True,
    subpath: NestedKey | None = None,
    mode: Mode | None = None,
    num_threads: int = 0,
    verify: bool = True,
    allow_pickle: bool | None = False,
    storage_options: StorageOptions = None,
) -> TensorDict:
    """Read a record file, or any data file, without a class. See `TensorDict.load`."""
    read: Callable[..., TensorDict] = TensorDict.load
    return read(
        path,
        device,
        non_blocking,
        keys=keys,
        mmap=mmap,
        prefix=prefix,
        out=out,
        robust_key=robust_key,
        subpath=subpath,
        mode=mode,
        num_threads=num_threads,
        verify=verify,
        allow_pickle=allow_pickle,
        storage_options=storage_options,
    )


def load_memmap(
    prefix: FilePath,
    device: Device | None = None,
    non_blocking: bool = False,
    *,
    out: Any = None,
    robust_key: bool | None = True,
    subpath: NestedKey | None = None,
    mode: Mode | None = None,
    num_threads: int = 0,
    verify: bool = True,
    allow_pickle: bool | None = False,
    storage_options: StorageOptions = None,
) -> TensorDict:
    """The same as `TensorDict.load_memmap`."""
    return TensorDict.load_memmap(
        prefix,
        device,
        non_blocking,
        out=out,
        robust_key=robust_key,
        subpath=subpath,
        mode=mode,
        num_threads=num_threads,
        verify=verify,
        allow_pickle=allow_pickle,
        storage_options=storage_options,
    )


def save(
    data: _Record,
    path: FilePath | None = None,
    copy_existing: bool = True,
    *,
    layout: Layout = "fields",
    format: Literal["typedtd", "tensordict"] = "typedtd",
    prefix: FilePath | None = None,
    num_threads: int = 0,
    return_early: bool = False,
    share_non_tensor: bool = False,
    robust_key: bool | None = True,
    archive: bool | None = None,
    compression: str | int | None = None,
    atomic: bool = False,
    storage_options: StorageOptions = None,
) -> _Record:
    """The same as `data.save`."""
    return TensorCollection.save(
        data,
        path,
        copy_existing,
        layout=layout,
        format=format,
        prefix=prefix,
        num_threads=num_threads,
        return_early=return_early,
        share_non_tensor=share_non_tensor,
        robust_key=robust_key,
        archive=archive,
        compression=compression,
        atomic=atomic,
        storage_options=storage_options,
    )


def memmap(
    data: _Record,
    prefix: FilePath | None = None,
    copy_existing: bool = True,
    *,
    layout: Layout = "fields",
    existsok: bool = True,
    num_threads: int = 0,
    return_early: bool = False,
    share_non_tensor: bool = False,
    robust_key: bool | None = True,
    archive: bool | None = None,
    compression: str | int | None = None,
    atomic: bool = False,
) -> _Record:
    """The same as `data.memmap`."""
    return TensorCollection.memmap(
        data,
        prefix,
        copy_existing,
        layout=layout,
        existsok=existsok,
        num_threads=num_threads,
        return_early=return_early,
        share_non_tensor=share_non_tensor,
        robust_key=robust_key,
        archive=archive,
        compression=compression,
        atomic=atomic,
    )


def append_memmap(
    prefix: FilePath, rows: TensorCollection, *, allow_pickle: bool | None = False
) -> None:
    """Add rows to the save in a directory, along its first batch dimension: all of them, or none.

    They must have its keys, dtypes and other sizes, and the value that it has for all rows. Ragged
    fields and lazy stacks cannot grow. A map that is open sees the rows after `memmap_refresh_`.
    """
    from .._io.doubts import check_trusted
    from .._io.formats.tensordict_dirs.growing import append_rows

    check_trusted(rows)
    append_rows(prefix, rows, allow_pickle=allow_pickle is True)


def from_consolidated(filename: FilePath, *, storage_options: StorageOptions = None) -> TensorDict:
    """The same as `TensorDict.from_consolidated`."""
    return TensorDict.from_consolidated(filename, storage_options=storage_options)


def to_safetensors(
    data: TensorCollection, path: FilePath, *, storage_options: StorageOptions = None
) -> None:
    """Write a record file, which is a safetensors file, also under a name that says no format."""
    data._save(resolve(path, storage_options), "fields")


def from_safetensors(
    path: FilePath, *, device: Device | None = None, storage_options: StorageOptions = None
) -> TensorDict:
    """Read any safetensors file, with the structure that typedtd or tensordict has stored in it."""
    from .._io.formats.tensordict_dirs.consolidated import read_safetensors

    if (record := read_safetensors(path := resolve(path, storage_options))) is None:
        return TensorDict.load(path, device)
    return record if device is None else record._move_tensors(to_device(device))  # type: ignore[return-value]


def compact(
    path: FilePath,
    *,
    shard_bytes: int = SHARD_BYTES,
    prune: bool = False,
    storage_options: StorageOptions = None,
) -> int:
    """Merge a dataset's small shards, as a new version with the same rows in the same order.

    Writers and readers may go on meanwhile. It returns the number of the newest version.

    Args:
        path: The directory, or its URL.
        shard_bytes: The most that a merged shard holds.
        prune: Also remove the files of shards that have been merged.
        storage_options: For the driver of a URL, such as credentials.
    """
    from .._io.formats.datasets import compacting

    folder = place(path, storage_options)
    _, newest = compacting.compact(folder, shard_bytes)
    if prune:
        compacting.prune(folder, newest)
    return newest.number
