"""Showing records to the parts of torch that look only into lists, dicts and dataclasses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._base.torch.features import Wrapper, show_to_torch
from .._record import Device, Record, to_device
from . import OnDemand
from .nests import found, replaced, with_open_records


def _move(
    original: Callable[..., Any], inputs: Any, target_device: Device, *args: Any, **kwargs: Any
) -> Any:
    def moved(_: object, record: Record) -> Record:
        place = to_device(target_device)
        stays = all([tensor.device == place for tensor in record._tensors()])
        return record if stays else record._move_tensors(place)

    return original(replaced(inputs, Record, moved, fields=False), target_device, *args, **kwargs)


def _late(module: OnDemand, name: str) -> Wrapper:
    return lambda *args, **kwargs: getattr(module, name)(*args, **kwargs)


_training, _checkpoints = OnDemand("training"), OnDemand("checkpoints")

show_to_torch(
    {
        "open": with_open_records,
        "move": _move,
        "enter": _late(_training, "enter"),
        "leave": _late(_training, "leave"),
        "scatter": _late(_training, "scatter"),
        "gather": _late(_training, "join"),
        "recompute": _late(_training, "recompute"),
        "recompute with reentry": _late(_training, "recompute_with_reentry"),
        "collect": _late(_checkpoints, "collect"),
        "save": _late(_checkpoints, "save"),
        "deduplicate": _late(_checkpoints, "deduplicate"),
        "load": _late(_checkpoints, "load"),
        "read": _late(_checkpoints, "read"),
    },
    lambda value: bool(found(value)),
)
