"""Records to and from files and datasets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from typing_extensions import Self

from .._base.keys import NestedKey
from .._io import SHARD_BYTES
from .._io.doubts import check_trusted
from .._io.maps import Mode, check_copyable
from .._io.paths import FilePath, FilePaths, StorageOptions, resolve
from .._record import Device
from .._storage.packed import Layout
from .destinations import delivered, either, has_lazy_stack, tree_format
from .loading import Request, loaded
from .loading import stored_class as stored_class
from .mapping import MapMethods

if TYPE_CHECKING:
    from .._io.formats.datasets.reading import Dataset
    from .._io.formats.datasets.writing import Writer


class FileMethods(MapMethods):
    """A record file is a safetensors file with the record's structure in its header."""

    __slots__ = ()

    def save(
        self,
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
    ) -> Self:
        """Write the record, without pickling. The old save survives any failure.

        A mapped record that is saved to its own place is written to the disk, and stays mapped.

        Args:
            path: The file, or its URL. A name that ends in .csv, .tsv, .json, .jsonl, .parquet,
                .arrow, .npz, .h5 or .tdz gets that format, and text may add .gz or .zst. The name
                of any other format is refused. A directory that exists, or a name that ends in a
                slash, gets tensordict's layout, and so does a lazy stack under a new name that says
                no format. Without any path, this is `memmap()`.
            copy_existing: False refuses a tensor that is mapped from a file of its own elsewhere.
            layout: With "rows", the file holds packed rows, and loads as such.
            format: "tensordict" writes a directory, and refuses values that tensordict would not
                get back as they are.
            prefix: In place of `path`. A new name that says no format then means a directory.
            num_threads: Has no effect, but on `return_early`.
            return_early: With several threads, give a `TensorDictFuture` that is done already.
            share_non_tensor: Has no effect. Python values are the same in all processes that map a
                record, as it refuses writes to them.
            robust_key: False names a directory's files by the keys as they are, unescaped.
            archive: Write a directory's files as one zip file, whatever its name.
            compression: Of an archive: "deflate", "bzip2", "lzma" or a constant of `zipfile`.
            atomic: Has no effect, as every save is.
            storage_options: For a URL, what fsspec's driver takes, such as credentials.
        """
        from .._io import formats
        from .._io.format import WriteOptions

        if format != "typedtd" and (format, layout) != ("tensordict", "fields"):
            raise ValueError(
                f"there is no format {format!r} with the layout {layout!r}. A file's suffix, such "
                "as .csv, chooses the others"
            )
        options = WriteOptions(layout, robust_key=robust_key is not False, compression=compression)
        if (target := either(path, prefix)) is None:
            return delivered(self._copy_to_map(None, options, archive), num_threads, return_early)
        check_trusted(self)
        target = resolve(target, storage_options)
        if not copy_existing:
            check_copyable(self._tensors(), target)
        by_default = path is None or has_lazy_stack(self)
        found = tree_format(self, target, options, archive, by_default)
        if format == "tensordict":
            found, options = found or formats.named(format), options._replace(portable=True)
        (found or formats.for_saving(target)).save(target, self, options)
        return delivered(self, num_threads, return_early)

    def dumps(
        self,
        prefix: FilePath | None = None,
        copy_existing: bool = True,
        *,
        num_threads: int = 0,
        return_early: bool = False,
        share_non_tensor: bool = False,
        robust_key: bool | None = True,
        archive: bool | None = None,
        compression: str | int | None = None,
        atomic: bool = False,
        storage_options: StorageOptions = None,
    ) -> Self:
        """The same as `save(prefix=...)`."""
        return FileMethods.save(
            self,
            None,
            copy_existing,
            prefix=prefix,
            num_threads=num_threads,
            return_early=return_early,
            robust_key=robust_key,
            archive=archive,
            compression=compression,
            storage_options=storage_options,
        )

    @overload
    @classmethod
    def load(
        cls,
        path: FilePaths | None = None,
        device: Device | None = None,
        non_blocking: bool = False,
        *,
        keys: None = None,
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
    ) -> Self: ...
    @overload
    @classmethod
    def load(
        cls,
        path: FilePaths | None = None,
        device: Device | None = None,
        non_blocking: bool = False,
        *,
        keys: Sequence[NestedKey],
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
    ) -> Any: ...
    @classmethod
    def load(
        cls,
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
    ) -> Any:
        """Read what `save` wrote, or any data file or dataset, as a record of this class.

        The record is in memory, and has been compared with the checksums that the file has. An
        earlier version of the class is migrated. Other formats are told by their suffix.

        Args:
            path: The file or a directory, or its URL. A folder of tables, a pattern such as
                "logs/*.jsonl" or a list gives the rows of all those files.
            device: Where to move the tensors. For "meta", a directory's data is not read.
            non_blocking: As in `to`.
            keys: Read only these. The result is a plain `TensorDict`, as that of `select` is. This
                class still checks and converts them.
            mmap: Map a safetensors file, a directory or an archive copy-on-write, so that it may be
                larger than memory. The file must then stay as it is while the record lives.
            prefix: Another name for `path`.
            out: A record that takes the entries in place of its own, and is the result.
            robust_key: False looks for a directory's files by their unescaped keys first.
            subpath: Load only the nested record at this key, or at keys joined by "/".
            mode: "r" is `mmap=True`, and "r+" is `load_memmap`.
            num_threads: Has no effect.
            verify: False opens a file that fails its checksums, or was not closed. With `mmap`, it
                also skips reading the data.
            allow_pickle: Unpickle the values of a tensordict directory, which can run any code.
            storage_options: For a URL, what fsspec's driver takes, such as credentials.
        """
        if (source := either(path, prefix)) is None:
            raise TypeError("load() needs a path")
        request = Request(
            device, non_blocking, robust_key, subpath, verify, allow_pickle, keys, storage_options
        )
        return loaded(cls, source, request, "r" if mmap and not mode else mode, out)

    def load_(
        self,
        prefix: FilePath,
        robust_key: bool | None = True,
        *,
        mode: Mode | None = None,
        verify: bool = True,
        allow_pickle: bool | None = False,
        storage_options: StorageOptions = None,
    ) -> Self:
        """`load`, with this record as `out`."""
        request = Request(
            robust_key=robust_key,
            verify=verify,
            allow_pickle=allow_pickle,
            storage_options=storage_options,
        )
        return loaded(type(self), prefix, request, mode, self)  # type: ignore[no-any-return]

    @classmethod
    def from_consolidated(
        cls, filename: FilePath, *, storage_options: StorageOptions = None
    ) -> Self:
        """Map, copy-on-write, what `consolidate(filename)` wrote, here or in tensordict."""
        from .._io import formats
        from .._io.formats.tensordict_dirs.consolidated import read_consolidated
        from .._io.formats.tensordict_dirs.reader import as_class
        from .._io.remote.copies import on_disk

        if formats.named(formats.OWN).detect(filename := resolve(filename, storage_options)):
            return loaded(cls, filename, Request(), "r", None)  # type: ignore[no-any-return]
        with on_disk(filename) as path:
            return as_class(stored_class(cls), read_consolidated(path), str(filename))  # type: ignore[no-any-return]

    # Datasets, whose rows lie along the first batch dimension

    @classmethod
    def writer(
        cls,
        path: FilePath,
        *,
        name: str = "",
        layout: Layout = "rows",
        shard_bytes: int = SHARD_BYTES,
        storage_options: StorageOptions = None,
    ) -> Writer[Self]:
        """Add rows to a dataset, which is made if it is not there. Closing it commits them.

        Args:
            path: The directory, or its URL. Many processes and machines may write to it at once.
            name: Tells this writer from the others, so that it can resume from its `committed`.
            layout: Of the shards. "rows" is quicker to sample from.
            shard_bytes: About how much is held in memory, and put in one file.
            storage_options: For the driver of a URL, such as credentials.
        """
        from .._io.formats.datasets.writing import Writer

        return Writer(cls, resolve(path, storage_options), name, layout, shard_bytes)

    @classmethod
    def open(
        cls,
        path: FilePath,
        *,
        version: int | None = None,
        packed: bool = False,
        mmap: bool = False,
        verify: bool = True,
        storage_options: StorageOptions = None,
    ) -> Dataset[Self]:
        """The rows that have been committed to a dataset, as a torch `Dataset`.

        Args:
            path: The directory, or its URL.
            version: The one to open, if not the newest.
            packed: Leave batches as packed rows, which is quicker than ordinary tensors.
            mmap: Map the shards, which must then stay as they are while the dataset lives.
            verify: Compare each shard with its checksums before its first rows are used.
            storage_options: For the driver of a URL, such as credentials.
        """
        from .._io.formats.datasets.reading import Dataset

        folder = resolve(path, storage_options)
        return Dataset(cls, folder, packed=packed, mmap=mmap, verify=verify, version=version)
