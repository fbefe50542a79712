"""Sampling from a dataset of steps, without loading it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, SupportsIndex, TypeAlias, TypeVar, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._api.collection import TensorDict
from ..._base.errors import brief, mismatch, plural
from ..._base.keys import NestedKey, to_path
from ..._base.processes import Lineage, fork_safe_lock
from ..._base.torch.loaders import Position
from ..._io.formats.datasets.reading import Dataset, locate, refuse_write
from .._buffer.replay import SampleInfo
from .._sampling.protocol import Chooser, Sampler, claim, defines, read_priorities
from .._sampling.samplers import RandomSampler, SliceSampler
from .._sampling.source import SampleSource, Timeline
from .._steps.episodes import counted, paths_of
from .._steps.marks import EpisodeMarks, Marks
from .._steps.places import Flags, Places
from .stored import StoredSteps

_Step = TypeVar("_Step")
StepIndex: TypeAlias = SupportsIndex | slice | Sequence[int] | Tensor | NDArray[Any]


class _StoredSource(SampleSource):
    """Steps in some order, as one stream."""

    def __init__(self, steps: StoredSteps, order: Places, edges: Places) -> None:
        super().__init__(max(len(order), 1))
        self._steps, self._order = steps, order
        self._last: Flags = np.zeros(self.capacity, np.bool_)
        self._last[edges[1:] - 1] = True

    def has(self, key: NestedKey) -> bool:
        """Whether the rows have an entry."""
        return self._steps.model is not None and self._steps.model._has(to_path(key))

    def read(self, places: Tensor, keys: Sequence[NestedKey]) -> TensorDict:
        """A copy of some entries of the rows at some places, in the shape of the places."""
        return self._steps.read(self._order[places.numpy()], [*map(to_path, keys)])  # type: ignore[no-any-return]

    def _find_padding(self) -> None:
        return None

    def _get_timeline(self, rule: Marks) -> Timeline:
        """The episodes have been found, also for a sampler that names no keys."""
        if rule not in (self._steps.marks, EpisodeMarks()):
            return super()._get_timeline(rule)
        self._steps.check_episodes()
        return Timeline([], None, self._last, np.broadcast_to(np.False_, self._last.shape))

    def _mark(self, rule: Marks, timeline: Timeline, numbers: Places) -> None:
        """Other keys can only cut the episodes further."""
        super()._mark(rule, timeline, numbers)
        timeline.last[numbers] |= self._last[numbers]


class Episodes(torch.utils.data.Dataset[_Step], Generic[_Step]):
    """The steps of a dataset, which stay on disk, and a sampler that chooses among them.

    It reads the ids and flags, and joins the pieces of each episode wherever they lie. Steps are
    numbered as the dataset has them, without any padding. It shows the version that the dataset
    shows, also after `refresh`. Threads may share it. Another process draws other samples.

    Args:
        dataset: What `open` gives. Its rows are steps, or runs of steps, padded or ragged.
        sampler: How `sample` chooses; by default a `RandomSampler`.
        trajectory_key: As for `split_trajectories`; by default, that of a `SliceSampler`.
        done_key: Likewise, or a list of the flags that end an episode: `["terminals", "timeouts"]`.
        seed: For sampling; by default it is drawn from torch's generator.
    """

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[_Step],
        *,
        sampler: Sampler | None = None,
        trajectory_key: NestedKey | None = None,
        done_key: NestedKey | list[NestedKey] | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"expected a dataset, as Step.open(path) gives, not {brief(dataset)}")
        marks = EpisodeMarks(None if trajectory_key is None else to_path(trajectory_key))
        if isinstance(done_key, list):
            marks = marks._replace(done_key=frozenset(map(to_path, done_key)) or None)
        elif done_key is not None:
            marks = marks._replace(done_key=to_path(done_key))
        if isinstance(sampler, SliceSampler) and not any(marks):
            marks = sampler._marks
        self._dataset, self._steps = dataset, StoredSteps(dataset, marks)
        self._sampler = claim(RandomSampler() if sampler is None else sampler)
        self._start(self._steps, self._steps.order, self._steps.edges)
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        self._generator = torch.Generator().manual_seed(seed)
        self._lock, self._lineage = fork_safe_lock(), Lineage()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=fork_safe_lock())

    # Following the dataset

    def _start(self, steps: StoredSteps, order: Places, edges: Places, count: int = -1) -> None:
        """Have the sampler start anew, with all the steps in an order, or with so many of them."""
        self._chooser = Chooser(self._sampler, _StoredSource(steps, order, edges))
        self._chooser.catch_up(len(order) if count < 0 else count)

    def _restore(self, state: dict[str, Tensor], origins: Places) -> None:
        self._sampler.load_state_dict(self._chooser.source, state, torch.from_numpy(origins))

    def _follow(self) -> StoredSteps:
        """The steps of the version that the dataset shows."""
        with self._lock:
            if (old := self._steps).position == self._dataset._position:
                return old
            new = StoredSteps(self._dataset, old.marks, old)
            state = self._chooser.export_state() if new.has_grown and len(old) else {}
            if state:
                # A sampler hears of new steps at the end. Then they move into their episodes.
                added = np.arange(len(old), len(new))
                edges = np.concatenate([old.edges, added + 1])
                self._start(new, np.concatenate([old.order, added]), edges, len(old))
                self._restore(state, np.arange(len(old)))
                self._chooser.catch_up(len(new))
                state = self._chooser.export_state()
            self._start(new, new.order, new.edges)
            if state:
                self._restore(state, np.concatenate([old.places, added])[new.order])
            self._steps = new
            return new

    # Steps and episodes

    def __len__(self) -> int:
        """The number of steps."""
        return len(self._follow())

    def __repr__(self) -> str:
        steps = self._follow()
        sizes = f"{plural(len(steps), 'step')} in {plural(len(steps.ended), 'episode')}"
        return f"Episodes[{self._dataset._cls.__name__}]({sizes}, {type(self._sampler).__name__})"

    def _find_episodes(self) -> StoredSteps:
        (steps := self._follow()).check_episodes()
        return steps

    @property
    def lengths(self) -> Tensor:
        """How many steps each episode has, in the order of their first steps."""
        return torch.from_numpy(np.diff(self._find_episodes().edges))

    @property
    def ended(self) -> Tensor:
        """Whether a flag ends each episode. More steps of the others may be yet to come."""
        return torch.from_numpy(self._find_episodes().ended.copy())

    def steps_of(self, episode: int) -> Tensor:
        """The numbers of an episode's steps, in order. Index with them to read it."""
        steps = self._find_episodes()
        if not -len(steps.ended) <= episode < len(steps.ended):
            raise IndexError(f"there is no episode {episode} among {len(steps.ended):,}")
        start, stop = steps.edges[:-1][episode], steps.edges[1:][episode]
        return torch.from_numpy(steps.order[start:stop].copy())

    @overload
    def __getitem__(self, index: SampleInfo) -> tuple[_Step, SampleInfo]: ...
    @overload
    def __getitem__(self, index: StepIndex) -> _Step: ...
    def __getitem__(self, index: Any) -> Any:
        """A copy of the steps of some numbers. The `SampleInfo` of `draws` comes back with them."""
        refuse_write()
        if isinstance(index, SampleInfo):
            return self[index.index], index
        return self.__getitems__(index)

    def __getitems__(self, index: Any) -> _Step:
        self._keep_up(index)
        steps = self._follow()
        return steps.read(to_numbers(index, len(steps)))  # type: ignore[no-any-return]

    def _keep_up(self, index: Any) -> None:
        """A persistent worker learns that its loader's dataset has grown from what it is asked."""
        if torch.utils.data.get_worker_info() is not None and not isinstance(index, slice):
            numbers = np.asarray(index)
            if numbers.dtype.kind in "iu" and numbers.max(initial=0) >= len(self):
                self._dataset.refresh()

    def __iter__(self) -> Iterator[_Step]:
        for start in range(0, len(self), 1024):
            yield from self[start : start + 1024]  # type: ignore[misc]

    # Sampling

    def _draw(self, batch_size: int, with_info: bool) -> Any:
        """The numbers of a sample's steps, or its `SampleInfo`."""
        with self._lock:
            if not len(steps := self._follow()):
                raise IndexError("cannot sample from a dataset without steps; commit some first")
            self._diverge()
            places = self._chooser.choose(counted("batch_size", batch_size), self._generator)
            index = torch.from_numpy(steps.order[places.numpy()])
            return SampleInfo(index, self._chooser.weigh(places)) if with_info else index

    def _diverge(self) -> None:
        if self._lineage.diverge(self._generator):
            self._sampler.diverge()

    @overload
    def sample(self, batch_size: int, *, return_info: Literal[False] = False) -> _Step: ...
    @overload
    def sample(
        self, batch_size: int, *, return_info: Literal[True]
    ) -> tuple[_Step, SampleInfo]: ...
    def sample(self, batch_size: int, *, return_info: bool = False) -> Any:
        """A copy of the steps that the sampler chooses. `info.index` has their numbers."""
        return self[self._draw(batch_size, return_info)]

    def draws(
        self, batch_size: int, count: int, *, return_info: bool = False
    ) -> torch.utils.data.Sampler[Any]:
        """The steps of `count` samples, for `DataLoader(sampler=..., batch_size=None)`.

        The loader's own process chooses, and its workers only read. With `return_info`, the loader
        gives each batch with its `SampleInfo`.
        """
        return _Draws(self, counted("batch_size", batch_size), counted("count", count), return_info)

    def update_priority(self, index: Tensor | int, priority: Tensor | float) -> None:
        """Set the priorities of the steps of some numbers: one for each, each slice, or all."""
        if not defines(self._sampler, "update_priority"):
            raise TypeError("these steps have no priorities; pass sampler=PrioritizedSampler()")
        numbers = torch.as_tensor(index, device="cpu")
        priorities = read_priorities(numbers, priority)
        with self._lock:
            steps = self._follow()
            places = np.asarray(steps.places[to_numbers(numbers, len(steps))])
            shape = places.shape if places.ndim == 2 else -1
            self._chooser.update_priority(places.reshape(shape), priorities.reshape(shape))

    # Resuming

    def _list_settings(self) -> dict[str, Any]:
        keys = {name: paths_of(key) for name, key in self._steps.marks._asdict().items()}
        return {**self._sampler.settings(), **keys, "sampler": type(self._sampler).__name__}

    def _export_state(self) -> dict[str, Any]:
        with self._lock:
            steps = self._follow()
            self._diverge()
            return {
                "dataset": steps.position._asdict(),
                "settings": self._list_settings(),
                "generator": self._generator.get_state(),
                "sampler": self._chooser.export_state(),
            }

    def state_dict(self) -> dict[str, Any]:
        """The dataset's version, and the state of the sampler and its generator."""
        with self._lock:
            state = self._export_state()
            return state | {"sampler": {key: t.clone() for key, t in state["sampler"].items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on exactly as the saved one would have. The dataset goes to the saved version."""
        if state["settings"] != (ours := self._list_settings()):
            raise mismatch(f"the state of {ours}", f"that of {state['settings']}")
        generator = torch.Generator().set_state(state["generator"].cpu())
        with self._lock:
            self._dataset._return_to(Position(**state["dataset"]))
            steps = self._follow()
            self._start(steps, steps.order, steps.edges)
            saved = {key: tensor.to("cpu", copy=True) for key, tensor in state["sampler"].items()}
            self._restore(saved, np.arange(len(steps)))
            self._generator, self._lineage = generator, Lineage()


def to_numbers(index: Any, size: int) -> Places:
    """An index of so many steps, as numbers from 0 up, in its shape."""
    if isinstance(index, slice):
        return np.arange(*index.indices(size))
    numbers = np.asarray(index.cpu() if isinstance(index, Tensor) else index)
    return locate(numbers.reshape(-1), size).reshape(numbers.shape)


class _Draws(torch.utils.data.Sampler[Any]):
    """So many draws in each epoch."""

    def __init__(self, episodes: Episodes[Any], size: int, count: int, with_info: bool) -> None:
        self.episodes, self.size, self.count, self.with_info = episodes, size, count, with_info

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return _Epoch(self)


class _Epoch(Iterator[Any]):
    """A `StatefulDataLoader` saves and loads it."""

    def __init__(self, draws: _Draws) -> None:
        self._draws, self._done = draws, 0

    def __next__(self) -> Any:
        if self._done >= (draws := self._draws).count:
            raise StopIteration
        self._done += 1
        return draws.episodes._draw(draws.size, draws.with_info)

    def state_dict(self) -> dict[str, Any]:
        """It is asked for at each batch, so the priorities are not copied."""
        return {"done": self._done, "episodes": self._draws.episodes._export_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a batch."""
        self._draws.episodes.load_state_dict(state["episodes"])
        self._done = state["done"]
