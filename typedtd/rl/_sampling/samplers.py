"""The ways to choose rows."""

from __future__ import annotations

import copy
import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..._base.errors import brief
from ..._base.keys import NestedKey, to_path
from ..._base.processes import keep_for_child
from ..._base.torch import CPU
from .._steps.episodes import counted
from .._steps.marks import EpisodeMarks
from .._steps.places import Flags, Floats, Places
from .protocol import Sampler
from .source import SampleSource
from .weights import WeightTree

_REDRAWS = 8


def _list_fit(source: SampleSource) -> Tensor:
    """Every place that can be sampled. There must be one."""
    places = torch.arange(len(source), device="cpu")
    if not len(places := places[source.can_sample(places)]):
        raise ValueError(
            "cannot sample: every step is padding, or its n_step future is yet to come; "
            "add more steps first"
        )
    return places


class RandomSampler(Sampler):
    """Every row is as likely, and may come twice."""

    def choose(self, source: SampleSource, count: int, generator: torch.Generator) -> Tensor:
        """So many places, independently."""
        size = len(source)
        places = torch.randint(size, (count,), generator=generator, device=CPU)
        if source._limits is None:
            return places
        drawn = places.numpy()
        unfit = (~source._can_sample(drawn)).nonzero()[0]
        for _ in range(_REDRAWS):
            if not len(unfit):
                return places
            drawn[unfit] = torch.randint(
                size, unfit.shape, generator=generator, device="cpu"
            ).numpy()
            unfit = unfit[~source._can_sample(drawn[unfit])]
        fit = _list_fit(source)
        places[unfit] = fit[torch.randint(len(fit), unfit.shape, generator=generator, device="cpu")]
        return places


class SamplerWithoutReplacement(Sampler):
    """Every row once, in a random order, and then again. Later rows join the next pass.

    The last batch of a pass may be short. With `drop_last` it is skipped.
    """

    def __init__(self, *, drop_last: bool = False) -> None:
        self._drop_last = drop_last
        self.diverge()

    def choose(self, source: SampleSource, count: int, generator: torch.Generator) -> Tensor:
        """The next places of this pass."""
        least = count if self._drop_last else 1
        if len(places := self._take(source, count)) < least:
            if len(fit := _list_fit(source)) < least:
                raise ValueError(f"cannot sample {count:,} distinct rows: there are {len(fit):,}")
            self._left = fit[torch.randperm(len(fit), generator=generator, device="cpu")]
            places = self._take(source, count)
        return places

    def _take(self, source: SampleSource, count: int) -> Tensor:
        """Rows may have been replaced, since the pass began, by some that cannot be sampled."""
        places, self._left = self._left[:count], self._left[count:]
        while source._limits is not None and not (fit := source.can_sample(places)).all():
            missing = count - int(fit.sum())
            places, self._left = (
                torch.cat([places[fit], self._left[:missing]]),
                self._left[missing:],
            )
        return places

    def reset(self, source: SampleSource) -> None:
        """Start with no pass."""
        self.diverge()

    def diverge(self) -> None:
        """Drop the rest of this pass."""
        self._left = torch.arange(0, device="cpu")

    def settings(self) -> dict[str, Any]:
        """`drop_last`."""
        return {"drop_last": self._drop_last}

    def state_dict(self, source: SampleSource) -> dict[str, Tensor]:
        """The rest of this pass."""
        return {"left": self._left}

    def load_state_dict(
        self, source: SampleSource, state: dict[str, Tensor], origins: Tensor
    ) -> None:
        """Go on with the pass that was saved."""
        left, (saved, places) = state["left"], origins.sort()
        self._left = places[torch.searchsorted(saved, left[torch.isin(left, saved)])]

    def _copy_progress(self) -> dict[str, Any]:
        keep_for_child(left := self._left.clone())
        return {"_left": left}

    def __getstate__(self) -> dict[str, Any]:
        """`multiprocessing` would move the tensor that is in use to shared memory."""
        return vars(self) | self._copy_progress()


class _Weighted(Sampler):
    """Draws in proportion to a weight for each place, which is 0 where nothing can start."""

    def reset(self, source: SampleSource) -> None:
        """Start with no rows."""
        self._tree = WeightTree(source.capacity)

    def rows_added(self, source: SampleSource, places: Tensor) -> None:
        """Weigh the new rows."""
        self._refresh(source, self._find_affected(source, places))

    def rows_changed(self, source: SampleSource, places: Tensor) -> None:
        """Weigh the rows again."""
        self._refresh(source, self._find_affected(source, places))

    def choose(self, source: SampleSource, count: int, generator: torch.Generator) -> Tensor:
        """So many places, independently."""
        if not self._tree.total:
            self._check_starts(source)
            raise ValueError("cannot sample: every priority is 0")
        return self._tree.draw(count, generator)

    def _copy_progress(self) -> dict[str, Any]:
        return {"_tree": copy.copy(self._tree)}

    def _refresh(self, source: SampleSource, places: Tensor) -> None:
        at = places.numpy()
        self._tree.set(places, np.where(self._can_start(source, at), self._get_weights(at), 0.0))

    def _get_weights(self, places: Places) -> Floats | float:
        return 1.0

    def _find_affected(self, source: SampleSource, places: Tensor) -> Tensor:
        """The places whose weights depend on some rows."""
        return places

    def _can_start(self, source: SampleSource, places: Places) -> Flags:
        return source._can_sample(places)

    def _check_starts(self, source: SampleSource) -> None:
        """Raise if nothing can start anywhere."""
        _list_fit(source)


class PrioritizedSampler(_Weighted):
    """A row's chance is in proportion to `(priority + eps) ** alpha`.

    A new row has the greatest priority so far, which is at least 1. A sample's weights are
    `chance ** -beta`, scaled so that the greatest that the buffer could give is 1.
    """

    def __init__(self, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-8) -> None:
        if not all([0 <= value < math.inf for value in (alpha, beta, eps)]):
            raise ValueError(f"alpha, beta and eps are from 0 up, not {alpha}, {beta} and {eps}")
        self._alpha, self._eps = alpha, eps
        self.beta: float = beta
        """It may be changed at any time, and a checkpoint holds it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_tree" in state:  # in older pickles, the tree alone has the weights
            state.setdefault("_weights", state["_tree"].weights.copy())
        vars(self).update(state)

    def reset(self, source: SampleSource) -> None:
        """Start with no rows."""
        super().reset(source)
        self._weights: Floats = np.zeros(source.capacity)
        """Also of the rows that cannot be sampled now."""
        self._greatest: float = (1 + self._eps) ** self._alpha

    def _copy_progress(self) -> dict[str, Any]:
        own = {"_weights": self._weights.copy(), "_greatest": self._greatest}
        return super()._copy_progress() | own

    def _get_weights(self, places: Places) -> Floats:
        return self._weights[places]

    def rows_added(self, source: SampleSource, places: Tensor) -> None:
        """Give the new rows the greatest priority so far."""
        self._weights[places.numpy()] = self._greatest
        super().rows_added(source, places)

    def update_priority(self, source: SampleSource, places: Tensor, priorities: Tensor) -> None:
        """Of two priorities for one place, the later counts."""
        weights = (priorities.numpy() + self._eps) ** self._alpha
        self._weights[places.numpy()] = weights
        self._greatest = float(weights.max(initial=self._greatest))
        self._refresh(source, places.flatten())

    def weigh(self, source: SampleSource, places: Tensor) -> Tensor:
        """What undoes the bias."""
        at = places.numpy()
        weights = (self._weights[at.reshape(len(at), -1)[:, 0]] / self._tree.least) ** -self.beta
        return torch.from_numpy(weights).to(torch.get_default_dtype())

    def settings(self) -> dict[str, Any]:
        """`alpha` and `eps`."""
        return {**super().settings(), "alpha": self._alpha, "eps": self._eps}

    def state_dict(self, source: SampleSource) -> dict[str, Tensor]:
        """The priorities, and `beta`."""
        return {
            "weights": torch.from_numpy(self._weights[: len(source)]),
            "greatest": torch.tensor(self._greatest, dtype=torch.float64),
            "beta": torch.tensor(self.beta, dtype=torch.float64),
        }

    def load_state_dict(
        self, source: SampleSource, state: dict[str, Tensor], origins: Tensor
    ) -> None:
        """Take the priorities, and `beta`."""
        self._weights[: len(origins)] = state["weights"][origins].numpy()
        self._greatest, self.beta = float(state["greatest"]), float(state["beta"])
        self._refresh(source, torch.arange(len(origins), device="cpu"))


class SliceSampler(_Weighted):
    """Runs of `slice_len` consecutive steps of one trajectory, each run as likely.

    `sample(n)` then has the batch size `[n, slice_len]`. Trajectories are told apart as by
    `split_trajectories`, and a step whose boolean "mask" is false is padding, which no slice
    holds. For several environments, give the buffer `streams=`.
    """

    def __init__(
        self,
        slice_len: int,
        *,
        trajectory_key: NestedKey | None = None,
        done_key: NestedKey | None = None,
    ) -> None:
        self._length, self._keys = counted("slice_len", slice_len), (trajectory_key, done_key)

    @property
    def _marks(self) -> EpisodeMarks:
        return EpisodeMarks(*[None if key is None else to_path(key) for key in self._keys])

    def choose(self, source: SampleSource, count: int, generator: torch.Generator) -> Tensor:
        """The places of so many slices, each drawn independently."""
        starts = super().choose(source, count, generator).numpy()
        steps = np.arange(self._length) * source.streams
        return torch.from_numpy((starts[:, None] + steps) % source.capacity)

    def _find_affected(self, source: SampleSource, places: Tensor) -> Tensor:
        return source.find_earlier(places, self._length - 1)

    def _can_start(self, source: SampleSource, places: Places) -> Flags:
        (ids, done), starts = self._keys, torch.from_numpy(places)
        counts = source.count_steps(starts, self._length, trajectory_key=ids, done_key=done)
        ends = (places + (self._length - 1) * source.streams) % source.capacity
        is_whole: Flags = counts.numpy() == self._length
        return is_whole & source._can_sample(ends)

    def _check_starts(self, source: SampleSource) -> None:
        if self._can_start(source, np.arange(len(source))).any():
            return
        steps = f"{self._length:,} consecutive steps" + " with their future" * (source._span > 1)
        hint = ". If several environments take turns, give the buffer streams="
        raise ValueError(f"cannot sample: no trajectory has {steps}{hint * (source.streams == 1)}")

    def settings(self) -> dict[str, Any]:
        """`slice_len` and the keys."""
        ids, done = [key and list(key) for key in self._marks]
        own = {"slice_len": self._length, "trajectory_key": ids, "done_key": done}
        return {**super().settings(), **own}


class PrioritizedSliceSampler(SliceSampler, PrioritizedSampler):
    """Slices as from `SliceSampler`, each with a priority as a row has in `PrioritizedSampler`.

    A slice is known by its first step. `update_priority` takes a priority for each slice, or one
    for each step, of which the slice gets the `reduction`.
    """

    def __init__(
        self,
        slice_len: int,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-8,
        *,
        reduction: Literal["max", "mean"] = "max",
        trajectory_key: NestedKey | None = None,
        done_key: NestedKey | None = None,
    ) -> None:
        if reduction not in ("max", "mean"):
            raise ValueError(f"reduction is 'max' or 'mean', not {brief(reduction)}")
        SliceSampler.__init__(self, slice_len, trajectory_key=trajectory_key, done_key=done_key)
        PrioritizedSampler.__init__(self, alpha, beta, eps)
        self._reduction = reduction

    def update_priority(self, source: SampleSource, places: Tensor, priorities: Tensor) -> None:
        """Places of two dimensions are slices. Any others are where slices start."""
        if places.ndim == 2:
            places = places[:, 0]
            priorities = priorities.amax(1) if self._reduction == "max" else priorities.mean(1)
        super().update_priority(source, places, priorities)
