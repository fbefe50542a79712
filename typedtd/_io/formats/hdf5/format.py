"""HDF5 files as a `Format`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from ...._leaves import Tree
from ...._record import Record, batch_of
from ...._schema import ValidationOptions
from ...._storage.packed import checked_layout
from ...chunks import Chunk
from ...format import Format, ReadOptions, WriteOptions, joined
from ...hierarchy.opening import Request, read_tree, shared_start
from ...hierarchy.planning import plan_record
from ...paths import FilePath, resolve
from ...tree import adopted
from .backend import H5py


class Hdf5(Format):
    """A group for each record, and a dataset for each tensor. It is read and written whole."""

    def read(self, path: FilePath, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
        """One chunk."""
        yield Chunk(_read_tree(path, cls, options), ValidationOptions())

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """All rows at once."""
        self.save(path, joined(records, options.batch), options)

    def load(self, path: FilePath, cls: Any, options: ReadOptions) -> Record:
        """No dtype is converted."""
        tree = _read_tree(path, cls, options)
        record: Record = adopted(cls, tree, tree._batch, str(path))
        return record

    def save(self, path: FilePath, record: Record, options: WriteOptions) -> None:
        """As `to_h5` does."""
        if checked_layout(options.layout) == "rows":
            raise ValueError("an HDF5 file has no packed rows; name it .safetensors")
        H5py().write(path, plan_record(record), {})


def _read_tree(path: FilePath, cls: Any, options: ReadOptions) -> Tree:
    """Where neither file nor class gives a batch size, a length that all datasets share does."""
    tree, schema = read_tree(H5py(), resolve(path), cls, Request(keys=options.keys)), cls._schema
    if tree.batched:
        return tree
    is_implied = schema is not None and schema.implied_batch(tree._data) is not None
    batch = batch_of(cls, tree) if is_implied else (shared_start(tree) or ())[:1]
    return Tree(tree._data, batch, undeclared=tree.undeclared)
