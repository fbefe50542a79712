"""Adding rows to a dataset, from any number of processes."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import traceback
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from typing_extensions import Self

from ...._base.errors import Fault, FileFormatError, ValidationError, mismatch, plural
from ...._leaves import (
    ObjectsNode,
)
from ...._leaves.cells import Values
from ...._record import Record, cat
from ...._schema import ValidationOptions
from ...._storage.buffers import zeroed
from ...._storage.packed import checked_layout, is_plain, pack
from ...._values.strings import Strings
from ...atomic import locked, sync_directory
from ...doubts import check_trusted
from ...ending import at_exit
from ...paths import FilePath, local
from ...tree import RecordNode
from ..recordfile.reader import RecordFile
from ..recordfile.writer import Packer
from .manifest import MANIFEST, SHARD_NAME, Shard, read_manifest, write_manifest
from .reading import nodes_in, own_values
from .shards import without_rows

_Record = TypeVar("_Record")

_LOCK = ".lock"
_DRAFTS = ".writer-"
_MOST_PARTS = 256  # are held apart, as each has more overhead than a small row has bytes


class Writer(Generic[_Record]):
    """Appends rows, which readers see once they are committed, all together or not at all.

    `commit`, `close` and the end of a `with` block commit. An exception that ends the block
    aborts. Threads may share a writer.
    """

    _has_begun = False

    def __init__(
        self, cls: type[_Record], path: FilePath, name: str, layout: Any, shard_bytes: int
    ) -> None:
        self._cls: Any = getattr(cls, "_dense_class", cls)
        self._folder, self._name = Path(local(path)).absolute(), str(name)
        self._layout, self._shard_bytes = checked_layout(layout), shard_bytes
        self._id, self._count = secrets.token_hex(8), 0
        self._owner = os.getpid()
        self._mutex, self._is_busy = threading.RLock(), False
        self._drafts = self._folder / f"{_DRAFTS}{self._id}"
        self._model: Any = None
        """No rows of the dataset, which new rows must be able to join."""
        self._held: list[Any] = []
        self._loose = self._held_bytes = 0
        self._written: list[Shard] = []
        self._life = contextlib.ExitStack()
        self._begin()
        _open.add(self)
        self._has_begun = True

    def _begin(self) -> None:
        folder = self._folder
        folder.mkdir(parents=True, exist_ok=True)
        strangers = [entry for entry in os.listdir(folder) if not entry.startswith(".")]  # noqa: PTH208
        if strangers and not (folder / MANIFEST).exists():
            raise FileFormatError(f"{folder}: it is neither empty nor a dataset, and is left alone")
        with locked(folder / _LOCK):
            if not (folder / MANIFEST).exists():
                write_manifest(folder, [])
                sync_directory(folder.parent)
            shards = self._read()
            _sweep(folder, shards)
            self._drafts.mkdir()
            self._life.enter_context(locked(self._drafts / _LOCK))

    def _read(self) -> list[Shard]:
        shards = read_manifest(self._folder)
        self._committed = sum([shard.rows for shard in shards if shard.writer == self._name])
        if shards:
            self._check_joins(without_rows(self._cls, self._folder, shards[0]))
        return shards

    @property
    def committed(self) -> int:
        """How many rows writers of this name have committed: where to resume."""
        return self._committed

    def append(self, rows: _Record) -> None:
        """Add a copy of a record's rows; at batch size `[]`, of its one row.

        If it raises, none of them has been added.
        """
        with self._taking_turn():
            self._append(rows)

    def _append(self, rows: _Record) -> None:
        self._check_open()
        if not isinstance(rows, Record):
            raise mismatch(
                self._cls.__name__, f"a {type(rows).__name__}", "Convert it with parse()"
            )
        check_trusted(rows)
        record: Any = rows._densify_deeply(torch.strided) if rows._members else rows
        if self._cls._schema is not None:
            if -1 in record._batch:
                hint = "Call flatten() first, or write it to a dataset of plain records"
                raise mismatch(f"rows of {self._cls.__name__}", "a ragged batch", hint)
            record = self._cls._adopt(record, record._batch, ValidationOptions())
        elif record._schema is not None:
            record = record._copy(plain=True)
        record = record if record._batch else record[None]
        record._check_deeply()
        if not all([is_plain(e) or isinstance(e, Record) for _, e in record._walk()]):
            # Found only when the shard is saved, a bad value would take the other rows with it.
            Packer().pack(RecordNode(record))
        before = self._model, [*self._held], self._loose, self._held_bytes
        shards = len(self._written)
        try:
            self._check_joins(record)
            self._add(record)
        except BaseException:
            self._model, self._held, self._loose, self._held_bytes = before
            del self._written[shards:]
            raise

    def _add(self, record: Any) -> None:
        count = record._batch[0]
        row_bytes = max(1, _size(record) // max(count, 1))
        start = 0
        while start < count:
            room = max(1, (self._shard_bytes - self._held_bytes) // row_bytes)
            self._hold(record[start : start + room], min(room, count - start) * row_bytes)
            start += room
            if self._held_bytes + row_bytes > self._shard_bytes:
                self._flush()

    @contextlib.contextmanager
    def _taking_turn(self) -> Iterator[None]:
        """One call at a time. A fork never waits, as the thread that had the turn is not in it."""
        if os.getpid() != self._owner:  # both would give their shards the same names
            raise ValueError("this writer is another process's; make one in each process")
        with self._mutex:
            if self._is_busy:
                raise RuntimeError(
                    "a signal handler or a finalizer has called this writer in the middle of "
                    "another call; have it set a flag instead"
                )
            try:
                self._is_busy = True
                yield
            finally:
                self._is_busy = False

    def _check_open(self) -> None:
        if not self._id:
            raise ValueError("this writer has been closed")

    def _check_joins(self, record: Any) -> None:
        empty = (
            record[:0]
            ._map_aliasing(torch.detach)
            ._move_tensors(torch.device("cpu"))
            ._map(torch.clone)
        )
        own_values(empty)
        try:
            self._model = empty if self._model is None else cat([self._model, empty])
        except ValidationError as error:
            raise ValidationError(
                list(map(_reworded, error.errors)), f"rows for {self._folder}"
            ) from None

    def _hold(self, part: Any, nbytes: int) -> None:
        if part._device is not None or any(
            [t.requires_grad or not t.is_cpu for t in part._tensors()]
        ):
            part = part._map_aliasing(torch.detach)._move_tensors(torch.device("cpu"))
        part = pack(part, zeroed) if self._choose_layout(part) == "rows" else part._map(torch.clone)
        own_values(part)
        self._held.append(part)
        self._held_bytes += nbytes
        self._loose += 1
        if self._loose == _MOST_PARTS:
            self._held[-_MOST_PARTS:], self._loose = [cat(self._held[-_MOST_PARTS:])], 0

    def _choose_layout(self, record: Any) -> str:
        """A ragged batch has no rows of one size to pack."""
        return "fields" if -1 in record._batch else self._layout

    def _flush(self) -> None:
        if self._held:
            self._held = [record := self._held[0] if len(self._held) == 1 else cat(self._held)]
            self._loose = 0
            file = f"{self._id}-{self._count:06}.safetensors"
            record._save(self._drafts / file, self._choose_layout(record))
            with RecordFile(self._drafts / file, outlined=False) as saved:
                shard = Shard(file, record._batch[0], saved.size, self._name, saved.fingerprint)
            self._written.append(shard)
            self._held, self._held_bytes, self._count = [], 0, self._count + 1

    def commit(self) -> None:
        """Make the rows so far durable, and visible to readers."""
        with self._taking_turn():
            self._check_open()
            self._commit()

    def _commit(self) -> None:
        self._flush()
        if not self._written:
            return
        with locked(self._folder / _LOCK):
            shards = self._read()
            for shard in self._written:
                with contextlib.suppress(FileNotFoundError):  # moved by a commit that then failed
                    (self._drafts / shard.file).replace(self._folder / shard.file)
                shard.path_in(self._folder)
            sync_directory(self._folder)
            listed = {shard.file for shard in shards}
            fresh = [shard for shard in self._written if shard.file not in listed]
            write_manifest(self._folder, shards + fresh)
            self._committed += sum([shard.rows for shard in fresh])
            self._written = []

    def close(self) -> None:
        """Commit, and end the writer. If the commit fails, it stays open for another try."""
        if self._is_ours():
            with self._taking_turn():
                self._commit()
                self._end()

    def abort(self) -> None:
        """End the writer, and drop what has not been committed."""
        if self._is_ours():
            with self._taking_turn():
                self._end()

    def _end(self, wait: bool = True) -> None:
        self._id, self._held, self._written = "", [], []
        self._life.close()
        with contextlib.suppress(OSError, FileFormatError), locked(self._folder / _LOCK, wait):
            _sweep(self._folder, read_manifest(self._folder))

    def _is_ours(self) -> bool:
        return bool(self._id) and os.getpid() == self._owner

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        try:
            if kind is None:
                self.close()
        finally:
            self.abort()

    def _abandon(self) -> None:
        """Nothing tells a forgotten writer from one that an exception has left half way."""
        if not (self._has_begun and self._is_ours()):
            return
        with self._taking_turn():
            rows = sum([*map(len, self._held), *[shard.rows for shard in self._written]])
            self._end(wait=False)  # a collection may have interrupted the holder of the lock
        if rows:
            raise RuntimeError(
                f"{self._folder}: a writer was never closed, and has lost {plural(rows, 'row')} "
                "that it had not committed. Use it in a with block, or call close() or abort()"
            )

    def __del__(self) -> None:
        self._abandon()


_open: weakref.WeakSet[Writer[Any]] = weakref.WeakSet()


def _abandon_all() -> None:
    for writer in list(_open):
        try:
            writer._abandon()
        except RuntimeError:  # there is no caller to tell
            traceback.print_exc()


at_exit(_abandon_all)


def _reworded(fault: Fault) -> Fault:
    expected = fault.expected.replace("record 0", "the dataset").replace("record 1", "these rows")
    found = fault.found.replace("record 0", "the dataset").replace("record 1", "these rows")
    return Fault(fault.path, expected, found)


def _size(record: Any) -> int:
    """About how many bytes a record's rows take."""
    columns = [node.values for node in nodes_in(record) if isinstance(node, ObjectsNode)]
    objects = sum([_text_size(values) + 64 * len(values) for values in columns])
    return sum([tensor.nbytes for tensor in record._tensors()]) + objects


def _text_size(values: Values) -> int:
    if isinstance(values, Strings):
        return len(values.used())
    return sum([len(value if isinstance(value, (str, bytes)) else repr(value)) for value in values])


def _sweep(folder: Path, shards: list[Shard]) -> None:
    """Remove what writers that have ended did not commit. The caller holds the dataset's lock."""
    alive = set()
    for drafts in folder.glob(f"{_DRAFTS}*"):
        if drafts.is_symlink() or _is_held(drafts / _LOCK):
            alive.add(drafts.name.removeprefix(_DRAFTS))
            continue
        for draft in drafts.iterdir():
            draft.unlink()
        drafts.rmdir()
    listed = {shard.file for shard in shards}
    for path in folder.iterdir():
        match = SHARD_NAME.fullmatch(path.name)
        if match and path.name not in listed and match["writer"] not in alive:
            path.unlink()


def _is_held(path: Path) -> bool:
    try:
        with locked(path, wait=False):
            return False
    except BlockingIOError:
        return True
