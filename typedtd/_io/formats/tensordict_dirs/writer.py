"""The files of a tensordict directory. What it cannot hold is refused before any is written."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...._base.errors import ValidationError, brief, mismatch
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
from ...._values import ANY, ValueType, json
from ...format import WriteOptions
from ...tree import RecordNode, is_text, to_json, to_tagged_json
from .names import (
    DATA,
    DTYPES,
    EXACT,
    LEDGER,
    MAX_META,
    META,
    NODE_KEYS,
    NOTE,
    OURS_ALONE,
    OWN_VERSION,
    ROWS,
    SERVICE,
    SHAPES,
    VERSION,
    escaped,
    is_one_name,
)
from .saving import Content

Plan: TypeAlias = dict[str, "Plan | bytes | list[Tensor]"]
"""By name: a directory, a file's content, or the tensors that lie end to end in a file."""

_MAX_NAME = 255
_MODULES = {"TensorDict": "_td", "LazyStackedTensorDict": "_lazy"}
_ELSEWHERE = "Use a safetensors file"


def files_of(record: Record, options: WriteOptions) -> dict[Path, Content]:
    """Every file of a record's save."""
    record._check_deeply()
    return flattened(Planner(options).record(RecordNode(record._fetch_local()))[1])


def flattened(plan: Plan, directory: Path = Path()) -> dict[Path, Content]:
    """A plan's files, by their paths."""
    files: dict[Path, Content] = {}
    for name, content in plan.items():
        path = directory / name
        files |= flattened(content, path) if isinstance(content, dict) else {path: content}
    return files


def json_file(document: dict[str, Any]) -> bytes:
    """Its bytes, if a reader will take so many."""
    text = json.dumps(document).encode()
    if len(text) > MAX_META:
        raise mismatch(f"at most {MAX_META:,} bytes of JSON", f"{len(text):,}", _ELSEWHERE)
    return text


def _directory(kind: str, members: dict[str, Any], plan: Plan) -> tuple[str, Plan]:
    meta = members | {"_type": f"<class 'tensordict.{_MODULES.get(kind, 'tensorclass')}.{kind}'>"}
    if "_is_non_tensor" not in members:
        meta |= {"_format_version": VERSION, "_class": f"tensordict:{kind}"}
    return kind, {**plan, META: json_file(meta)}


class Planner:
    """Each method gives a kind or a member of meta.json, and the files that go with it."""

    def __init__(self, options: WriteOptions) -> None:
        self._options = options

    def record(self, record: RecordNode) -> tuple[str, Plan]:
        """A record's directory."""
        if record.ragged is not None:
            hint = "Call to_padded_tensor() or flatten() first"
            raise mismatch("a batch without a ragged dimension", describe(record.record), hint)
        if (dim := record.stack_dim) is not None:
            plan: Plan = record.each_member(lambda member: self.record(member)[1])
            members = {"stack_dim": dim, "stack_dim_name": record.names and record.names[dim]}
            note = [OWN_VERSION, {"members": len(plan)}]
            return _directory("LazyStackedTensorDict", members | {NOTE: note}, plan)
        plan = {}

        def add(key: str, node: Node | RecordNode) -> dict[str, Any]:
            member, files = self.entry(key, node, record.batch)
            for name in files:
                if name in plan:
                    raise _taken(name)
            plan.update(files)
            return member

        meta = {**record.each(add), "shape": record.batch, "device": "cpu"}
        names = {"_names": record.names} if record.names else {}
        return _directory("TensorDict", meta | names | {NOTE: _note(record)}, plan)

    def entry(self, key: str, node: Node | RecordNode, batch: Shape) -> tuple[dict[str, Any], Plan]:
        """An entry of a record of this batch size."""
        if key in NODE_KEYS or not is_text(key):
            raise mismatch("a key that tensordict can store", brief(key), "Rename it")
        if not (self._options.robust_key or is_one_name(key)):
            raise mismatch("a key that is a file's name", brief(key), "Pass robust_key=True")
        member, files = self._entry(escaped(key) if self._options.robust_key else key, node, batch)
        for name in files:
            if name in (META, LEDGER) or name.startswith(SERVICE):
                raise _taken(name)
            if (size := len(name.encode())) > _MAX_NAME:
                raise mismatch(f"a file name of at most {_MAX_NAME} bytes", str(size), "Rename it")
        return member, files

    def _entry(
        self, stem: str, node: Node | RecordNode, batch: Shape
    ) -> tuple[dict[str, Any], Plan]:
        if isinstance(node, SharedTensorNode):
            raise mismatch("a tensor with the batch's dimensions", describe(node), _ELSEWHERE)
        if isinstance(node, RaggedNode) and node.partition.batch:
            return self._nested(stem, node)
        if isinstance(node, (DenseNode, RaggedNode)):
            tensor = (node.tensor if isinstance(node, DenseNode) else node.rows()[0]).detach()
            files: Plan = {stem + DATA: [tensor]} if tensor.numel() else {}
            return _member(tensor, tuple(tensor.shape), nested=False), files
        kind, plan = (
            self.record(node) if isinstance(node, RecordNode) else self._values(node, batch)
        )
        return {"type": kind}, {stem: plan}

    def _nested(self, stem: str, node: RaggedNode) -> tuple[dict[str, Any], Plan]:
        if len(node.partition.batch) > 1:
            raise mismatch("one batch dimension", describe(node), "Call flatten() first")
        values, lengths = node.values.detach(), node.partition.lengths().cpu()
        if not values.numel():  # tensordict cannot load a nested tensor that has no file
            raise mismatch("a ragged field with some elements", describe(node), _ELSEWHERE)
        if (shapes := node.shapes()) is not None:
            own: Plan = {stem + DATA: [values], stem + SHAPES: shapes.numpy(force=True).tobytes()}
            return _member(values, tuple(shapes.shape), nested=True) | {ROWS: node.row_shape()}, own
        sizes = [size or 0 for size in node.row_shape()]
        is_in_order = math.prod(sizes[: node.axis]) == 1
        if self._options.mappable and not is_in_order:
            raise mismatch("rows that are ragged in their first axis", describe(node), _ELSEWHERE)
        shapes = torch.tensor(sizes, device="cpu").repeat(len(lengths), 1)
        shapes[:, node.axis] = lengths
        rows = [values] if is_in_order else node.partition.split(values, node.axis)
        files: Plan = {stem + DATA: rows, stem + SHAPES: shapes.numpy().tobytes()}
        return _member(values, tuple(shapes.shape), nested=True), files

    def _values(self, node: ObjectsNode | SharedValueNode, batch: Shape) -> tuple[str, Plan]:
        if isinstance(node, SharedValueNode):
            node, kind = _one(node), "NonTensorData" if node.kind == REPEATED else "MetaData"
        elif not node.batch:
            kind = "NonTensorData"
        elif node.batch != (batch or node.batch[:1]):  # the rank is not stored
            raise mismatch(f"one value per row of {list(batch)}", describe(node), _ELSEWHERE)
        else:
            kind = "NonTensorStack"
        members: dict[str, Any] = {"_metadata": None, "_is_non_tensor": True}
        if node.batch:
            members = {"stack_dim": 0, "device": None}
        try:
            return _directory(kind, {"data": _spelled(node, to_json)} | members, {})
        except ValidationError:
            if self._options.portable:
                raise
        exact: Plan = {EXACT: json_file({"kind": kind, "data": _spelled(node, to_tagged_json)})}
        try:
            return _directory(kind, {"data": _spelled(node, _as_they_would)} | members, exact)
        except ValidationError:  # tensordict would pickle it
            return kind, exact | {META: json_file({"_type": OURS_ALONE})}


def _taken(name: str) -> ValidationError:
    return mismatch("a file name of its own", f"{name!r}, which is taken", "Rename it")


def _note(record: RecordNode) -> list[Any]:
    note = {k: fact for k, fact in record.note().items() if k in ("version", "riders", "unset")}
    if record.record._schema is not None:
        note["class"] = [record.record._kin.__module__, record.record._kin.__name__]
    return [OWN_VERSION, note]


def _member(tensor: Tensor, shape: Shape, *, nested: bool) -> dict[str, Any]:
    if str(tensor.dtype) not in DTYPES:
        raise mismatch("a dtype that tensordict can store", describe(tensor), _ELSEWHERE)
    return {"device": "cpu", "shape": [*shape], "dtype": str(tensor.dtype), "is_nested": nested}


def _one(node: SharedValueNode) -> ObjectsNode:
    return ObjectsNode([node.value], (), node.declared)


def _spelled(node: ObjectsNode, spell: Any) -> Any:
    if not node.batch:
        return spell(node.values[0], node.declared)
    items = map_rows(lambda item: spell(item, node.declared), node.values, node.batch)
    return renest(items, node.batch)


def _as_they_would(value: Any, declared: ValueType) -> Any:
    """As JSON data, with lists for tuples."""
    if isinstance(value, (list, tuple)):
        return [_as_they_would(item, declared) for item in value]
    if isinstance(value, dict) and all(map(is_text, value)):
        return {key: _as_they_would(item, declared) for key, item in value.items()}
    return to_json(value, ANY)
