"""Reading the single files that tensordict writes. No class that one names is imported."""

from __future__ import annotations

import contextlib
import io
import math
import os
from typing import Any

import torch
from torch import Tensor

from ...._base.errors import ValidationError, brief
from ...._leaves import (
    Entry,
    ObjectsNode,
    RaggedNode,
    Shape,
    SharedTensorNode,
    SharedValueNode,
    from_node,
)
from ...._leaves.nodes import REPEATED
from ...._leaves.partition import Partition
from ...._record import Record, new, to_names, traits_of
from ...._storage.buffers import Place
from ...damage import Damage, blaming, member_of, parse_json, parse_shape
from ...maps import private_storage
from ...paths import FilePath, local
from ...raw import read_at
from ...remote import Remote
from ...tree import check_depth
from ..recordfile.fetched import FetchedFile
from ..recordfile.local import LocalFile
from .names import DTYPES, MAX_META

_OWN_MEMBERS = ("cls", "non_tensors", "leaves", "cls_metadata")
_VALUES, _OFFSETS, _LENGTHS = "<NJT_VALUES>", "<NJT_OFFSETS>", "<NJT_LENGTHS>"


def read_consolidated(path: FilePath) -> Record:
    """What `consolidate(filename)` wrote: tensors, JSON, and its length. It is mapped privately."""
    with io.FileIO(local(path)) as file, blaming(path):
        size = os.fstat(file.fileno()).st_size - 8
        length = int.from_bytes(read_at(file, size, 8), "little") if size > 0 else 0
        if not 0 < length <= min(size, MAX_META):
            raise Damage("it is not a consolidated record, or it is truncated")
        description = parse_json(bytes(read_at(file, size - length, length)), "its description")
        try:
            record = _Consolidated(private_storage(file, size), size - length).entry(description, 0)
        except ValidationError as error:
            raise Damage(str(error.errors[0])) from None
        if not isinstance(record, Record):
            raise Damage("it holds Python values, and not a record")
        return record


def _plain(entries: dict[str, Any], note: Any) -> Record:
    """A record, of a note that has its batch size and names."""
    batch, plain = parse_shape(note.get("batch_size"), "a batch size"), Record._classes.plain
    names = member_of(note, "names", (list, type(None))) or None
    traits = traits_of(to_names(names, batch), None)
    return new(plain, plain._admit(entries, batch), batch, traits)  # type: ignore[no-any-return]


def _repeated(value: Any) -> Entry:
    return from_node(SharedValueNode(value, kind=REPEATED))


def _in_order(parts: dict[str, Any]) -> list[Any]:
    if not parts or parts.keys() != set(map(str, range(len(parts)))):
        raise Damage(f"the members of a stack are {brief(list(parts))}")
    return [parts[str(at)] for at in range(len(parts))]


def _stack_dim(note: Any, rank: int) -> int:
    dim: int = member_of(note, "stack_dim", int)
    if not 0 <= dim <= rank:
        raise Damage(f"its stack_dim is {dim}, and its members have {rank} dimensions")
    return dim


class _Consolidated:
    def __init__(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        self._storage, self._nbytes = storage, nbytes

    def entry(self, node: Any, depth: int) -> Entry:
        check_depth(depth)
        kind, note = member_of(node, "cls", str), member_of(node, "cls_metadata", dict)
        if kind == "NonTensorStack":
            return from_node(self._rows(node, depth))
        entries = self._leaves(member_of(node, "leaves", dict))
        entries |= {key: _repeated(value) for key, (value, _) in _values_in(node).items()}
        entries |= {k: self.entry(v, depth + 1) for k, v in node.items() if k not in _OWN_MEMBERS}
        if "stack_dim" not in note:
            return _plain(entries, note)
        members = _in_order(entries)
        if not isinstance(members[0], Record):
            raise Damage("a lazy stack holds something other than records")
        own, dim = members[0]._all_names(), _stack_dim(note, len(members[0]._batch))
        names = (*own[:dim], note.get("stack_dim_name"), *own[dim:])
        lazy = Record._classes.lazy
        return lazy._from_members(members, dim, to_names(names, (0,) * len(names)))

    def _rows(self, node: Any, depth: int) -> ObjectsNode:
        check_depth(depth)
        parts = {k: self._rows(v, depth + 1) for k, v in node.items() if k not in _OWN_MEMBERS}
        for key, (value, batch) in _values_in(node).items():
            if math.prod(batch) > MAX_META:
                raise Damage(f"a value has the batch size {list(batch)}")
            parts[key] = ObjectsNode([value] * math.prod(batch), batch)
        members = _in_order(parts)
        if any([member.batch != members[0].batch for member in members]):
            raise Damage("the members of a stack of values differ in batch size")
        dim = _stack_dim(node.get("cls_metadata"), len(members[0].batch))
        values = [value for member in members for value in member.values]
        order = torch.arange(len(values), device="cpu").view(len(members), *members[0].batch)
        order = order.movedim(0, dim)
        return ObjectsNode([values[at] for at in order.flatten().tolist()], tuple(order.shape))

    def _leaves(self, leaves: dict[str, Any]) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for key, leaf in leaves.items():
            if key.startswith(_VALUES):
                name = key.removeprefix(_VALUES)
                entries[name] = self._ragged(leaves, name)
            elif not key.startswith((_OFFSETS, _LENGTHS)):
                entries[key] = self._tensor(key, leaf)
        return entries

    def _tensor(self, key: str, leaf: Any) -> Tensor:
        if not (isinstance(leaf, list) and len(leaf) >= 3 and str(leaf[0]) in DTYPES):
            raise Damage(f"the entry of {brief(key)} is {brief(leaf)}")
        dtype, shape, start = DTYPES[leaf[0]], parse_shape(leaf[1], "the shape", key), leaf[2]
        nbytes = math.prod(shape) * dtype.itemsize
        if type(start) is not int or not 0 <= start <= self._nbytes - nbytes:
            raise Damage(f"the data of {brief(key)} lies outside it")
        if start % dtype.itemsize:
            data = Place(torch.uint8, start, (nbytes,), ()).on(self._storage)
            return data.clone().view(dtype).view(shape)
        return Place(dtype, start // dtype.itemsize, shape, ()).on(self._storage)

    def _ragged(self, leaves: dict[str, Any], key: str) -> Entry:
        values, leaf = self._tensor(key, leaves[_VALUES + key]), leaves.get(_OFFSETS + key)
        offsets = self._tensor(key, leaf)
        dim = leaf[5] if len(leaf) > 5 else 1  # type: ignore[index, arg-type]
        lengths = offsets.diff() if offsets.ndim == 1 else offsets
        if _LENGTHS + key in leaves:
            lengths = self._tensor(key, leaves[_LENGTHS + key])
        is_sound = (
            type(dim) is int
            and 0 < dim <= values.ndim
            and {offsets.dtype, lengths.dtype} <= {torch.int32, torch.int64}
            and offsets.shape == (lengths.numel() + 1,) == (*[n + 1 for n in lengths.shape],)
            and bool(((lengths >= 0) & (offsets[:-1] >= 0)).all())
            and bool((lengths <= values.shape[dim - 1] - offsets[:-1]).all())
        )
        if not is_sound:
            raise Damage(f"the offsets of {brief(key)} do not fit its values")
        values, partition = values.movedim(dim - 1, 0), Partition.of(lengths.long())
        has_holes = not offsets.long().equal(partition.offsets) or offsets[-1] != len(values)
        if has_holes:
            spans = zip(offsets.tolist(), lengths.tolist(), strict=False)
            values = torch.cat([values[:0], *[values[at : at + count] for at, count in spans]])
        return from_node(RaggedNode(values, partition, dim - 1))


def _values_in(node: Any) -> dict[str, tuple[Any, Shape]]:
    found = {}
    for key, item in member_of(node, "non_tensors", dict).items():
        if not isinstance(item, list) or len(item) < 2:
            raise Damage(f"the entry of {brief(key)} is {brief(item)}")
        found[key] = item[0], parse_shape(item[1], "the batch size", key)
    return found


def read_safetensors(path: FilePath) -> Record | None:
    """What tensordict's `to_safetensors` wrote, in memory. None for any other safetensors file."""
    opened = FetchedFile(path) if isinstance(path, Remote) else LocalFile(path)
    with contextlib.closing(opened) as file, file.explaining():
        if (text := file.metadata.get("tensordict")) is None:
            return None
        file.keep(file.tensors)
        tensors = {name: file.read(stored, stored.shape) for name, stored in file.tensors.items()}
    return _arranged(tensors, text, path)


def _arranged(tensors: dict[str, Tensor], text: str, path: FilePath) -> Record:
    def record(node: Any, depth: int) -> Record:
        check_depth(depth)
        items = member_of(node, "keys", dict).items()
        dense: Any = _plain({key: entry(key, item, depth) for key, item in items}, node)
        if "stack_dim" not in node:
            return dense  # type: ignore[no-any-return]
        dim = _stack_dim(node, len(dense._batch) - 1)
        members = list(Record._classes.collection.unbind(dense, dim))
        return Record._classes.lazy._from_members(members, dim, dense._names) if members else dense  # type: ignore[no-any-return]

    def entry(key: str, item: Any, depth: int) -> Entry:
        if isinstance(item, dict) and "non_tensor" in item:
            return _repeated(item["non_tensor"])
        if isinstance(item, dict) and "td" in item:
            return record(item["td"], depth + 1)
        if (tensor := tensors.pop(member_of(item, "tensor", str), None)) is None:
            raise Damage(f"the tensor of {brief(key)} is missing")
        return from_node(SharedTensorNode(tensor)) if item.get("unbatched") else tensor

    with blaming(path):
        description = parse_json(text, "its description")
        if member_of(description, "version", int) != 1:
            raise Damage(f"its format version is {description['version']}, and typedtd reads 1")
        try:
            found = record(description.get("root"), 0)
        except ValidationError as error:
            raise Damage(str(error.errors[0])) from None
        if tensors:
            raise Damage(f"its description leaves out {brief(list(tensors))}")
        return found
