"""The ways to choose a replay buffer's rows.

A sampler is not told of writes. It catches up when it is next used, so a write costs the same with
each, and may come from another process.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.keys import NestedKey, Path, to_path
from .._leaves import Index
from .._storage.views import live_view
from ._episodes import (
    NEXT,
    TRAJECTORY,
    boundary_paths,
    counted,
    last_steps,
    masks_of,
    misfit,
    padding_of,
    tail_of,
    tensor_at,
)
from ._places import Floats, Ledger, Places
from ._ring import Ring


class Sampler:
    """Any of the samplers, for annotations; it is not for subclassing. One serves one buffer."""

    _ring: Ring

    def _attach(self, ring: Ring) -> None:
        if hasattr(self, "_ring"):
            raise ValueError(f"this {type(self).__name__} already serves a buffer; make another")
        self._ring = ring
        self._restore({})

    def _draw(self, count: int, written: int, generator: torch.Generator) -> Tensor:
        """Places in the ring, of which `written` rows have been written."""
        raise NotImplementedError

    def _diverge(self) -> None:
        """Forget what has been drawn ahead, as another process has a copy of it."""

    def _check_runs(self, runs: Any, rows: Any) -> None:
        """Raise if steps with time last could not be sampled, once they are flattened to rows."""

    def _are_spoiled(self, places: Tensor, written: int) -> bool:
        """Whether other processes' writes since the draw have spoiled the rows that were read."""
        return False

    def _compute_weights(self, places: Tensor) -> Tensor:
        """What undoes the sampler's bias."""
        return torch.ones(len(places), device="cpu")

    def _list_settings(self) -> dict[str, Any]:
        """What must be the same when a checkpoint is loaded."""
        return {}

    def _export_state(self, written: int) -> dict[str, Tensor]:
        """What a checkpoint holds."""
        return {}

    def _restore(self, state: dict[str, Tensor]) -> None:
        """Take what `_state` gave; or given nothing, start anew."""


class RandomSampler(Sampler):
    """Every row is as likely, and may come twice."""

    def _draw(self, count: int, written: int, generator: torch.Generator) -> Tensor:
        size = min(written, self._ring.capacity)
        return torch.randint(size, (count,), generator=generator, device="cpu")


class SamplerWithoutReplacement(Sampler):
    """Every row once, in a random order, and then again. Later rows join the next pass.

    The last batch of a pass may be short. With `drop_last` it is skipped.
    """

    _left: Tensor

    def __init__(self, *, drop_last: bool = False) -> None:
        self._drop_last = drop_last

    def _draw(self, count: int, written: int, generator: torch.Generator) -> Tensor:
        if len(self._left) < (count if self._drop_last else 1):
            size = min(written, self._ring.capacity)
            if self._drop_last and size < count:
                raise ValueError(f"cannot sample {count:,} distinct rows: the buffer has {size:,}")
            self._left = torch.randperm(size, generator=generator, device="cpu")
        places, self._left = self._left[:count], self._left[count:]
        return places

    def _diverge(self) -> None:
        self._restore({})

    def _list_settings(self) -> dict[str, Any]:
        return {"drop_last": self._drop_last}

    def _export_state(self, written: int) -> dict[str, Tensor]:
        return {"left": self._left}

    def _restore(self, state: dict[str, Tensor]) -> None:
        self._left = state["left"].clone() if state else torch.arange(0, device="cpu")


class _Weighted(Sampler):
    """Draws in proportion to a weight for each place."""

    def _restore(self, state: dict[str, Tensor]) -> None:
        self._tree, self._seen = WeightTree(self._ring.capacity), 0

    def _catch_up(self, written: int) -> None:
        if written < self._seen:  # another process has loaded a checkpoint
            self._restore({})
        if written != self._seen:
            self._weigh(max(self._seen, written - self._ring.capacity), written)
            self._seen = written

    def _list_places(self, first: int, end: int) -> Places:
        return np.arange(first, end) % self._ring.capacity

    def _weigh(self, first: int, end: int) -> None:
        """Take in the rows with these numbers."""
        raise NotImplementedError

    def _explain_emptiness(self) -> str:
        raise NotImplementedError

    def _draw(self, count: int, written: int, generator: torch.Generator) -> Tensor:
        self._catch_up(written)
        if not self._tree.total:
            raise ValueError(f"cannot sample: {self._explain_emptiness()}")
        return torch.from_numpy(self._tree.draw(count, generator))


class PrioritizedSampler(_Weighted):
    """A row's chance is in proportion to `(priority + eps) ** alpha`.

    A new row has the greatest priority so far, which is at least 1. A sample's weights are
    `chance ** -beta`, scaled so that the greatest that the buffer could give is 1.
    """

    _greatest: float

    def __init__(self, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-8) -> None:
        if not all([0 <= value < math.inf for value in (alpha, beta, eps)]):
            raise ValueError(f"alpha, beta and eps are from 0 up, not {alpha}, {beta} and {eps}")
        self._alpha, self._eps = alpha, eps
        self.beta: float = beta
        """It may be changed at any time, and a checkpoint holds it."""

    @functools.cached_property
    def _ledger(self) -> Ledger:
        return Ledger(self._ring.capacity)

    def _weigh(self, first: int, end: int) -> None:
        self._tree.set(self._list_places(first, end), self._greatest)

    def _explain_emptiness(self) -> str:
        return "every priority is 0"

    def _update(self, places: Places, dates: Places, priorities: Floats, written: int) -> None:
        self._catch_up(written)
        kept = self._ledger.answer(places, dates, written)
        places, weights = places[kept], (priorities[kept] + self._eps) ** self._alpha
        self._tree.set(places, weights)
        self._greatest = float(weights.max(initial=self._greatest))

    def _compute_weights(self, places: Tensor) -> Tensor:
        weights = (self._tree.weights[places.numpy()] / self._tree.least) ** -self.beta
        return torch.from_numpy(weights).to(torch.get_default_dtype())

    def _list_settings(self) -> dict[str, Any]:
        return {"alpha": self._alpha, "eps": self._eps}

    def _export_state(self, written: int) -> dict[str, Tensor]:
        self._catch_up(written)
        return {
            "weights": torch.from_numpy(self._tree.weights[: min(written, self._ring.capacity)]),
            "greatest": torch.tensor(self._greatest, dtype=torch.float64),
            "beta": torch.tensor(self.beta, dtype=torch.float64),
            "seen": torch.tensor(written),
        }

    def _restore(self, state: dict[str, Tensor]) -> None:
        super()._restore(state)
        self._ledger.restart()
        self._greatest = (1 + self._eps) ** self._alpha
        if state:
            self._tree.set(np.arange(len(state["weights"])), state["weights"].numpy())
            self._greatest, self.beta = float(state["greatest"]), float(state["beta"])
            self._seen = int(state["seen"])


class SliceSampler(_Weighted):
    """Runs of `slice_len` consecutive steps of one trajectory, each run as likely.

    `sample(n)` then has the batch size `[n, slice_len]`. Trajectories are told apart as by
    `split_trajectories`, and a step whose boolean "mask" is false is padding, which no slice
    holds. Give the steps ids if they come from several environments or actors.
    """

    def __init__(
        self,
        slice_len: int,
        *,
        trajectory_key: NestedKey | None = None,
        done_key: NestedKey | None = None,
    ) -> None:
        slice_len = counted("slice_len", slice_len)
        self._length, self._keys = slice_len, (trajectory_key, done_key)

    def _weigh(self, first: int, end: int) -> None:
        """A place weighs 1 if a run starts there. The new rows may complete earlier ones."""
        ring, reach = self._ring, self._length - 1
        places = self._list_places(max(first - reach, end - ring.capacity, 0), end)
        steps = live_view(ring.rows, Index((torch.from_numpy(places),), ring.rows._batch))
        last, padding = self._read_marks(steps, *boundary_paths(ring.rows, *self._keys))
        ends = np.pad(last.numpy(force=True).cumsum(), (1, 0))
        starts = np.arange(len(places))
        is_whole = ends[np.minimum(starts + reach, len(places))] == ends[starts]
        self._tree.set(places, (is_whole & ~padding.numpy(force=True)).astype(np.float64))

    @staticmethod
    def _read_marks(steps: Any, ids: list[Path], flags: list[Path]) -> tuple[Tensor, Tensor]:
        """The rows that the next one does not follow, and those that are padding for all agents."""
        last = last_steps(steps, ids, flags)
        masks = {p: mask for p, mask in masks_of(steps, ids).items() if mask.dtype is torch.bool}
        if not masks:
            return last, torch.zeros_like(last)
        scalars = [steps._find(path) for path in [*flags, (NEXT, "reward")] if steps._has(path)]
        tails = [tail_of(steps, each) for each in scalars if isinstance(each, Tensor)]
        padding = padding_of(steps, masks, max(tails, key=len, default=()), last.device)
        padding = padding[..., None].flatten(1).all(1)
        return last | padding | padding.roll(-1), padding

    def _check_runs(self, runs: Any, rows: Any) -> None:
        ids, flags = boundary_paths(rows, *self._keys)
        has_exact_ids = ids and not tensor_at(rows, ids[0]).is_floating_point()
        if has_exact_ids and self._ring.written and not masks_of(rows, ids):
            return  # no value can be at fault, and the first rows have settled the rest
        last, _ = self._read_marks(rows, ids, flags)
        if not ids and not last[_ends_of(runs)].all():
            hint = "Without them a slice would run from the end of one row into the next"
            raise misfit(runs, (TRAJECTORY,), "the ids of the trajectories", "nothing", hint)

    def _explain_emptiness(self) -> str:
        return f"no trajectory in the buffer has {self._length:,} consecutive steps"

    def _draw(self, count: int, written: int, generator: torch.Generator) -> Tensor:
        starts = super()._draw(count, written, generator)
        return (starts[:, None] + torch.arange(self._length, device="cpu")) % self._ring.capacity

    def _are_spoiled(self, places: Tensor, written: int) -> bool:
        since = self._ring.written - written
        return since > 0 and bool(((places - written) % self._ring.capacity < since).any())

    def _list_settings(self) -> dict[str, Any]:
        keys = [None if key is None else list(to_path(key)) for key in self._keys]
        return {"slice_len": self._length, "trajectory_key": keys[0], "done_key": keys[1]}


def _ends_of(runs: Any) -> Any:
    """An index of the last step of each run, among the flattened steps."""
    if (length := runs._batch[-1]) != -1:
        return slice(length - 1, None, length)
    return runs._densify_deeply(torch.jagged)._data.partition.offsets[1:].cpu() - 1


_FAN = 32  # a level costs a few NumPy calls however wide it is, so there are few of them


class WeightTree:
    """Weights, under levels of their sums and of their least positive values.

    A node is always computed anew from its children, so it depends on the weights alone, and not on
    the order in which they were set.
    """

    def __init__(self, size: int) -> None:
        self._sums: list[Floats] = []
        while not self._sums or size > 1:
            size = -(-size // _FAN)
            self._sums.append(np.zeros((size, _FAN)))
        self._least = [np.full_like(level, np.inf) for level in self._sums]

    @property
    def weights(self) -> Floats:
        """By place, with zeros after the last."""
        return self._sums[0].reshape(-1)

    @property
    def total(self) -> float:
        """The sum of the weights."""
        return float(self._sums[-1].sum())

    @property
    def least(self) -> float:
        """The least weight that is not zero."""
        return float(self._least[-1].min())

    def set(self, places: Places, weights: Floats | float) -> None:
        """Of two weights for one place, the later counts."""
        least = np.where(np.greater(weights, 0), weights, np.inf)
        for sums, leasts in zip(self._sums, self._least, strict=True):
            sums.reshape(-1)[places], leasts.reshape(-1)[places] = weights, least
            places = np.unique(places // _FAN)
            weights, least = sums[places].sum(1), leasts[places].min(1)

    def draw(self, count: int, generator: torch.Generator) -> Places:
        """So many places, independently. None has a weight of zero."""
        points = torch.rand(count, dtype=torch.float64, device="cpu", generator=generator)
        left = points.numpy() * self.total
        places, rows = np.zeros(count, np.int64), np.arange(count)
        for sums in reversed(self._sums):
            children = sums[places]
            running = children.cumsum(1)
            left = left.clip(0, np.nextafter(running[:, -1], 0))  # rounding may have overshot
            picked = (running > left[:, None]).argmax(1)
            left -= running[rows, picked] - children[rows, picked]
            places = places * _FAN + picked
        return places
