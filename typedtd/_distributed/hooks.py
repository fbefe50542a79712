"""Showing records to the parts of torch and of trainers that miss them, or take them for dicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._base.imports import when_imported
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


def _convert(original: Callable[..., Any], data: Any) -> Any:
    """torch would look for a mapping's keys by iterating, which gives a record's rows."""
    return data if isinstance(data, Record) else original(data)


def _pin(original: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
    """Older releases ask whether it is a mapping before they look for this method."""
    if isinstance(data, Record):
        return Record._classes.collection.pin_memory(data)
    return original(data, *args, **kwargs)


def _late(module: OnDemand, name: str) -> Wrapper:
    return lambda *args, **kwargs: getattr(module, name)(*args, **kwargs)


_training, _checkpoints = OnDemand("training"), OnDemand("checkpoints")

show_to_torch(
    {
        "convert": _convert,
        "pin": _pin,
        "open": with_open_records,
        "move": _move,
        "enter": _late(_training, "enter"),
        "leave": _late(_training, "leave"),
        "scatter": _late(_training, "scatter"),
        "gather": _late(_training, "join"),
        "recompute": _late(_training, "recompute"),
        "recompute with lists": _late(_training, "recompute_with_lists"),
        "recompute with reentry": _late(_training, "recompute_with_reentry"),
        "collect": _late(_checkpoints, "collect"),
        "save": _late(_checkpoints, "save"),
        "deduplicate": _late(_checkpoints, "deduplicate"),
        "load": _late(_checkpoints, "load"),
        "read": _late(_checkpoints, "read"),
    },
    lambda value: bool(found(value)),
)

TRAINER_MODULES = (
    "accelerate.accelerator",
    "accelerate.state",
    "accelerate.utils.operations",
    "lightning.pytorch.utilities.data",
    "lightning_utilities.core.apply_func",
    "pytorch_lightning.utilities.data",
    "transformers.data.data_collator",
    "transformers.tokenization_utils_base",
    "transformers.trainer",
    "transformers.trainer_pt_utils",
    "transformers.trainer_utils",
)

for _module in TRAINER_MODULES:
    when_imported(_module, _late(OnDemand("trainers"), "install"))
