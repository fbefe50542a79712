"""Fitting a checkpoint to the buffer that loads it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._base.errors import Fault, ValidationError, brief
from ._checkpoints import Checkpoint


def check_settings(checkpoint: Checkpoint, ours: dict[str, Any], name: str) -> None:
    """Raise unless a buffer with some settings can go on from a checkpoint."""
    saved, faults = {"streams": 1, **checkpoint.settings}, []
    for key, value in ours.items():
        if key == "capacity" and saved[key] > value:
            faults.append(Fault((key,), f"at most this buffer's {value!r}", brief(saved[key])))
        elif key != "capacity" and saved.get(key, value) != value:
            faults.append(Fault((key,), f"this buffer's {value!r}", brief(saved[key])))
    if faults:
        raise ValidationError(faults, name)


def fit(checkpoint: Checkpoint, capacity: int) -> tuple[Checkpoint, Tensor]:
    """The checkpoint for a capacity that may be larger, and where each of its rows was.

    Rows that had gone round are numbered anew from the oldest, which must be of the first stream.
    """
    contents, written, settings, _ = checkpoint
    before = settings["capacity"]
    if capacity == before or written <= before:
        return checkpoint, torch.arange(min(written, before))
    kept = before - before % settings.get("streams", 1)
    origins = torch.arange(written - kept, written) % before
    settings = settings | {"dropped": settings.get("dropped", 0) + written - kept}
    moved = checkpoint._replace(contents=contents.select(origins), written=kept, settings=settings)
    return moved, origins
