"""Keeping trajectories apart in steps that go to TorchRL without `to_torchrl`."""

from __future__ import annotations

import warnings
from typing import Any

from torch import Tensor

from .._base.keys import nest
from ..rl._steps.episodes import NEXT, TRAJECTORY, dim_moved, find_observations, tail_of, time_dim

_DONE, _TERMINATED = (NEXT, "done"), (NEXT, "terminated")


def with_cuts_marked(record: Any) -> Any:
    """Runs of steps get a "done" wherever the id changes. Rows in no order stay as they are."""
    if not _suits_estimators(record):
        return record
    time, done = time_dim(record), record._find(_DONE)
    ids = record._find((TRAJECTORY,)).reshape(done.shape).movedim(time, 0)
    going = ~done.movedim(time, 0)[:-1].bool()
    if not (cuts := going & (ids[:-1] != ids[1:])).any():
        return record
    if not _lie_in_runs(dim_moved(record, time, 0), going[..., 0], cuts[..., 0]):
        warnings.warn(
            "these rows do not follow each other, and TorchRL's estimators would join them. "
            "Use to_torchrl()",
            stacklevel=3,
        )
        return record
    marked = done.clone()
    marked.movedim(time, 0)[:-1][cuts] = True
    # Without a "terminated", TorchRL would take the cuts for terminations.
    flags = [(_DONE, marked)] + [(_TERMINATED, done)] * (not record._has(_TERMINATED))
    return record._copy(plain=True)._copy_replacing(nest(flags))


def _suits_estimators(record: Any) -> bool:
    """Whether these are steps with ids, and TorchRL's estimators would take them as they are."""
    paths = [(TRAJECTORY,), _DONE]
    if not record._batch or record._members or not all([record._has(path) for path in paths]):
        return False
    ids, done = [record._find(path) for path in paths]
    if not type(ids) is type(done) is Tensor or ids.is_meta or tail_of(record, ids):
        return False
    return done.shape == (*record._batch, 1) and not record._has(("advantage",))


def _lie_in_runs(steps: Any, going: Tensor, cuts: Tensor) -> bool:
    """Whether most steps lead to the next in the first dimension. Few in a random sample do."""
    leads = going & ~cuts
    if 3 * leads.sum() < going.sum():
        return False
    for path in find_observations(steps):
        is_same = steps._find((NEXT, *path))[:-1] == steps._find(path)[1:]
        leads &= is_same.unsqueeze(-1).flatten(leads.ndim).all(-1).to(leads.device)
    return bool(3 * leads.sum() >= going.sum())
