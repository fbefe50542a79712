"""Where a record's bytes are: in one buffer, or in shared memory."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

import torch
from typing_extensions import Self

from .._base.errors import mismatch
from .._base.torch import storage_of
from .._distributed.multiprocess import fix_rows
from .._io.maps import check_free, in_shared_memory, is_shared_storage
from .._io.paths import FilePath
from .._record import Device, to_device
from .._storage.buffers import gathered, zeroed
from .._storage.packed import Layout, checked_layout, is_plain, pack
from .destinations import delivered
from .files import FileMethods


class MemoryMethods(FileMethods):
    """A record in one buffer or in shared memory is locked, so that every write is one in place."""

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
        inplace: bool = False,
        use_buffer: bool = False,
        non_blocking: bool = False,
        num_threads: int = 0,
        return_early: bool = False,
        metadata: bool = False,
    ) -> Self:
        """A copy whose tensors lie in one buffer. Those that require grad stay outside it.

        Args:
            filename: Put the buffer in this record file, whose map the result is.
            layout: "fields" puts one field after another, and locks the result. "rows" keeps each
                row's fields together, so that an operation on rows is one torch call.
            device: Where the buffer is.
            share_memory: Put it in shared memory.
            pin_memory: Put it in pinned memory.
            inplace: Have this record take the result's tensors, and give it.
            use_buffer: Write the file, and keep the buffer in memory. Writes do not reach the file.
            non_blocking: Has no effect.
            num_threads: Has no effect, but on `return_early`.
            return_early: With several threads, give a `TensorDictFuture` that is done already.
            metadata: Has no effect, as a record always carries its structure.
        """
        if inplace:
            self._check_movable("consolidate")
        place = None if device is None else to_device(device)
        if filename is None:
            record = self._in_one_buffer(layout, place, share_memory, pin_memory)
        elif place not in (None, torch.device("cpu")) or share_memory or pin_memory:
            raise ValueError("a buffer in a file takes no device, share_memory or pin_memory")
        elif use_buffer:
            self._save(filename, layout)
            record = self._in_one_buffer(layout, place, False, False)
        else:
            check_free(filename, True)
            record = self._copy_to_file(filename, layout)
        record = self._move_into(record) if inplace else record
        return delivered(record, num_threads, return_early)

    def _in_one_buffer(
        self, layout: Layout, place: torch.device | None, share_memory: bool, pin_memory: bool
    ) -> Self:
        source = self._fetch_local() if layout == "fields" else self
        if checked_layout(layout) == "rows":
            if self._members or self._children():
                source = self._densify_deeply(torch.strided)
            if pin_memory and place is not None:  # a move afterwards would not be pinned
                source = source._move_tensors(place)
            record = _packed(source, share_memory, pin_memory)
            record = record if place is None else record._move_tensors(place)
        else:
            record = _gathered(source, place, share_memory, pin_memory)
            record._lock()
        return record._move_to_shared() if share_memory else record  # type: ignore[no-any-return]

    def is_consolidated(self) -> bool:
        """Whether the tensors lie in one buffer, and packing or a lock keeps them there."""
        if self._is_packed():
            return True
        return self._locked and len({storage_of(tensor) for tensor in self._tensors()}) == 1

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

    def is_shared(self) -> bool:
        """Whether every tensor is in shared memory. A memory map does not count."""
        tensors = [tensor for tensor in self._tensors() if tensor.numel()]
        return bool(tensors) and all(map(in_shared_memory, tensors))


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
