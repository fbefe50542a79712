"""Adding rows to a dataset, from any number of processes and machines."""

from __future__ import annotations

import contextlib
import os
import threading
import traceback
import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from typing_extensions import Self

from ...._base.errors import FileFormatError, plural
from ...._storage.packed import checked_layout
from ...ending import at_exit
from ...paths import FilePath, Place, place
from ...remote import Remote
from .commits import Commit
from .committing import Committer
from .cutting import Cutter, Order
from .history import as_written, latest_commit
from .manifest import Shard

_Record = TypeVar("_Record")


class Writer(Generic[_Record]):
    """Appends rows, which readers see once they are committed, all together or not at all.

    `commit`, `close` and the end of a `with` block commit. An exception that ends the block
    aborts. Threads may share a writer.
    """

    _is_open = False

    def __init__(
        self, cls: type[_Record], path: FilePath, name: str, layout: Any, shard_bytes: int
    ) -> None:
        self._folder, layout = place(path).absolute(), checked_layout(layout)
        self._owner = os.getpid()
        self._mutex, self._is_busy = threading.RLock(), False
        self._cutter = cutter = Cutter(cls, self._folder)
        self._committer = Committer(self._folder, _Gate(cutter, self._folder))
        self._order = Order(self._committer.id, str(name), layout, shard_bytes)
        cutter.begin(self._order, self._committer.drafts)
        self._counted = (-1, 0)
        """A version, and how many rows writers of this name had committed by then."""
        self._shards_committed, self._has_delegated = 0, False
        _open.add(self)
        self._is_open = True

    @property
    def committed(self) -> int:
        """How many rows writers of this name have committed: where to resume."""
        (version, rows), last = self._counted, self._committer.head.version
        added = as_written(self._folder, version + 1, last)
        rows += sum([shard.rows for shard in added if shard.writer == self._order.name])
        self._counted = last, rows
        return rows

    @property
    def version(self) -> int:
        """The dataset's version after this writer's last commit, or when the writer began."""
        return self._committer.head.version

    def append(self, rows: _Record) -> None:
        """Add a copy of a record's rows; at batch size `[]`, of its one row.

        If it raises, none of them has been added.
        """
        with self._taking_turn():
            self._check_open()
            self._cutter.append(rows)

    def _delegate(self) -> Order:
        """What another process needs for `write_shards`. Shards that are not taken are removed."""
        self._has_delegated = True
        return self._order

    def _take(self, shards: list[Shard]) -> None:
        """Add what one call of `write_shards` has made."""
        with self._taking_turn():
            self._check_open()
            self._cutter.flush()
            for shard in shards[:1]:
                self._cutter.check_shard(shard)
            self._cutter.written += shards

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
        if not self._is_open:
            raise ValueError("this writer has been closed")

    def commit(self) -> None:
        """Make the rows so far durable, and visible to readers as a new version."""
        with self._taking_turn():
            self._check_open()
            self._commit()

    def _commit(self) -> None:
        self._cutter.flush()
        if count := len(self._cutter.written):
            self._committer.commit(self._cutter.written, [])
            self._shards_committed += count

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

    def _end(self, *, is_abandoned: bool = False) -> None:
        self._is_open = False
        is_tidy = self._shards_committed == self._cutter.count and not self._has_delegated
        # A finalizer may run in the thread that makes the requests, or after that has ended.
        is_tidy |= is_abandoned and isinstance(self._folder, Remote)
        self._cutter.drop()
        self._committer.end(is_tidy=is_tidy)

    def _is_ours(self) -> bool:
        return self._is_open and os.getpid() == self._owner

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
        if not self._is_ours():
            return
        with self._taking_turn():
            rows = self._cutter.rows
            self._end(is_abandoned=True)
        if rows:
            raise RuntimeError(
                f"{self._folder}: a writer was never closed, and has lost {plural(rows, 'row')} "
                "that it had not committed. Use it in a with block, or call close() or abort()"
            )

    def __del__(self) -> None:
        self._abandon()


class _Gate:
    """Lets rows follow a commit if they can join the dataset's first shard."""

    def __init__(self, cutter: Cutter, folder: Place) -> None:
        self._cutter, self._folder = cutter, folder
        self._passed: Shard | None = None

    def __call__(self, head: Commit) -> None:
        if head.first is None or head.first == self._passed:
            return
        try:
            self._cutter.check_shard(head.first)
        except FileFormatError:  # unless a compaction has just removed it
            newest = latest_commit(self._folder)
            if newest.first == head.first:
                raise
            self(newest)
        self._passed = head.first


_open: weakref.WeakSet[Writer[Any]] = weakref.WeakSet()


def _abandon_all() -> None:
    for writer in list(_open):
        try:
            writer._abandon()
        except RuntimeError:  # there is no caller to tell
            traceback.print_exc()


at_exit(_abandon_all)
