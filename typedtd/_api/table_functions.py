"""Records to and from tables, HDF5 and zarr, as functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import IO, Any, Literal

import torch

from .._base.keys import NestedKey
from .._io.paths import FilePath, FilePaths, StorageOptions
from .._record import (
    BatchSize,
    Device,
)
from .collection import TensorCollection, TensorDict
from .hierarchies import FileMode


def from_h5(
    h5_file: FilePath,
    *,
    mode: FileMode | None = None,
    group: str = "/",
    batch_size: BatchSize | None = None,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    device: Device | None = None,
    non_tensor_as_stack: bool = True,
    storage_options: StorageOptions = None,
) -> TensorDict:
    """Any HDF5 file as a plain record. See `TensorDict.from_h5`."""
    return TensorDict.from_h5(
        h5_file,
        mode=mode,
        group=group,
        batch_size=batch_size,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
        device=device,
        non_tensor_as_stack=non_tensor_as_stack,
        storage_options=storage_options,
    )


def from_zarr(
    zarr_file: Any,
    *,
    mode: FileMode = "r",
    group: str = "/",
    batch_size: BatchSize | None = None,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    device: Device | None = None,
    non_tensor_as_stack: bool = True,
    allow_pickle: bool | None = None,
    storage_options: StorageOptions = None,
) -> TensorDict:
    """The plain record that stays in a zarr store. See `TensorDict.from_zarr`."""
    return TensorDict.from_zarr(
        zarr_file,
        mode=mode,
        group=group,
        batch_size=batch_size,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
        device=device,
        non_tensor_as_stack=non_tensor_as_stack,
        allow_pickle=allow_pickle,
        storage_options=storage_options,
    )


def from_pandas(
    dataframe: Any,
    *,
    separator: str | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    batch_size: BatchSize | None = None,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
) -> TensorDict:
    """A copy of a `pandas.DataFrame`. See `TensorDict.from_pandas`."""
    return TensorDict.from_pandas(
        dataframe,
        separator=separator,
        dtype=dtype,
        device=device,
        batch_size=batch_size,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
    )


def from_csv(
    path: FilePaths | IO[Any],
    *,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    device: Device | None = None,
    batch_size: BatchSize | None = None,
    separator: str | None = None,
    dtype: torch.dtype | None = None,
    storage_options: StorageOptions = None,
    **kwargs: Any,
) -> TensorDict:
    """A CSV file as a plain record. See `TensorDict.from_csv`."""
    return TensorDict.from_csv(
        path,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
        device=device,
        batch_size=batch_size,
        separator=separator,
        dtype=dtype,
        storage_options=storage_options,
        **kwargs,
    )


def from_json(
    path: FilePaths | IO[Any],
    *,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    device: Device | None = None,
    batch_size: BatchSize | None = None,
    separator: str | None = None,
    dtype: torch.dtype | None = None,
    lines: bool = False,
    storage_options: StorageOptions = None,
    **kwargs: Any,
) -> TensorDict:
    """A JSON file of rows as a plain record. See `TensorDict.from_json`."""
    return TensorDict.from_json(
        path,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
        device=device,
        batch_size=batch_size,
        separator=separator,
        dtype=dtype,
        lines=lines,
        storage_options=storage_options,
        **kwargs,
    )


def from_parquet(
    path: FilePaths | IO[Any],
    *,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    device: Device | None = None,
    batch_size: BatchSize | None = None,
    separator: str | None = None,
    dtype: torch.dtype | None = None,
    columns: Sequence[str] | None = None,
    storage_options: StorageOptions = None,
    **kwargs: Any,
) -> TensorDict:
    """A Parquet file as a plain record. See `TensorDict.from_parquet`."""
    return TensorDict.from_parquet(
        path,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
        device=device,
        batch_size=batch_size,
        separator=separator,
        dtype=dtype,
        columns=columns,
        storage_options=storage_options,
        **kwargs,
    )


def from_arrow(
    table: Any,
    *,
    copy: bool | None = None,
    nulls: Literal["raise", "fill", "mask"] | None = None,
    mask_key: NestedKey | None = None,
    device: Device | None = None,
) -> TensorDict:
    """An Arrow table as a plain record, which may share its memory. See `TensorDict.from_arrow`."""
    return TensorDict.from_arrow(table, copy=copy, nulls=nulls, mask_key=mask_key, device=device)


def to_arrow(td: TensorCollection) -> Any:
    """A `pyarrow.Table`, which may share the record's memory. See `TensorDict.to_arrow`."""
    return TensorCollection.to_arrow(td)
