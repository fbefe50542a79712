"""Checking rows, and cutting them into shards. Nothing here commits them."""

from __future__ import annotations

import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...._base.errors import Fault, ValidationError, mismatch
from ...._leaves import ObjectsNode
from ...._leaves.cells import Values
from ...._record import Record, cat
from ...._schema import ValidationOptions
from ...._storage.buffers import zeroed
from ...._storage.packed import is_plain, pack
from ...._values.strings import Strings
from ...doubts import check_trusted
from ...paths import Place
from ...tree import RecordNode
from ..recordfile.writer import Packer
from .drafts import drafts_of, publish
from .manifest import Shard
from .reading import nodes_in, own_values
from .shards import without_rows

_MOST_PARTS = 256  # are held apart, as each has more overhead than a small row has bytes


class Order(NamedTuple):
    """How to write the shards of one writer."""

    id: str
    name: str
    layout: str
    shard_bytes: int


def write_shards(cls: Any, folder: Place, order: Order, records: Iterable[Record]) -> list[Shard]:
    """Write rows for a writer in another process to commit. No two calls give a file one name."""
    series = f"{secrets.randbelow(10**18):018}"
    drafts = drafts_of(folder, f"{order.id}/{series}")
    try:
        cutter = Cutter(cls, folder)
        cutter.begin(order, drafts, series)
        for record in records:
            cutter.append(record)
        cutter.flush()
        return cutter.written
    finally:
        shutil.rmtree(drafts, ignore_errors=True)


class Cutter:
    """Holds rows until they fill a shard, which it then puts into the dataset's folder."""

    def __init__(self, cls: Any, folder: Place) -> None:
        self._cls, self._folder = getattr(cls, "_dense_class", cls), folder
        self._model: Any = None
        """No rows of the dataset, which new rows must be able to join."""
        self._held: list[Any] = []
        self._loose = self._held_bytes = 0
        self.written: list[Shard] = []
        self.count = 0
        """How many shards it has begun to write."""

    def begin(self, order: Order, drafts: Path, series: str = "") -> None:
        """Be ready for rows. The number in each shard's name starts with `series`."""
        self._order, self._drafts, self._series = order, drafts, series

    @property
    def rows(self) -> int:
        """How many are held or written."""
        return sum([*map(len, self._held), *[shard.rows for shard in self.written]])

    def check_shard(self, shard: Shard) -> None:
        """Refuse a shard that cannot join the rows so far. Later rows must be able to join it."""
        self._check_joins(without_rows(self._cls, self._folder, shard))

    def append(self, rows: Any) -> None:
        """Add a copy of a record's rows: all of them, or none."""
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
        elif _has_class(record):
            record = record._copy(plain=True)
        record = record if record._batch else record[None]
        record._check_deeply()
        if not all([is_plain(e) or isinstance(e, Record) for _, e in record._walk()]):
            # Found only when the shard is saved, a bad value would take the other rows with it.
            Packer().pack(RecordNode(record))
        before = self._model, [*self._held], self._loose, self._held_bytes
        shards = len(self.written)
        try:
            self._check_joins(record)
            self._add(record)
        except BaseException:
            self._model, self._held, self._loose, self._held_bytes = before
            del self.written[shards:]
            raise

    def _add(self, record: Any) -> None:
        count = record._batch[0]
        row_bytes = max(1, _size(record) // max(count, 1))
        start = 0
        while start < count:
            room = max(1, (self._order.shard_bytes - self._held_bytes) // row_bytes)
            self._hold(record[start : start + room], min(room, count - start) * row_bytes)
            start += room
            if self._held_bytes + row_bytes > self._order.shard_bytes:
                self.flush()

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
        return "fields" if -1 in record._batch else self._order.layout

    def drop(self) -> None:
        """Forget the rows that are held or written."""
        self._held, self.written = [], []

    def flush(self) -> None:
        """Write the rows that are held."""
        if self._held:
            self._held = [record := self._held[0] if len(self._held) == 1 else cat(self._held)]
            draft = self._drafts / f"{self._order.id}-{self._series}{self.count:06}.safetensors"
            self._loose, self.count = 0, self.count + 1
            record._save(draft, self._choose_layout(record))
            shard = publish(draft, self._folder, self._order.name)
            self.written, self._held, self._held_bytes = [*self.written, shard], [], 0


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


def _has_class(record: Any) -> bool:
    """Whether a record is typed, or holds one that is."""
    return record._schema is not None or any(map(_has_class, record._children()))
