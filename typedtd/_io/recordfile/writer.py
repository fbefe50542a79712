"""Writing a record file. docs/files.md describes the format."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._base.dtypes import dtype_name
from ..._base.keys import Path
from ..._leaves import (
    Branch,
    DenseNode,
    Node,
    ObjectsNode,
    RaggedNode,
    SharedTensorNode,
)
from ..._leaves.layout import RowLayout
from ..._leaves.rows import map_rows
from ..._schema import Schema, describe_schema
from ..._values import json
from ..atomic import replacing
from ..tree import RecordNode, check_storable, to_tagged_json
from . import safetensors
from .checksums import checksum_of, checksums_text, open_mark
from .header import CHECKSUMS_KEY, PACKED, RECORD_KEY, VERSION, VERSION_KEY
from .seal import check_not_open, seals_on


def write_record(
    record: Branch,
    path: safetensors.FilePath,
    rows: tuple[RowLayout, Tensor] | None = None,
    blank: bool = False,
) -> None:
    """Save a record. What cannot be stored is refused before the disk is touched.

    `rows` is the buffer that its dense fields are packed in. With `blank`, its tensors are zeros,
    which need no writing, and the file is open until a map of it is closed.
    """
    packer = Packer(rows)
    tree = packer.pack(RecordNode(record))
    write_packed(
        path, record._schema, tree, packer.tensors, None, packer.payloads if blank else None
    )


def write_packed(
    path: safetensors.FilePath,
    schema: Schema | None,
    tree: Any,
    tensors: dict[str, Tensor],
    data: Any = None,
    blank: set[str] | None = None,
) -> None:
    """Write what a `Packer` made. See `safetensors.write` for `data` and `blank`."""
    document = _compact(
        {
            "schema": schema and describe_schema(schema).to_dict(),
            "tree": tree,
            # Again, so that an edit of the safetensors entry is noticed, and for disguised dtypes.
            "tensors": {name: [dtype_name(t.dtype), t.shape] for name, t in tensors.items()},
        }
    )

    checksum = checksum_of(document)

    def metadata(checksums: dict[str, int]) -> dict[str, str]:
        mark = checksum if blank is None else open_mark(0, checksum)
        return {
            "format": "pt",
            VERSION_KEY: str(VERSION),
            RECORD_KEY: document,
            CHECKSUMS_KEY: checksums_text(mark, checksums),
        }

    check_not_open(path)
    outdated = seals_on(path)
    with replacing(path) as file:
        safetensors.write(file, tensors, metadata, data, blank or ())
    for seal in outdated:  # only their later writes are lost
        seal.note_versions()


def _compact(data: Any) -> str:
    return json.compact(data)


class Packer:
    """Describes nodes as JSON data, and collects the tensors that those descriptions name."""

    def __init__(self, rows: tuple[RowLayout, Tensor] | None = None) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.payloads: set[str] = set()
        """The names of the tensors that hold fields' numbers."""
        self._packed = rows[0].offsets if rows else {}
        self._buffer = rows and self._add_payload(check_storable(rows[1]), ("rows",))
        self._offsets: dict[int, str] = {}

    def pack(self, record: RecordNode) -> dict[str, Any]:
        """The description of a record, with those of its entries."""
        entries = record.each(lambda key, node: self._pack_entry(node, (*record.path, key)))
        return record.note() | {"entries": entries}

    def _pack_entry(self, node: Node | RecordNode, path: Path) -> dict[str, Any]:
        if isinstance(node, (DenseNode, SharedTensorNode)):
            tensor, offset = node.tensor, self._packed.get(path)
            if offset is None:
                return {"kind": node.kind, "tensor": self._add_payload(tensor, path)}
            form = {"dtype": dtype_name(tensor.dtype), "shape": tensor.shape}
            return {"kind": PACKED, "tensor": self._buffer, "offset": offset, **form}
        if isinstance(node, RecordNode):
            return self.pack(node)
        if isinstance(node, RaggedNode):
            return self._pack_ragged(node, path)
        if isinstance(node, ObjectsNode):
            return self._pack_objects(node, path)
        value = to_tagged_json(node.value, node.declared)
        return {"kind": node.kind, "type": node.declared.name, "value": value}

    def _pack_ragged(self, node: RaggedNode, path: Path) -> dict[str, Any]:
        offsets = node.partition.offsets
        if id(offsets) not in self._offsets:
            self._offsets[id(offsets)] = self._add(check_storable(offsets).long(), path, ":offsets")
        return {
            "kind": node.kind,
            "batch": node.partition.batch,
            "axis": node.axis,
            "values": self._add_payload(node.values, path),
            "offsets": self._offsets[id(offsets)],
        }

    def _pack_objects(self, node: ObjectsNode, path: Path) -> dict[str, Any]:
        values, batch, declared, kind = node
        lines = map_rows(lambda item: json.dump_row(to_tagged_json(item, declared)), values, batch)
        offsets = np.cumsum([0, *[len(line) + 1 for line in lines]], dtype=np.int64)
        data = np.frombuffer(bytearray(b"\n").join([*lines, b""]), np.uint8)
        return {
            "kind": kind,
            "batch": batch,
            "type": declared.name,
            "values": self._add(torch.from_numpy(data), path),
            "offsets": self._add(torch.from_numpy(offsets), path, ":offsets"),
        }

    def _add(self, tensor: Tensor, path: Path, part: str = "") -> str:
        """Collect a tensor, under its dotted path where that is free, and give its name."""
        name = wanted = (".".join(path) + part).encode(errors="replace").decode()
        count = 1
        while name in self.tensors or name == "__metadata__":
            count += 1
            name = f"{wanted}#{count}"
        self.tensors[name] = tensor
        return name

    def _add_payload(self, tensor: Tensor, path: Path) -> str:
        self.payloads.add(name := self._add(tensor, path))
        return name
