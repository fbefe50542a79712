"""Reading a dataset's rows, in any order."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...._base.errors import FileFormatError, brief, mismatch, plural
from ...._base.statements import WriteKind, write_to_index
from ...._base.torch.loaders import Position, Versioned
from ...._leaves import (
    Node,
    ObjectsNode,
    SharedTensorNode,
    SharedValueNode,
    from_node,
)
from ...._record import Record
from ...._values.encoded import Encoded
from ...paths import FilePath, place
from .history import Version, caught_up, latest_number, read_version
from .shards import ShardReader

_Record = TypeVar("_Record")

_IMMUTABLE = frozenset([str, bytes, int, float, bool, type(None)])
_LOST = (WriteKind.ASSIGNMENT, WriteKind.REBINDING, WriteKind.IN_PLACE)


def nodes_in(record: Record) -> list[Node]:
    """Those of all entries at any depth, except bare tensors."""
    entries = [entry for _, entry in record._walk() if not isinstance(entry, (Tensor, Record))]
    return [entry._to_node() for entry in entries]


def own_values(record: Any) -> None:
    """Give a new copy of a record its own Python values, which it has so far shared."""
    for member in record._members:
        own_values(member)
    for key, entry in [] if record._members else list(record._data.items()):
        if isinstance(entry, Record):
            own_values(entry)
        elif isinstance(entry, Tensor):
            continue
        elif isinstance(node := entry._to_node(), ObjectsNode):
            if isinstance(node.values, Encoded):  # which no edit reaches
                continue
            values = [v if type(v) in _IMMUTABLE else copy.deepcopy(v) for v in node.values]
            record._data[key] = from_node(node._replace(values=values))
        elif _is_mutable(node):
            record._data[key] = from_node(node._replace(value=copy.deepcopy(node.value)))


def _is_mutable(node: Node) -> bool:
    return isinstance(node, SharedValueNode) and type(node.value) not in _IMMUTABLE


def refuse_write() -> None:
    """For `__getitem__`: raise if its caller writes straight to the copy that it gives."""
    if write_to_index(3) in _LOST:
        hint = "A dataset's rows cannot be changed. To change a copy, give it a name first"
        raise mismatch("a write that reaches a record", "one to a copy that has no name", hint)


def locate(indices: Any, size: int) -> NDArray[np.int64]:
    """A list of positions among so many rows, each from 0 up."""
    rows = np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices)
    if rows.ndim != 1 or (len(rows) and rows.dtype.kind not in "iu"):
        raise IndexError(
            f"a dataset takes integers, slices and lists of them, not {brief(indices)}"
        )
    if not size or (len(rows) and not -size <= rows.min() <= rows.max() < size):
        raise IndexError(f"{brief(indices)} is out of range for {plural(size, 'row')}")
    return rows.astype(np.int64) % size


class Dataset(torch.utils.data.Dataset[_Record], Versioned):
    """The rows of one version of a dataset. Whatever it gives is a copy.

    A `DataLoader` fetches a whole batch in one call, and its workers share what they have verified.
    """

    def __init__(
        self,
        cls: type[_Record],
        path: FilePath,
        *,
        packed: bool,
        verify: bool,
        mmap: bool,
        version: int | None = None,
    ) -> None:
        cls = getattr(cls, "_dense_class", cls)
        self._cls, self._folder, self._packed = cls, place(path).absolute(), packed
        self._shards = ShardReader(cls, self._folder, verify=verify, mmap=mmap)
        self._show(read_version(self._folder, version))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_starts" in state:  # as version 0.1 pickled it
            del vars(self)["_starts"], vars(self)["_open"]
            self._shards = ShardReader(self._cls, self._folder, verify=True, mmap=False)
            self._shards.take(state["_shards"])
        if "_source" not in state:  # of format 1
            self._source = Version(0, "", self._shards.listed)
            self._position = Position(0, self._source.rows, "")

    @property
    def version(self) -> int:
        """The number of the version that it shows. Each commit adds one."""
        return self._position.version

    def refresh(self) -> None:
        """Go on to the newest version."""
        newest = caught_up(self._folder, self._source) or read_version(self._folder)
        if (newest.number, newest.checksum) != (self.version, self._position.checksum):
            self._show(newest)

    def _show(self, version: Version) -> None:
        self._shards.take(version.shards)
        self._source = version
        """Whose shards are read. It may be a later one, which starts with the same rows."""
        self._position = Position(version.number, int(self._shards.starts[-1]), version.checksum)
        none = np.zeros(0, np.int64)
        nodes = nodes_in(self._read(none)) if len(self) else []  # a wrong class is refused
        self._has_unbatched = any([isinstance(node, SharedTensorNode) for node in nodes])
        self._has_mutable = any(map(_is_mutable, nodes))

    def _return_to(self, position: Position) -> None:
        if position == self._position:
            return
        if position.version <= latest_number(self._folder):
            version = read_version(self._folder, position.version)
            if not version.number:  # to which format 1 adds rows
                version = version.cut_to(position.rows)
            if version.checksum == position.checksum:
                self._show(version)
                return
        if position.rows != len(self):  # with as many, it is taken for a converted copy
            raise ValueError(
                f"the loader's state is of version {position.version} of a dataset, with "
                f"{plural(position.rows, 'row')}, and {self._folder} has no such version. Open "
                "the dataset that it was saved with, or start without the state"
            )

    def _read(self, positions: NDArray[np.int64], read: Callable[..., Any] | None = None) -> Any:
        """Rows of the shards, as they are or through the `read` of a projection."""
        while True:
            try:
                return (read or self._shards.rows)(positions)
            except FileFormatError:
                if not self._follow_compaction():
                    raise

    def _follow_compaction(self) -> bool:
        """Find the rows of shards that may have been removed, in those that took their place."""
        listed = self._source.shards
        newest = caught_up(self._folder, self._source)
        if newest is None or newest.shards[: len(listed)] == listed:
            return False
        self._shards.take(newest.shards)
        self._source = newest
        return True

    def __repr__(self) -> str:
        sizes = f"{plural(len(self), 'row')} in {plural(len(self._source.shards), 'shard')}"
        name = self._cls.__name__
        return f"Dataset({name}, {str(self._folder)!r}, version {self.version}, {sizes})"

    def __len__(self) -> int:
        return self._position.rows

    def __getitem__(
        self, index: SupportsIndex | slice | Sequence[int] | Tensor | NDArray[Any]
    ) -> _Record:
        """A row, or the rows of a slice or of a list of positions."""
        refuse_write()
        if isinstance(index, slice):
            return self.__getitems__(np.arange(*index.indices(len(self))))
        if isinstance(index, Sequence) or getattr(index, "ndim", None):
            return self.__getitems__(index)
        return self.__getitems__([operator.index(index)])[0]  # type: ignore[index, no-any-return]

    def __getitems__(self, indices: Any) -> _Record:
        return self._detach(self._read(locate(indices, len(self))))  # type: ignore[no-any-return]

    def _detach(self, record: Any) -> Any:
        """Rows that have just been read, as a copy that shares nothing with the shards."""
        if not self._packed:
            record = record._make_contiguous()
        if self._has_mutable:
            own_values(record)
        return record._transfer_bytes(torch.clone) if self._has_unbatched else record

    def __iter__(self) -> Iterator[_Record]:
        for start in range(0, len(self), 1024):
            yield from self[start : start + 1024]  # type: ignore[misc]
