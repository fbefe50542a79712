"""Records to and from other libraries' tables and containers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from typing_extensions import Self

from .._base.errors import mismatch
from .._io.doubts import check_trusted
from .._io.paths import FilePath
from .._record import BatchSize, Device, Record, to_batch, to_device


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
