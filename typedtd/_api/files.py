"""Records to and from files and datasets."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from typing_extensions import Self

from .._io import SHARD_BYTES
from .._io.doubts import check_trusted
from .._io.paths import FilePath
from .._record import Device, Record, to_device
from .._storage.packed import Layout

if TYPE_CHECKING:
    from .._io.formats.datasets.reading import Dataset
    from .._io.formats.datasets.writing import Writer


class FileMethods(Record):
    """A record file is a safetensors file with the record's structure in its header."""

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
            record = found.load(path, stored_class(cls), ReadOptions(verify, mmap, allow_pickle))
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


def stored_class(cls: Any) -> Any:
    """A file holds no lazy stack, so that class stands for its members'."""
    return getattr(cls, "_dense_class", cls)
