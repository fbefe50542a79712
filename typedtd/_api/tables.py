"""Records to and from other libraries' tables and containers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import IO, Any, Literal

import torch
from typing_extensions import Self

from .._base.errors import mismatch
from .._base.keys import NestedKey
from .._io.doubts import check_trusted
from .._io.paths import FilePath, FilePaths, StorageOptions
from .._record import BatchSize, Device, R, Record, to_batch, to_device
from .files import stored_class


class TableMethods(Record):
    """Each needs the library that it names. What that cannot hold is refused, by field."""

    __slots__ = ()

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
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
    ) -> Self:
        """A copy of a `pandas.DataFrame`, as a record of this class with a row for each row.

        Args:
            dataframe: The frame. Its index becomes a field, unless it is of unnamed integers.
            separator: Splits column names into nested keys.
            dtype: Convert every tensor, as `parse` would. Otherwise none is converted; `parse`
                itself takes a frame, and gives each field its declared dtype.
            device: Where to move the tensors.
            batch_size: By default the number of rows, which is a typed record's only one.
            auto_batch_size: Take the longest start that all shapes share instead.
            batch_dims: The same, of at most this many dimensions.
        """
        from .._io.formats import pandas as frames
        from .._io.tree import adopted

        tree = frames.from_frame(dataframe, cls._schema, separator, dtype)
        record: Self = adopted(stored_class(cls), tree, tree._batch, "the frame")
        if record._names:
            record._rename(record._names)  # which passes them down
        return _framed(record, batch_size, auto_batch_size, batch_dims, device)

    @classmethod
    def from_csv(
        cls,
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
    ) -> Self:
        """CSV files of any name, read as by `load`. The keywords are those of `from_pandas`.

        Without a class, only `separator` nests keys, and a gap among numbers is NaN. Given an open
        file or other keywords, `pandas.read_csv` takes those and does the reading.
        """
        from .._io import tabular

        path = tabular.located(path, storage_options)
        record: Self = tabular.read_text("csv", path, stored_class(cls), separator, kwargs)
        record = tabular.converted(record, dtype)
        return _framed(record, batch_size, auto_batch_size, batch_dims, device)

    @classmethod
    def from_json(
        cls,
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
    ) -> Self:
        """A JSON list of rows, or with `lines` an object on each line. See `from_csv`.

        The members of an object in a row are columns called `outer.inner`. Other keywords are
        those of `pandas.read_json`.
        """
        from .._io import tabular

        path = tabular.located(path, storage_options)
        kind = "jsonl" if lines else "json"
        record: Self = tabular.read_text(kind, path, stored_class(cls), separator, kwargs)
        record = tabular.converted(record, dtype)
        return _framed(record, batch_size, auto_batch_size, batch_dims, device)

    @classmethod
    def from_parquet(
        cls,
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
    ) -> Self:
        """A Parquet file, or several; given `columns`, only those. See `from_csv`.

        Other keywords are those of `pyarrow.parquet.read_table`, such as `filters`.
        """
        from .._io import tabular

        path = tabular.located(path, storage_options)
        kwargs |= {} if columns is None else {"columns": columns}
        record: Self = tabular.read_parquet(path, stored_class(cls), separator, kwargs)
        record = tabular.converted(record, dtype)
        return _framed(record, batch_size, auto_batch_size, batch_dims, device)

    def to_csv(
        self,
        path: FilePath | IO[Any],
        *,
        separator: str | None = None,
        storage_options: StorageOptions = None,
        **kwargs: Any,
    ) -> None:
        """Write a CSV file as `save` does, of a record that has one batch dimension.

        Args:
            path: The file. The old one survives any failure.
            separator: Joins nested keys into column names. Without it they are refused.
            storage_options: As in `save`.
            kwargs: Given these or an open file, `pandas.DataFrame.to_csv` does the writing.
        """
        from .._io import tabular

        path = tabular.located(path, storage_options)
        tabular.write("csv", path, self, separator, kwargs)

    def to_json(
        self,
        path: FilePath | IO[Any],
        *,
        separator: str | None = None,
        lines: bool = False,
        storage_options: StorageOptions = None,
        **kwargs: Any,
    ) -> None:
        """Write a JSON list of rows, or with `lines` an object on each line. See `to_csv`.

        Other keywords are those of `pandas.DataFrame.to_json`.
        """
        from .._io import tabular

        path = tabular.located(path, storage_options)
        tabular.write("jsonl" if lines else "json", path, self, separator, kwargs)

    def to_parquet(
        self,
        path: FilePath | IO[Any],
        *,
        separator: str | None = None,
        storage_options: StorageOptions = None,
        **kwargs: Any,
    ) -> None:
        """The same as `to_csv`, for Parquet. `kwargs` are those of pyarrow's `write_table`."""
        from .._io import tabular

        path = tabular.located(path, storage_options)
        tabular.write("parquet", path, self, separator, kwargs)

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
        cls,
        table: Any,
        *,
        copy: bool | None = None,
        nulls: Literal["raise", "fill", "mask"] | None = None,
        mask_key: NestedKey | None = None,
        device: Device | None = None,
    ) -> Self:
        """An Arrow table as a record of this class, converted and checked as by `load`.

        Its tensors share the numbers of a `pyarrow.Table` or `RecordBatch` where the layouts agree,
        as `torch.from_numpy` does, so a write to them shows in the table. Memory that is read-only
        is copied, and so is that of any other library.

        Args:
            table: One of those, a Hugging Face dataset, or anything with `__arrow_c_stream__`.
            copy: True shares nothing. Read-only memory is copied even with False.
            nulls: By default a null is None among per-row values, which a tensor field refuses.
                "raise" refuses any. "fill" gives tensors NaN, zero or an empty row in its place.
                "mask" fills too, and marks the rows that had a value.
            mask_key: The nested record for those masks, by default "_mask".
            device: Where to move the tensors.
        """
        from .._io import exchange

        record: Self = exchange.from_arrow(cls, table, copy, nulls, mask_key)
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


def _framed(
    record: R,
    batch_size: BatchSize | None,
    auto: bool,
    batch_dims: int | None,
    device: Device | None,
) -> R:
    """A new record of a table's rows, under the batch size and on the device that are asked for."""
    if batch_size is not None and (auto or batch_dims is not None):
        raise TypeError("give batch_size, or auto_batch_size=True and batch_dims, but not both")
    table: Any = record
    if batch_size is not None:
        if (batch := to_batch(batch_size))[:1] not in ((), record._batch):
            expected = f"the table's batch size {list(record._batch)}"
            raise mismatch(expected, str(list(batch)), "Call reshape() on the result")
        table.batch_size = batch
    elif (auto or batch_dims is not None) and record._schema is None:
        table.auto_batch_size_(batch_dims)
    elif batch_dims == 0:
        table.batch_size = ()
    return record if device is None else table._move_tensors(to_device(device))
