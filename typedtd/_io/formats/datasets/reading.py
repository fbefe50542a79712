"""Reading a dataset's rows, in any order."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, SupportsIndex, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...._base.errors import brief, mismatch, plural
from ...._base.statements import WriteKind, write_to_index
from ...._leaves import (
    Node,
    ObjectsNode,
    SharedTensorNode,
    SharedValueNode,
    from_node,
)
from ...._record import Record
from ...._values.encoded import Encoded
from ...paths import FilePath, local
from .manifest import read_manifest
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


class Dataset(torch.utils.data.Dataset[_Record]):
    """The rows that were committed when it was opened. Whatever it gives is a copy.

    A `DataLoader` fetches a whole batch in one call, and its workers share what they have verified.
    """

    def __init__(
        self, cls: type[_Record], path: FilePath, *, packed: bool, verify: bool, mmap: bool
    ) -> None:
        cls = getattr(cls, "_dense_class", cls)
        self._cls, self._folder, self._packed = cls, Path(local(path)).absolute(), packed
        self._shards = ShardReader(cls, self._folder, verify=verify, mmap=mmap)
        self.refresh()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_starts" in state:  # as version 0.1 pickled it
            del vars(self)["_starts"], vars(self)["_open"]
            self._shards = ShardReader(self._cls, self._folder, verify=True, mmap=False)
            self._shards.take(state["_shards"])

    def refresh(self) -> None:
        """See the rows that have been committed since."""
        self._shards.take(read_manifest(self._folder))
        none = np.zeros(0, np.int64)
        nodes = nodes_in(self._shards.rows(none)) if len(self) else []  # a wrong class is refused
        self._has_unbatched = any([isinstance(node, SharedTensorNode) for node in nodes])
        self._has_mutable = any(map(_is_mutable, nodes))

    def __repr__(self) -> str:
        sizes = f"{plural(len(self), 'row')} in {plural(len(self._shards.listed), 'shard')}"
        return f"Dataset({self._cls.__name__}, {str(self._folder)!r}, {sizes})"

    def __len__(self) -> int:
        return int(self._shards.starts[-1])

    def __getitem__(
        self, index: SupportsIndex | slice | Sequence[int] | Tensor | NDArray[Any]
    ) -> _Record:
        """A row, or the rows of a slice or of a list of positions."""
        if write_to_index() in _LOST:
            hint = "A dataset's rows cannot be changed. To change a copy, give it a name first"
            raise mismatch("a write that reaches a record", "one to a copy that has no name", hint)
        if isinstance(index, slice):
            return self.__getitems__(np.arange(*index.indices(len(self))))
        if isinstance(index, Sequence) or getattr(index, "ndim", None):
            return self.__getitems__(index)
        return self.__getitems__([operator.index(index)])[0]  # type: ignore[index, no-any-return]

    def __getitems__(self, indices: Any) -> _Record:
        record = self._shards.rows(self._locate(indices))
        if not self._packed:
            record = record._make_contiguous()
        if self._has_mutable:
            own_values(record)
        return record._transfer_bytes(torch.clone) if self._has_unbatched else record  # type: ignore[no-any-return]

    def _locate(self, indices: Any) -> NDArray[np.int64]:
        rows, size = (
            np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices),
            len(self),
        )
        if rows.ndim != 1 or (len(rows) and rows.dtype.kind not in "iu"):
            raise IndexError(
                f"a dataset takes integers, slices and lists of them, not {brief(indices)}"
            )
        if not size or (len(rows) and not -size <= rows.min() <= rows.max() < size):
            raise IndexError(f"{brief(indices)} is out of range for {plural(size, 'row')}")
        return rows.astype(np.int64) % size

    def __iter__(self) -> Iterator[_Record]:
        for start in range(0, len(self), 1024):
            yield from self[start : start + 1024]  # type: ignore[misc]
