"""Getting rows out of a dataset's shards, none of whose bytes is used before it is verified.

The shards of a small local dataset are held in memory. Those of a large one are verified once, and
then read a row at a time. They are not mapped: a map shows whatever is written to its file, and
ends the process if that is truncated. Of a remote shard, only the blocks of the rows are fetched.
"""

from __future__ import annotations

import functools
import io
import itertools
import mmap
import os
import weakref
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...._base.errors import FileFormatError
from ...._record import cat
from ...damage import Damage, blaming
from ...paths import Place
from ...raw import read_at, stamp_of
from ...remote import Remote
from ..recordfile.blocks import Blocks, Cache
from ..recordfile.opening import prepare, record_of, whole
from ..recordfile.picking import Picked, Pieces, RowForm, read_rows
from ..recordfile.reader import RecordFile
from ..recordfile.safetensors import Span, StoredTensor
from ..recordfile.unpacker import RowWindow
from .manifest import Shard
from .threads import mapping

_HELD_BYTES = 1 << 28  # by all the local datasets of a process together, and by each remote one
_MOST_REMOTE_HEADERS = 4096  # each of which has its blocks' checksums
MOST_MAPS = 8192  # of which Linux allows 65,530
_CHANGED = "it has been changed since its rows were first read; open the dataset again"


def without_rows(cls: Any, folder: Place, shard: Shard) -> Any:
    """None of a shard's rows, which tells what they are like."""
    with shard.open_in(folder) as file:
        file.check_header()
        tree = file.read(cls._schema, RowWindow(0, (0, *file.batch[1:])))
        return record_of(cls, tree, file.buffer, file.path)


def _record(cls: Any, picked: Picked) -> Any:
    with blaming(picked.path):
        return record_of(cls, *picked.tree(cls._schema), picked.path)


def _state(status: os.stat_result) -> int:
    """Differs after any change to a file, even one whose time of modification is set back."""
    return hash((status.st_ino, status.st_ctime_ns, *stamp_of(status))) or 1


def _table(rows: int) -> NDArray[np.int64]:
    """Pairs of zeros, which forks share. It takes no file descriptor."""
    return np.frombuffer(mmap.mmap(-1, 16 * rows + 1), np.int64, 2 * rows).reshape(rows, 2)


_holders: weakref.WeakKeyDictionary[ShardReader, int] = weakref.WeakKeyDictionary()


class Header(NamedTuple):
    """A shard that is not held in memory."""

    path: str
    state: int
    form: RowForm
    tensors: dict[str, StoredTensor]
    blocks: Blocks | None
    """Those of a remote one."""


class ShardReader:
    """The shards that had been committed when the manifest was last read."""

    def __init__(self, cls: Any, folder: Place, *, verify: bool, mmap: bool) -> None:
        self._cls, self._folder, self._verify = cls, folder, verify
        self._mmap = mmap and not self._is_remote
        self.listed: list[Shard] = []
        self._seen: Any = _table(0)
        """By shard: its file's state when it was verified, and a checksum of its checksums.

        It is in shared memory, so that not every worker of every epoch reads all shards again.
        """
        self._records: dict[int, Any] = {}
        self._headers: dict[int, Header] = {}
        self._forms: dict[str, RowForm] = {}

    @property
    def _is_remote(self) -> bool:
        return isinstance(self._folder, Remote)

    @functools.cached_property
    def _cache(self) -> Cache:
        return Cache(_HELD_BYTES)

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() and self._count_bytes() > _HELD_BYTES:
            self._seen = torch.as_tensor(self._seen, device="cpu")  # which is sent by reference
        state = {**vars(self), "_records": {}, "_headers": {}, "_forms": {}}
        state.pop("_cache", None)
        return state

    def _count_bytes(self) -> int:
        return sum([shard.bytes for shard in self.listed])

    def take(self, listed: list[Shard]) -> None:
        """Give the rows of these shards from now on."""
        kept = len(self.listed) if listed[: len(self.listed)] == self.listed else 0
        seen = _table(len(listed))
        seen[:kept] = np.asarray(self._seen)[:kept]
        self.listed, self._seen = listed, seen
        self._is_whole = self._should_hold()
        if not (kept and self._is_whole):
            self._records = {}
        if not kept:
            self._headers = {}
        self.starts = np.cumsum([0, *[shard.rows for shard in listed]], dtype=np.int64)

    def _should_hold(self) -> bool:
        """Whether shards are mapped, or there is room for them all, which is then set aside."""
        _holders.pop(self, None)
        if self._mmap or self._is_remote:
            return self._mmap
        if is_small := self._count_bytes() + sum(_holders.values()) <= _HELD_BYTES:
            _holders[self] = self._count_bytes()
        return is_small

    def rows(self, positions: NDArray[np.int64]) -> Any:
        """A copy of the rows at some positions, counted through all shards."""
        homes = self.starts.searchsorted(positions, side="right") - 1
        rows = positions - self.starts[homes]
        if not len(rows) or (homes == homes[0]).all():
            return self._join([(int(homes[0]) if len(rows) else 0, rows)])
        order = homes.argsort(kind="stable")
        touched, firsts = np.unique(homes[order], return_index=True)
        groups = np.split(rows[order], firsts[1:])
        record = self._join(list(zip(touched.tolist(), groups, strict=True)))
        in_order = (homes[1:] >= homes[:-1]).all()
        return record if in_order else record[torch.from_numpy(order.argsort())]

    def _join(self, groups: list[tuple[int, NDArray[np.int64]]]) -> Any:
        if self._is_whole:
            parts = [self._hold(at)[torch.from_numpy(rows)] for at, rows in groups]
        else:
            parts = self._pick(groups)
        return parts[0] if len(parts) == 1 else cat(parts)

    def _hold(self, at: int) -> Any:
        record = self._records.get(at)
        if record is None:
            if self._mmap and len(self._records) >= MOST_MAPS:
                self._records.pop(next(iter(self._records)), None)
            with self.listed[at].open_in(self._folder) as file:
                self._admit(at, file, keep=not self._mmap)
                record = self._records[at] = whole(self._cls, file, lazy=True)
        return record

    def _pick(self, groups: list[tuple[int, NDArray[np.int64]]]) -> list[Any]:
        """A record for each stretch of shards that are of one form."""
        homes, rows = zip(*groups, strict=True)
        with mapping(self._folder, len(groups)) as each:
            headers = list(each(self._find_header, homes))
            firsts = [True, *[a.form is not b.form for a, b in itertools.pairwise(headers)]]
            picks: list[Picked] = []
            found = each(self._read_rows, homes, headers, rows, firsts)
            for header, is_first, pieces in zip(headers, firsts, found, strict=True):
                if is_first:
                    picks.append(Picked(header.form, header.path))
                picks[-1].add(pieces)
        if self._is_remote:
            for at in list(self._headers)[:-_MOST_REMOTE_HEADERS]:
                self._headers.pop(at, None)
        return [_record(self._cls, picked) for picked in picks]

    def _read_rows(
        self, at: int, header: Header, rows: NDArray[np.int64], with_shared: bool
    ) -> Pieces:
        try:
            if header.blocks is None:
                return self._read_local_rows(at, header, rows, with_shared)
            read = functools.partial(header.blocks.read, cache=self._cache)
            return read_rows(read, header.form, header.tensors, rows, with_shared)
        except FileNotFoundError:
            raise FileFormatError(f"{header.path}: this shard is missing") from None
        except Damage as damage:
            raise FileFormatError(f"{header.path}: {damage}") from None
        except FileFormatError:
            self._headers.pop(at, None)  # the shard may yet be restored
            raise

    def _read_local_rows(
        self, at: int, header: Header, rows: NDArray[np.int64], with_shared: bool
    ) -> Pieces:
        def read(spans: list[Span]) -> list[bytes | bytearray]:
            return [read_at(file, start, stop - start) for _, start, stop in spans]

        with io.FileIO(header.path) as file:
            before = os.fstat(file.fileno())
            if _state(before) != header.state:  # if only by a new link, or a copy of the same
                header = self._read_header(at)
            pieces = read_rows(read, header.form, header.tensors, rows, with_shared)
            after = os.fstat(file.fileno())
        if _state(before) != header.state or stamp_of(after) != stamp_of(before):
            raise Damage(_CHANGED)
        return pieces

    def _find_header(self, at: int) -> Header:
        return self._headers.get(at) or self._read_header(at)

    def _read_header(self, at: int) -> Header:
        with self.listed[at].open_in(self._folder) as file:
            state = self._admit(at, file, keep=False)
            form = RowForm(file.root, file.tensors)
        form = self._forms.setdefault(form.key, form)
        header = self._headers[at] = Header(file.path, state, form, file.tensors, file.blocks)
        return header

    def _admit(self, at: int, file: RecordFile, *, keep: bool) -> int:
        """Verify a shard, unless that has been done since it last changed. Gives its state."""
        seen, contents = np.asarray(self._seen)[at], 1 + int(file.fingerprint, 16)
        if seen[1] not in (0, contents):
            raise FileFormatError(f"{file.path}: {_CHANGED}")
        state = 0 if self._is_remote else _state(file.local.status)
        is_known = state and state == seen[0] and not keep
        prepare(file, verify=self._verify and not is_known, mmap=not keep)
        seen[:] = state, contents
        return state
