"""Where a replay buffer keeps its rows."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from ..._api.collection import TensorDict
from ..._base.keys import NestedKey, Path, to_path
from ..._base.processes import keep_for_child
from ..._base.torch import raw_storage_of
from ..._base.torch.watchers import unintercepted
from ..._io.paths import FilePath
from ..._leaves import Entry, Index, as_leaf, run
from ..._leaves.steps import joined
from ..._record import Record, new
from ..._record.fast import put_quickly
from ..._storage.buffers import on_large_pages, zeroed
from ..._storage.fetching import is_fetched
from ..._storage.packed import Block, block_of, pack
from ..._storage.views import live_view
from ..._store.server import Cursor
from .._steps.episodes import NEXT
from .._steps.marks import EpisodeMarks
from .annex import Annex
from .contents import Contents
from .frames import Frames, listed_frames
from .rows import blank, staged
from .scratch import Scratch

_REBUILT = ("_block", "whole_block", "_columns", "_sharers")


class _Elsewhere:
    """Stands for another process or a pickle, which may have the same memory for good."""


class Ring:
    """Row number `n`, counting all that were ever written, lies at `n % capacity`.

    The first rows settle the dtypes, shapes, optional fields and metadata of all. Another ring, in
    this process or another, may read the same memory, until either of the two has a row to write.
    """

    _scratch: Scratch | None = None
    _annex: Annex | None = None
    _block: Block | None = None
    """That of `rows`. No view of its fields leaves the ring, so none needs to be checked."""
    whole_block: Block | None = None
    """The same, if it has all that there is of the rows."""
    _frames: tuple[Frames, ...] = ()
    streams = 1
    marks = EpisodeMarks()
    """With frames, a row must follow on from the last of its stream, unless these part them."""

    def __init__(
        self,
        capacity: int,
        device: torch.device | None,
        scratch_dir: FilePath | None,
        frames: Frames | Sequence[Frames] = (),
        streams: int = 1,
    ) -> None:
        self.capacity, self.device, self._scratch_dir = capacity, device, scratch_dir
        self._frames, self.streams = listed_frames(frames), streams
        self.rows: Any = None
        """The packed entries. If the annex has others, it is a plain record."""
        self.written = 0
        self._sharers: WeakSet[Any] = WeakSet()
        """The others that have its memory. All the rings that share it have the same set."""

    def count(self) -> int:
        """How many rows have ever been written."""
        return self.written

    def count_bytes(self) -> int:
        """The memory, or the files, that it has allocated."""
        tensors = [] if self.rows is None else self.rows._copy()._tensors()
        storages = {raw_storage_of(t): t.untyped_storage().nbytes() for t in tensors}
        return sum(storages.values()) + (0 if self._annex is None else self._annex.count_bytes())

    def places(self, first: int, count: int) -> Tensor:
        """Where some rows lie, from the one of a number on."""
        start = first % self.capacity
        places = torch.arange(start, start + count, device="cpu")
        return places if start + count <= self.capacity else places % self.capacity

    # Writing

    def add(self, row: Any) -> int:
        """Write a record of batch size `[]`, and give its number."""
        self._unshare()
        place, block = self.written % self.capacity, self.whole_block
        if self._annex is not None:
            self._append(self.rows, self._annex, row._make_dense(), place, True)
        elif not (block and block.put_unseen(place, row)):
            return self.extend(row[None])
        self.written += 1
        return self.written - 1

    def extend(self, rows: Any) -> int:
        """Write rows, all or none, and give the number of the first."""
        self._unshare()
        return self._extend(rows, True)

    def _extend(self, rows: Any, following: bool) -> int:
        count, first = rows._batch[0], self.written
        index, kept = self._place_last(rows, first)
        with torch.no_grad():
            target, annex = self._allocate(kept) if self.rows is None else (self.rows, self._annex)
            if annex is not None:
                self._append(target, annex, rows._make_dense(), index, following)
            elif not put_quickly(target, index, kept):
                run(staged(target, index, kept))
        if self.rows is None and block_of(target):
            target = target._copy()  # without views of the fields, which every use would check
        if self.rows is None:
            self._hold(target, annex)
        self.written = first + count
        return first

    def _append(self, target: Any, annex: Annex, rows: Any, index: Any, following: bool) -> None:
        rest, steps = annex.stage_append(self, rows, following)
        if not put_quickly(target, index, rest):
            with torch.no_grad():
                run(staged(target, index, annex.conform_rest(rest, rows)))
        for step in steps:
            step()

    def put(self, places: Tensor, rows: Any) -> None:
        """Overwrite stored rows, all or none, with a record that may have only some of the keys."""
        self._unshare()
        with torch.no_grad():
            steps: list[Any] = []
            if self._annex is not None:
                rows, steps = self._annex.stage_put(places, self._take_packed(places), rows)
            run(staged(self.rows, places, rows, whole=False) + steps)

    def _place_last(self, rows: Any, first: int) -> tuple[Any, Any]:
        """The places of the rows that there is room for, and those rows."""
        count = rows._batch[0]
        kept = min(count, self.capacity)
        start = (first + count - kept) % self.capacity
        index: Any = slice(start, start + kept)
        if index.stop > self.capacity:
            index = self.places(start, kept)
        return index, rows if kept == count else rows[-kept:]

    def _allocate(self, rows: Any) -> tuple[Any, Annex | None]:
        rows._check_deeply()  # they may be from `tree_map`, and all later rows must be like them
        self._scratch = None if self._scratch_dir is None else Scratch(self._scratch_dir)
        allocate = on_large_pages if self._scratch is None else self._scratch.allocate
        with torch.inference_mode(False):
            model = rows[:1]._map_aliasing(Tensor.detach)
            if self._scratch_dir is not None or self.device is not None:
                model = model._move_tensors(self.device or torch.device("cpu"))
            annex = Annex.of(model, self.capacity, self._frames, self._scratch_dir)
            packed = model if annex is None else annex.split(model)[0]
            return pack(blank(packed, self.capacity), allocate, copying=False), annex

    # Reading

    def find_device(self, rows: Any) -> torch.device | None:
        """Where the tensors are, of some rows that it has given."""
        block = block_of(self.rows)
        return block.buffer.device if block else next((t.device for t in rows._tensors()), None)

    def has(self, path: Path) -> bool:
        """Whether the rows have an entry."""
        return self._model is not None and bool(self._model._has(path))

    @property
    def _model(self) -> Any:
        """Some rows that have every entry."""
        return self.rows if self._annex is None else self._annex.model

    def take(self, places: Tensor, packed: bool = False, next_places: Tensor | None = None) -> Any:
        """A copy of whole rows, in the shape of their places. Their "next" may be from others."""
        if self._annex is None and next_places is None:
            return self._take_packed(places, packed)
        rows = self._take_packed(places)
        if next_places is not None:
            data = {**rows._data, NEXT: self._take_packed(next_places)._data[NEXT]}
            rows = new(rows._kin, data, rows._batch, rows._traits)
        if self._annex is not None:
            rows = self._annex.complete(rows, places, next_places)
        return pack(rows, zeroed) if packed else rows

    def _take_packed(self, places: Tensor, packed: bool = False) -> Any:
        stored, block = self.rows, self._block
        if block and not packed:
            rows = block.gathered(places, (*places.shape,), block.traits)
            if rows is not None:
                return rows
        if places.ndim != 1:
            rows = stored._take_rows(places.reshape(-1))._reshape_batch(tuple(places.shape))
        else:
            rows = stored._take_rows(places)
        if is_fetched(stored):
            return pack(rows, zeroed) if packed else rows
        return rows if packed else rows._make_contiguous()

    def take_keys(self, places: Tensor, keys: Sequence[NestedKey]) -> Any:
        """A copy of some entries of rows, as a plain record in the shape of their places."""
        batch = tuple(places.shape)
        rows = new(Record._classes.plain, {}, batch)
        for path in map(to_path, keys):
            data = rows._data
            for depth, key in enumerate(path[:-1], 1):
                if key not in data:
                    extra = self._model._find(path[:depth])._batch[1:]
                    data[key] = new(Record._classes.plain, {}, batch + extra)
                data = data[key]._data
            data[path[-1]] = self.read_entry(path, places)
        return rows

    def read_entry(self, path: Path, places: Tensor) -> Entry:
        """A copy of one entry of rows, in the shape of their places."""
        if (column := self._columns.get(path)) is not None:
            picked = column.index_select(0, places.flatten().to(column.device))
            return picked if places.ndim == 1 else picked.view(places.shape + column.shape[1:])
        if self._annex is not None and path in self._annex.paths:
            return self._annex.read(path, places)
        return self.take(places)._find(path)

    @functools.cached_property
    def _columns(self) -> dict[Path, Tensor]:
        """Views of the packed tensors, made apart from `rows`, whose every use would check them."""
        if block_of(self.rows) is None:
            return {}
        with unintercepted():
            return {path: e for path, e in self.rows._copy()._walk() if type(e) is Tensor}

    # Checkpoints, pickles and other processes

    def export(self, written: int) -> Contents:
        """What `restore` takes, once so many rows have been written."""
        rows = self._view_stored(written)
        return Contents(rows) if self._annex is None else Contents.of(rows, self._annex)

    def _view_stored(self, written: int) -> Any:
        return self.rows[: min(written, self.capacity)] if written else None

    def restore(self, contents: Contents, written: int) -> None:
        """Hold these rows alone, in these places."""
        fresh = Ring(self.capacity, self.device, self._scratch_dir, self._frames, self.streams)
        if contents.has_frames_as(self._frames):
            with torch.no_grad():
                fresh.rows, annex = fresh._allocate(contents.example)
                fresh._annex = annex
                assert annex is not None
                run(staged(fresh.rows, slice(len(contents.rows)), annex.restore(*contents[:2])))
        else:
            for rows in contents.build_parts(bool(self._frames)):
                fresh._extend(rows, False)
        self._hold(fresh.rows, fresh._annex)
        self._sharers.discard(self)
        self.written, self._scratch, self._sharers = written, fresh._scratch, fresh._sharers

    def _hold(self, rows: Any, annex: Annex | None) -> None:
        self.rows, self._annex, self._block = rows, annex, None if rows is None else block_of(rows)
        self.whole_block = self._block if annex is None else None
        vars(self).pop("_columns", None)

    def lend(self, lock: object) -> Ring:
        """A ring that keeps the rows as they are now. None is copied, unless one is written."""
        twin = object.__new__(Ring)
        vars(twin).update(vars(self))
        self._sharers.add(twin)
        return twin

    def _unshare(self) -> None:
        """Move to a copy of the rows, unless this ring alone has them, with room for all."""
        if self._sharers or (self._scratch is not None and self._scratch.is_shared()):
            self.restore(self.export(self.written), self.written)

    def __getstate__(self) -> dict[str, Any]:
        rows = self._view_stored(self.written)  # the blank ones need not fit their class
        state = vars(self) | {"rows": rows, "_scratch": None}
        state = {name: value for name, value in state.items() if name not in _REBUILT}
        return state | {"_annex": self._annex and self._annex.trimmed(len(rows))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _sharers=WeakSet([_Elsewhere]))
        self._hold(self.rows, self._annex)

    def _reduce_for_process(self) -> tuple[Any, ...]:
        """Rows in a file are not copied: the file goes as its descriptor."""
        state, parts = self.__getstate__(), None
        self._sharers.add(_Elsewhere)
        rows = state["rows"]
        block = rows is not None and block_of(rows)
        if block and self._scratch is not None and sys.platform != "win32":
            state["rows"] = None
            own = {"buffer": self._scratch, "batch": rows._batch, "entries": block.rest}
            parts = self.rows._parts() | own
        keep_for_child(rows, self._scratch, state["_annex"])
        return _received, (state, parts)


def _received(state: dict[str, Any], parts: dict[str, Any] | None) -> Ring:
    if parts is not None:
        parts = parts | {"buffer": parts["buffer"][: parts["batch"][0]]}
        state = state | {"rows": TensorDict._from_parts(parts)}
    ring = object.__new__(Ring)
    ring.__setstate__(state)
    return ring


class StoreRing(Ring):
    """A ring on a store, whose server keeps the count. `written` is that of the last request."""

    def __init__(self, rows: Any) -> None:
        self.rows, self.capacity, self._sharers = rows, rows._batch[0], WeakSet()
        self._lock: Any = nullcontext()

    def lend(self, lock: object) -> Ring:
        """Itself. Only a pickle by value fetches the rows, under the lock of their writers."""
        self._lock = lock
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Like the store itself, it pickles as its data, and only to a process as a reference."""
        local = Ring(self.capacity, None, None)
        with self._lock:
            local.rows, local.written = self.rows, self.count()
            if local.written:
                local.rows = local._view_stored(local.written)._make_contiguous()
        return _received, (local.__getstate__(), None)

    @property
    def written(self) -> int:  # type: ignore[override]
        """As the server last said."""
        return self.rows._data.handle.server.written  # type: ignore[no-any-return]

    def count(self) -> int:
        """How many rows have ever been written, by any process."""
        self.rows._data.handle.refresh()
        return self.written

    def count_bytes(self) -> int:
        """None are in this process."""
        return 0

    def add(self, row: Any) -> int:
        """Write a record of batch size `[]`, and give its number."""
        return self._write(0, row, Cursor(1, self.capacity))

    def extend(self, rows: Any) -> int:
        """Write rows, all or none, and give the number of the first."""
        return self._write(*self._place_last(rows, 0), Cursor(rows._batch[0], self.capacity))

    def restore(self, contents: Contents, written: int) -> None:
        """Hold these rows alone, in these places."""
        rows = self.rows[:0]._copy() if contents.rows is None else contents.build(slice(None))
        self._write(slice(len(rows)), rows, Cursor(written=written))

    def read_entry(self, path: Path, places: Tensor) -> Entry:
        view = live_view(self.rows, Index((places,), self.rows._batch))
        return as_leaf(view._find(path))._map(Tensor.contiguous)

    def _write(self, index: Any, rows: Any, cursor: Cursor) -> int:
        write: Any
        [write] = joined(staged(self.rows, index, rows))
        write.cursor = cursor
        return write()  # type: ignore[no-any-return]


ForkingPickler.register(Ring, Ring._reduce_for_process)
ForkingPickler.register(StoreRing, lambda ring: (StoreRing, (ring.rows,)))
