"""Records to and from files, datasets, and other libraries' containers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import torch
from typing_extensions import Self

from .._base.errors import mismatch
from .._io import SHARD_BYTES
from .._io.doubts import check_trusted
from .._io.paths import FilePath
from .._record import BatchSize, Device, Record, to_batch, to_device
from .._storage.packed import Layout

if TYPE_CHECKING:
    from .._io.formats.datasets.reading import Dataset
    from .._io.formats.datasets.writing import Writer


class FileMethods(Record):
    """A record file is a safetensors file with the record's structure in its header.

    What another format cannot hold is refused, by field.
    """

    __slots__ = ()

    def save(
        self,
        path: FilePath,
        *,
        layout: Layout = "fields",
        format: Literal["typedtd", "tensordict"] = "typedtd",
    ) -> Self:
        """Write the record as one file, without pickling. The old file survives any failure.

        A mapped record that is saved to its own file is written to the disk, and stays mapped.

        Args:
            path: The file. A name that ends in .csv, .tsv, .json, .jsonl, .parquet, .arrow, .npz or
                .h5 gets that format, and text may add .gz or .zst. The name of any other format is
                refused.
            layout: With "rows", the file holds packed rows, and loads as such.
            format: "tensordict" writes a directory that tensordict can load instead.
        """
        from .._io import formats
        from .._io.format import WriteOptions

        check_trusted(self)
        if format == "typedtd":
            formats.for_saving(path).save(path, self, WriteOptions(layout))
        elif format == "tensordict" and layout == "fields":
            formats.named(format).save(path, self, WriteOptions())
        else:
            raise ValueError(
                f"there is no format {format!r} with the layout {layout!r}. A file's suffix, such "
                "as .csv, chooses the others"
            )
        return self

    def _save(self, path: FilePath, layout: Any, blank: bool = False) -> None:
        """Write a record file, whatever `save` would make of its name."""
        from .._io import formats
        from .._io.format import WriteOptions

        formats.check_name(path, formats.OWN)
        check_trusted(self)
        formats.named(formats.OWN).save(path, self, WriteOptions(layout, blank=blank))

    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        device: Device | None = None,
        mmap: bool = False,
        verify: bool = True,
        allow_pickle: bool = False,
    ) -> Self:
        """Read a file that `save` wrote, or any data file or dataset, as a record of this class.

        The record is in memory, and has been compared with the checksums that the file has. An
        earlier version of the class is migrated. Other formats are told by their suffix.

        Args:
            path: The file, or a directory.
            device: Where to move the tensors.
            mmap: Map a safetensors file or a tensordict directory copy-on-write, so that it may be
                larger than memory. The file must then stay as it is while the record lives.
            verify: False opens a file that fails its checksums, or was not closed. With `mmap`, it
                also skips reading the data.
            allow_pickle: Unpickle the values of a tensordict directory, which can run any code.
        """
        from .._io import formats
        from .._io.format import ReadOptions
        from .._io.formats.recordfile.opening import read_anyway

        found = formats.format_of(path)

        def read(verify: bool) -> Any:
            record = found.load(path, _stored_class(cls), ReadOptions(verify, mmap, allow_pickle))
            return record if device is None else record._move_tensors(to_device(device))

        stays_mapped = mmap and found.verifies_later and device is None
        loaded: Self = read(verify) if verify or stays_mapped else read_anyway(read)
        return loaded

    @classmethod
    def _share(cls, path: FilePath, verify: bool, allow_pickle: bool) -> tuple[Self, Any]:
        """A record whose writes reach a file, and its map."""
        from .._io import formats
        from .._io.format import ReadOptions

        options = ReadOptions(verify, allow_pickle=allow_pickle)
        # Of a file that cannot be mapped, the reader of record files explains what it is.
        found, own = formats.format_of(path), formats.named(formats.OWN)
        shared: Any = found.share(path, cls, options) or own.share(path, cls, options)
        return shared[0], shared[1]

    # Datasets, whose rows lie along the first batch dimension

    @classmethod
    def writer(
        cls,
        path: FilePath,
        *,
        name: str = "",
        layout: Layout = "rows",
        shard_bytes: int = SHARD_BYTES,
    ) -> Writer[Self]:
        """Add rows to a dataset, which is made if it is not there. Closing it commits them.

        Args:
            path: The directory. Several processes may write to it at once.
            name: Tells this writer from the others, so that it can resume from its `committed`.
            layout: Of the shards. "rows" is quicker to sample from.
            shard_bytes: About how much is held in memory, and put in one file.
        """
        from .._io.formats.datasets.writing import Writer

        return Writer(cls, path, name, layout, shard_bytes)

    @classmethod
    def open(
        cls, path: FilePath, *, packed: bool = False, mmap: bool = False, verify: bool = True
    ) -> Dataset[Self]:
        """The rows that have been committed to a dataset, as a torch `Dataset`.

        Args:
            path: The directory.
            packed: Leave batches as packed rows, which is quicker than ordinary tensors.
            mmap: Map the shards, which must then stay as they are while the dataset lives.
            verify: Compare each shard with its checksums before its first rows are used.
        """
        from .._io.formats.datasets.reading import Dataset

        return Dataset(cls, path, packed=packed, mmap=mmap, verify=verify)

    # Other libraries. Each method needs the one that it names

    def to_h5(self, filename: FilePath, **kwargs: Any) -> Self:
        """Write an HDF5 file, with a group per record. The old file survives any failure.

        Args:
            filename: The file.
            kwargs: Options of h5py's `create_dataset`, such as `compression="gzip"`.
        """
        from .._io.formats.hdf5 import writer

        writer.write(self, filename, kwargs)
        return self

    @classmethod
    def from_h5(
        cls,
        filename: FilePath,
        *,
        mode: Literal["r"] = "r",
        group: str = "/",
        batch_size: BatchSize | None = None,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: Device | None = None,
    ) -> Self:
        """Read any HDF5 file into memory, as a record of this class. No dtype is converted.

        Args:
            filename: The file.
            mode: Only "r": the record is a copy, and writes to it never reach the file.
            group: The part of the file to read.
            batch_size: By default what the file states, or the fields' ranks imply, or `[]`.
            auto_batch_size: Take the longest start that all shapes share instead.
            batch_dims: The same, of at most this many dimensions.
            device: Where to move the tensors.
        """
        if mode != "r":
            raise ValueError(f"from_h5 gives a copy, so it has no mode {mode!r}; write with to_h5")
        from .._io.formats.hdf5 import reader
        from .._io.tree import adopted

        tree = reader.read(filename, cls._schema, group)
        tree, batch = reader.framed(cls, tree, batch_size, auto_batch_size, batch_dims)
        record: Self = adopted(_stored_class(cls), tree, batch, os.fspath(filename))
        return record if device is None else record._move_tensors(to_device(device))

    def to_pandas(self, *, separator: str | None = None) -> Any:
        """A copy as a `pandas.DataFrame`, of a record that has one batch dimension.

        A cell of a wide or ragged field is a NumPy array. Metadata is repeated in every row.

        Args:
            separator: Joins nested keys into column names. Without it they are refused.
        """
        from .._io.formats import pandas as frames

        return frames.to_frame(self, separator)

    @classmethod
    def from_pandas(
        cls,
        dataframe: Any,
        *,
        separator: str | None = None,
        dtype: torch.dtype | None = None,
        device: Device | None = None,
        batch_size: BatchSize | None = None,
    ) -> Self:
        """A copy of a `pandas.DataFrame`, as a record of this class with a row for each row.

        Args:
            dataframe: The frame. Its index becomes a field, unless it is of unnamed integers.
            separator: Splits column names into nested keys.
            dtype: Convert every tensor, as `parse` would. Otherwise none is converted; `parse`
                itself takes a frame, and gives each field its declared dtype.
            device: Where to move the tensors.
            batch_size: If given, it has to be the number of rows.
        """
        from .._io.formats import pandas as frames
        from .._io.tree import adopted

        tree = frames.from_frame(dataframe, cls._schema, separator, dtype)
        if batch_size is not None and (batch := to_batch(batch_size)) != tree._batch:
            expected = f"the frame's batch size {list(tree._batch)}"
            raise mismatch(expected, str(list(batch)), "Call reshape() on the result")
        record = adopted(cls, tree, tree._batch, "the frame")
        if record._names:
            record._rename(record._names)  # which passes them down
        return record if device is None else record._move_tensors(to_device(device))

    def to_arrow(self) -> Any:
        """A `pyarrow.Table`, of a record that has one batch dimension. Dots join nested keys.

        It shares the memory of contiguous tensors on the CPU, as `Tensor.numpy` does, so a later
        write to them shows in the table. Metadata is repeated in every row.
        """
        from .._io import exchange

        check_trusted(self)
        return exchange.to_arrow(self)

    @classmethod
    def from_arrow(
        cls, table: Any, *, copy: bool | None = None, device: Device | None = None
    ) -> Self:
        """An Arrow table as a record of this class, converted and checked as by `load`.

        Its tensors share the numbers of a `pyarrow.Table` or `RecordBatch` where the layouts agree,
        as `torch.from_numpy` does, so a write to them shows in the table. Memory that is read-only
        is copied, and so is that of any other library.

        Args:
            table: One of those, a Hugging Face dataset, or anything with `__arrow_c_stream__`.
            copy: True shares nothing. Read-only memory is copied even with False.
            device: Where to move the tensors.
        """
        from .._io import exchange

        record: Self = exchange.from_arrow(cls, table, copy)
        return record if device is None else record._move_tensors(to_device(device))

    def to_mds(
        self,
        *,
        out: FilePath | tuple[str, str] | None = None,
        columns: Mapping[str, str] | None = None,
        separator: str = ".",
        writer: Any = None,
        finish_writer: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """Write a sample per row for mosaicml-streaming, of a record with one batch dimension.

        MDS lacks bool, which is written as uint8, and bfloat16 and float8, written as float32.

        Args:
            out: An empty directory, a remote one, or a pair of both.
            columns: MDS encodings by column name, in place of those that the fields imply.
            separator: Joins nested keys into column names.
            writer: A `streaming.MDSWriter` to add the rows to, instead of `out`.
            finish_writer: Whether to finish that writer. By default it stays open.
            kwargs: Options of `MDSWriter`: `compression`, `hashes`, `size_limit`, `keep_local`...
        """
        if (writer is None and finish_writer is False) or (writer is not None and kwargs):
            raise TypeError("finish_writer=False needs a `writer`, which has its own options")
        from .._io.formats import mds

        used = mds.write(self, separator, columns, writer, {"out": out, **kwargs})
        if writer is None or finish_writer:
            used.finish()


def _stored_class(cls: Any) -> Any:
    """A file holds no lazy stack, so that class stands for its members'."""
    return getattr(cls, "_dense_class", cls)
