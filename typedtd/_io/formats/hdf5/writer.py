"""Writing an HDF5 file: first a plan of every group and dataset, which may refuse."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...._base.dtypes import dtype_name
from ...._base.errors import ValidationError, brief, mismatch
from ...._base.libraries import library
from ...._leaves import Branch, Ragged, Rows, Shape, Tree
from ...._leaves.rows import map_rows
from ...._record import Record
from ...._schema import RecordSpec, Schema, spec_of
from ...._values import ValueType
from ...atomic import replacing
from ...doubts import check_trusted
from ...outgoing import each_leaf, storable
from ...paths import FilePath
from ...recordfile.seal import check_not_open
from ...tree import is_text, to_array
from .. import check_name
from .layout import BITS, NOTE_KEY, VERSION, VERSION_KEY
from .spilling import Spilling

_SLAB = 1 << 24


class _Node(NamedTuple):
    note: dict[str, Any]
    content: Any
    """A dataset's array, or a group's nodes by key."""


def write(record: Record, path: FilePath, options: dict[str, Any]) -> None:
    """Save a record. `options` are those of h5py's `create_dataset`."""
    h5py = library("h5py")
    if unsafe := options.keys() & {"dtype", "shape", "scaleoffset", "external"}:
        raise TypeError(f"to_h5 stores tensors as they are, so it takes no {min(unsafe)}")
    check_name(path, "hdf5")
    check_not_open(path)
    check_trusted(record)
    record._check_deeply()
    root = _record(record, record._schema, 0)
    with (
        replacing(path) as draft,
        Spilling(draft.fileno()).holding_errors() as disk,
        h5py.File(disk, "w", track_order=True) as file,
    ):
        file.attrs[VERSION_KEY] = VERSION
        _fill(file, root, options, disk)


def _fill(item: Any, node: _Node, options: dict[str, Any], disk: Spilling) -> None:
    item.attrs[NOTE_KEY] = json.dumps(node.note, separators=(",", ":"))
    for key, child in node.content.items() if isinstance(node.content, dict) else ():
        name, data = _name(key, node.content), child.content
        if isinstance(data, dict):
            made = item.create_group(name, track_order=True)
        elif data.ndim and data.size:
            filters = {"fletcher32": data.dtype.kind in "biufc"} | options
            made = item.create_dataset(name, data.shape, data.dtype, **filters)
            _copy(data, made, disk)
        else:  # HDF5 has no filters for scalars, and no chunks for empty datasets
            made = item.create_dataset(name, data=data)
        _fill(made, child if name == key else _Node(child.note | {"key": key}, data), options, disk)


def _copy(data: Any, dataset: Any, disk: Spilling) -> None:
    """Whole chunks at a time, so that a full disk ends it before much has gone to memory."""
    unit = dataset.chunks[0] if dataset.chunks else 1
    step = unit * max(1, _SLAB // data[:unit].nbytes)
    for start in range(0, len(data), step):
        dataset[start : start + step] = data[start : start + step]
        disk.check()


def _name(key: str, keys: dict[str, Any]) -> str:
    """The key itself wherever HDF5 allows it."""
    if key not in ("", ".") and not re.search("[/\0]", key):
        return key
    name = re.sub("[/\0%.]", lambda match: f"%{ord(match[0]):02X}", key) or "%"
    while name in keys:
        name += "%"
    return name


def _record(record: Branch, declared: Schema | None, depth: int) -> _Node:
    """`declared` is the schema that a reader will expect here."""
    branch, fields = record._as_stored(), declared.fields if declared else {}

    def child(key: str, leaf: Any) -> _Node:
        if not is_text(key):
            raise mismatch("a key that UTF-8 can spell", brief(key))
        if not isinstance(leaf, Branch):
            return _leaf(leaf)
        spec = spec_of(declared, key)
        schema = spec.cls._schema if isinstance(spec, RecordSpec) else leaf._schema
        return _record(leaf, schema, depth + 1)

    optional = {
        "names": branch._names,
        "version": declared and declared.version,
        "riders": declared and [key for key in branch._data if key not in fields],
        "unset": [key for key in fields if key not in branch._data],
    }
    note = {"kind": "record", "batch": branch._batch} | {k: v for k, v in optional.items() if v}
    if isinstance(branch, Tree) and branch.ragged is not None:
        note["ragged"] = branch.ragged
    elif -1 in branch._batch:
        raise mismatch("members of one batch size", str(list(branch._batch)), "Call densify()")
    return _Node(note, each_leaf(branch, child, depth))


def _leaf(leaf: Any) -> _Node:
    if isinstance(leaf, Ragged):
        parts = {"values": leaf.values, "offsets": leaf.partition.offsets.long()}
        note = {"kind": "ragged", "batch": leaf.partition.batch, "axis": leaf.axis}
        return _Node(note, {name: _tensor("tensor", part) for name, part in parts.items()})
    if leaf._numeric:
        return _tensor(leaf._kind, leaf._payload())
    if isinstance(leaf, Rows):
        return _values("rows", leaf._flat(), tuple(leaf.shape), leaf._type)
    return _values(leaf._kind, [leaf.data], (), leaf._type)


def _tensor(kind: str, tensor: Tensor) -> _Node:
    tensor = storable(tensor)
    try:
        return _Node({"kind": kind}, to_array(tensor))
    except ValidationError:
        bits = tensor.resolve_conj().resolve_neg().view(BITS[tensor.itemsize])
        return _Node({"kind": kind, "dtype": dtype_name(tensor.dtype)}, to_array(bits))


def _values(kind: str, values: list[Any], shape: Shape, declared: ValueType) -> _Node:
    plain = all(is_text(value) and "\0" not in value for value in values)

    def text(value: Any) -> Any:
        declared.check(value)  # its owner may have changed it since it came in
        return value if plain else json.dumps(declared.store(value), separators=(",", ":"))

    strings = np.array(map_rows(text, values, shape), library("h5py").string_dtype())
    return _Node({"kind": kind, "encoding": "text" if plain else "json"}, strings.reshape(shape))
