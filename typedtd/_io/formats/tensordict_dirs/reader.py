"""Reading the nodes of a tensordict directory. No class that it names is imported."""

from __future__ import annotations

import errno
import hashlib
import os
import re
from collections import OrderedDict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...._base.errors import FileFormatError, ValidationError, brief
from ...._base.keys import MAX_DEPTH
from ...._leaves import Entry, MetaData, Repeated, Rows, Shape
from ...._record import Record, new, to_names, traits_of
from ...damage import blaming
from ...paths import FilePath
from ...recordfile.safetensors import Damage, parse_shape
from . import layout
from .files import Files
from .tensors import read_tensor

if TYPE_CHECKING:
    from ...._api.collection import TensorCollection

_TYPE = re.compile(r"<class '(.+)'>")
_OWN_CLASS = re.compile(r"tensordict(?:\.\w+)*[.:](\w+)(?:\[.*\])?")
_CONTAINERS = {cls.__name__: cls for cls in (dict, OrderedDict, list, tuple)}


def is_tensordict_dir(path: FilePath) -> bool:
    """Whether a path is a tensordict save. One with a damaged meta.json counts: `read` explains."""
    if not os.path.lexists(Path(path, layout.META)):
        return False
    try:
        return "_type" in Files(Path(path)).json(Path(path, layout.META))
    except (FileFormatError, OSError):
        return True


def read(
    path: FilePath, *, allow_pickle: bool = False, mmap: bool = False, writable: bool = False
) -> TensorCollection:
    """A tensordict save as a plain record, or a lazy stack of them.

    Args:
        path: The directory.
        allow_pickle: Load values that were pickled, which can run any code.
        mmap: Map the tensors copy-on-write, and do not read them.
        writable: Share the tensors with their files. Otherwise writes to them stay private.
    """
    root = Path(path)
    if not root.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    files = Files(root, allow_pickle=allow_pickle, mmap=mmap, writable=writable)
    return _Nodes(files).record(root, (), 0)  # type: ignore[no-any-return]


class _Nodes:
    """One reading of a tree of directories. `parent` is the batch size that a node starts with."""

    def __init__(self, files: Files) -> None:
        self._files = files

    def record(self, directory: Path, parent: Shape, depth: int) -> Any:
        node = self._node(directory, parent, depth)
        if not isinstance(node, Record):
            raise FileFormatError(f"{directory}: it holds Python values, and not a record")
        return node

    def _node(self, directory: Path, parent: Shape, depth: int) -> Entry:
        self._files.enter(directory)
        meta = self._files.json(directory / layout.META)
        with blaming(directory / layout.META):
            if depth >= MAX_DEPTH:
                raise Damage(f"its records nest more than {MAX_DEPTH} levels deep")
            try:
                return self._by_kind(_kind(meta), directory, meta, parent, depth + 1)
            except ValidationError as error:
                raise Damage(str(error.errors[0])) from None

    def _by_kind(
        self, kind: str, directory: Path, meta: dict[str, Any], parent: Shape, depth: int
    ) -> Entry:
        if kind in ("NonTensorData", "MetaData"):
            fields = meta if "data" in meta else self._pickled_fields(directory)
            if "data" not in fields:
                raise Damage("it has no value")
            return (MetaData if kind == "MetaData" else Repeated)(fields["data"])
        if kind == "NonTensorStack":
            return self._rows(directory, meta, parent)
        if kind == "LazyStackedTensorDict":
            return self._stack(directory, meta, parent, depth)
        if kind == "_SubTensorDict":
            raise Damage("it is a view of another tensordict; save its to_tensordict() instead")
        if kind != "TensorDict" and os.path.lexists(directory / layout.CONTENT):
            return self._tensorclass(directory, meta, parent, depth)
        if kind != "TensorDict" and "shape" not in meta:
            raise Damage(f"the directory {layout.CONTENT} of {brief(meta['_type'])} is missing")
        return self._dict(directory, meta, parent, depth)

    def _dict(self, directory: Path, meta: dict[str, Any], parent: Shape, depth: int) -> Entry:
        batch = parse_shape(meta.get("shape"), "the batch size")
        _check_start(batch, parent)
        _check_nothing_lost(directory, meta)
        entries = {}
        for key, member in meta.items():
            if isinstance(member, dict) and "type" in member:
                entries[key] = self._node(self._files.find(directory, key), batch, depth)
            elif isinstance(member, dict):
                entries[key] = read_tensor(self._files, directory, key, member, batch)
            elif key not in layout.NODE_KEYS and _has_data(self._files, directory, key):
                raise Damage(f"the entry of {brief(key)} is {brief(member)}")
        names = None if "_names" in entries else meta.get("_names")
        if not isinstance(names, (list, type(None))):
            raise Damage(f"its names are {brief(names)}")
        return new(Record._classes.plain, entries, batch, traits_of(to_names(names, batch), None))

    def _stack(self, directory: Path, meta: dict[str, Any], parent: Shape, depth: int) -> Entry:
        dim, name = meta.get("stack_dim"), meta.get("stack_dim_name")
        if type(dim) is not int or dim < 0:
            raise Damage(f"its stack_dim is {brief(dim)}")
        inner = parent[:dim] + parent[dim + 1 :]
        members = [self.record(path, inner, depth) for path in _members(directory)]
        own = members[0]._all_names()
        if dim > len(own):
            raise Damage(f"its stack_dim is {dim}, and its members have {len(own)} dimensions")
        names = to_names((*own[:dim], name, *own[dim:]), (0,) * (len(own) + 1))
        stack = Record._classes.lazy._from_members(members, dim, names)
        _check_start(stack._batch, parent)
        return stack

    def _tensorclass(
        self, directory: Path, meta: dict[str, Any], parent: Shape, depth: int
    ) -> Entry:
        record = self.record(directory / layout.CONTENT, parent, depth)
        fields = {key: value for key, value in meta.items() if key not in layout.NODE_KEYS[2:]}
        if os.path.lexists(directory / layout.PICKLED_FIELDS):
            fields |= self._pickled_fields(directory)
        _add(record, {key: value for key, value in fields.items() if value is not None})
        return record

    def _rows(self, directory: Path, meta: dict[str, Any], parent: Shape) -> Entry:
        data = meta.get("data")
        if data == layout.PICKLED_ROWS:
            path = directory / layout.PICKLED_ROWS
            data = self._files.unpickled(path, self._files.content(path))
        if not isinstance(data, list):
            raise Damage(f"its rows are {brief(data)}")
        return Rows._nested(data, parent or (len(data),))

    def _pickled_fields(self, directory: Path) -> dict[str, Any]:
        path = directory / layout.PICKLED_FIELDS
        content = self._files.content(path)
        fields = self._listed_types(directory, content) or self._files.unpickled(path, content)
        if not isinstance(fields, dict) or not all(isinstance(key, str) for key in fields):
            raise FileFormatError(f"{path}: it holds {brief(fields)}, and not fields by name")
        return fields

    def _listed_types(self, directory: Path, pickled: bytes) -> dict[str, Any] | None:
        """What `from_pytree` pickles is also written by name, and so needs no unpickling."""
        if not os.path.lexists(directory / layout.PICKLED_TYPES):
            return None
        listed = self._files.json(directory / layout.PICKLED_TYPES)
        types, digest = listed.get("types"), hashlib.sha256(pickled).hexdigest()
        if not isinstance(types, dict) or listed.get("pickle_sha256") != digest:
            return None
        classes = {key: _CONTAINERS.get(str(name)) for key, name in types.items()}
        return None if None in classes.values() else classes


def _kind(meta: dict[str, Any]) -> str:
    """The name of the node's class, if it is one of tensordict's own."""
    version, stated = meta.get("_format_version", 0), meta.get("_type")
    if not isinstance(version, dict) and version not in range(layout.VERSION + 1):
        raise Damage(
            f"its format version is {brief(version)}, and this typedtd reads up to {layout.VERSION}"
        )
    if not isinstance(stated, str) or not (named := _TYPE.fullmatch(stated)):
        raise Damage(f"it is not tensordict's: its _type is {brief(stated)}")
    own = _OWN_CLASS.fullmatch(meta["_class"] if isinstance(meta.get("_class"), str) else named[1])
    return own[1] if own else ""


def _check_start(batch: Shape, parent: Shape) -> None:
    if batch[: len(parent)] != parent:
        raise Damage(
            f"its batch size {list(batch)} does not start with its parent's {list(parent)}"
        )


def _has_data(files: Files, directory: Path, key: str) -> bool:
    return any(os.path.lexists(files.find(directory, key, suffix)) for suffix in ("", layout.DATA))


def _check_nothing_lost(directory: Path, meta: dict[str, Any]) -> None:
    for key in layout.OVERWRITTEN_KEYS:
        for name in (key, key + layout.DATA):
            if os.path.lexists(directory / name) and not isinstance(meta.get(key), dict):
                raise Damage(
                    f"it does not list {name}, as tensordict loses an entry with the key {key!r}; "
                    f"remove {name} to load the rest"
                )


def _members(directory: Path) -> list[Path]:
    """The directories of a lazy stack, whose number is not stored."""
    names = {path.name for path in directory.iterdir() if re.fullmatch(r"0|[1-9][0-9]*", path.name)}
    for at in range(max(len(names), 1)):
        if str(at) not in names:
            raise Damage(f"member {at} of the lazy stack is missing")
    return [directory / str(at) for at in range(len(names))]


def _add(record: Any, fields: dict[str, Any]) -> None:
    """Give a new record the values that its tensorclass kept beside it."""
    for member in record._members:
        _add(member, fields)
    for key, value in () if record._members else fields.items():
        if key in record._data:
            raise Damage(f"it has two values for {brief(key)}")
        record._data[key] = Repeated(value)
