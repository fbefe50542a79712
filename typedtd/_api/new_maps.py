"""Adding a tensor to a record that is mapped, and to its directory."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._base.errors import mismatch
from .._base.keys import NestedKey, to_path
from .._io.format import WriteOptions
from .._io.formats.tensordict_dirs.files import DirectoryFiles
from .._io.formats.tensordict_dirs.growing import add_entry
from .._io.formats.tensordict_dirs.names import DATA, escaped
from .._io.formats.tensordict_dirs.reader import content_of
from .._io.mapped_tensors import MemoryMappedTensor, Sizes, is_nested, ragged_axis
from .._io.maps import identity_of, map_under
from .._leaves import RaggedNode, as_leaf, describe, from_node
from .._leaves.partition import Partition
from .._record import Record, new
from .loading import find_directory, homes


def add_zeros(
    record: Any, key: NestedKey, shape: Any, dtype: torch.dtype | None, options: WriteOptions
) -> MemoryMappedTensor:
    """As in `make_memmap`."""
    zero = torch.zeros((), dtype=dtype, device="cpu")
    if not is_nested(shape):
        return _add(record, key, zero.expand(tuple(map(int, shape))), options._replace(blank=True))
    axis, sizes = ragged_axis(shape), shape[0].tolist()
    values = zero.expand(int(shape[:, axis].sum()), *sizes[:axis], *sizes[axis + 1 :])
    leaf = from_node(RaggedNode(values, Partition.of(shape[:, axis]), axis))
    return _add(record, key, leaf, options._replace(blank=True))


def add_tensor(
    record: Any, key: NestedKey, tensor: Tensor, options: WriteOptions
) -> MemoryMappedTensor:
    """As in `make_memmap_from_tensor`."""
    if tensor.is_nested:
        tensor = Record._classes.plain._infer(tensor, (tensor.size(0),))
    return _add(record, key, tensor, options)


def add_storage(
    record: Any,
    key: NestedKey,
    storage: torch.UntypedStorage,
    shape: Sizes,
    dtype: torch.dtype | None,
    options: WriteOptions,
) -> MemoryMappedTensor:
    """As in `make_memmap_from_storage`."""
    dtype = dtype or torch.get_default_dtype()
    tensor: Any = MemoryMappedTensor.from_storage(storage, shape=shape, dtype=dtype)
    entry = Record._classes.plain._infer(tensor, (len(shape),)) if is_nested(shape) else tensor
    _, keys, directory = _destination(record, key)
    if directory is None:
        return _add(record, key, entry, options, copies=False)
    names = [escaped(name) if options.robust_key else name for name in keys]
    file = Path(content_of(DirectoryFiles(directory), directory), *names[:-1], names[-1] + DATA)
    mapped = map_under(as_leaf(entry)._payload())  # type: ignore[arg-type]
    if mapped is None or mapped.identity != identity_of(file):
        found = f"one of {mapped.path}" if mapped else "one in memory"
        raise mismatch(f"a storage that maps {file}", found, "Call make_memmap_from_tensor()")
    return _add(record, key, entry, options)


def _destination(record: Any, key: NestedKey) -> tuple[Any, tuple[str, ...], Path | None]:
    """The innermost record that exists on the way to a key, the keys left, and its directory.

    That is None for a record in a temporary file, which nobody else will open.
    """
    if not Record._classes.collection.is_memmap(record):
        raise mismatch("a record that is mapped", "one in memory", "Call memmap_() first")
    keys, directory = to_path(key), find_directory(record)
    if directory is None and not all([mapped.is_temporary for mapped in record._maps()]):
        hint = "A file has fixed keys; give memmap() a directory"
        raise mismatch("a record that is mapped from a directory", "one in a single file", hint)
    while True:
        if type(record._data) is not dict:
            raise mismatch("a record that holds its own tensors", describe(record))
        if keys[0] not in record._data:
            return record, keys, directory
        if len(keys) == 1 or not isinstance(record._data[keys[0]], Record):
            raise mismatch("a new key", f"{keys[0]!r}, which the record has already")
        if directory is not None:
            files = DirectoryFiles(directory)
            directory = files.find(content_of(files, directory), keys[0])
        record, keys = record._data[keys[0]], keys[1:]


def _add(
    record: Any, key: NestedKey, entry: Any, options: WriteOptions, *, copies: bool = True
) -> MemoryMappedTensor:
    owner, keys, directory = _destination(record, key)

    def nested(leaf: Any) -> Any:
        for name in reversed(keys[1:]):
            leaf = new(Record._classes.plain, {name: leaf}, owner._batch, owner._derived_traits())
        return leaf

    if len(keys) > 1:
        Record._classes.plain._admit({keys[-1]: entry}, owner._batch)
    trial = owner._copy()
    trial._assign(keys[0], nested(entry))  # which refuses what does not fit
    if directory is not None:
        added = add_entry(directory, owner._batch, keys, entry, options._replace(mappable=True))
        leaf = added._find(keys[1:]) if keys[1:] else added
        if (tensor := as_leaf(leaf)._payload()) is not None and (mapped := map_under(tensor)):
            for maps in filter(None, [homes.get(record)]):
                maps.add([mapped])
    else:
        copy = lambda t: MemoryMappedTensor.from_tensor(t, copy_data=not options.blank)  # noqa: E731
        leaf = as_leaf(entry)._map(copy) if copies else entry
    owner._data[keys[0]] = nested(leaf)
    if owner._locked:
        owner._lock()
    return owner._value_at(keys, False)  # type: ignore[no-any-return]
