"""The replay buffer."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, overload

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from ..._api.collection import TensorCollection
from ..._api.indexing import RowIndex
from ..._base import kernel
from ..._base.errors import brief, mismatch
from ..._base.keys import NestedKey, to_path
from ..._base.processes import Lineage, fork_safe_lock
from ..._base.statements import WriteKind, write_to_index
from ..._base.torch.watchers import is_transformed, unintercepted
from ..._io.paths import FilePath, StorageOptions, local, resolve
from ..._leaves import Index, Shape, describe, is_mapping
from ..._record import Device, Record, to_device
from ..._record.base import as_requested
from ..._schema.spec import STRICT
from ..._store.storage import Stored
from .._sampling.protocol import Chooser, Sampler, claim, defines, read_priorities
from .._sampling.samplers import RandomSampler, SliceSampler
from .._sampling.source import RingSource
from .._steps.episodes import REWARD, counted
from .._steps.marks import EpisodeMarks, Marks, ReturnMarks
from .._steps.masks import may_pad, refuse_padding
from .._steps.places import DatedPlace, Ledger, date_of, dated, undated
from .._storing.frames import Frames
from .._storing.ring import Ring, StoreRing
from .checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from .lookahead import Lookahead, check_n_step
from .resuming import check_resumed, check_settings, fit, upgrade_pickle
from .revisions import check_whole, flatten_once, read_changed_marks, read_revised
from .streams import Continuity, arrange, check_even

_Step = TypeVar("_Step", bound=TensorCollection)

_ATTEMPTS = 100
_REBUILT = ("_lock", "_source", "_chooser", "_lookahead", "_continuity", "_keys")
_CACHED = ("_room", "_every_place")
_READS = (None, WriteKind.IN_PLACE_KEPT, WriteKind.PART_IN_PLACE_KEPT)


def _make_room(count: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(count, dtype=torch.int64, device="cpu")


@dataclass(frozen=True)
class SampleInfo:
    """Where a sample came from."""

    index: Tensor
    """The rows' places in the buffer, in the sample's batch size, on the CPU."""
    weight: Tensor
    """An importance weight for each row or slice, on the sample's device; 1 without priorities."""
    discount: Tensor | Any = None
    """`gamma` to the power of each transition's number of steps; None without `n_step`."""


class ReplayBuffer(Generic[_Step]):
    """The latest steps, in packed rows. When it is full, a new one replaces the oldest.

    The first write allocates it, and settles the dtypes, shapes, optional fields and metadata that
    the class leaves open. A refused write changes nothing. Threads may share it. Another
    process gets a buffer of its own, which starts with the same rows and draws other samples.

    Args:
        step: The class of the rows.
        capacity: How many it holds.
        streams: How many environments write to it, side by side. They share the capacity.
        sampler: How `sample` chooses; by default a `RandomSampler`.
        n_step: Have `sample` give transitions that each stand for so many steps.
        gamma: The discount of those; by default 0.99.
        reward_key: Where the rewards are, for `n_step`.
        trajectory_key: Where the ids are, for `n_step` and `frames`; by default the sampler's.
        done_key: Likewise, the flags.
        frames: The observations whose frames are stored once, and stacked when rows are read.
        device: Where the rows are; by default, where the first ones were.
        scratch_dir: Map the dense fields from a temporary file in this directory.
        seed: For sampling; by default it is drawn from torch's generator.
    """

    _has_windows = False
    _is_resumed = False
    """Whether the next write is the first to go on with a checkpoint's streams."""

    _ends: Sequence[Any] = ()
    """The keys of the ids and of the flags, if any are given."""

    def __init__(
        self,
        step: type[_Step],
        capacity: int,
        *,
        streams: int | None = None,
        sampler: Sampler | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        reward_key: NestedKey = REWARD,
        trajectory_key: NestedKey | None = None,
        done_key: NestedKey | None = None,
        frames: Frames | Sequence[Frames] = (),
        device: Device | None = None,
        scratch_dir: FilePath | None = None,
        seed: int | None = None,
    ) -> None:
        if not (isinstance(step, type) and issubclass(step, TensorCollection)):
            raise TypeError(f"expected the class of the rows, not {brief(step)}")
        capacity = counted("capacity", capacity)
        self._streams = None if streams is None else counted("streams", streams)
        self._n_step = check_n_step(n_step, gamma, reward_key)
        ends = [None if key is None else to_path(key) for key in (trajectory_key, done_key)]
        if any(ends) and n_step is None and not frames:
            raise ValueError(
                "trajectory_key and done_key are for n_step and frames; a SliceSampler has its own"
            )
        self._ends = ends
        if capacity < (least := self.streams * (n_step or 1)):
            raise ValueError(
                f"capacity is the total over all streams, so it must be at least {least:,}, "
                f"not {capacity:,}"
            )
        place = None if device is None else to_device(device)
        if scratch_dir is not None and place not in (None, torch.device("cpu")):
            raise ValueError(f"a buffer in scratch_dir is on the CPU, not on {place}")
        if scratch_dir is not None:
            Path(scratch_dir := local(scratch_dir)).mkdir(parents=True, exist_ok=True)
        self._class = step
        self._ring = Ring(capacity, place, scratch_dir, frames, self.streams)
        self._sampler = claim(RandomSampler() if sampler is None else sampler)
        self._has_priorities = defines(self._sampler, "update_priority")
        self._ledger = Ledger(capacity * self._has_priorities)
        self._dropped = 0
        """How many rows were written that the ring does not count, since it has grown."""
        self._connect()
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        self._generator = torch.Generator().manual_seed(seed)
        self._lock, self._lineage = fork_safe_lock(), Lineage()

    def _connect(self, heard: int | None = None) -> None:
        """Make the parts that follow from the ring, the sampler and the settings."""
        rules: list[Marks] = []
        keys: Any = EpisodeMarks()
        length, returns = None, None
        if isinstance(self._sampler, SliceSampler):
            keys, length = self._sampler._marks, self._sampler._length
            rules.append(keys)
        keys = EpisodeMarks(*self._ends) if any(self._ends) else keys
        span, gamma, reward_key = self._n_step or (1, 1.0, REWARD)
        if self._n_step:
            rules.insert(0, returns := ReturnMarks(reward_key, *keys))
        self._ring.marks = keys
        self._source = source = RingSource(self._ring, self._streams, span, returns)
        self._chooser = Chooser(self._sampler, source, heard)
        self._lookahead = returns and Lookahead(source, returns, span, gamma)
        self._keys = keys
        least = None if span > 1 or self._has_windows else length or 1
        if self._has_windows and not rules:
            rules.append(keys)
        self._continuity = Continuity(source, rules, keys, least) if rules else None
        is_uniform = type(self._sampler) is RandomSampler and not (rules or self._streams)
        self._room = functools.lru_cache(2)(_make_room) if is_uniform else None
        """Gives a tensor to draw places into, if every stored row is as likely."""

    def _keep_episodes_whole(self) -> None:
        """Refuse an episode in pieces, now and from now on, as windows would be cut short."""
        with self._lock:
            rules: list[Marks] = self._continuity._rules if self._continuity else [self._keys]
            continuity = Continuity(self._source, rules, self._keys, None)
            if written := self._catch_up():
                continuity.check_history(self._ring.rows[: len(self)], written)
                continuity.check_trail(written)
            self._continuity, self._has_windows, self._room = continuity, True, None

    @classmethod
    def from_store(
        cls,
        store: _Step,
        *,
        streams: int | None = None,
        sampler: Sampler | None = None,
        seed: int | None = None,
    ) -> ReplayBuffer[_Step]:
        """A buffer in the rows of a record on a store, which any number of processes may share.

        It starts empty, whatever those rows hold. Each process has its own sampler, and all must
        give the same `streams`.
        """
        if not isinstance(getattr(store, "_data", None), Stored) or len(store._batch) != 1:
            raise TypeError(f"expected a record of batch rank 1 on a store, not {describe(store)}")
        if store._data.place != (0,) or "stack_dim" in store._data.handle.state[1]:  # type: ignore[attr-defined]
            raise TypeError("expected the whole record on a store, not a part of it")
        buffer = cls(type(store), store._batch[0], streams=streams, sampler=sampler, seed=seed)
        buffer._ring = StoreRing(store)
        buffer._connect(0)
        return buffer

    @property
    def capacity(self) -> int:
        """How many rows it can hold."""
        return self._ring.capacity

    @property
    def streams(self) -> int:
        """How many environments write to it."""
        return self._streams or 1

    @property
    def write_count(self) -> int:
        """How many rows have ever been written."""
        return self._dropped + self._ring.count()

    @property
    def nbytes(self) -> int:
        """The bytes that are set aside for the rows, apart from Python objects; 0 on a store."""
        with self._lock:
            return self._ring.count_bytes()

    def __len__(self) -> int:
        return min(self._ring.count(), self._ring.capacity)

    def __repr__(self) -> str:
        sizes = f"{len(self):,} of {self.capacity:,} rows"
        sizes += f" in {self.streams:,} streams" * (self.streams > 1)
        return f"ReplayBuffer[{self._class.__name__}]({sizes}, {type(self._sampler).__name__})"

    # Writing

    def add(self, step: _Step | Mapping[str, Any]) -> Any:
        """Copy in one step, of batch size `[]`, and give its place, an int.

        With `streams`, copy in a step of each, of batch size `[streams]`, and give a tensor.
        """
        row = step if type(step) is self._class else self._take_step(step)
        if row._batch or self._streams not in (None, 1):
            return self._add_to_streams(row)
        with self._lock:
            ring = self._ring
            number = ring.add(row) if self._continuity is None else self._write(ring.add, row)
            if not self._has_priorities:
                return number % ring.capacity
            place = DatedPlace(number % ring.capacity)
            place._date = self._ledger.date(number + 1)
            return place

    def _add_to_streams(self, row: Any) -> Tensor:
        streams = self._streams
        if row._batch == (streams,):
            return self._append(row._make_dense())
        if streams not in (None, 1):
            expected = f"a step of each stream, of batch size [{streams}]"
            raise mismatch(expected, describe(row), "Use extend() for [streams, time]")
        hint = "Use extend() for several, or streams= if each is from another environment"
        raise mismatch("one step, of batch size []", describe(row), hint)

    def extend(self, steps: _Step) -> Tensor:
        """Copy in steps, and give their places, in the order of `steps.flatten()`.

        With `streams`, their batch size is `[streams, time]`. Without, steps that follow one
        another in time are stored one after another.
        """
        rows = steps if type(steps) is self._class else self._take(steps, None)
        if not rows._batch:
            raise mismatch("a batch of steps", describe(rows), "Use add() for one")
        if is_ragged := -1 in steps._batch:
            check_even(steps, self.streams)
        runs, time, moved = arrange(rows, None if is_ragged else self._streams)
        rows = (runs._flatten_batch() if len(runs._batch) > 1 else runs)._make_dense()
        are_runs = len(steps._batch) > 1 and (is_ragged or self._streams is None)
        if self._continuity and are_runs and rows._batch[0]:
            self._continuity.check_runs(steps if is_ragged else runs, rows)
        elif not (self._continuity or self._streams) and may_pad(rows):
            refuse_padding(rows if is_ragged or not are_runs else runs._make_dense())
        if time == moved:
            return self._append(rows)
        return self._append(rows, lambda at: at.view(runs._batch).movedim(moved, time).flatten())

    def _append(self, rows: Any, reorder: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Write flat rows, and give their places."""
        ring, count = self._ring, rows._batch[0]
        with self._lock:
            first = self._write(ring.extend, rows) if count else 0
            date = self._ledger.date(first + count) if self._has_priorities else None
        places = ring.places(first, count)
        places = places if reorder is None else reorder(places)
        if date is not None:
            give = functools.partial(self._ledger.give, places.numpy(), date)
            places = dated(places, date)
            places._on_use = give
        return places

    def _write(self, write: Callable[[Any], int], rows: Any) -> int:
        if (continuity := self._continuity) is None:
            return write(rows)
        if self._lookahead is not None and not self._ring.written:
            self._lookahead.check_first(rows)
        if self._is_resumed and not continuity._find_ids(rows):
            self._catch_up()
            check_resumed(self._source, continuity._rules[0], rows)
        checked = continuity.check(rows, None if self._is_shared else self._ring.written)
        first = write(rows)
        continuity.accept(rows, checked, self._ring.written)
        self._is_resumed = False
        return first

    @property
    def _is_shared(self) -> bool:
        return isinstance(self._ring, StoreRing)

    def _take_step(self, value: Any) -> Any:
        return self._take(value, () if self._streams is None else (self._streams,))

    def _take(self, value: Any, batch: Shape | None) -> Any:
        if is_mapping(value) and batch is not None:
            return self._class._adopt(value, batch, STRICT)
        if not isinstance(value, Record):
            name = self._class.__name__
            make = f"{name}.parse" if self._class._schema else name
            hint = f". Make one with {make}(steps, batch_size=[...])" * is_mapping(value)
            raise TypeError(f"expected a {name}, not {describe(value)}{hint}")
        value = value._flatten_batch() if -1 in value._batch else value
        return as_requested(value._make_dense(), self._class)

    # Reading

    @overload
    def sample(
        self, batch_size: int, *, packed: bool = False, return_info: Literal[False] = False
    ) -> _Step: ...
    @overload
    def sample(
        self, batch_size: int, *, packed: bool = False, return_info: Literal[True]
    ) -> tuple[_Step, SampleInfo]: ...
    def sample(self, batch_size: int, *, packed: bool = False, return_info: bool = False) -> Any:
        """A copy of the rows that the sampler chooses, in ordinary, independent tensors.

        With `packed` they stay packed rows, which is quicker to make and to move to a device.
        With `n_step`, pass `return_info`, as a target needs `info.discount`.
        """
        batch_size = counted("batch_size", batch_size)
        if self._source._span > 1 and not return_info:
            raise TypeError(
                "n_step transitions differ in length near the ends of episodes, so a target needs "
                "info.discount in place of gamma; use batch, info = sample(..., return_info=True)"
            )
        with self._lock:
            ring, block = self._ring, self._ring.whole_block
            if self._room and block and not (packed or return_info) and kernel.is_alone():
                # What a `RandomSampler` would choose, as it need not hear of the new rows.
                self._lineage.diverge(self._generator)
                size = ring.written if ring.written < ring.capacity else ring.capacity
                places = self._room(batch_size).random_(size, generator=self._generator)
                rows = block.gathered(places, (batch_size,), block.traits)
                return ring.take(places) if rows is None else rows
            for _ in range(_ATTEMPTS):
                places, written = self._choose(batch_size), self._source.written
                if self._lookahead is None:
                    rows, discount = ring.take(places, packed), None
                else:
                    rows, discount = self._lookahead.take(places, packed)
                if ring.written == written or not self._are_spoiled(places, written):
                    break
            else:
                raise RuntimeError("rows are overwritten faster than read; raise the capacity")
            if not return_info:
                return rows
            return rows, self._describe(places, ring.find_device(rows), discount)

    def _describe(self, places: Tensor, device: Any, discount: Tensor | None) -> SampleInfo:
        """The info of the places that were just chosen, for which priorities may now come."""
        weights, date = self._chooser.weigh(places), self._ledger.date(self._ring.written)
        if self._has_priorities:
            self._ledger.ask(places.numpy(), date)
        return SampleInfo(dated(places, date), weights.to(device), discount)

    def _choose(self, batch_size: int) -> Tensor:
        self._refuse_transforms(torch.rand)
        self._diverge()
        if not self._catch_up():
            raise IndexError("cannot sample from an empty replay buffer; add() steps first")
        if self._continuity or self._streams:
            self._source.check_mask(self._keys.done_key)
        return self._chooser.choose(batch_size, self._generator)

    def _refuse_transforms(self, make: Callable[[int], Tensor]) -> None:
        is_plain = type(self._sampler) is RandomSampler and self._ring.whole_block
        if (self._continuity or not is_plain) and is_transformed(make):
            raise RuntimeError(
                "this buffer chooses and finds its rows with NumPy, which torch.func, export and "
                "tracing cannot follow. Sample first, and pass the batch to the function"
            )

    def _catch_up(self) -> int:
        """Let the sampler hear of the rows so far, and say how many have been written."""
        self._refuse_transforms(torch.empty)
        written = self._ring.count()
        if written != self._source.written or written != self._chooser.heard:
            if written % self._source.streams:
                raise ValueError(
                    f"{written:,} rows are no whole number of steps for streams={self.streams}; "
                    "every process must give the same streams="
                )
            if written < self._chooser.heard:  # another process has loaded a checkpoint
                self._ledger.restart()
            self._chooser.catch_up(written)
        return written

    def _are_spoiled(self, places: Tensor, written: int) -> bool:
        """Whether other processes' writes since the draw have spoiled the rows that were read."""
        if places.ndim == 1 and self._source._limits is None:
            return False  # any row is as good
        return bool(((places - written) % self.capacity < self._ring.written - written).any())

    def _diverge(self) -> None:
        if self._lineage.diverge(self._generator):
            self._sampler.diverge()

    @functools.cached_property
    def _every_place(self) -> Tensor:
        with unintercepted():
            return torch.arange(self.capacity, device="cpu")

    def _locate(self, index: RowIndex) -> Tensor:
        if not (size := len(self)):
            raise IndexError("the replay buffer is empty")
        return Index.parse(index, (size,)).take(self._every_place[:size])

    def __getitem__(self, index: RowIndex) -> _Step:
        """A copy of the rows at some places. A write straight to it would be lost, and raises."""
        if write_to_index() not in _READS:
            hint = (
                "Write with buffer[index] = rows, or buffer.set_at_(key, value, index). "
                "To change a copy, give it a name first"
            )
            raise mismatch("a write that reaches a record", "one to a copy that has no name", hint)
        with self._lock:
            return self._ring.take(self._locate(index), False)  # type: ignore[no-any-return]

    def holds(self, index: Tensor) -> Tensor:
        """For the places that a sample gave, whether each still has the row that was sampled."""
        with self._lock:
            self._catch_up()
            return torch.as_tensor(self._holds(self._locate(index), index))

    def _holds(self, places: Tensor, index: Any) -> Any:
        return self._ledger.is_current(self._source._number(places.numpy()), date_of(index).numpy())

    # Changing rows

    def __setitem__(self, index: RowIndex, rows: _Step | Mapping[str, Any]) -> None:
        """Replace the rows at some places, all or none. They keep their priorities."""
        with self._lock:
            places = self._locate_held(index)
            if type(rows) is not self._class:
                rows = self._take(rows, tuple(places.shape))
            if rows._batch != places.shape:
                raise mismatch(f"rows of batch size {list(places.shape)}", describe(rows))
            self._replace(places, rows, whole=True)

    def set_at_(self, key: NestedKey, value: Any, index: RowIndex) -> None:
        """Write one field of the rows at some places."""
        self.update_at_({key: value}, index)

    def update_at_(self, values: Mapping[Any, Any] | TensorCollection, index: RowIndex) -> None:
        """Write some fields of the rows at some places, all or none."""
        with self._lock:
            places = self._locate_held(index)
            self._replace(places, read_revised(self._source, places, values), whole=False)

    def _locate_held(self, index: RowIndex) -> Tensor:
        self._catch_up()
        places = self._locate(index)
        if not (is_held := self._holds(places, index)).all():
            raise IndexError(
                f"the row at {places.numpy()[~is_held][0]} has been overwritten since its place "
                "was given out. Write only where buffer.holds(index)"
            )
        return places

    def _replace(self, places: Tensor, rows: Any, whole: bool) -> None:
        if not places.numel():
            return
        places, rows = flatten_once(places, rows)
        if whole:
            check_whole(self._ring.take(places[:1]), rows)
            if self._lookahead is not None:
                self._lookahead.check_single(places, rows)
        marks = read_changed_marks(self._source, places, rows)
        if marks is not None and self._is_shared:
            raise ValueError(
                "the ids, flags and masks of a buffer on a store cannot be changed, as the "
                "samplers of other processes would not notice"
            )
        if marks is not None and self._continuity:
            self._continuity.check_marks(marks)
        self._ring.put(places, rows)
        if marks is not None and self._continuity:
            self._continuity.revise()
        self._chooser.revise(places.numpy(), has_marks=marks is not None)

    def update_priority(self, index: Tensor | int, priority: Tensor | float) -> None:
        """Set the priorities of the rows at some places: one for each, for each slice, or for all.

        A row that has been overwritten since its place was given out is skipped. A place that does
        not remember that, as in a NumPy array, is taken to be from its latest sample if a sample's
        priority is still to come for it, and else to mean the row that is there.
        """
        if not self._has_priorities:
            raise TypeError("this buffer has no priorities; give it sampler=PrioritizedSampler()")
        index, dates = undated(index)
        priorities, places = read_priorities(index, priority), index.numpy()
        with self._lock:
            size = min(written := self._catch_up(), self.capacity)
            if (bad := (places < 0) | (places >= size)).any():
                raise IndexError(f"there is no row at {int(places[bad][0])}: the buffer has {size}")
            kept: Any = self._ledger.answer(places, dates, written)
            if places.ndim == 2 and isinstance(self._sampler, SliceSampler):
                kept = kept.all(1)
            elif places.ndim > 1 and kept.all():
                kept = np.ones(len(places), np.bool_)  # which keeps their shape
            self._chooser.update_priority(places[kept], priorities[kept])

    # Checkpoints

    def _list_settings(self) -> dict[str, Any]:
        own = {"capacity": self.capacity, "streams": self.streams}
        return {**self._sampler.settings(), **own, "sampler": type(self._sampler).__name__}

    def save(self, path: FilePath, *, storage_options: StorageOptions = None) -> None:
        """Write the rows, and the state of the sampler and its generator, as one file."""
        with self._lock, torch.device("cpu"):
            self._diverge()
            contents = self._ring.export(written := self._catch_up())
            state = {"generator": self._generator.get_state(), **self._chooser.export_state()}
            settings = self._list_settings() | {"dropped": self._dropped}
            checkpoint = Checkpoint(contents, written, settings, state)
            write_checkpoint(resolve(path, storage_options), self._class, checkpoint)

    def load(self, path: FilePath, *, storage_options: StorageOptions = None) -> None:
        """Go on exactly as the buffer that saved a file would have. This one's rows are replaced.

        It needs the same streams and sampler, and at least the capacity. Rows of an earlier class
        version are migrated.
        """
        path = resolve(path, storage_options)
        with torch.device("cpu"):
            checkpoint = read_checkpoint(path, self._class)
            check_settings(checkpoint, self._list_settings(), str(path))
            (contents, written, settings, state), origins = fit(checkpoint, self.capacity)
            if self._continuity and written:
                self._continuity.check_history(contents.rows, written)
        generator = torch.Generator().set_state(state.pop("generator").clone())
        with self._lock:
            self._ring.restore(contents, written)
            self._dropped = settings.get("dropped", 0)
            self._ledger.restart()
            self._connect()
            self._chooser.catch_up(written)
            self._sampler.load_state_dict(self._source, state, origins)
            self._generator, self._lineage = generator, Lineage()
            self._is_resumed = bool(self._streams or self._n_step) and not self._is_shared

    def __getstate__(self) -> dict[str, Any]:
        """As it is at one moment, though other threads write while that is being pickled."""
        with self._lock:
            state = {k: v for k, v in vars(self).items() if k not in _REBUILT + _CACHED}
            state |= copy.deepcopy({"_ledger": self._ledger, "_generator": self._generator})
            # The sampler itself stays in, as the user may pickle another reference to it.
            sampled = {"_heard": self._chooser.heard, "_sampled": self._sampler._copy_progress()}
            return state | sampled | {"_ring": self._ring.lend(self._lock)}

    def __copy__(self) -> Self:
        with self._lock:
            state = self.__getstate__() | {"_sampler": copy.deepcopy(self._sampler)}
        twin = object.__new__(type(self))
        twin.__setstate__(state)
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state) if "_heard" in state else upgrade_pickle(state)
        heard = state.pop("_heard")
        vars(state["_sampler"]).update(state.pop("_sampled", {}))
        vars(self).update(state, _lock=fork_safe_lock())
        self._connect(heard)
