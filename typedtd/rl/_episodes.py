"""Reading rewards and flags off steps, and finding where trajectories end.

Time is the batch dimension of that name, or else the last. What follows an action is under "next".
"""

from __future__ import annotations

from functools import reduce
from numbers import Integral
from operator import or_
from typing import Any, Final

import torch
from torch import Tensor

from .._errors import Fault, ValidationError, brief
from .._keys import NestedKey, Path, to_path
from .._leaves import describe
from .._record import Core

NEXT: Final = "next"
TIME: Final = "time"
TRAJECTORY: Final = "traj_ids"
FLAGS: Final = ("terminated", "truncated", "done")

_ID_PATHS = [(TRAJECTORY,), ("collector", TRAJECTORY)]
_FLAG_PATHS: list[Path] = [(NEXT, flag) for flag in FLAGS]


def misfit(steps: Core, path: Path, expected: str, found: str, hint: str = "") -> ValidationError:
    """The error for one entry of some steps."""
    return ValidationError([Fault(path, expected, found, hint)], type(steps).__name__)


def counted(name: str, value: Any) -> int:
    """An argument that counts something."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} is a number from 1 up, not {brief(value)}")
    return int(value)


def time_dim(steps: Any) -> int:
    """Which batch dimension is time."""
    names = steps._names or ()
    return names.index(TIME) if TIME in names else len(steps._batch) - 1


def dim_moved(steps: Any, source: int, place: int) -> Any:
    """The steps with a batch dimension in another place."""
    if source == place:
        return steps
    order = [dim for dim in range(len(steps._batch)) if dim != source]
    order.insert(place, source)
    return steps._permuted(order)


def time_last(steps: Any) -> Any:
    """The steps with time as their last batch dimension."""
    return dim_moved(steps, time_dim(steps), len(steps._batch) - 1) if steps._names else steps


def in_time(steps: Any) -> Any:
    """The steps as a dense record whose last batch dimension is time."""
    if not isinstance(steps, Core):
        raise TypeError(f"expected a record of steps, not {describe(steps)}")
    if not steps._batch:
        raise misfit(steps, (), "a batch dimension for time", "batch size []")
    return time_last(steps._dense())


def tensor_at(steps: Any, key: NestedKey) -> Tensor:
    """The dense tensor at a key."""
    entry = steps._find(path := to_path(key))
    if not isinstance(entry, Tensor):
        raise misfit(steps, path, "a dense tensor", describe(entry))
    return entry


def flag_at(steps: Any, key: NestedKey) -> Tensor:
    """The boolean tensor at a key."""
    flag = tensor_at(steps, key)
    if flag.dtype is not torch.bool:
        raise misfit(steps, to_path(key), "boolean flags", describe(flag))
    return flag


def _per_step(steps: Core, path: Path, tensor: Tensor) -> Tensor:
    """TorchRL gives its scalars a last dimension of 1."""
    if tensor.shape[len(steps._batch) :] not in ((), (1,)):
        raise misfit(steps, path, "one value for each step", describe(tensor))
    return tensor.reshape(steps._batch)


def boundary_paths(
    steps: Any,
    trajectory_key: NestedKey | None,
    done_key: NestedKey | None,
    prefix: Path = (),
    flag_paths: list[Path] = _FLAG_PATHS,
) -> tuple[list[Path], list[Path]]:
    """Where the ids and the flags are: at the keys given, or if none is, at the usual ones."""
    if trajectory_key is not None or done_key is not None:
        ids, flags = ([] if key is None else [to_path(key)] for key in (trajectory_key, done_key))
        return ids, flags
    ids = [path for path in [(*prefix, TRAJECTORY), *_ID_PATHS] if steps._has(path)][:1]
    flags = [path for path in flag_paths if steps._has(path)]
    if not ids and not flags:
        expected = f"{TRAJECTORY}, or one of {', '.join(FLAGS)} under {NEXT}"
        raise misfit(steps, (), expected, "none of them", "Pass trajectory_key= or done_key=")
    return ids, flags


def flags_of(steps: Any, paths: list[Path]) -> Tensor:
    """Marks each step at which any of one or more flags is set."""
    return reduce(or_, [_per_step(steps, path, flag_at(steps, path)) for path in paths])


def cuts_of(steps: Any, id_paths: list[Path], device: torch.device) -> Tensor:
    """Marks each step after which an id changes, or time ends."""
    cuts = torch.zeros(steps._batch, dtype=torch.bool, device=device)
    for path in id_paths:
        ids = _per_step(steps, path, tensor_at(steps, path))
        cuts[..., :-1] |= ids[..., :-1] != ids[..., 1:]
    cuts[..., -1:] = True
    return cuts


def last_steps(steps: Any, id_paths: list[Path], flag_paths: list[Path]) -> Tensor:
    """Marks each step after which its trajectory does not go on in the next place."""
    if not flag_paths:
        return cuts_of(steps, id_paths, tensor_at(steps, id_paths[0]).device)
    flags = flags_of(steps, flag_paths)
    return cuts_of(steps, id_paths, flags.device).logical_or_(flags)
