"""Showing records to the parts of torch that look only into lists, dicts and dataclasses."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from .._base.torch.features import Wrapper, show_to_torch
from .._record import Device, Record, to_device
from .nests import found, replaced, with_open_records


def _move(
    original: Callable[..., Any], inputs: Any, target_device: Device, *args: Any, **kwargs: Any
) -> Any:
    def moved(_: object, record: Record) -> Record:
        place = to_device(target_device)
        stays = all([tensor.device == place for tensor in record._tensors()])
        return record if stays else record._moved(place)

    return original(replaced(inputs, Record, moved, fields=False), target_device, *args, **kwargs)


def _late(module: str, name: str) -> Wrapper:
    """A function whose module is imported on first need."""

    load = functools.cache(
        lambda: getattr(importlib.import_module(f".{module}", __package__), name)
    )
    return lambda *args, **kwargs: load()(*args, **kwargs)


show_to_torch(
    {
        "open": with_open_records,
        "move": _move,
        "enter": _late("sharding", "enter"),
        "leave": _late("sharding", "leave"),
        "scatter": _late("replicas", "scatter"),
        "gather": _late("replicas", "join"),
        "recompute": _late("recomputing", "recompute"),
        "recompute with reentry": _late("recomputing", "recompute_with_reentry"),
        "collect": _late("saving", "collect"),
        "save": _late("saving", "save"),
        "deduplicate": _late("saving", "deduplicate"),
        "load": _late("loading", "load"),
        "read": _late("loading", "read"),
    },
    lambda value: bool(found(value)),
)
