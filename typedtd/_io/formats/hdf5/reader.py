"""Reading an HDF5 file, whoever wrote it. No other file is opened, and nothing is unpickled."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...._base.dtypes import BY_NAME
from ...._base.errors import FileFormatError, brief
from ...._base.keys import MAX_DEPTH
from ...._base.libraries import library
from ...._leaves import Entry, MetaData, Ragged, Repeated, Rows, Tree, UnbatchedLeaf
from ...._leaves.partition import Partition
from ...._record import to_names
from ...._schema import Schema, Spec, nested_schema, spec_of
from ...._values import ANY
from ...paths import FilePath, local
from ...recordfile.safetensors import Damage, parse_json, parse_shape
from .datasets import array_of, attribute_value, foreign_entry, is_string, numbers, texts
from .layout import BITS, NOTE_KEY, VERSION, VERSION_KEY

_THEIRS = "__tensordict"  # the start of the attributes that tensordict keeps for itself


def read(path: FilePath, schema: Schema | None, group: str) -> Tree:
    """A group's entries, in memory, with values decoded by the types that `schema` declares."""
    h5py, reader = library("h5py"), _Reader(local(path))
    with open(path, "rb"):  # noqa: PTH123 (for the usual errors, where h5py has its own)
        pass
    with reader.blaming(""), h5py.File(path, "r") as file:
        version = attribute_value(file.attrs.get(VERSION_KEY, VERSION))
        if version != VERSION:
            raise Damage(
                f"its format version is {brief(version)}, and this typedtd reads version {VERSION}"
            )
        item = file
        for name in filter(None, group.split("/")):
            item = _child(item, name)
        if not isinstance(item, h5py.Group):
            raise Damage(f"{brief(group)} is not a group")
        return reader.record(item, _note(item), schema, 0)


class _Reader:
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

    def record(self, group: Any, note: dict[str, Any], schema: Schema | None, depth: int) -> Tree:
        if depth >= MAX_DEPTH:
            raise Damage(f"its groups nest more than {MAX_DEPTH} levels deep")
        if group.id in self._groups:  # links could otherwise loop, or multiply the work
            raise Damage("it is a second link to a group")
        self._groups.add(group.id)
        entries: dict[str, Entry] = {}
        attributes = self._attributes(group, "")
        for name in group:
            with self.blaming(f"{group.name.rstrip('/')}/{name}"):
                item = _child(group, name)
                own = _note(item)
                key = own.get("key", name)
                if not isinstance(key, str) or key in entries:
                    raise Damage(f"its key {brief(key)} is not a string, or is taken")
                entries[key] = self._entry(item, own, spec_of(schema, key), depth)
                if not isinstance(item, library("h5py").Group):
                    attributes |= self._attributes(item, f"{key}@")
        beside = {f"@{key}" if key in entries else key: value for key, value in attributes.items()}
        return _tree(entries | beside, note, list(beside))

    def _attributes(self, item: Any, prefix: str) -> dict[str, Entry]:
        """What others have attached to an item, as metadata."""
        found = {}
        for name in item.attrs:
            if name not in (NOTE_KEY, VERSION_KEY) and not name.startswith(_THEIRS):
                try:
                    found[prefix + name] = MetaData(attribute_value(item.attrs[name]))
                except TypeError as error:
                    place = f"{self._path}: the attribute {name!r} of {item.name}"
                    warnings.warn(f"{place} is left out, as {error}", stacklevel=2)
        return found

    def _entry(self, item: Any, note: dict[str, Any], spec: Spec | None, depth: int) -> Entry:
        kind = note.get("kind")
        if isinstance(item, library("h5py").Group) and kind in (None, "record"):
            return self.record(item, note, nested_schema(spec), depth + 1)
        if kind is None:
            return foreign_entry(array_of(item), spec)
        if kind == "tensor":
            return _tensor(item)
        if kind == "unbatched":
            return UnbatchedLeaf(_tensor(item))
        if kind == "ragged":
            return _ragged(item, note)
        if kind in ("rows", "metadata", "repeated"):
            return _values(item, note, spec)
        raise Damage(f"it cannot be of the kind {brief(kind)}")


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


def _tree(entries: dict[str, Entry], note: dict[str, Any], attributes: list[str]) -> Tree:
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
    return Tree(
        entries, batch, names, undeclared=undeclared, unset=unset, version=version, ragged=ragged
    )


def _tensor(dataset: Any) -> Tensor:
    tensor, name = numbers(array_of(dataset)), _note(dataset).get("dtype")
    if name is None:
        return tensor
    if name not in BY_NAME or name[0] == "q" or BITS.get(BY_NAME[name].itemsize) != tensor.dtype:
        raise Damage(f"it does not hold the bits of {brief(name)}")
    return tensor.view(BY_NAME[name])


def _ragged(group: Any, note: dict[str, Any]) -> Ragged:
    values, offsets = _tensor(_child(group, "values")), _tensor(_child(group, "offsets"))
    batch, axis = parse_shape(note.get("batch"), "the batch size"), note.get("axis")
    if type(axis) is not int or not 0 <= axis < values.ndim:
        raise Damage(f"it has no axis {brief(axis)}")
    if offsets.dtype is not torch.int64 or offsets.shape != (math.prod(batch) + 1,):
        raise Damage(f"its offsets do not fit the batch size {list(batch)}")
    if offsets[[0, -1]].tolist() != [0, len(values)] or (offsets[1:] < offsets[:-1]).any():
        raise Damage(f"its offsets do not cover its {len(values)} values in order")
    return Ragged(values, Partition(offsets, batch), axis)


def _values(dataset: Any, note: dict[str, Any], spec: Spec | None) -> Entry:
    array, encoding = array_of(dataset), note.get("encoding")
    if not is_string(array) or encoding not in ("text", "json"):
        raise Damage(f"it does not hold strings of the encoding {brief(encoding)}")
    items = texts(array)
    if encoding == "json":
        declared = getattr(spec, "type", ANY)
        items = [declared.restore(parse_json(item, "a value")) for item in items]
    if note["kind"] == "rows":
        return Rows._of(items, array.shape)
    if array.ndim:
        raise Damage("it holds several values, and not one")
    return (MetaData if note["kind"] == "metadata" else Repeated)(items[0])
