"""The replay buffer."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, overload

import torch
from torch import Tensor

from .._api.collection import TensorCollection
from .._api.indexing import RowIndex
from .._base.errors import Fault, ValidationError, brief, mismatch
from .._base.processes import Lineage, fork_safe_lock
from .._base.statements import WriteKind, write_to_index
from .._io.paths import FilePath, StorageOptions, local, resolve
from .._leaves import Index, Shape, describe, is_mapping
from .._record import Device, Record, to_device
from .._record.base import as_requested
from .._schema.spec import STRICT
from .._store.storage import Stored
from ._checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from ._episodes import counted, time_dim, time_last
from ._frames import Frames
from ._places import DatedPlace, Ledger, dated, undated
from ._ring import Ring, StoreRing
from ._samplers import PrioritizedSampler, RandomSampler, Sampler

_Step = TypeVar("_Step", bound=TensorCollection)

_ATTEMPTS = 100
_READS = (None, WriteKind.IN_PLACE_KEPT, WriteKind.PART_IN_PLACE_KEPT)


@dataclass(frozen=True)
class SampleInfo:
    """Where a sample came from."""

    index: Tensor
    """The rows' places in the buffer, in the sample's batch size, on the CPU."""
    weight: Tensor
    """An importance weight for each row or slice, on the sample's device; 1 without priorities."""


class ReplayBuffer(Generic[_Step]):
    """The latest steps, in packed rows. When it is full, a new one replaces the oldest.

    The first write allocates it, and settles the dtypes, shapes, optional fields and metadata that
    the class leaves open. A refused write changes nothing. Threads may share it. Another
    process gets a buffer of its own, which starts with the same rows and draws other samples.

    Args:
        step: The class of the rows.
        capacity: How many it holds.
        sampler: How `sample` chooses; by default a `RandomSampler`.
        frames: The observations whose frames are stored once, and stacked when rows are read.
        device: Where the rows are; by default, where the first ones were.
        scratch_dir: Map the dense fields from a temporary file in this directory.
        seed: For sampling; by default it is drawn from torch's generator.
    """

    def __init__(
        self,
        step: type[_Step],
        capacity: int,
        *,
        sampler: Sampler | None = None,
        frames: Frames | Sequence[Frames] = (),
        device: Device | None = None,
        scratch_dir: FilePath | None = None,
        seed: int | None = None,
    ) -> None:
        if not (isinstance(step, type) and issubclass(step, TensorCollection)):
            raise TypeError(f"expected the class of the rows, not {brief(step)}")
        capacity = counted("capacity", capacity)
        if not isinstance(sampler, Sampler | None) or type(sampler) is Sampler:
            raise TypeError(
                f"expected a sampler such as PrioritizedSampler(), not {brief(sampler)}"
            )
        place = None if device is None else to_device(device)
        if scratch_dir is not None and place not in (None, torch.device("cpu")):
            raise ValueError(f"a buffer in scratch_dir is on the CPU, not on {place}")
        if scratch_dir is not None:
            Path(scratch_dir := local(scratch_dir)).mkdir(parents=True, exist_ok=True)
        self._class = step
        self._ring = Ring(capacity, place, scratch_dir, frames)
        self._sampler = RandomSampler() if sampler is None else sampler
        self._sampler._attach(self._ring)
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        self._generator = torch.Generator().manual_seed(seed)
        self._lock, self._lineage = fork_safe_lock(), Lineage()

    @classmethod
    def from_store(
        cls, store: _Step, *, sampler: Sampler | None = None, seed: int | None = None
    ) -> ReplayBuffer[_Step]:
        """A buffer in the rows of a record on a store, which any number of processes may share.

        It starts empty, whatever those rows hold. Each process has its own sampler.
        """
        if not isinstance(getattr(store, "_data", None), Stored) or len(store._batch) != 1:
            raise TypeError(f"expected a record of batch rank 1 on a store, not {describe(store)}")
        if store._data.place != (0,) or "stack_dim" in store._data.handle.state[1]:  # type: ignore[attr-defined]
            raise TypeError("expected the whole record on a store, not a part of it")
        buffer = cls(type(store), store._batch[0], sampler=sampler, seed=seed)
        buffer._ring = buffer._sampler._ring = StoreRing(store)
        return buffer

    @property
    def capacity(self) -> int:
        """How many rows it can hold."""
        return self._ring.capacity

    @property
    def write_count(self) -> int:
        """How many rows have ever been written."""
        return self._ring.count()

    def __len__(self) -> int:
        return min(self._ring.count(), self._ring.capacity)

    def __repr__(self) -> str:
        sizes = f"{len(self):,} of {self.capacity:,} rows"
        return f"ReplayBuffer[{self._class.__name__}]({sizes}, {type(self._sampler).__name__})"

    # Writing

    def add(self, step: _Step | Mapping[str, Any]) -> int:
        """Copy in one step, of batch size `[]`, and give its place."""
        row = step if type(step) is self._class else self._take(step, ())
        if row._batch:
            raise mismatch("one step, of batch size []", describe(row), "Use extend() for several")
        with self._lock:
            if not self._ring.written:
                self._sampler._check_runs(rows := row[None]._make_dense(), rows)
            number = self._ring.add(row)
            if not isinstance(self._sampler, PrioritizedSampler):
                return number % self._ring.capacity
            place = DatedPlace(number % self._ring.capacity)
            place._date = self._sampler._ledger.date(number + 1)
            return place

    def extend(self, steps: _Step) -> Tensor:
        """Copy in steps, and give their places, in the order of `steps.flatten()`.

        Steps that follow one another in time are stored one after another.
        """
        rows = steps if type(steps) is self._class else self._take(steps, None)
        if not rows._batch:
            raise mismatch("a batch of steps", describe(rows), "Use add() for one")
        runs = time_last(rows)
        rows = (runs._flatten_batch() if len(runs._batch) > 1 else runs)._make_dense()
        if count := rows._batch[0]:
            self._sampler._check_runs(steps if -1 in steps._batch else runs, rows)
        ledger = self._get_ledger()
        with self._lock:
            first = self._ring.extend(rows) if count else 0
            date = ledger.date(first + count) if ledger else 0
        places = self._ring.places(first, count)
        if len(runs._batch) > 1 and (time := time_dim(steps)) < len(runs._batch) - 1:
            places = places.view(runs._batch).movedim(-1, time).flatten()
        if ledger:
            give, places = functools.partial(ledger.give, places.numpy(), date), dated(places, date)
            places._on_use = give
        return places

    def _get_ledger(self) -> Ledger | None:
        return self._sampler._ledger if isinstance(self._sampler, PrioritizedSampler) else None

    def _take(self, value: Any, batch: Shape | None) -> Any:
        if is_mapping(value) and batch is not None:
            return self._class._adopt(value, batch, STRICT)
        if not isinstance(value, Record):
            raise TypeError(f"expected a {self._class.__name__}, not {describe(value)}")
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
        """
        batch_size = counted("batch_size", batch_size)
        with self._lock:
            self._diverge()
            for _ in range(_ATTEMPTS):
                if not (written := self._ring.count()):
                    raise IndexError("cannot sample from an empty replay buffer; add() steps first")
                places = self._sampler._draw(batch_size, written, self._generator)
                rows = self._ring.take(places, packed)
                if not self._sampler._are_spoiled(places, written):
                    break
            else:
                raise RuntimeError("slices are overwritten faster than read; raise the capacity")
            if not return_info:
                return rows
            weights = self._sampler._compute_weights(places)
            if ledger := self._get_ledger():
                ledger.ask(places.numpy(), date := ledger.date(self._ring.written))
                places = dated(places, date)
        device = next((tensor.device for tensor in rows._tensors()), None)
        return rows, SampleInfo(places, weights.to(device))

    def _diverge(self) -> None:
        if self._lineage.diverge(self._generator):
            self._sampler._diverge()

    @functools.cached_property
    def _every_place(self) -> Tensor:
        return torch.arange(self.capacity, device="cpu")

    def __getitem__(self, index: RowIndex) -> _Step:
        """A copy of the rows at some places. A write straight to it would be lost, and raises."""
        if write_to_index() not in _READS:
            hint = "A buffer's rows cannot be changed. To change a copy, give it a name first"
            raise mismatch("a write that reaches a record", "one to a copy that has no name", hint)
        with self._lock:
            if not (size := len(self)):
                raise IndexError("the replay buffer is empty")
            places = Index.parse(index, (size,)).take(self._every_place[:size])
            return self._ring.take(places, False)  # type: ignore[no-any-return]

    def update_priority(self, index: Tensor | int, priority: Tensor | float) -> None:
        """Set the priorities of the rows at some places: one for each, or one for all.

        A row that has been overwritten since its place was given out is skipped. A place that does
        not remember that, as in a NumPy array, is taken to be from its latest sample if a sample's
        priority is still to come for it, and else to mean the row that is there.
        """
        if not isinstance(self._sampler, PrioritizedSampler):
            raise TypeError("this buffer has no priorities; give it sampler=PrioritizedSampler()")
        places, dates = undated(index)
        values = torch.as_tensor(priority, device="cpu").detach().double()
        if places.dtype is not torch.int64:
            raise mismatch("places, as int64", describe(places))
        if values.shape not in ((), places.shape):
            raise mismatch(f"priorities of shape {list(places.shape)}", describe(priority))
        if (bad := ~(values.isfinite() & (values >= 0))).any():
            raise mismatch("finite priorities from 0 up", str(values[bad][0].item()))
        with self._lock:
            written = self._ring.count()
            size = min(written, self.capacity)
            if (bad := (places < 0) | (places >= size)).any():
                raise IndexError(f"there is no row at {int(places[bad][0])}: the buffer has {size}")
            priorities = values.expand(places.shape).numpy()
            self._sampler._update(places.numpy(), dates, priorities, written)

    # Checkpoints

    def _list_settings(self) -> dict[str, Any]:
        sampler = self._sampler
        return {
            "capacity": self.capacity,
            "sampler": type(sampler).__name__,
            **sampler._list_settings(),
        }

    def save(self, path: FilePath, *, storage_options: StorageOptions = None) -> None:
        """Write the rows, and the state of the sampler and its generator, as one file."""
        with self._lock, torch.device("cpu"):
            self._diverge()
            contents = self._ring.export(written := self._ring.count())
            state = {
                "generator": self._generator.get_state(),
                **self._sampler._export_state(written),
            }
            checkpoint = Checkpoint(contents, written, self._list_settings(), state)
            write_checkpoint(resolve(path, storage_options), self._class, checkpoint)

    def load(self, path: FilePath, *, storage_options: StorageOptions = None) -> None:
        """Go on exactly as the buffer that saved a file would have. This one's rows are replaced.

        It needs the same capacity and sampler. Rows of an earlier class version are migrated.
        """
        path = resolve(path, storage_options)
        with torch.device("cpu"):
            contents, written, settings, state = read_checkpoint(path, self._class)
        faults = [
            Fault((name,), f"this buffer's {ours!r}", brief(settings[name]))
            for name, ours in self._list_settings().items()
            if settings.get(name, ours) != ours
        ]
        if faults:
            raise ValidationError(faults, str(path))
        generator = torch.Generator().set_state(state.pop("generator").clone())
        with self._lock:
            self._ring.restore(contents, written)
            self._sampler._restore(state)
            self._generator, self._lineage = generator, Lineage()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_lineage": Lineage(), **state}, _lock=fork_safe_lock())
