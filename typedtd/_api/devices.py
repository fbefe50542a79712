"""Moving records between devices."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import brief
from .._base.torch import is_compiling
from .._leaves import as_leaf
from .._leaves.ops import Transfer
from .._record import Device, Record, to_device
from .._record.casting import CastFilter
from .._storage.views import Arriving


class DeviceMethods(Record):
    """A record with a `device` moves every tensor that it is given."""

    __slots__ = ()

    @property
    def device(self) -> torch.device | None:
        """The device that every tensor is moved to on its way in; None if each keeps its own."""
        return self._device

    @property
    def is_cpu(self) -> bool:
        """Whether `device` is the CPU."""
        return self._is_on("cpu")

    @property
    def is_cuda(self) -> bool:
        """Whether `device` is a CUDA device."""
        return self._is_on("cuda")

    @property
    def is_meta(self) -> bool:
        """Whether `device` is the meta device."""
        return self._is_on("meta")

    def _is_on(self, kind: str) -> bool:
        return self._device is not None and self._device.type == kind

    def to(
        self,
        *args: Device | torch.dtype | Tensor,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
        non_blocking_pin: bool = False,
        cast_filter: CastFilter = None,
    ) -> Self:
        """The record on a device, in a dtype, or both; a tensor stands for its own.

        A plain record casts every tensor. A typed one casts the floating fields that admit the
        dtype and leaves the rest, and raises if it has floating fields and none admits it.
        In a `with` statement, the result is moved back into this record at the end.

        Args:
            args: The device, the dtype, or a tensor.
            device: The device.
            dtype: The dtype.
            non_blocking: Do not wait for the copies. A result on the CPU waits when first read.
            non_blocking_pin: The same, through pinned memory.
            cast_filter: Picks, by `(path, tensor)`, the tensors to cast.
        """
        for arg in args:
            if isinstance(arg, torch.dtype):
                dtype = arg
            elif isinstance(arg, Tensor):
                device, dtype = arg.device, arg.dtype
            elif isinstance(arg, (torch.device, str, int)) and not isinstance(arg, bool):
                device = arg
            else:
                raise TypeError(f"to() takes a device, a dtype or a tensor, not {brief(arg)}")
        record = self
        if device is not None:
            if non_blocking_pin and to_device(device).type != "cpu":
                record = self._transfer_bytes(Transfer(_pinned))
            record = record._move_eventually(device, non_blocking or non_blocking_pin)
        if dtype is not None:
            record = record._cast_to(dtype, cast_filter)
        if not is_compiling():
            record._undo_with(partial(_move_back, weakref.ref(self)))
        return record

    def cpu(self, *, non_blocking: bool = False) -> Self:
        """The record on the CPU."""
        return self._move_eventually("cpu", non_blocking)

    def cuda(self, device: int | None = None, *, non_blocking: bool = False) -> Self:
        """The record on a CUDA device."""
        return self._move_eventually("cuda" if device is None else f"cuda:{device}", non_blocking)

    def _move_eventually(self, device: Device, non_blocking: bool) -> Self:
        if not non_blocking:
            return self._place_on(device)
        device = to_device(device)
        if device == self._device and type(self._data) is dict:
            return self
        record = self._move_tensors(device, True)
        if device.type == "cpu" and not is_compiling():
            Arriving.hold(record, _events_after({tensor.device for tensor in self._tensors()}))
        return record

    def pin_memory(self) -> Self:
        """A copy in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        return self._transfer_bytes(Transfer(Tensor.pin_memory))

    def pin_memory_(self) -> Self:
        """Bind every key to a copy in page-locked memory."""
        return self._update(dict(self._map(Transfer(Tensor.pin_memory))._data), False, True)

    def record_stream(self, stream: torch.Stream) -> Self:
        """Tell the allocator that a stream uses every tensor."""
        for tensor in self._memory():
            tensor.record_stream(stream)
        return self

    def auto_device_(self) -> Self:
        """Set `device` to the one that all tensors are on, or to None."""
        devices = {tensor.device for tensor in self._tensors()}
        self._label(devices.pop() if len(devices) == 1 else None)
        return self

    def clear_device_(self) -> Self:
        """Set `device` to None, here and in nested records."""
        self._label(None)
        return self


def _pinned(tensor: Tensor) -> Tensor:
    return tensor.pin_memory() if tensor.is_cpu else tensor


def _move_back(origin: weakref.ref[Any], moved: Any) -> None:
    record = origin()
    if record is not None and record is not moved:
        changes = _like(moved, record)
        for key in [key for key in record._data if key not in changes]:
            del record[key]
        with torch.no_grad() if record._locked else torch.enable_grad():
            record._update(changes, record._locked, True)


def _like(moved: Record, model: Record) -> dict[str, Any]:
    """A record's entries on the devices, and in the dtypes, of the model's under the same keys."""
    changes: dict[str, Any] = {}
    for key, entry in moved._data.items():
        before = model._data.get(key)
        if isinstance(entry, Record) and isinstance(before, Record):
            changes[key] = _like(entry, before)
        elif before is not None and (payload := as_leaf(before)._payload()) is not None:
            changes[key] = as_leaf(entry)._map(
                partial(Tensor.to, device=payload.device, dtype=payload.dtype)
            )
        else:
            changes[key] = entry
    return changes


def _events_after(devices: set[torch.device]) -> list[torch.Event]:
    """For each accelerator, an event that follows the work which is queued on it."""
    return [
        torch.accelerator.current_stream(device).record_event()
        for device in devices
        if device.type not in ("cpu", "meta")
    ]
