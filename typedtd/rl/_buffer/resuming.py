"""Fitting a checkpoint, or an older pickle, to the buffer that loads it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._base.errors import Fault, ValidationError, brief
from ..._base.processes import Lineage
from .._sampling.protocol import defines
from .._sampling.source import RingSource
from .._steps.episodes import FLAGS, NEXT, misfit
from .._steps.marks import Marks
from .._steps.masks import find_padded
from .._steps.places import Flags, Ledger
from .checkpoints import Checkpoint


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


def check_resumed(source: RingSource, rule: Marks, rows: Any) -> None:
    """Raise if the first rows after a checkpoint's would join its episodes, but do not follow on.

    An entry counts if, in the checkpoint's last steps, it was what "next" had the step before.
    """
    if len(source) < 2 * (streams := source.streams):
        return
    timeline = source._get_timeline(rule)
    first = (rows if rows._batch else rows[None])[:streams]._make_dense()
    places = source._ring.places(source.written - 2 * streams, 2 * streams).view(2, streams)
    was_going, is_going = ~timeline.last[places.numpy()]
    for hidden in find_padded(first).values():
        is_going &= ~hidden
    stored = source._ring.take(places)
    for path, given in first._walk():
        if path[-1] in (*FLAGS, "reward") or not (stored._has(path) and stored._has((NEXT, *path))):
            continue
        seen, after = stored._find(path), stored._find((NEXT, *path))
        if not all([isinstance(each, Tensor) for each in (given, seen, after)]):
            continue
        if not seen[0].shape == after[0].shape == given.shape:
            continue
        jumped, jumps = _differ(after[0], seen[1]), _differ(after[1], given)
        if not (jumped & was_going).any() and (jumps & is_going).any():
            expected = "the next one of the checkpoint's last step, as its episode goes on"
            hint = (
                "If the environments were reset, set truncated in the last steps first: buffer."
                f"set_at_(('next', 'truncated'), True, torch.tensor({places[1].tolist()})). "
                "Or store traj_ids"
            )
            raise misfit(rows, path, expected, "another", hint)


def _differ(ours: Tensor, theirs: Tensor) -> Flags:
    """By row."""
    is_same = ours.isclose(theirs.to(ours), equal_nan=True)
    return ~is_same.reshape(len(ours), -1).all(1).numpy(force=True)


def upgrade_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """In older pickles, the sampler has the ring, the ledger and the count of the rows it knows."""
    own, has_priorities = vars(state["_sampler"]), defines(state["_sampler"], "update_priority")
    own["_is_claimed"], capacity = True, own.pop("_ring").capacity
    ledger = own.pop("_ledger", None) or Ledger(capacity * has_priorities)
    added = {"_lineage": Lineage(), "_streams": None, "_n_step": None, "_dropped": 0}
    moved = {"_has_priorities": has_priorities, "_ledger": ledger, "_heard": own.pop("_seen", 0)}
    return added | moved | state
