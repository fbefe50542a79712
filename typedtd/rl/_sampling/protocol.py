"""The protocol of samplers, and the one place that calls it.

A sampler hears of writes when it is next used. So a write costs the same with each, and may come
from another process.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._base.errors import brief, mismatch
from ..._base.torch import CPU
from ..._leaves import describe
from .._steps.places import Floats, Places
from .source import SampleSource

_REDRAWS = 1000


class Sampler:
    """Chooses the rows of a sample. A subclass defines `choose`, and any of the rest that it needs.

    One sampler serves one source. Places are int64 tensors on the CPU.
    """

    def choose(self, source: SampleSource, count: int, generator: torch.Generator) -> Tensor:
        """Places of shape `[count]`, or `[count, length]` for slices. There may be fewer.

        Those that `source.can_sample` rules out are dropped, and it is asked for others.
        """
        raise NotImplementedError

    def weigh(self, source: SampleSource, places: Tensor) -> Tensor:
        """An importance weight for each row or slice that was just chosen."""
        return torch.ones(len(places), device="cpu")

    def reset(self, source: SampleSource) -> None:
        """Start with no rows. It is called first of all, and before a checkpoint is loaded."""

    def rows_added(self, source: SampleSource, places: Tensor) -> None:
        """Hear of the rows that have been added since the last call, oldest first."""

    def rows_changed(self, source: SampleSource, places: Tensor) -> None:
        """Hear of earlier rows that have been written to, or for which `can_sample` may differ."""

    def update_priority(self, source: SampleSource, places: Tensor, priorities: Tensor) -> None:
        """Take a float64 priority for each place. A sampler that defines this has priorities."""
        raise NotImplementedError

    def diverge(self) -> None:
        """Forget what has been drawn ahead, as this is now a copy in another process."""

    def settings(self) -> dict[str, Any]:
        """Plain values that must be the same when a checkpoint is loaded."""
        return {}

    def state_dict(self, source: SampleSource) -> dict[str, Tensor]:
        """What a checkpoint holds."""
        return {}

    def load_state_dict(
        self, source: SampleSource, state: dict[str, Tensor], origins: Tensor
    ) -> None:
        """Take what `state_dict` gave, after `reset` and `rows_added`.

        The row at place `i` was saved at `origins[i]`. Rows move only into a larger capacity.
        """

    def _copy_progress(self) -> dict[str, Any]:
        """Copies of the attributes that typedtd's samplers change as they are used."""
        return {}


def defines(sampler: Sampler, method: str) -> bool:
    """Whether a sampler has its own version of a method."""
    return getattr(type(sampler), method) is not getattr(Sampler, method)


def claim(sampler: Any) -> Sampler:
    """A sampler that has not been in use, and from now on is."""
    if not isinstance(sampler, Sampler) or not defines(sampler, "choose"):
        found = f"not {brief(sampler)}. A subclass of Sampler defines choose()"
        raise TypeError(f"expected a sampler such as PrioritizedSampler(), {found}")
    if vars(sampler).get("_is_claimed"):
        raise ValueError(f"this {type(sampler).__name__} already serves a buffer; make another")
    vars(sampler)["_is_claimed"] = True
    return sampler


def read_priorities(places: Tensor, priority: Tensor | float) -> Floats:
    """One for each place, from one for each, for each slice, or for all."""
    values = torch.as_tensor(priority, dtype=torch.float64, device=CPU).numpy(force=True)
    shape = tuple(places.shape)
    if places.dtype is not torch.int64:
        raise mismatch("places, as int64", describe(places))
    if values.shape == (*shape, 1):  # as TorchRL's losses give them
        values = values[..., 0]
    if len(shape) == 2 and values.shape == shape[:1]:
        values = values[:, None]
    elif values.shape not in ((), shape):
        shapes = f"{list(shape)}" + f" or {list(shape[:1])}" * (len(shape) == 2)
        raise mismatch(f"priorities of shape {shapes}", describe(priority))
    if not (is_good := (values >= 0) & (values < np.inf)).all():
        raise mismatch("finite priorities from 0 up", str(values[~is_good][0]))
    return values if values.shape == shape else np.full(shape, values)


class Chooser:
    """Keeps a source and its sampler up to date, and checks what the sampler gives."""

    def __init__(self, sampler: Sampler, source: SampleSource, heard: int | None = None) -> None:
        """A sampler that has `heard` of so many rows goes on from there. Any other starts anew."""
        self.sampler, self.source, self.heard = sampler, source, heard or 0
        self._listens = defines(sampler, "rows_added") or defines(sampler, "rows_changed")
        self._is_ours = type(sampler).choose.__module__.startswith("typedtd.")
        if heard is None:
            sampler.reset(source)

    def restart(self) -> None:
        """Forget all rows."""
        self.source._forget()
        self.heard = 0
        self.sampler.reset(self.source)

    def catch_up(self, written: int) -> None:
        """Take in the rows that have been written, of which there are now so many."""
        source = self.source
        if written < self.heard:  # another process has loaded a checkpoint
            self.restart()
        if written != source.written:
            source._advance(written)
        if written != self.heard and self._listens:
            oldest = written - len(source)
            first = max(self.heard, oldest)
            self.sampler.rows_added(source, self._list_places(first, written))
            if (waiting := max(first - (source._span - 1) * source.streams, oldest)) < first:
                self.sampler.rows_changed(source, self._list_places(waiting, first))
        self.heard = written

    def _list_places(self, first: int, end: int) -> Tensor:
        return torch.from_numpy(np.arange(first, end) % self.source.capacity)

    def revise(self, places: Places, has_marks: bool) -> None:
        """Take in rows that have been changed since catching up, maybe in their ids or flags."""
        if has_marks:
            self.source._revise(places)
        if self._listens:
            affected = self.source._find_earlier(places, (self.source._span - 1) * has_marks)
            self.sampler.rows_changed(self.source, torch.from_numpy(affected))

    def choose(self, count: int, generator: torch.Generator) -> Tensor:
        """The places of a sample."""
        if self._is_ours:
            return self.sampler.choose(self.source, count, generator)
        places = self._ask(count, generator)
        kept, missing = [], len(places)
        for _ in range(_REDRAWS):
            fit = self.source.can_sample(places).reshape(len(places), -1).all(1)
            kept.append(places[fit])
            if not (missing := missing - len(kept[-1])):
                return torch.cat(kept)
            places = self._ask(missing, generator)
        raise ValueError(
            f"cannot sample: {self._name('choose')} keeps giving padding, or steps whose n_step "
            "future is yet to come. Add more steps, or choose those that source.can_sample() allows"
        )

    def _name(self, method: str) -> str:
        return f"{type(self.sampler).__name__}.{method}()"

    def _ask(self, count: int, generator: torch.Generator) -> Tensor:
        places, size = self.sampler.choose(self.source, count, generator), len(self.source)
        is_tensor = isinstance(places, Tensor) and places.dtype is torch.int64
        if not (is_tensor and places.ndim and places.numel() and len(places) <= count):
            expected = f"int64 places from {self._name('choose')}, of shape [{count}, ...]"
            raise mismatch(expected, describe(places))
        places = places.cpu()
        if (bad := (places < 0) | (places >= size)).any():
            found = f"gave the place {int(places[bad][0])}"
            raise IndexError(f"{self._name('choose')} {found}, but there are {size:,} rows")
        return places

    def weigh(self, places: Tensor) -> Tensor:
        """The importance weights of the places that were just chosen."""
        weights = self.sampler.weigh(self.source, places)
        if not isinstance(weights, Tensor) or weights.shape != places.shape[:1]:
            expected = f"weights from {self._name('weigh')}, of shape [{len(places)}]"
            raise mismatch(expected, describe(weights))
        return weights

    def update_priority(self, places: Places, priorities: Floats) -> None:
        """Pass on priorities, one for each place."""
        if places.size:
            self.sampler.update_priority(self.source, *map(torch.from_numpy, (places, priorities)))

    def export_state(self) -> dict[str, Tensor]:
        """The sampler's part of a checkpoint, which also holds the generator."""
        state = self.sampler.state_dict(self.source)
        for key, value in state.items():
            if not isinstance(key, str) or key == "generator" or not isinstance(value, Tensor):
                expected = f"tensors from {self._name('state_dict')}, none named 'generator'"
                raise mismatch(expected, f"{describe(value)} at {brief(key)}")
        return state
