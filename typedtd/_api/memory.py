"""Where a record's bytes are: in one buffer, in shared memory, or in a mapped file."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from typing_extensions import Self

from .._base.errors import LockedError, mismatch
from .._base.torch import has_storage, storage_of
from .._distributed.multiprocess import fix_rows
from .._io.maps import BareMap, check_free, identity_of, is_shared_storage, map_of, temporary_path
from .._io.paths import FilePath
from .._record import Device, to_device
from .._record.locking import Bracket
from .._schema import ValidationOptions
from .._storage.buffers import gathered, zeroed
from .._storage.packed import Layout, checked_layout, is_plain, pack
from .files import FileMethods


class MemoryMethods(FileMethods):
    """A record in shared memory or in a file is locked, so that every write is one in place."""

    __slots__ = ()

    @property
    def layout(self) -> Literal["fields", "rows"]:
        """Whether each row's fields are packed together."""
        return "rows" if self._is_packed() else "fields"

    def consolidate(
        self,
        filename: FilePath | None = None,
        *,
        layout: Layout = "fields",
        device: Device | None = None,
        share_memory: bool = False,
        pin_memory: bool = False,
    ) -> Self:
        """A copy whose tensors lie in one buffer. Those that require grad stay outside it.

        Args:
            filename: Put the buffer in this file, as `memmap` does.
            layout: "fields" puts one field after another, and locks the result. "rows" keeps each
                row's fields together, so that an operation on rows is one torch call.
            device: Where the buffer is.
            share_memory: Put it in shared memory.
            pin_memory: Put it in pinned memory.
        """
        if filename is not None:
            if device is not None or share_memory or pin_memory:
                raise ValueError("a buffer in a file takes no device, share_memory or pin_memory")
            return self._copy_to_map(filename, layout, True)
        source = self._densify_deeply(torch.strided) if self._members or self._children() else self
        place = None if device is None else to_device(device)
        if checked_layout(layout) == "rows":
            if pin_memory and place is not None:  # a move afterwards would not be pinned
                source = source._move_tensors(place)
            record = _packed(source, share_memory, pin_memory)
            record = record if place is None else record._move_tensors(place)
        else:
            record = _gathered(source, place, share_memory, pin_memory)
            record._lock()
        return record._move_to_shared() if share_memory else record  # type: ignore[no-any-return]

    def is_consolidated(self) -> bool:
        """Whether the tensors lie in one buffer."""
        return self._is_packed() or len({storage_of(tensor) for tensor in self._tensors()}) == 1

    def _is_packed(self) -> bool:
        return getattr(self._data, "is_whole", False)

    def share_memory_(self) -> Self:
        """Move every tensor into shared memory, and lock the record."""
        if not self._is_direct():
            raise mismatch("a record that holds its own tensors", "a view", "Call clone() first")
        return self._move_to_shared()

    def _move_to_shared(self) -> Self:
        for tensor in self._tensors():
            if not is_shared_storage(tensor.untyped_storage()):
                tensor.share_memory_()  # type: ignore[no-untyped-call]
        fix_rows(self)
        self._lock()
        return self

    def _is_direct(self) -> bool:
        own = bool(self._members) or type(self._data) is dict or self._storage.is_direct
        return own and all([child._is_direct() for child in self._children()])

    def is_shared(self) -> bool:
        """Whether every tensor is in shared memory."""
        tensors = [tensor for tensor in self._tensors() if tensor.numel()]
        return bool(tensors) and all([has_storage(t) and t.is_shared() for t in tensors])  # type: ignore[no-untyped-call]

    # Memory maps

    def memmap(
        self, prefix: FilePath | None = None, *, layout: Layout = "fields", existsok: bool = True
    ) -> Self:
        """Save the record, by default in a temporary file, and give `load_memmap` of that."""
        return self._copy_to_map(prefix, layout, existsok)

    def memmap_like(
        self, prefix: FilePath | None = None, *, layout: Layout = "fields", existsok: bool = True
    ) -> Self:
        """Like `memmap`, with zeros in every tensor. It writes no more than the header."""
        zeros = self._map(
            lambda tensor: torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        )
        return zeros._copy_to_map(prefix, layout, existsok, blank=True)

    def memmap_(
        self, prefix: FilePath | None = None, *, layout: Layout = "fields", existsok: bool = True
    ) -> Self:
        """`memmap`, in place. Nested records that were read before stay as they were."""
        if self._members or not self._is_direct():
            raise mismatch("a record that holds its own tensors", "a view", "Call memmap()")
        if self._holders(but=None):
            raise LockedError("this record is part of a locked one. Call memmap_() on that")
        mapped: Any = self._copy_to_map(prefix, layout, existsok)
        if type(self._data) is not dict:
            self._storage.abandon()
        object.__setattr__(self, "_data", mapped._data)
        self._change_traits(device=mapped._device)
        self._undo_with(mapped._traits.undos[-1])
        self._lock()
        return self

    def _copy_to_map(
        self, path: FilePath | None, layout: Any, existsok: bool, blank: bool = False
    ) -> Self:
        from .._io.formats.recordfile.opening import share_file

        if path is not None:
            check_free(path, existsok)
        nested: list[Any] = [entry for _, entry in self._walk() if isinstance(entry, MemoryMethods)]
        for record in [self, *nested]:
            if record._schema is not None and record._schema.check_values:
                record._check(
                    ValidationOptions()
                )  # as loading will, but before the old file has gone
        target = temporary_path() if path is None else path
        try:
            before = identity_of(target)
            self._save(target, layout, blank)
            is_new = identity_of(target) != before  # or else this record was mapped from it
            record, mapped = share_file(self._kin, target, verify=not is_new)
        except BaseException:
            if path is None:
                Path(target).unlink()
            raise
        if path is None:
            mapped.delete_when_unused()
        record._tie_to(mapped)
        return record  # type: ignore[no-any-return]

    @classmethod
    def load_memmap(
        cls, prefix: FilePath, *, verify: bool = True, allow_pickle: bool = False
    ) -> Self:
        """Verify a file, or take a tensordict directory, and map it so that writes reach it.

        The file is open, and its checksums lag behind, until the end of a `with` block on the
        record, or until the record and its tensors are dropped or the process exits.

        Args:
            prefix: The file, or the directory.
            verify: False accepts a file that was not closed. It also maps one that fails its
                checksums, which goes on failing them.
            allow_pickle: Unpickle the values of a tensordict directory, which can run any code.
        """
        record, mapped = cls._share(prefix, verify, allow_pickle)
        record._tie_to(mapped)
        return record

    def _tie_to(self, mapped: Any) -> None:
        fix_rows(self)
        self._lock()
        self._undo_with(_Closing(mapped))

    def is_memmap(self) -> bool:
        """Whether every tensor is in a mapped file."""
        return bool(maps := self._maps()) and None not in maps

    @property
    def saved_path(self) -> Path:
        """The file that the tensors are mapped from."""
        paths = {mapped and mapped.path for mapped in self._maps()}
        if len(paths) != 1 or None in paths:
            raise AttributeError("the record is not mapped from one file; see memmap()")
        return Path(str(paths.pop()))

    def _maps(self) -> list[BareMap | None]:
        tensors = [tensor for tensor in self._tensors() if tensor.numel()]
        return [map_of(t.untyped_storage()) if has_storage(t) else None for t in tensors]


class _Closing(Bracket):
    """A mapped file is open during a `with` block, and closed after it."""

    def __init__(self, mapped: Any) -> None:
        self._mapped = mapped

    def begin(self) -> None:
        if self._mapped is not None:
            self._mapped.begin()

    def __call__(self, record: Any) -> None:
        if self._mapped is not None:
            self._mapped.close()


def _packed(record: Any, shared: bool, pinned: bool) -> Any:
    if record._members:
        return record._rebuild_around(
            [_packed(member, shared, pinned) for member in record._members]
        )
    return pack(record, partial(zeroed, shared=shared, pinned=pinned))


def _gathered(record: Any, device: torch.device | None, shared: bool, pinned: bool) -> Any:
    record = (
        record._map_aliasing(lambda tensor: tensor)
        if device is None
        else record._move_tensors(device)
    )
    tensors = {id(tensor): tensor for tensor in record._tensors() if is_plain(tensor)}
    devices = {tensor.device for tensor in tensors.values()}
    if len(devices) > 1:
        raise mismatch("tensors on one device", "several", "Pass device=")
    place = devices.pop() if devices else torch.device("cpu")
    copies = gathered(list(tensors.values()), place, shared=shared, pinned=pinned)
    by_source = dict(zip(tensors, copies, strict=True))
    return record._map(
        lambda tensor: by_source[id(tensor)] if id(tensor) in by_source else tensor.clone()
    )
