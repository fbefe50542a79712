"""Records whose tensors are mapped from a file or a directory."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import LockedError, mismatch
from .._base.keys import NestedKey
from .._base.torch import has_storage, is_faked
from .._io.doubts import check_trusted
from .._io.mapped_tensors import MemoryMappedTensor, Sizes
from .._io.maps import (
    BareMap,
    Mode,
    Occupied,
    check_copyable,
    check_free,
    identity_of,
    map_of,
    temporary_path,
)
from .._io.paths import FilePath, StorageOptions, local, resolve
from .._leaves import as_leaf
from .._record import Device, Record, to_device
from .._schema import ValidationOptions
from .._storage.packed import Layout, checked_layout
from .destinations import delivered, fits_directory, has_lazy_stack, tree_format
from .loading import (
    Request,
    directory_of,
    find_directory,
    homes,
    loaded,
    stored_class,
    take_entries,
    tensorclasses,
    tied,
)

if TYPE_CHECKING:
    from .._io.format import Format, WriteOptions


class MapMethods(Record):
    """A mapped record is locked, so that every write is one in place."""

    __slots__ = ()

    def _is_packed(self) -> bool:
        return getattr(self._data, "is_whole", False)

    def _is_direct(self) -> bool:
        own = bool(self._members) or type(self._data) is dict or self._storage.is_direct
        return own and all([child._is_direct() for child in self._children()])

    def _check_movable(self, method: str) -> None:
        if self._is_module or not self._is_direct():
            found = "a module's parameters" if self._is_module else "a view"
            raise mismatch("a record that holds its own tensors", found, f"Call {method}()")
        if self._holders(but=None):
            raise LockedError(f"this record is part of a locked one. Call {method} on that")

    def _move_into(self, copy: Any) -> Self:
        """Take the entries of a copy of this record, with its lock and its map."""
        mapped, is_locked = homes.get(copy), copy._locked
        copy._unlock()
        self._unlock()
        if self._members and not copy._members:
            members = list(Record._classes.collection.unbind(copy, self._storage.dim))  # type: ignore[attr-defined]
            copy = self._rebuild_around(members)  # type: ignore[attr-defined]
        take_entries(self, copy, set())
        homes.pop(self, None)
        if mapped is not None:
            tied(self, mapped)
        elif is_locked:
            self._lock()
        return self

    def memmap(
        self,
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
    ) -> Self:
        """Save the record, by default in a temporary file, and give `load_memmap` of that.

        A name that says no format gets a directory, unless a file has it or only a record file can
        hold the record. `existsok=False` refuses to replace a save. `save` explains the rest.
        """
        options = _write_options(layout, robust_key)._replace(compression=compression)
        if not copy_existing and prefix is not None:
            check_copyable(self._tensors(), prefix)
        record = self._copy_to_map(prefix, options, archive, existsok)
        return delivered(record, num_threads, return_early)

    def memmap_like(
        self,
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
    ) -> Self:
        """Like `memmap`, with zeros in every tensor, so `copy_existing` has nothing to refuse.

        A directory that holds such tensors already is mapped as it is, and keeps its values.
        """
        zeros = self._map(
            lambda tensor: torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        )
        options = _write_options(layout, robust_key)._replace(blank=True)
        record = zeros._copy_to_map(prefix, options, archive, existsok)
        return delivered(record, num_threads, return_early)

    def memmap_(
        self,
        prefix: FilePath | None = None,
        copy_existing: bool = False,
        *,
        layout: Layout = "fields",
        existsok: bool = True,
        num_threads: int = 0,
        return_early: bool = False,
        share_non_tensor: bool = False,
        robust_key: bool | None = True,
        atomic: bool = False,
    ) -> Self:
        """`memmap`, in place. Without a `prefix`, a record that is mapped stays where it is.

        One that has files of its own leaves them for others only with `copy_existing`.
        """
        self._check_movable("memmap")
        options = _write_options(layout, robust_key)._replace(mappable=True)
        is_mapped = MapMethods.is_memmap(self) and (layout == "fields" or self._is_packed())
        if prefix is None and is_mapped and self._locked:
            return delivered(self, num_threads, return_early)
        if prefix is not None and not copy_existing:
            check_copyable(self._tensors(), prefix)
        if prefix is None and layout == "fields" and (prefix := directory_of(self)) is not None:
            existsok = True
        record = self._move_into(self._copy_to_map(prefix, options, None, existsok, writable=True))
        return delivered(record, num_threads, return_early)

    def _copy_to_map(
        self,
        path: FilePath | None,
        options: WriteOptions,
        archive: bool | None,
        existsok: bool = True,
        *,
        writable: bool = False,
    ) -> Self:
        from .._io import formats

        mappable = options._replace(mappable=True)
        if path is None:
            if archive or options.compression is not None:
                raise ValueError("an archive needs a path")
            # A record file would stack the members, which may differ.
            if not (has_lazy_stack(self) and fits_directory(self, mappable)):
                return self._copy_to_file(None, options.layout, options.blank)
            return self._copy_to_temporary_directory(mappable)
        path = local(path)
        found = tree_format(self, path, mappable, archive, by_default=True)
        if found is None or found is formats.named("tdz"):
            check_free(path, existsok)
        elif found.detect(path) and not existsok:
            raise Occupied(f"{path} holds a save; pass existsok=True to replace it")
        if found is None:
            return self._copy_to_file(path, options.layout, options.blank)
        if found is formats.named("tdz") and not (options.blank or writable):
            self._save_checked(found, path, options)
            return loaded(self._kin, path, Request(robust_key=options.robust_key), "r", None)  # type: ignore[no-any-return]
        return self._copy_to_tree(found, path, mappable)

    def _save_checked(self, found: Format, path: FilePath, options: WriteOptions) -> None:
        """Check values as loading will, but before the old save has gone."""
        nested = [] if self._members else [entry for _, entry in self._walk()]
        for record in [self, *self._members, *nested]:
            if isinstance(record, Record) and record._schema and record._schema.check_values:
                record._check(ValidationOptions())
        check_trusted(self)
        found.save(path, self, options)

    def _save(self, path: FilePath, layout: Any) -> None:
        """Write a record file, whatever `save` would make of its name."""
        from .._io import formats
        from .._io.format import WriteOptions

        formats.check_name(path := resolve(path), formats.OWN)
        check_trusted(self)
        formats.named(formats.OWN).save(path, self, WriteOptions(layout))

    def _copy_to_file(self, path: FilePath | None, layout: Any, blank: bool = False) -> Self:
        from .._io import formats
        from .._io.format import WriteOptions
        from .._io.formats.recordfile.opening import share_file

        target = temporary_path() if path is None else path
        try:
            formats.check_name(target, formats.OWN)
            before = identity_of(target)
            self._save_checked(
                formats.named(formats.OWN), target, WriteOptions(layout, blank=blank)
            )
            is_new = identity_of(target) != before  # or else this record was mapped from it
            record, mapped = share_file(stored_class(self._kin), target, verify=not is_new)
        except BaseException:
            if path is None:
                Path(target).unlink()
            raise
        if path is None:
            mapped.delete_when_unused()
        return tied(record, mapped)  # type: ignore[no-any-return]

    def _copy_to_tree(self, found: Format, path: FilePath, options: WriteOptions) -> Self:
        from .._io.format import ReadOptions

        is_reopened = options.blank and Path(path).is_dir() and found.detect(path)
        if not is_reopened:
            self._save_checked(found, path, options)
        reading = ReadOptions(is_reopened, robust_key=options.robust_key, classes=tensorclasses)
        record, mapped = found.share(path, stored_class(self._kin), reading)  # type: ignore[misc]
        if is_reopened and _outline(record) != _outline(self):
            raise Occupied(
                f"{path} holds a save of other keys, shapes or dtypes, which is left alone. "
                "Remove it, or choose another directory"
            )
        return tied(record, mapped)  # type: ignore[no-any-return]

    def _copy_to_temporary_directory(self, options: WriteOptions) -> Self:
        from .._io import formats

        path = tempfile.mkdtemp(prefix="typedtd-")
        try:
            record = self._copy_to_tree(formats.named("tensordict"), path, options)
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)
            raise
        homes[record].delete_when_unused()
        return record

    @classmethod
    def load_memmap(
        cls,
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
    ) -> Self:
        """Verify a file or a directory, and map it so that writes reach it.

        It is open, and its checksums lag behind, until the end of a `with` block on the record, or
        until the record and its tensors are dropped or the process exits.

        With `mode="r"` writes stay in this process, and the record is not locked. That is the
        default for an archive, and for a device other than the CPU. `load` explains the rest.
        A URL needs `mode="r"`, and is read into memory.

        `verify=False` accepts a file that was not closed, and whatever a directory holds. It also
        maps a record file that fails its checksums, which goes on failing them.
        """
        request = Request(device, non_blocking, robust_key, subpath, verify, allow_pickle)
        prefix = resolve(prefix, storage_options)
        place = out._device if device is None and out is not None else device
        return loaded(cls, prefix, request, mode or _usual_mode(prefix, place), out)  # type: ignore[no-any-return]

    def load_memmap_(
        self,
        prefix: FilePath,
        robust_key: bool | None = True,
        *,
        mode: Mode | None = None,
        verify: bool = True,
        allow_pickle: bool | None = False,
    ) -> Self:
        """`load_memmap`, with this record as `out`."""
        request = Request(robust_key=robust_key, verify=verify, allow_pickle=allow_pickle)
        return loaded(type(self), prefix, request, mode or _usual_mode(prefix, self._device), self)  # type: ignore[no-any-return]

    def memmap_refresh_(self, *, allow_pickle: bool | None = False) -> Self:
        """Map `saved_path` again, to see the entries and rows that others have added."""
        if self not in homes and not MapMethods.is_memmap(self):
            raise mismatch("a record that is mapped", "one in memory", "Call memmap_() first")
        path, mapped = MapMethods.saved_path.__get__(self), homes.get(self)
        request = Request(allow_pickle=allow_pickle)
        copy = loaded(type(self), path, request, "r+", None)
        self._check_movable("memmap_refresh_")
        if not self._members and copy._members:
            raise mismatch(f"a record in {path}", "a lazy stack", "Call load_memmap()")
        if keeper := getattr(mapped, "keeps", None):
            homes[copy].keep(keeper)
        return self._move_into(copy)

    def make_memmap(
        self,
        key: NestedKey,
        shape: Sizes,
        *,
        dtype: torch.dtype | None = None,
        robust_key: bool | None = True,
    ) -> MemoryMappedTensor:
        """Add a tensor of zeros to a record that is mapped from a directory, though it is locked.

        Other maps of the directory see it after `memmap_refresh_`. A matrix of shapes gives a
        ragged field.
        """
        from .new_maps import add_zeros

        return add_zeros(self, key, shape, dtype, _write_options("fields", robust_key))

    def make_memmap_from_tensor(
        self,
        key: NestedKey,
        tensor: Tensor,
        *,
        copy_data: bool = True,
        existsok: bool = True,
        robust_key: bool | None = True,
    ) -> MemoryMappedTensor:
        """`make_memmap`, with a copy of a tensor; or without `copy_data`, with zeros like it.

        Whatever `existsok` says, a file that is no part of the save is never replaced.
        """
        from .new_maps import add_tensor

        options = _write_options("fields", robust_key)._replace(blank=not copy_data)
        return add_tensor(self, key, tensor, options)

    def make_memmap_from_storage(
        self,
        key: NestedKey,
        storage: torch.UntypedStorage,
        shape: Sizes,
        *,
        dtype: torch.dtype | None = None,
        robust_key: bool | None = True,
    ) -> MemoryMappedTensor:
        """`make_memmap`, for a storage that maps the very file which the new entry has."""
        from .new_maps import add_storage

        return add_storage(self, key, storage, shape, dtype, _write_options("fields", robust_key))

    def as_tensor(self) -> Self:
        """A shallow copy. A mapped tensor is a tensor already, so each stays as it is."""
        record: Self = self._copy()
        if self._locked:
            record._lock()
        return record

    def is_memmap(self) -> bool:
        """Whether every tensor is in a mapped file."""
        maps = self._maps()
        return None not in maps if maps else self in homes and self._locked

    @property
    def saved_path(self) -> Path:
        """The file or the directory that the tensors are mapped from."""
        maps = [mapped for mapped in self._maps() if mapped is not None]
        if MapMethods.is_memmap(self):
            if len({mapped.path for mapped in maps}) == 1 and not maps[0].is_bare:
                return Path(maps[0].path)
            if (directory := find_directory(self)) is not None:
                return directory
            if len({mapped.path for mapped in maps}) == 1:
                return Path(maps[0].path)
        raise AttributeError("the record is not mapped from one file or directory; see memmap()")

    def _maps(self) -> list[BareMap | None]:
        tensors = [tensor for tensor in self._tensors() if tensor.numel()]
        return [map_of(t.untyped_storage()) if has_storage(t) else None for t in tensors]


def _write_options(layout: Layout, robust_key: bool | None) -> WriteOptions:
    from .._io.format import WriteOptions

    return WriteOptions(checked_layout(layout), robust_key=robust_key is not False)


def _usual_mode(path: FilePath, device: Device | None) -> Mode:
    from .._io import formats

    is_moved = is_faked() or (device is not None and to_device(device).type != "cpu")
    return "r" if is_moved or formats.format_of(path).name == "tdz" else "r+"


def _outline(record: Any) -> Any:
    """The keys, shapes and dtypes of a record's tensors."""
    if record._members:
        return list(map(_outline, record._members))
    entries = {
        k: e if isinstance(e, Record) else as_leaf(e)._payload() for k, e in record._data.items()
    }
    return record._batch, {
        key: _outline(entry) if isinstance(entry, Record) else (entry.shape, entry.dtype)
        for key, entry in entries.items()
        if entry is not None
    }
