"""Reading an HDF5 file, whoever wrote it. No other file is opened, and nothing is unpickled."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...._base.dtypes import BY_NAME
from ...._base.errors import FileFormatError, ValidationError, brief
from ...._base.keys import MAX_DEPTH
from ...._base.libraries import library
from ...._leaves import (
    DenseNode,
    Node,
    ObjectsNode,
    RaggedNode,
    Shape,
    SharedTensorNode,
    SharedValueNode,
    Tree,
    as_leaf,
    form_of,
)
from ...._leaves.dense import to_tensor
from ...._leaves.nodes import REPEATED
from ...._leaves.ops import common_start
from ...._leaves.partition import Partition
from ...._leaves.rows import renest
from ...._record import BatchSize, Record, batch_of, to_batch, to_names
from ...._schema import Schema, Spec, nested_schema, spec_of
from ...._values import ANY
from ...damage import Damage, parse_json, parse_shape
from ...paths import FilePath, local
from ...tree import check_depth, to_tree
from . import BITS, NOTE_KEY, VERSION, VERSION_KEY

_THEIRS = "__tensordict"  # the start of the attributes that tensordict keeps for itself


def read(path: FilePath, schema: Schema | None, group: str) -> Tree:
    """A group's entries, in memory, with values decoded by the types that `schema` declares."""
    h5py, reader = library("h5py"), _GroupReader(local(path))
    with open(path, "rb"):  # noqa: PTH123 (for the usual errors, where h5py has its own)
        pass
    with reader.blaming(""), h5py.File(path, "r") as file:
        version = _attribute_value(file.attrs.get(VERSION_KEY, VERSION))
        if version != VERSION:
            raise Damage(
                f"its format version is {brief(version)}, and this typedtd reads version {VERSION}"
            )
        item = file
        for name in filter(None, group.split("/")):
            item = _child(item, name)
        if not isinstance(item, h5py.Group):
            raise Damage(f"{brief(group)} is not a group")
        return reader.read_group(item, _note(item), schema, 0)


class _GroupReader:
    """One reading of a file."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._groups: set[Any] = set()

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Name the file and the item. h5py reports damage with many built-in exceptions."""
        try:
            yield
        except FileFormatError:
            raise
        except (Damage, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise FileFormatError(f"{self._path}: {name and name + ': '}{error}") from None

    def read_group(
        self, group: Any, note: dict[str, Any], schema: Schema | None, depth: int
    ) -> Tree:
        check_depth(depth, "groups")
        if group.id in self._groups:  # links could otherwise loop, or multiply the work
            raise Damage("it is a second link to a group")
        self._groups.add(group.id)
        entries: dict[str, Node | Tree] = {}
        attributes = self._read_attributes(group, "")
        for name in group:
            with self.blaming(f"{group.name.rstrip('/')}/{name}"):
                item = _child(group, name)
                if isinstance(item, library("h5py").Datatype):  # a name for a type, with no data
                    attributes |= self._read_attributes(item, f"{name}@")
                    continue
                own = _note(item)
                key = own.get("key", name)
                if not isinstance(key, str) or key in entries:
                    raise Damage(f"its key {brief(key)} is not a string, or is taken")
                entries[key] = self._read_item(item, own, spec_of(schema, key), depth)
                if not isinstance(item, library("h5py").Group):
                    attributes |= self._read_attributes(item, f"{key}@")
        beside = {f"@{key}" if key in entries else key: value for key, value in attributes.items()}
        return _tree(entries | beside, note, list(beside))

    def _read_attributes(self, item: Any, prefix: str) -> dict[str, Node]:
        """What others have attached to an item, as metadata."""
        found: dict[str, Node] = {}
        for name in item.attrs:
            if name not in (NOTE_KEY, VERSION_KEY) and not name.startswith(_THEIRS):
                try:
                    found[prefix + name] = SharedValueNode(_attribute_value(item.attrs[name]))
                except TypeError as error:
                    place = f"{self._path}: the attribute {name!r} of {item.name}"
                    warnings.warn(f"{place} is left out, as {error}", stacklevel=2)
        return found

    def _read_item(
        self, item: Any, note: dict[str, Any], spec: Spec | None, depth: int
    ) -> Node | Tree:
        kind = note.get("kind")
        if isinstance(item, library("h5py").Group) and kind in (None, "record"):
            return self.read_group(item, note, nested_schema(spec), depth + 1)
        if kind is None:
            return _foreign_node(_array_of(item), spec)
        form = form_of(kind) if isinstance(kind, str) else None
        if form is DenseNode:
            return DenseNode(_tensor(item), kind)
        if form is SharedTensorNode:
            return SharedTensorNode(_tensor(item), kind)
        if form is RaggedNode:
            return _ragged(item, note)
        if form is None:
            raise Damage(f"it cannot be of the kind {brief(kind)}")
        return _values(item, note, spec)


def _child(group: Any, name: str) -> Any:
    h5py = library("h5py")
    link = group.get(name, getlink=True) if isinstance(group, h5py.Group) else None
    if link is None:
        raise Damage(f"it has no {brief(name)}")
    for _ in range(MAX_DEPTH):
        if not isinstance(link, h5py.SoftLink):
            break
        # A step at a time, as HDF5 would follow a path through a link to another file.
        *steps, name = [step for step in link.path.split("/") if step] or ["."]
        group = group.file if link.path.startswith("/") else group
        for step in steps:
            group = _hard_child(group, step, group.get(step, getlink=True))
        link = group.get(name, getlink=True)
    return _hard_child(group, name, link)


def _hard_child(group: Any, name: str, link: Any) -> Any:
    if not isinstance(link, library("h5py").HardLink):
        raise Damage("it is a link that leads to another file, or to no data")
    return group[name]


def _note(item: Any) -> dict[str, Any]:
    """What we wrote about an item, or what tensordict did about a group."""
    name = next((name for name in (NOTE_KEY, f"{_THEIRS}__") if name in item.attrs), None)
    note = {} if name is None else parse_json(item.attrs[name], f"its attribute {name}")
    if not isinstance(note, dict):
        raise Damage(f"its attribute {name} is not a JSON object")
    if name != NOTE_KEY and "batch_size" in note:
        return {"batch": note["batch_size"], "names": note.get("names")}
    return note if name == NOTE_KEY else {}


def _tree(entries: dict[str, Node | Tree], note: dict[str, Any], attributes: list[str]) -> Tree:
    batch = parse_shape(note.get("batch"), "the batch size") if note else None
    ragged = parse_shape(note["ragged"], "a ragged batch") if "ragged" in note else None
    full = (*(batch or ()), *(() if ragged is None else (-1, *ragged)))
    undeclared, unset, version = (
        note.get("riders", []),
        note.get("unset", []),
        note.get("version", 0),
    )
    if type(version) is not int or not all(
        isinstance(keys, list) and all(isinstance(key, str) for key in keys)
        for keys in (undeclared, unset)
    ):
        raise Damage(f"its attribute {NOTE_KEY} is damaged: {brief(note)}")
    names = to_names(note.get("names"), full)
    undeclared = [*undeclared, *attributes]
    return to_tree(
        entries, batch, names, undeclared=undeclared, unset=unset, version=version, ragged=ragged
    )


def _tensor(dataset: Any) -> Tensor:
    tensor, name = _numbers(_array_of(dataset)), _note(dataset).get("dtype")
    if name is None:
        return tensor
    if name not in BY_NAME or name[0] == "q" or BITS.get(BY_NAME[name].itemsize) != tensor.dtype:
        raise Damage(f"it does not hold the bits of {brief(name)}")
    return tensor.view(BY_NAME[name])


def _ragged(group: Any, note: dict[str, Any]) -> RaggedNode:
    values, offsets = _tensor(_child(group, "values")), _tensor(_child(group, "offsets"))
    batch, axis = parse_shape(note.get("batch"), "the batch size"), note.get("axis")
    if type(axis) is not int or not 0 <= axis < values.ndim:
        raise Damage(f"it has no axis {brief(axis)}")
    if offsets.dtype is not torch.int64 or offsets.shape != (math.prod(batch) + 1,):
        raise Damage(f"its offsets do not fit the batch size {list(batch)}")
    if offsets[[0, -1]].tolist() != [0, len(values)] or (offsets[1:] < offsets[:-1]).any():
        raise Damage(f"its offsets do not cover its {len(values)} values in order")
    return RaggedNode(values, Partition(offsets, batch), axis, note["kind"])


def _values(dataset: Any, note: dict[str, Any], spec: Spec | None) -> Node:
    array, encoding = _array_of(dataset), note.get("encoding")
    if not _is_string(array) or encoding not in ("text", "json"):
        raise Damage(f"it does not hold strings of the encoding {brief(encoding)}")
    items = _texts(array)
    if encoding == "json":
        declared = getattr(spec, "type", ANY)
        items = [declared.restore(parse_json(item, "a value")) for item in items]
    if form_of(note["kind"]) is ObjectsNode:
        return ObjectsNode(items, array.shape, kind=note["kind"])
    if array.ndim:
        raise Damage("it holds several values, and not one")
    return SharedValueNode(items[0], kind=note["kind"])


# The batch size of a file that may not state one


def framed(
    cls: type[Record], tree: Tree, batch_size: BatchSize | None, auto: bool, batch_dims: int | None
) -> tuple[Tree, Shape]:
    """The tree under the batch size that the caller asks for, or the file or class implies."""
    if batch_size is not None:
        batch = to_batch(batch_size)
    elif auto or batch_dims is not None:
        batch = (_shared_start(tree) or ())[:batch_dims]
    else:
        return tree, batch_of(cls, tree)
    return (_resized(tree, tree._batch, batch) if tree.batched else tree), batch


def _shared_start(tree: Tree) -> Shape | None:
    shared = None
    for entry in tree._data.values():
        shape = _shared_start(entry) if isinstance(entry, Tree) else as_leaf(entry)._extent()
        if shape is not None:
            shared = shape if shared is None else common_start(shared, shape)
    return shared


def _resized(tree: Tree, old: Shape, batch: Shape) -> Tree:
    """Nested records that had the root's batch size follow it; longer ones keep theirs."""
    if old == batch or not tree.batched or tree._batch != old:
        return tree
    entries = {
        key: _resized(entry, old, batch) if isinstance(entry, Tree) else entry
        for key, entry in tree._data.items()
    }
    names = tree.names and (*tree.names, *[None] * len(batch))[: len(batch)]
    kept = {name: getattr(tree, name) for name in ("undeclared", "unset", "version", "ragged")}
    return Tree(entries, batch, names, **kept)


# HDF5's own types


def _array_of(dataset: Any) -> NDArray[Any]:
    """All of a dataset, which has to lie in its own file."""
    if not isinstance(dataset, library("h5py").Dataset):
        raise Damage("it is not a dataset")
    if dataset.is_virtual or dataset.external:
        raise Damage("its data lies in other files, which are not opened")
    if dataset.shape is None:
        raise Damage("it has neither a shape nor data")
    return dataset[...]  # type: ignore[no-any-return]


def _numbers(array: NDArray[Any]) -> torch.Tensor:
    """An array as a tensor of the same dtype."""
    try:
        return to_tensor(array)
    except ValidationError:
        raise Damage(f"its type {array.dtype} is neither text nor one that torch has") from None


def _texts(array: NDArray[Any], keep_bytes: bool = False) -> list[Any]:
    """The strings of an array, in order. Those that are not UTF-8 stay bytes."""
    items = array.reshape(-1).tolist()
    try:
        return [i.decode() if isinstance(i, bytes) and not keep_bytes else i for i in items]
    except UnicodeDecodeError:
        return items  # type: ignore[no-any-return]


def _is_string(array: NDArray[Any]) -> bool:
    """Whether an array holds strings, of fixed or varying length."""
    return array.dtype.kind == "U" or library("h5py").check_string_dtype(array.dtype) is not None


def _foreign_node(array: NDArray[Any], spec: Any) -> Node | Tree:
    """A dataset that we did not write. A declared field says which form it has."""
    if names := array.dtype.names:
        schema = nested_schema(spec)
        nodes = {name: _foreign_node(array[name], spec_of(schema, name)) for name in names}
        return to_tree(nodes, None)
    form = spec and form_of(spec.kind)
    holds_objects = form in (ObjectsNode, SharedValueNode)
    if _is_string(array):
        items = _texts(array, holds_objects and spec.type.hint is bytes)
    elif (inner := library("h5py").check_vlen_dtype(array.dtype)) is not None:
        return _foreign_ragged(array, inner)
    elif holds_objects:
        items = _numbers(array).reshape(-1).tolist()
    else:
        return DenseNode(_numbers(array))
    if form is SharedValueNode:
        return SharedValueNode(renest(items, array.shape))
    if array.ndim:
        return ObjectsNode(items, array.shape)
    return SharedValueNode(items[0], kind=REPEATED)


def _foreign_ragged(array: NDArray[Any], dtype: Any) -> RaggedNode:
    rows = array.reshape(-1).tolist()
    lengths = torch.tensor([len(row) for row in rows], dtype=torch.int64, device="cpu").view(
        array.shape
    )
    values = _numbers(np.concatenate([np.empty(0, dtype), *rows]))
    return RaggedNode(values, Partition.of(lengths), 0)


def _attribute_value(value: Any) -> Any:
    """An attribute as Python numbers, strings and lists."""
    if isinstance(value, library("h5py").Empty):
        return None
    array = np.asarray(value)
    if array.dtype.kind in "biufc":
        return array.tolist()
    if array.dtype.kind in "OSU" and all(isinstance(item, (str, bytes)) for item in array.flat):
        return renest(_texts(array), array.shape)
    raise TypeError(f"its type is {array.dtype}")
