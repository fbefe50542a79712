"""Fitting a checkpoint, or an older pickle, to the buffer that loads it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._base.errors import Fault, ValidationError, brief
from .._base.processes import Lineage
from ._checkpoints import Checkpoint
from ._places import Ledger
from ._sampling import defines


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


def upgrade_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """In older pickles, the sampler has the ring, the ledger and the count of the rows it knows."""
    own, has_priorities = vars(state["_sampler"]), defines(state["_sampler"], "update_priority")
    own["_is_claimed"], capacity = True, own.pop("_ring").capacity
    ledger = own.pop("_ledger", None) or Ledger(capacity * has_priorities)
    added = {"_lineage": Lineage(), "_streams": None, "_n_step": None, "_dropped": 0}
    moved = {"_has_priorities": has_priorities, "_ledger": ledger, "_heard": own.pop("_seen", 0)}
    return added | moved | state
