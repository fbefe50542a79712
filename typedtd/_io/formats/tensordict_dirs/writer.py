"""Writing a tensordict directory: first a plan of every file, which may refuse, then the files."""

from __future__ import annotations

import errno
import json
import os
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...._base.errors import FileFormatError, brief, gather, mismatch
from ...._base.torch import has_storage
from ...._leaves import Branch, Ragged, Rows, Shape, describe
from ...._leaves.rows import map_rows, renest
from ...._record import Record
from ...maps import map_of
from ...outgoing import each_leaf, storable
from ...paths import FilePath, local
from ...recordfile.safetensors import blocks
from ...tree import is_text, to_json
from . import layout
from .files import Files
from .swap import replacing_directory, sync_directory

Plan: TypeAlias = dict[str, "Plan | bytes | list[Tensor]"]
"""By name: a directory, a file's content, or the tensors that lie end to end in a file."""

_MAX_NAME = 255
_OWN_FILES = (layout.META, layout.PICKLED_FIELDS, layout.PICKLED_ROWS, layout.PICKLED_TYPES)
_MODULES = {"TensorDict": "_td", "LazyStackedTensorDict": "_lazy"}
_ELSEWHERE = "Use a safetensors file"


def write(record: Record, path: FilePath) -> None:
    """Save a record for tensordict to load. The old save survives any failure.

    What the format cannot hold without a pickle is refused before the disk is touched.
    """
    record._check_deeply()
    plan = _record(record, 0)[1]
    target = Path(os.path.realpath(local(path)))  # through a link, not over it
    _check_not_mapped_from(record, target)
    _check_replaceable(target)
    with replacing_directory(target) as draft:
        _create(draft, plan)
        _check_replaceable(target)


def _check_not_mapped_from(record: Record, target: Path) -> None:
    for tensor in filter(has_storage, record._tensors()):
        mapped = map_of(tensor.untyped_storage())
        if mapped and Path(os.path.realpath(mapped.path)).is_relative_to(target):
            raise ValueError(
                f"{target}: this record is mapped from it, so its writes are there already, and "
                "replacing the directory would lose later ones. Save it elsewhere"
            )


def _check_replaceable(target: Path) -> None:
    """Replacing deletes, so the target may hold nothing but a save."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    try:
        is_save = str(Files(target).json(target / layout.META).get("_type")).startswith("<class ")
    except FileFormatError:
        is_save = False
    if not is_save:
        raise FileExistsError(errno.EEXIST, "only a tensordict save is replaced", str(target))
    for directory, _, names in os.walk(target):
        for name in names:
            if name not in _OWN_FILES and not name.endswith(layout.DATA):
                cause = "replacing the save would delete a file that is not part of it"
                raise FileExistsError(errno.EEXIST, cause, str(Path(directory, name)))


def _create(directory: Path, plan: Plan) -> None:
    for name, content in plan.items():
        if isinstance(content, dict):
            (directory / name).mkdir()
            _create(directory / name, content)
            continue
        # Exclusive, as on some systems two names that differ in case are one file.
        with (directory / name).open("xb") as file:
            if isinstance(content, bytes):
                file.write(content)
            else:
                file.writelines(block for tensor in content for block in blocks(tensor))
            file.flush()
            os.fsync(file.fileno())
    sync_directory(directory)


def _node(kind: str, members: dict[str, Any], plan: Plan) -> tuple[str, Plan]:
    meta = members | {"_type": f"<class 'tensordict.{_MODULES.get(kind, 'tensorclass')}.{kind}'>"}
    if "_is_non_tensor" not in members:
        meta |= {"_format_version": layout.VERSION, "_class": f"tensordict:{kind}"}
    text = json.dumps(meta).encode()
    if len(text) > layout.MAX_META:
        raise mismatch(f"at most {layout.MAX_META:,} bytes of JSON", f"{len(text):,}", _ELSEWHERE)
    return kind, {**plan, layout.META: text}


def _record(record: Any, depth: int) -> tuple[str, Plan]:
    if record._as_stored() is not record:
        hint = "Call to_padded_tensor() or flatten() first"
        raise mismatch("a batch without a ragged dimension", describe(record), hint)
    if record._members:
        return _stack(record, depth)
    plan: Plan = {}

    def add(key: str, leaf: Any) -> dict[str, Any]:
        if key in layout.NODE_KEYS or not is_text(key):
            raise mismatch("a key that tensordict can store", brief(key), "Rename it")
        member, files = _entry(layout.escaped(key), leaf, record._batch, depth)
        for name in files:
            _check_name(name, plan)
        plan.update(files)
        return member

    members: dict[str, Any] = each_leaf(record, add, depth)
    members |= {"shape": record._batch, "device": "cpu"}
    return _node("TensorDict", members | ({"_names": record._names} if record._names else {}), plan)


def _check_name(name: str, plan: Plan) -> None:
    if name in plan or name == layout.META:
        raise mismatch("a file name of its own", f"{name!r}, which is taken", "Rename it")
    if (size := len(name.encode())) > _MAX_NAME:
        raise mismatch(f"a file name of at most {_MAX_NAME} bytes", str(size), "Rename it")


def _stack(stack: Any, depth: int) -> tuple[str, Plan]:
    dim, numbered = stack._data.dim, [(str(at), m) for at, m in enumerate(stack._members)]
    plan: Plan = gather(numbered, lambda _, m: _record(m, depth + 1)[1], type(stack).__name__)
    members = {"stack_dim": dim, "stack_dim_name": stack._all_names()[dim]}
    return _node("LazyStackedTensorDict", members, plan)


def _entry(stem: str, leaf: Any, batch: Shape, depth: int) -> tuple[dict[str, Any], Plan]:
    """An entry's member of meta.json, and its files."""
    if isinstance(leaf, Branch):
        kind, plan = _record(leaf, depth + 1)
    elif isinstance(leaf, Ragged) and leaf.partition.batch:
        return _nested(stem, leaf)
    elif leaf._kind == "unbatched":
        raise mismatch("a tensor with the batch's dimensions", describe(leaf), _ELSEWHERE)
    elif leaf._numeric:
        tensor = storable(leaf._read())
        files: Plan = {stem + layout.DATA: [tensor]} if tensor.numel() else {}
        return _member(tensor, tuple(tensor.shape), nested=False), files
    else:
        kind, plan = _values(leaf, batch)
    return {"type": kind}, {stem: plan}


def _member(tensor: Tensor, shape: Shape, *, nested: bool) -> dict[str, Any]:
    if str(tensor.dtype) not in layout.DTYPES:
        raise mismatch("a dtype that tensordict can store", describe(tensor), _ELSEWHERE)
    return {"device": "cpu", "shape": shape, "dtype": str(tensor.dtype), "is_nested": nested}


def _nested(stem: str, leaf: Ragged) -> tuple[dict[str, Any], Plan]:
    if len(leaf.partition.batch) > 1:
        raise mismatch("one batch dimension", describe(leaf), "Call flatten() first")
    values = storable(leaf.values)
    if not values.numel():  # tensordict cannot load a nested tensor that has no file
        raise mismatch("a ragged field with some elements", describe(leaf), _ELSEWHERE)
    lengths = leaf.partition.lengths()
    shapes = torch.tensor([size or 0 for size in leaf.row_shape()], device="cpu").repeat(
        len(lengths), 1
    )
    shapes[:, leaf.axis] = lengths
    rows = [row.detach() for row in leaf.rows()] if leaf.axis else [values]
    files: Plan = {stem + layout.DATA: rows, stem + layout.SHAPES: [shapes]}
    return _member(values, tuple(shapes.shape), nested=True), files


def _values(leaf: Any, batch: Shape) -> tuple[str, Plan]:
    if isinstance(leaf, Rows) and leaf.shape:
        shape = tuple(leaf.shape)
        if shape != (batch or shape[:1]):  # the rank is not stored
            raise mismatch(f"one value per row of {list(batch)}", describe(leaf), _ELSEWHERE)
        data = renest(map_rows(lambda item: to_json(item, leaf._type), leaf._flat(), shape), shape)
        return _node("NonTensorStack", {"stack_dim": 0, "device": None, "data": data}, {})
    data = to_json(leaf._export(), leaf._type)
    kind = "MetaData" if leaf._kind == "metadata" else "NonTensorData"
    return _node(kind, {"data": data, "_metadata": None, "_is_non_tensor": True}, {})
