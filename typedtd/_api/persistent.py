"""The class of a plain record that stays in an HDF5 file or a zarr store."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from typing_extensions import Self

from .._base.errors import mismatch
from .._io.paths import StorageOptions
from .._leaves import Join, Shape
from .._record import BatchSize, Device, Record, to_batch, to_device
from .collection import TensorDict
from .hierarchies import Backend, FileMode, backend_named, write_file


class PersistentTensorDict(TensorDict):
    """A plain record that reads its file when it is asked for values, and writes to it.

    What is read or computed from it is a `TensorDict` in memory.

    Args:
        batch_size: By default `[]`. `from_h5` and `from_zarr` take the file's instead.
        filename: The file; for zarr a directory, or one of its `Store`s.
        group: An open group of h5py's or zarr's, instead of `filename`. `close` leaves it open.
        mode: "r" reads, and "r+" also writes. "w" makes an empty file in place of any other, "w-"
            and "x" only where there is none, and "a" is "r+" that makes a missing file.
        backend: "h5" or "zarr".
        device: Where to put what is read.
        validate_batch_size: Has no effect: shapes are always checked, which reads no rows.
        non_tensor_as_stack: False takes another program's array of strings for one value.
        allow_pickle: A pickle in a file is never loaded, so this cannot be True.
        storage_options: As in `load`. A file at a URL takes no `mode` but "r".
        kwargs: For new arrays, as in `to_h5` and `to_zarr`.
    """

    __slots__ = ()

    _is_handle = True
    _dense_class = TensorDict

    LOCKING: ClassVar[bool | None] = None
    """h5py's `locking`. False lets a file be opened where the file system has no locks."""

    def __init__(
        self,
        *,
        batch_size: BatchSize | None = None,
        filename: Any = None,
        group: Any = None,
        mode: FileMode = "r",
        backend: Backend = "h5",
        device: Device | None = None,
        validate_batch_size: bool = True,
        non_tensor_as_stack: bool = True,
        allow_pickle: bool | None = None,
        storage_options: StorageOptions = None,
        **kwargs: Any,
    ) -> None:
        from .._io.hierarchy import opening

        if (filename is None) == (group is None):
            raise ValueError("give either a filename or a group")
        opening.refuse_pickles(allow_pickle)
        request = opening.Request(
            batch_size=() if batch_size is None else batch_size,
            device=None if device is None else to_device(device),
            as_stack=non_tensor_as_stack,
        )
        library = backend_named(backend)
        if group is None:
            location = opening.locate(filename, storage_options)
            record = opening.open_file(library, location, mode, TensorDict, request, kwargs)
        else:
            record = opening.open_group(library, group, request, kwargs)
        self._traits = record._traits
        self._stand_for(record)

    def _stand_for(self, record: Any) -> None:
        self._data, self._batch = record._data, record._batch
        record._data.owner = weakref.ref(self)

    @property
    def batch_size(self) -> torch.Size:
        """The outermost record's can be set to any that fits. The file keeps its own."""
        return torch.Size(self._batch)

    @batch_size.setter
    def batch_size(self, batch_size: BatchSize) -> None:
        if to_batch(batch_size) != self._batch:
            self._reframe(batch_size, None)

    def auto_batch_size_(
        self, batch_dims: int | None = None, keep_compliant_size: bool = False
    ) -> Self:
        """Set the longest batch size that fits. No rows are read.

        Args:
            batch_dims: The most dimensions to take.
            keep_compliant_size: Changes nothing: a nested record keeps what the file states.
        """
        self._reframe(None, batch_dims)
        return self

    def _reframe(self, batch_size: BatchSize | None, batch_dims: int | None) -> None:
        from .._io.hierarchy.opening import reframed

        storage: Any = self._storage
        if storage.place:
            hint = "Set it on the outermost record, or open this group with from_h5(group=...)"
            raise mismatch(f"batch size {list(self._batch)}", "another", hint)
        self._check_unlocked(["batch_size"])
        record = reframed(storage, batch_size, batch_dims)
        self._stand_for(record)
        self._change_traits(names=record._names)

    @classmethod
    def from_dict(  # type: ignore[override]
        cls,
        input_dict: Mapping[Any, Any] | Record,
        filename: Any,
        *,
        auto_batch_size: bool = False,
        batch_size: BatchSize | None = None,
        device: Device | None = None,
        backend: Backend = "h5",
        batch_dims: int | None = None,
        allow_pickle: bool | None = None,
        storage_options: StorageOptions = None,
        **kwargs: Any,
    ) -> PersistentTensorDict:
        """Write a file as `to_h5` or `to_zarr` does, and give the plain record that is in it.

        Without `batch_size`, a record keeps its own, and a mapping gets the longest start that all
        its shapes share, of at most `batch_dims` dimensions. So `auto_batch_size` changes nothing.
        """
        if batch_size is not None and batch_dims is not None:
            raise ValueError("give batch_size or batch_dims, not both")
        if isinstance(input_dict, Record):
            record = TensorDict(input_dict._make_dense(), batch_size)
        else:
            record = TensorDict.from_dict(
                input_dict, batch_size=batch_size, auto_batch_size=True, batch_dims=batch_dims
            )
        stored: PersistentTensorDict = write_file(
            backend, filename, record, kwargs, device, allow_pickle, storage_options
        )
        return stored

    def clone(self, recurse: bool = True, newfile: Any = None) -> Any:
        """A copy in memory; or given `newfile`, in another file of the same kind."""
        if newfile is None:
            return super().clone(recurse)
        from .._io.hierarchy.opening import save

        return save(self._handle.backend, newfile, self, self.kwargs, self._device)

    @property
    def file(self) -> Any:
        """Its group, as h5py or zarr has it. Entries added through that are not seen."""
        return self._storage.group.item  # type: ignore[attr-defined]

    @property
    def filename(self) -> Any:
        """The file's path, or else the store that it is in."""
        return self._handle.location

    @property
    def mode(self) -> FileMode:
        """Whether it is open for writing, as "r+", or only for reading, as "r"."""
        return "r+" if self._handle.writable else "r"

    @property
    def kwargs(self) -> dict[str, Any]:
        """The options of the arrays that it makes."""
        return dict(self._handle.options)

    @property
    def _handle(self) -> Any:
        return self._storage.handle  # type: ignore[attr-defined]

    @property
    def _kin(self) -> type[Any]:
        return TensorDict

    def _class_name(self) -> str:
        return type(self).__name__

    def _join(self, parts: Sequence[Any], op: Join, batches: Sequence[Shape]) -> Any:
        first = TensorDict(self._fetch_local())
        return first._join([first, *parts[1:]], op, batches)

    def _parts(self) -> dict[str, Any]:
        return super()._parts() | {"class": None}
