"""Reading only some keys of a dataset, and single steps of rows that are whole runs of them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...selection import Keys
from ..recordfile.blocks import Cache
from ..recordfile.header import roles, with_batch, with_keys
from ..recordfile.picking import RowForm
from ..recordfile.safetensors import StoredTensor
from .shards import MOST_MAPS, Header, ShardReader


class Projection(ShardReader):
    """Some keys of another reader's shards. Of a local shard, only their tensors are verified.

    Args:
        whole: The reader of all keys, whose shards it follows.
        keys: What it reads.
        holding: Whether it uses the shards that `whole` holds in memory, or maps.
    """

    def __init__(self, whole: ShardReader, keys: Keys, *, holding: bool) -> None:
        super().__init__(None, whole._folder, verify=whole._verify, mmap=whole._mmap)
        self._whole, self._keys, self._holding = whole, keys, holding
        self._edges: NDArray[np.int64] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cls": None}  # a selection's class has no name

    @property
    def _cache(self) -> Cache:
        return self._whole._cache

    def _should_hold(self) -> bool:
        return self._holding and self._whole._is_whole

    def read(self, cls: Any, edges: NDArray[np.int64] | None, positions: NDArray[np.int64]) -> Any:
        """Rows as a class; or steps, given `edges`: the first one of each row, and their number."""
        if self.listed is not self._whole.listed or edges is not self._edges:
            self._edges = edges
            self.take(self._whole.listed)
            if edges is not None:  # the shards may be those of a later version
                self.starts = edges[self.starts.clip(max=len(edges) - 1)]
        self._cls = cls
        return self.rows(positions)

    def _hold(self, at: int) -> Any:
        if (record := self._records.get(at)) is None:
            if len(self._records) >= MOST_MAPS:
                self._records.clear()
            record = self._whole._hold(at)
            record = record if self._edges is None else record._flatten_batch()
            record = record if self._keys is None else record._keep_keys(self._keys, True, False)
            self._records[at] = record
        return record

    def _read_header(self, at: int) -> Header:
        header = self._whole._find_header(at) if self._is_remote else self._open_header(at)
        root = with_batch(header.form.tree, (self.listed[at].rows,), 0)
        root, tensors = root if self._keys is None else with_keys(root, self._keys), header.tensors
        if self._edges is not None:
            root, tensors = _flattened(root, tensors)
        form = RowForm(root, tensors, narrowing=self._keys is not None)
        form = self._forms.setdefault(form.key, form)
        header = self._headers[at] = header._replace(form=form, tensors=tensors)
        return header

    def _open_header(self, at: int) -> Header:
        with self.listed[at].open_in(self._folder) as file:
            if self._keys is not None:
                file.select(self._keys)
            reader = self._whole if len(file.tensors) == file.tensor_count else self
            state = reader._admit(at, file, keep=False)
            return Header(file.path, state, RowForm(file.root, file.tensors), file.tensors, None)


def _flattened(root: Any, tensors: dict[str, StoredTensor]) -> tuple[Any, dict[str, StoredTensor]]:
    """The same bytes, described with one batch dimension in place of two."""
    named = roles(root)
    if "ragged" in root:
        values = [tensors[name] for name, role in named.items() if role == "values"]
        return _undivided(root, values[0].shape[0] if values else 0), tensors
    count = math.prod(root["batch"])
    flat = {
        name: tensors[name]._replace(shape=(count, *tensors[name].shape[2:]))
        for name, role in named.items()
        if role == "tensor"
    }
    return _unnamed(with_batch(root, (count,), 2)), tensors | flat


def _undivided(note: Any, count: int) -> Any:
    """A ragged batch's description as that of its values. It must have no per-row objects."""
    if note["kind"] != "record":
        return {"kind": "tensor", "tensor": note["values"]} if "offsets" in note else note
    entries = {key: _undivided(child, count) for key, child in note["entries"].items()}
    return {"kind": "record", "batch": [count, *note["ragged"]], "entries": entries}


def _unnamed(note: Any) -> Any:
    if note["kind"] != "record":
        return note
    names = note.get("names") and [None, *note["names"][2:]]
    entries = {key: _unnamed(child) for key, child in note["entries"].items()}
    return note | {"names": names, "entries": entries}
