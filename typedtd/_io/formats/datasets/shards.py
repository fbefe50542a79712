"""Getting rows out of a dataset's shards, each of which is verified before it gives any.

The shards of a small dataset are held in memory. Those of a large one are read a row at a time, and
not mapped: a map shows whatever is written to its file, and ends the process if that is truncated.
"""

from __future__ import annotations

import io
import mmap
import os
import weakref
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...._base.errors import FileFormatError
from ...._record import cat
from ...damage import Damage, blaming
from ...raw import stamp_of
from ..recordfile.opening import prepare, record_of, whole
from ..recordfile.picking import Picked, RowForm
from ..recordfile.reader import RecordFile
from ..recordfile.safetensors import StoredTensor
from .manifest import Shard

_HELD_BYTES = 1 << 28  # by all the datasets of a process together
_MOST_MAPS = 8192  # of which Linux allows 65,530
_CHANGED = "it has been changed since its rows were first read; open the dataset again"


def without_rows(cls: Any, folder: Path, shard: Shard) -> Any:
    """None of a shard's rows, which tells what they are like."""
    with shard.open_in(folder) as file:
        file.check_header()
        picked = Picked(RowForm(file), file.path)
    with io.FileIO(file.path) as raw, blaming(file.path):
        picked.add(raw, file.tensors, np.zeros(0, np.int64))
    return _record(cls, picked)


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


class _Header(NamedTuple):
    """A shard that stays on the disk."""

    path: str
    state: int
    form: RowForm
    tensors: dict[str, StoredTensor]


class ShardReader:
    """The shards that had been committed when the manifest was last read."""

    def __init__(self, cls: Any, folder: Path, *, verify: bool, mmap: bool) -> None:
        self._cls, self._folder, self._verify, self._mmap = cls, folder, verify, mmap
        self.listed: list[Shard] = []
        self._seen: Any = _table(0)
        """By shard: its file's state when it was verified, and a checksum of its checksums.

        It is in shared memory, so that not every worker of every epoch reads all shards again.
        """
        self._records: dict[int, Any] = {}
        self._headers: dict[int, _Header] = {}
        self._forms: dict[str, RowForm] = {}

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() and self._count_bytes() > _HELD_BYTES:
            self._seen = torch.as_tensor(self._seen, device="cpu")  # which is sent by reference
        return {**vars(self), "_records": {}, "_headers": {}, "_forms": {}}

    def _count_bytes(self) -> int:
        return sum([shard.bytes for shard in self.listed])

    def take(self, listed: list[Shard]) -> None:
        """Give the rows of these shards from now on."""
        kept = len(self.listed) if listed[: len(self.listed)] == self.listed else 0
        seen = _table(len(listed))
        seen[:kept] = np.asarray(self._seen)[:kept]
        self.listed, self._seen = listed, seen
        _holders.pop(self, None)
        self._is_whole = self._mmap or self._count_bytes() + sum(_holders.values()) <= _HELD_BYTES
        if self._is_whole and not self._mmap:
            _holders[self] = self._count_bytes()
        if not (kept and self._is_whole):
            self._records = {}
        if not kept:
            self._headers = {}
        self.starts = np.cumsum([0, *[shard.rows for shard in listed]], dtype=np.int64)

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
            picks: list[Picked] = []
            for at, rows in groups:
                self._pick(at, rows, picks)
            parts = [_record(self._cls, picked) for picked in picks]
        return parts[0] if len(parts) == 1 else cat(parts)

    def _hold(self, at: int) -> Any:
        record = self._records.get(at)
        if record is None:
            if self._mmap and len(self._records) >= _MOST_MAPS:
                self._records.pop(next(iter(self._records)), None)
            with self.listed[at].open_in(self._folder) as file:
                self._admit(at, file, keep=not self._mmap)
                record = self._records[at] = whole(self._cls, file, lazy=True)
        return record

    def _pick(self, at: int, rows: NDArray[np.int64], picks: list[Picked]) -> None:
        """Add a shard's rows to the last pick, or to a new one if they are of another form."""
        header = self._headers.get(at) or self._read_header(at)
        try:
            with io.FileIO(header.path) as file:
                before = os.fstat(file.fileno())
                if _state(before) != header.state:  # if only by a new link, or a copy of the same
                    header = self._read_header(at)
                if not picks or picks[-1].form is not header.form:
                    picks.append(Picked(header.form, header.path))
                picks[-1].add(file, header.tensors, rows)
                after = os.fstat(file.fileno())
                if _state(before) != header.state or stamp_of(after) != stamp_of(before):
                    raise Damage(_CHANGED)
        except FileNotFoundError:
            raise FileFormatError(f"{header.path}: this shard is missing") from None
        except Damage as damage:
            raise FileFormatError(f"{header.path}: {damage}") from None

    def _read_header(self, at: int) -> _Header:
        with self.listed[at].open_in(self._folder) as file:
            self._admit(at, file, keep=False)
            form = RowForm(file)
        form = self._forms.setdefault(form.key, form)
        header = self._headers[at] = _Header(file.path, _state(file.status), form, file.tensors)
        return header

    def _admit(self, at: int, file: RecordFile, *, keep: bool) -> None:
        """Verify a shard, unless that has been done since its file last changed."""
        seen, state = np.asarray(self._seen)[at], _state(file.status)
        contents = 1 + int(file.fingerprint, 16)
        if seen[1] not in (0, contents):
            raise FileFormatError(f"{file.path}: {_CHANGED}")
        prepare(file, verify=self._verify and (keep or seen[0] != state), mmap=not keep)
        seen[:] = state, contents
