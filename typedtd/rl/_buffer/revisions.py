"""Preparing writes to rows that a replay buffer already holds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._base.dtypes import dtype_name
from ..._base.errors import Fault, ValidationError, brief
from ..._base.keys import Path, nest, to_path
from ..._leaves import describe, is_mapping
from ..._record import Record
from .._sampling.source import RingSource
from .._steps.episodes import list_mark_paths


def _walk(values: Any, prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in (values._data if isinstance(values, Record) else values).items():
        if isinstance(value, Record) or is_mapping(value):
            yield from _walk(value, (*prefix, *to_path(key)))
        else:
            yield (*prefix, *to_path(key)), value


def read_revised(source: RingSource, places: Tensor, values: Any) -> Any:
    """Some entries of the rows at some places, as they are to be after a write of some values."""
    if not (isinstance(values, Record) or is_mapping(values)):
        raise TypeError(f"expected a record or a mapping of values, not {brief(values)}")
    given = dict(_walk(values._make_dense() if isinstance(values, Record) else values))
    hint = "The first rows of a buffer settle its keys"
    faults = [Fault(path, "nothing", "a value", hint) for path in given if not source.has(path)]
    rows: Any = source.read(places, [path for path in given if source.has(path)])
    for path, value in given.items():
        stored = rows._find(path) if source.has(path) else None
        if isinstance(value, Tensor) and isinstance(stored, Tensor):
            if value.dtype is not stored.dtype:
                faults.append(Fault(path, dtype_name(stored.dtype), dtype_name(value.dtype)))
            elif value.ndim and value.shape != stored.shape:
                faults.append(Fault(path, f"shape {list(stored.shape)}", describe(value)))
    if faults:
        raise ValidationError(faults, "the buffer's rows")
    with torch.no_grad():
        return rows._write_at(nest(given.items()), ...)


def check_whole(stored: Any, rows: Any) -> None:
    """A row that lacked a key would keep the value of the one that it replaces."""
    hint = "Use update_at_() to write only some fields"
    missing = [path for path, _ in _walk(stored) if not rows._has(path)]
    if missing:
        faults = [Fault(path, "a value", "nothing", hint) for path in missing]
        raise ValidationError(faults, type(stored).__name__)


def flatten_once(places: Tensor, rows: Any) -> tuple[Tensor, Any]:
    """Flat places and their rows. Of two rows for one place, the later counts."""
    flat, rows = places.reshape(-1), rows._make_dense()._reshape_batch((places.numel(),))
    _, from_end = np.unique(flat.numpy()[::-1], return_index=True)
    if len(from_end) == len(flat):
        return flat, rows
    kept = torch.from_numpy(len(flat) - 1 - from_end)
    return flat[kept], rows._take_rows(kept)


def read_changed_marks(source: RingSource, places: Tensor, rows: Any) -> Any:
    """What tells episodes apart in some rows after a write, if the write changes it; or None."""
    ruled = [path for timeline in source._timelines.values() for path in timeline.paths]
    paths = [path for path in dict.fromkeys([*list_mark_paths(), *ruled]) if source.has(path)]
    if not (written := [path for path in paths if rows._has(path) and path[-1] != "reward"]):
        return None
    marks: Any = source.read(places, paths)
    pairs = [(path, marks._find(path), rows._find(path)) for path in written]
    changes = [
        (path, new.to(old.device))
        for path, old, new in pairs
        if isinstance(old, Tensor) and isinstance(new, Tensor) and not old.equal(new.to(old))
    ]
    return marks._copy_replacing(nest(changes)) if changes else None
