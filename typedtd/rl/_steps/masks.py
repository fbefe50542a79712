"""Telling a "mask" that marks padding from one that means "not done", as in many programs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._base.keys import Path
from .episodes import FLAG_PATHS, NEXT, TIME, masks_of, misfit, tail_of
from .places import Flags


def _read_scalars(steps: Any, paths: list[Path]) -> dict[Path, Flags]:
    """Those of some entries that are one boolean for each step, in the batch size."""
    found = {path: steps._find(path) for path in paths if steps._has(path)}
    return {
        path: entry.numpy(force=True).reshape(steps._batch)
        for path, entry in found.items()
        if isinstance(entry, Tensor) and entry.dtype is torch.bool and not tail_of(steps, entry)
    }


def find_padded(steps: Any) -> dict[Path, Flags]:
    """For each mask of whole steps, where it is false."""
    return {path: ~mask for path, mask in _read_scalars(steps, [*masks_of(steps, [])]).items()}


def check_meaning(steps: Any, flag_paths: list[Path]) -> bool:
    """Raise if a mask hides the steps that terminate, and no others. Time is the last dimension.

    Gives whether no later steps could raise: these have shown padding, or have no mask or no flag.
    """
    if not (padded := find_padded(steps)) or not (flags := _read_scalars(steps, flag_paths)):
        return True
    ended = np.any([*flags.values()], 0)
    # A mask that is false at truncations alone is a collector's, which lacked their observations.
    ends = [flag for path, flag in flags.items() if path[-1] != "truncated"]
    final: Any = flags.get((NEXT, "terminated"), np.any([ended & ~ended, *ends], 0))
    is_shown = True
    for path, hidden in padded.items():
        if (final & ~hidden).any() or (hidden & ~ended).any():
            continue
        is_shown = False
        if ((hidden & final)[..., 1:] & ~ended[..., :-1]).any():
            expected, found = "false only in padding", "false in the steps that end episodes"
            hint = 'Those would be skipped. If it means "not done", give it another name'
            raise misfit(steps, path, expected, found, hint)
    return is_shown


def refuse_padding(steps: Any) -> None:
    """Raise if steps in time have padding, for a buffer that would sample it."""
    if TIME not in (steps._names or ()):
        return
    flags = _read_scalars(steps, FLAG_PATHS)
    for path, hidden in find_padded(steps).items():
        if flags and (hidden & ~np.any([*flags.values()], 0)).any():
            hint = "Give the buffer streams= to have it skipped, or else rename the mask"
            raise misfit(steps, path, "no padding, as every row would be sampled", "some", hint)
