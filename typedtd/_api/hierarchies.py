"""Records to and from HDF5 files and zarr stores."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from typing_extensions import Self

from .._base.errors import brief
from .._io.paths import FilePath, StorageOptions
from .._record import BatchSize, Device, Record, to_device
from .files import stored_class

Backend: TypeAlias = Literal["h5", "zarr"]
FileMode: TypeAlias = Literal["r", "r+", "w", "w-", "x", "a"]


class HierarchyMethods(Record):
    """Each record is a group, and each tensor an array. `PersistentTensorDict` stays in a file."""

    __slots__ = ()

    def to_h5(
        self, filename: FilePath, *, storage_options: StorageOptions = None, **kwargs: Any
    ) -> Self:
        """Write an HDF5 file. The old file survives any failure.

        The result stays in the file, as with `from_h5(mode="r+")`, and opens it on its first use.
        A record with a ragged batch dimension cannot, and gives itself.

        Args:
            filename: The file. At a URL, the result can only be read.
            storage_options: As in `save`.
            kwargs: Options of h5py's `create_dataset`, such as `compression="gzip"`.
        """
        stored: Self = write_file("h5", filename, self, kwargs, self._device, None, storage_options)
        return stored

    def to_zarr(
        self,
        filename: Any,
        *,
        allow_pickle: bool | None = None,
        storage_options: StorageOptions = None,
        **kwargs: Any,
    ) -> Self:
        """The same as `to_h5`, for zarr. A directory is replaced only if it is a zarr group.

        Args:
            filename: A directory, or one of zarr's `Store`s, which is not replaced atomically.
            allow_pickle: Nothing is ever pickled, so this cannot be True.
            storage_options: As in `save`.
            kwargs: Options of zarr's `create_array`. `chunks` and `shards` give the sizes of the
                first dimensions of every array.
        """
        stored: Self = write_file(
            "zarr", filename, self, kwargs, self._device, allow_pickle, storage_options
        )
        return stored

    @classmethod
    def from_h5(
        cls,
        filename: FilePath,
        *,
        mode: FileMode | None = None,
        group: str = "/",
        batch_size: BatchSize | None = None,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: Device | None = None,
        non_tensor_as_stack: bool = True,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Any HDF5 file as a record of this class. No dtype is converted.

        Args:
            filename: The file.
            mode: With one of `PersistentTensorDict`'s, the record stays in the file, and reads only
                the rows that it is asked for. That class has "r" by default. Others give a copy in
                memory, which has been verified, and whose writes never reach the file.
            group: The part of the file to read.
            batch_size: By default what the file states, or the fields' ranks imply. Otherwise a
                copy has `[]`, and a record in the file the longest start that all shapes share.
            auto_batch_size: Take that start in any case.
            batch_dims: The same, of at most this many dimensions.
            device: Where to put the tensors.
            non_tensor_as_stack: False takes another program's array of strings for one value.
            storage_options: As in `load`. A file at a URL takes no `mode` but "r".
        """
        framing = group, batch_size, auto_batch_size, batch_dims, device, non_tensor_as_stack
        record: Self = _opened("h5", filename, mode, cls, *framing, storage_options)
        return record

    @classmethod
    def from_zarr(
        cls,
        filename: Any,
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
    ) -> Self:
        """The record that stays in a zarr directory or `Store`. See `from_h5`.

        A pickle in it is never loaded, so `allow_pickle` cannot be True.
        """
        from .._io.hierarchy.opening import refuse_pickles

        refuse_pickles(allow_pickle)
        framing = group, batch_size, auto_batch_size, batch_dims, device, non_tensor_as_stack
        record: Self = _opened("zarr", filename, mode, cls, *framing, storage_options)
        return record

    def close_file(self) -> None:
        """Let go of the file or the server that the record is on. One in memory has none."""
        if type(self._data) is not dict:
            self._storage.close()


def backend_named(name: str) -> Any:
    """The one of "h5" or "zarr"."""
    if name == "h5":
        from .._io.formats.hdf5.backend import H5py

        return H5py()
    if name == "zarr":
        from .._io.formats.zarr import Zarr

        return Zarr()
    raise ValueError(f'the backend is "h5" or "zarr", not {brief(name)}')


def write_file(
    backend: Backend,
    location: Any,
    record: Record,
    options: dict[str, Any],
    device: Device | None,
    allow_pickle: bool | None = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Write a file, and give the record that is in it."""
    from .._io.hierarchy import opening

    opening.refuse_pickles(allow_pickle)
    place = None if device is None else to_device(device)
    location = opening.locate(location, storage_options)
    return opening.save(backend_named(backend), location, record, options, place)


def _opened(
    backend: Backend,
    location: Any,
    mode: FileMode | None,
    cls: Any,
    group: str,
    batch_size: BatchSize | None,
    auto_batch_size: bool,
    batch_dims: int | None,
    device: Device | None,
    as_stack: bool,
    storage_options: StorageOptions,
) -> Any:
    from .._io.hierarchy import opening

    if auto_batch_size and batch_size is not None:
        raise TypeError("give batch_size or auto_batch_size=True, not both")
    place = None if device is None else to_device(device)
    request = opening.Request(group, batch_size, auto_batch_size, batch_dims, place, as_stack)
    library, location = backend_named(backend), opening.locate(location, storage_options)
    if mode is None and not cls._is_handle:
        return opening.load(library, location, stored_class(cls), request)
    mode = "r" if mode is None else mode
    return opening.open_file(library, location, mode, stored_class(cls), request, {})
