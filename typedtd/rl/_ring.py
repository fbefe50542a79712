"""Where a replay buffer keeps its rows."""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
import weakref
from collections.abc import Sequence
from multiprocessing import reduction
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._api.collection import TensorDict
from .._base.errors import Fault, ValidationError
from .._base.keys import NestedKey, to_path
from .._base.processes import fork_count, keep_for_child
from .._io.mapped_tensors import MemoryMappedTensor
from .._io.maps import map_of, private_map
from .._io.paths import FilePath
from .._leaves import Entry, Index, Shape, Step, as_leaf, run
from .._leaves.steps import joined
from .._record import Mode, Record, new, traits_of
from .._record.fast import gather_quickly, put_quickly
from .._storage.buffers import zeroed
from .._storage.fetching import is_fetched
from .._storage.packed import block_of, pack
from .._storage.views import live_view
from .._store.server import Cursor
from ._frames import Frames


class Contents(NamedTuple):
    """What a ring holds, for a checkpoint."""

    rows: Any
    """In the order of their places; None if there are none."""

    def select(self, places: Tensor) -> Contents:
        """The rows at some places, in that order."""
        return self._replace(rows=self.rows._take_rows(places))


class Ring:
    """Row number `n`, counting all that were ever written, lies at `n % capacity`.

    The first rows settle the dtypes, shapes, optional fields and metadata of all. Another process
    that is given the ring may read the same memory, until either of the two has a row to write.
    """

    _scratch: Scratch | None = None
    _is_lent = False
    """Whether the rows have gone to another process, or have come from a pickle."""

    def __init__(
        self,
        capacity: int,
        device: torch.device | None,
        scratch_dir: FilePath | None,
        frames: Frames | Sequence[Frames] = (),
        streams: int = 1,
    ) -> None:
        self.capacity, self.device, self._scratch_dir = capacity, device, scratch_dir
        self.rows: Any = None
        """For reading ids, flags, masks and rewards in place. Only `take` gives whole rows."""
        self.written = 0

    def count(self) -> int:
        """How many rows have ever been written."""
        return self.written

    def add(self, row: Any) -> int:
        """Write a record of batch size `[]`, and give its number."""
        self._unshare()
        if self.rows is None or not put_quickly(self.rows, self.written % self.capacity, row):
            return self.extend(row[None])
        self.written += 1
        return self.written - 1

    def extend(self, rows: Any) -> int:
        """Write rows, all or none, and give the number of the first."""
        self._unshare()
        count, first = rows._batch[0], self.written
        index, rows = self._place_last(rows, first)
        with torch.no_grad():
            target = self._allocate(rows) if self.rows is None else self.rows
            if not put_quickly(target, index, rows):
                run(_staged(target, index, rows))
        if (block := block_of(target)) and block.made:
            target = target._copy()  # without views of the fields, which every use would check
        self.rows, self.written = target, first + count
        return first

    def put(self, places: Tensor, rows: Any) -> None:
        """Overwrite stored rows, all or none, with a record that may have only some of the keys."""
        self._unshare()
        with torch.no_grad():
            run(_staged(self.rows, places, rows, whole=False))

    def take(self, places: Tensor, packed: bool = False) -> Any:
        """A copy of whole rows, in the shape of their places."""
        stored = self.rows
        if places.ndim != 1:
            rows = stored._take_rows(places.reshape(-1))._reshape_batch(tuple(places.shape))
        elif packed or (rows := gather_quickly(stored, places)) is None:
            rows = stored._take_rows(places)
        else:
            return rows
        if is_fetched(stored):
            return pack(rows, zeroed) if packed else rows
        return rows if packed else rows._make_contiguous()

    def take_keys(self, places: Tensor, keys: Sequence[NestedKey]) -> Any:
        """A copy of some entries of rows, as a plain record in the shape of their places."""
        view = live_view(self.rows, Index((places,), self.rows._batch))
        pairs = [(key, view._find(to_path(key))) for key in keys]
        copies = [(key, as_leaf(entry)._map(Tensor.contiguous)) for key, entry in pairs]
        return view._plain_of(copies)

    def _unshare(self) -> None:
        """Move to a copy of the rows, unless this ring alone has them, with room for all."""
        if self._is_lent or (self._scratch is not None and self._scratch.is_shared()):
            self.restore(self.export(self.written), self.written)

    def export(self, written: int) -> Contents:
        """What `restore` takes, once so many rows have been written."""
        return Contents(self.stored(written))

    def stored(self, written: int) -> Any:
        """The rows in the order of their places, once so many have been written; or None."""
        return self.rows[: min(written, self.capacity)] if written else None

    def _place_last(self, rows: Any, first: int) -> tuple[Any, Any]:
        """The places of the rows that there is room for, and those rows."""
        count = rows._batch[0]
        kept = min(count, self.capacity)
        start = (first + count - kept) % self.capacity
        index: Any = slice(start, start + kept)
        if index.stop > self.capacity:
            index = self.places(start, kept)
        return index, rows if kept == count else rows[-kept:]

    def places(self, first: int, count: int) -> Tensor:
        """Where some rows lie, from the one of a number on."""
        start = first % self.capacity
        places = torch.arange(start, start + count, device="cpu")
        return places if start + count <= self.capacity else places % self.capacity

    def restore(self, contents: Contents, written: int) -> None:
        """Hold these rows alone, in these places."""
        fresh = Ring(self.capacity, self.device, self._scratch_dir)
        if contents.rows is not None:
            fresh.extend(contents.rows)
        self.rows, self.written = fresh.rows, written
        self._scratch, self._is_lent = fresh._scratch, False

    def _allocate(self, rows: Any) -> Any:
        rows._check_deeply()  # they may be from `tree_map`, and all later rows must be like them
        self._scratch = None if self._scratch_dir is None else Scratch(self._scratch_dir)
        allocate = zeroed if self._scratch is None else self._scratch.allocate
        with torch.inference_mode(False):
            model = rows[:1]._map_aliasing(Tensor.detach)
            if self._scratch_dir is not None or self.device is not None:
                model = model._move_tensors(self.device or torch.device("cpu"))
            return pack(blank(model, self.capacity), allocate, copying=False)

    def __getstate__(self) -> dict[str, Any]:
        rows = self.stored(self.written)  # the blank ones need not fit their class
        return vars(self) | {"rows": rows, "_scratch": None, "_is_lent": rows is not None}

    def _reduce_for_process(self) -> tuple[Any, ...]:
        """Rows in a file are not copied: the file goes as its descriptor."""
        state, parts = self.__getstate__(), None
        self._is_lent, rows = state["_is_lent"], state["rows"]
        block = rows is not None and block_of(rows)
        if block and self._scratch is not None and sys.platform != "win32":
            state["rows"] = None
            own = {"buffer": self._scratch, "batch": rows._batch, "entries": block.rest}
            parts = self.rows._parts() | own
        keep_for_child(rows, self._scratch)
        return _received, (state, parts)


def _received(state: dict[str, Any], parts: dict[str, Any] | None) -> Ring:
    ring = object.__new__(Ring)
    vars(ring).update(state)
    if parts is not None:
        ring.rows = TensorDict._from_parts(parts | {"buffer": parts["buffer"][: parts["batch"][0]]})
    return ring


class StoreRing(Ring):
    """A ring on a store, whose server keeps the count. `written` is that of the last request."""

    def __init__(self, rows: Any) -> None:
        self.rows, self.capacity = rows, rows._batch[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """Like the store itself, it pickles as its data, and only to a process as a reference."""
        local = Ring(self.capacity, None, None)
        local.rows, local.written = self.rows, self.count()
        return _received, (local.__getstate__(), None)

    @property
    def written(self) -> int:  # type: ignore[override]
        """As the server last said."""
        return self.rows._data.handle.server.written  # type: ignore[no-any-return]

    def count(self) -> int:
        """How many rows have ever been written, by any process."""
        self.rows._data.handle.refresh()
        return self.written

    def add(self, row: Any) -> int:
        """Write a record of batch size `[]`, and give its number."""
        return self._write(0, row, Cursor(1, self.capacity))

    def extend(self, rows: Any) -> int:
        """Write rows, all or none, and give the number of the first."""
        return self._write(*self._place_last(rows, 0), Cursor(rows._batch[0], self.capacity))

    def restore(self, contents: Contents, written: int) -> None:
        """Hold these rows alone, in these places."""
        rows = self.rows[:0]._copy() if contents.rows is None else contents.rows
        self._write(slice(len(rows)), rows, Cursor(written=written))

    def _write(self, index: Any, rows: Any, cursor: Cursor) -> int:
        write: Any
        [write] = joined(_staged(self.rows, index, rows))
        write.cursor = cursor
        return write()  # type: ignore[no-any-return]


ForkingPickler.register(Ring, Ring._reduce_for_process)
ForkingPickler.register(StoreRing, lambda ring: (StoreRing, (ring.rows,)))


def blank(model: Any, capacity: int) -> Any:
    """So many empty rows like those of a record. Its dense tensors take no memory."""

    def like(entry: Entry) -> Entry:
        if isinstance(entry, Tensor):
            return entry.new_zeros(()).expand(capacity, *entry.shape[1:])
        if isinstance(entry, Record):
            return blank(entry._make_dense(), capacity)
        return as_leaf(as_leaf(entry)._make_blank((capacity,), 1))._map(Tensor.clone)

    data = {key: like(entry) for key, entry in model._data.items()}
    names = model._names and (None, *model._names[1:])
    return new(model._kin, data, (capacity, *model._batch[1:]), traits_of(names, model._device))


def _paths(record: Any) -> list[tuple[str, ...]]:
    paths: list[tuple[str, ...]] = []
    for key in record._data:
        inner = _paths(record._data[key]) if record._is_record(key) else []
        paths += [(key,), *[(key, *path) for path in inner]]
    return paths


def _staged(target: Any, index: Any, rows: Any, whole: bool = True) -> list[Step]:
    """A row that lacked a key would keep the value of the one that it replaces."""
    ours, theirs = dict.fromkeys(_paths(target)), dict.fromkeys(_paths(rows))
    hint = "The first rows of a buffer settle its keys"
    faults = [Fault(path, "a value", "nothing", hint) for path in ours if path not in theirs]
    faults = faults if whole else []
    faults += [Fault(path, "nothing", "a value", hint) for path in theirs if path not in ours]
    if faults:
        raise ValidationError(faults, type(target).__name__)
    return target._put_rows(Index.parse(index, target._batch), rows, Mode())  # type: ignore[no-any-return]


class Scratch:
    """A mapped file without a name, so that a kill leaves nothing. A fork maps the same file."""

    def __init__(self, directory: FilePath) -> None:
        Path(directory).mkdir(parents=True, exist_ok=True)  # a pickle may be far from home
        self._directory, self._maker = directory, os.getpid()
        self._watch_forks()

    def allocate(self, shape: Shape, dtype: torch.dtype, device: Any) -> Tensor:
        """The zeros that the file is to hold."""
        descriptor, path = tempfile.mkstemp(".rows", "typedtd-replay-", self._directory)
        os.close(descriptor)
        mapped = None
        try:
            tensor = MemoryMappedTensor.zeros(shape, dtype=dtype, filename=path, existsok=True)
            mapped = map_of(tensor.untyped_storage())
            if sys.platform != "win32":
                self._descriptor, self._form = os.open(path, os.O_RDONLY), (shape, dtype)
                weakref.finalize(self, os.close, self._descriptor)
        finally:
            if sys.platform == "win32" and mapped is not None:
                mapped.delete_when_unused()
            else:
                os.unlink(path)  # noqa: PTH108
        return tensor.as_subclass(Tensor)

    def _watch_forks(self) -> None:
        """Forks inherit the writing end, so the pipe reaches its end when the last has gone."""
        self._forks = fork_count()
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)

    def is_shared(self) -> bool:
        """Whether a write could show in a fork of this process, or in its parent."""
        if self._forks == fork_count():
            return False
        if self._maker != os.getpid() or self._writer.closed:
            return True
        self._writer.close()
        if not self._reader.poll():
            return True
        self._watch_forks()
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        """For `multiprocessing`. It arrives as the tensor."""
        return _received_scratch, (reduction.DupFd(self._descriptor), *self._form)


def _received_scratch(handle: Any, shape: Shape, dtype: torch.dtype) -> Tensor:
    descriptor = handle.detach()
    try:
        storage = private_map(descriptor, torch.Size(shape).numel() * dtype.itemsize)
    finally:
        os.close(descriptor)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(shape)
