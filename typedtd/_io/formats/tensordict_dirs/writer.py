"""Writing a tensordict directory: first a plan of every file, which may refuse, then the files."""

from __future__ import annotations

import errno
import os
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...._base.errors import FileFormatError, brief, mismatch
from ...._base.torch import has_storage
from ...._leaves import (
    DenseNode,
    Node,
    ObjectsNode,
    RaggedNode,
    Shape,
    SharedTensorNode,
    SharedValueNode,
    describe,
)
from ...._leaves.nodes import REPEATED
from ...._leaves.rows import map_rows, renest
from ...._record import Record
from ...._values import json
from ...atomic import sync_directory
from ...maps import map_of
from ...paths import FilePath, local
from ...raw import blocks
from ...tree import RecordNode, is_text, to_json
from .files import (
    DATA,
    DTYPES,
    MAX_META,
    META,
    NODE_KEYS,
    PICKLED_FIELDS,
    PICKLED_ROWS,
    PICKLED_TYPES,
    SHAPES,
    VERSION,
    SaveFiles,
    escaped,
)
from .swap import replacing_directory

Plan: TypeAlias = dict[str, "Plan | bytes | list[Tensor]"]
"""By name: a directory, a file's content, or the tensors that lie end to end in a file."""

_MAX_NAME = 255
_OWN_FILES = (META, PICKLED_FIELDS, PICKLED_ROWS, PICKLED_TYPES)
_MODULES = {"TensorDict": "_td", "LazyStackedTensorDict": "_lazy"}
_ELSEWHERE = "Use a safetensors file"


def write(record: Record, path: FilePath) -> None:
    """Save a record for tensordict to load. The old save survives any failure.

    What the format cannot hold without a pickle is refused before the disk is touched.
    """
    record._check_deeply()
    plan = _plan_record(RecordNode(record))[1]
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
        is_save = str(SaveFiles(target).json(target / META).get("_type")).startswith("<class ")
    except FileFormatError:
        is_save = False
    if not is_save:
        raise FileExistsError(errno.EEXIST, "only a tensordict save is replaced", str(target))
    for directory, _, names in os.walk(target):
        for name in names:
            if name not in _OWN_FILES and not name.endswith(DATA):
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


def _plan_directory(kind: str, members: dict[str, Any], plan: Plan) -> tuple[str, Plan]:
    meta = members | {"_type": f"<class 'tensordict.{_MODULES.get(kind, 'tensorclass')}.{kind}'>"}
    if "_is_non_tensor" not in members:
        meta |= {"_format_version": VERSION, "_class": f"tensordict:{kind}"}
    text = json.dumps(meta).encode()
    if len(text) > MAX_META:
        raise mismatch(f"at most {MAX_META:,} bytes of JSON", f"{len(text):,}", _ELSEWHERE)
    return kind, {**plan, META: text}


def _plan_record(record: RecordNode) -> tuple[str, Plan]:
    if record.ragged is not None:
        hint = "Call to_padded_tensor() or flatten() first"
        raise mismatch("a batch without a ragged dimension", describe(record.record), hint)
    if (dim := record.stack_dim) is not None:
        members = {"stack_dim": dim, "stack_dim_name": record.names and record.names[dim]}
        plan: Plan = record.each_member(lambda member: _plan_record(member)[1])
        return _plan_directory("LazyStackedTensorDict", members, plan)
    plan = {}

    def add(key: str, node: Node | RecordNode) -> dict[str, Any]:
        if key in NODE_KEYS or not is_text(key):
            raise mismatch("a key that tensordict can store", brief(key), "Rename it")
        member, files = _plan_entry(escaped(key), node, record.batch)
        for name in files:
            _check_name(name, plan)
        plan.update(files)
        return member

    meta = {**record.each(add), "shape": record.batch, "device": "cpu"}
    names = {"_names": record.names} if record.names else {}
    return _plan_directory("TensorDict", meta | names, plan)


def _check_name(name: str, plan: Plan) -> None:
    if name in plan or name == META:
        raise mismatch("a file name of its own", f"{name!r}, which is taken", "Rename it")
    if (size := len(name.encode())) > _MAX_NAME:
        raise mismatch(f"a file name of at most {_MAX_NAME} bytes", str(size), "Rename it")


def _plan_entry(stem: str, node: Node | RecordNode, batch: Shape) -> tuple[dict[str, Any], Plan]:
    """An entry's member of meta.json, and its files."""
    if isinstance(node, SharedTensorNode):
        raise mismatch("a tensor with the batch's dimensions", describe(node), _ELSEWHERE)
    if isinstance(node, RaggedNode) and node.partition.batch:
        return _plan_nested(stem, node)
    if isinstance(node, (DenseNode, RaggedNode)):
        tensor = (node.tensor if isinstance(node, DenseNode) else node.rows()[0]).detach()
        files: Plan = {stem + DATA: [tensor]} if tensor.numel() else {}
        return _member(tensor, tuple(tensor.shape), nested=False), files
    kind, plan = _plan_record(node) if isinstance(node, RecordNode) else _plan_values(node, batch)
    return {"type": kind}, {stem: plan}


def _member(tensor: Tensor, shape: Shape, *, nested: bool) -> dict[str, Any]:
    if str(tensor.dtype) not in DTYPES:
        raise mismatch("a dtype that tensordict can store", describe(tensor), _ELSEWHERE)
    return {"device": "cpu", "shape": shape, "dtype": str(tensor.dtype), "is_nested": nested}


def _plan_nested(stem: str, node: RaggedNode) -> tuple[dict[str, Any], Plan]:
    if len(node.partition.batch) > 1:
        raise mismatch("one batch dimension", describe(node), "Call flatten() first")
    values, lengths = node.values.detach(), node.partition.lengths()
    if not values.numel():  # tensordict cannot load a nested tensor that has no file
        raise mismatch("a ragged field with some elements", describe(node), _ELSEWHERE)
    sizes = [size or 0 for size in node.row_shape()]
    shapes = torch.tensor(sizes, device="cpu").repeat(len(lengths), 1)
    shapes[:, node.axis] = lengths
    rows = node.partition.split(values, node.axis) if node.axis else [values]
    files: Plan = {stem + DATA: rows, stem + SHAPES: [shapes]}
    return _member(values, tuple(shapes.shape), nested=True), files


def _plan_values(node: ObjectsNode | SharedValueNode, batch: Shape) -> tuple[str, Plan]:
    if isinstance(node, SharedValueNode):
        value, kind = node.value, "NonTensorData" if node.kind == REPEATED else "MetaData"
    elif not node.batch:
        value, kind = node.values[0], "NonTensorData"
    elif node.batch != (batch or node.batch[:1]):  # the rank is not stored
        raise mismatch(f"one value per row of {list(batch)}", describe(node), _ELSEWHERE)
    else:
        items = map_rows(lambda item: to_json(item, node.declared), node.values, node.batch)
        members = {"stack_dim": 0, "device": None, "data": renest(items, node.batch)}
        return _plan_directory("NonTensorStack", members, {})
    members = {"data": to_json(value, node.declared), "_metadata": None, "_is_non_tensor": True}
    return _plan_directory(kind, members, {})
