"""Writing a record file. docs/reference/record-format.md describes the format."""

from __future__ import annotations

import itertools
import math
import pathlib
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from ...._base.dtypes import dtype_name
from ...._base.errors import mismatch
from ...._base.keys import Path
from ...._leaves import Branch, DenseNode, Node, ObjectsNode, RaggedNode, Shape, SharedTensorNode
from ...._leaves.layout import RowLayout
from ...._schema import Schema
from ...._schema.info import describe_schema
from ...._values import json
from ...._values.codec import LATER_TAGS
from ...atomic import replacing
from ...paths import FilePath, place
from ...raw import blocks
from ...tree import RecordNode, check_storable, to_tagged_json
from . import safetensors
from .checksums import checksum_of, checksums_text, open_mark
from .header import (
    BLOCKS_VERSION,
    CHECKSUMS_KEY,
    PACKED,
    RECORD_KEY,
    TAGS_VERSION,
    VERSION_KEY,
    leaves_in,
    roles,
    with_batch,
)
from .objects import JSON, TaggedRows, tagged_rows
from .seal import check_not_open, seals_on
from .sums import WHOLE, block_size, gain_from_blocks

_LATER_VALUE = re.compile("|".join([re.escape(f'{{"{tag}"') for tag in LATER_TAGS]).encode())


def write_record(
    record: Branch,
    path: FilePath,
    rows: tuple[RowLayout, Tensor] | None = None,
    blank: bool = False,
) -> None:
    """Save a record. What cannot be stored is refused before the disk is touched.

    `rows` is the buffer that its dense fields are packed in. With `blank`, its tensors are zeros,
    which need no writing, and the file is open until a map of it is closed.
    """
    packer = Packer(rows)
    tree = packer.pack(RecordNode(record))
    zeros = packer.payloads if blank else None
    write_packed(path, packer.version, _data_of(record._schema), tree, packer.tensors, None, zeros)


def _data_of(schema: Schema | None) -> dict[str, Any] | None:
    return None if schema is None else describe_schema(schema).to_dict()


def write_packed(
    path: FilePath,
    version: int,
    schema: dict[str, Any] | None,
    tree: Any,
    tensors: dict[str, Tensor],
    data: Any = None,
    blank: set[str] | None = None,
) -> None:
    """Write what a `Packer` made. See `safetensors.write` for `data` and `blank`."""
    document = json.compact(
        {
            "schema": schema,
            "tree": tree,
            # Again, so that an edit of the safetensors entry is noticed, and for disguised dtypes.
            "tensors": {name: [dtype_name(t.dtype), t.shape] for name, t in tensors.items()},
        }
    )

    checksum, sizes = checksum_of(document), [tensor.nbytes for tensor in tensors.values()]
    if tree["batch"] and gain_from_blocks(sizes):  # without rows, tensors are only read whole
        version = max(version, BLOCKS_VERSION)
    block = block_size(sum(sizes)) if version >= BLOCKS_VERSION else WHOLE

    def metadata(checksums: dict[str, str]) -> dict[str, str]:
        mark = checksum if blank is None else open_mark(0, checksum)
        return {
            "format": "pt",
            VERSION_KEY: str(version),
            RECORD_KEY: document,
            CHECKSUMS_KEY: checksums_text(mark, checksums, block),
        }

    check_not_open(path)
    outdated = seals_on(path)
    with replacing(path) as file:
        safetensors.write(file, tensors, block, metadata, data, blank or ())
    for seal in outdated:  # only their later writes are lost
        seal.note_versions()


class Packer:
    """Describes nodes as JSON data, and collects the tensors that those descriptions name."""

    def __init__(self, rows: tuple[RowLayout, Tensor] | None = None) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.payloads: set[str] = set()
        """The names of the tensors that hold fields' numbers."""
        self.version = 1
        """The oldest version of the file that can hold what has been packed."""
        self._packed = rows[0].offsets if rows else {}
        self._buffer = rows and self._add_payload(check_storable(rows[1]), ("rows",))
        self._offsets: dict[int, str] = {}

    def pack(self, record: RecordNode) -> dict[str, Any]:
        """The description of a record, with those of its entries."""
        # These come first, as their faults say more about a lazy stack than the record's own.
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
        if isinstance(value, (dict, list)) and _LATER_VALUE.search(json.compact(value).encode()):
            self.version = max(self.version, TAGS_VERSION)
        return {"kind": node.kind, "type": node.declared.name, "value": value}

    def _pack_ragged(self, node: RaggedNode, path: Path) -> dict[str, Any]:
        offsets = node.partition.offsets
        if id(offsets) not in self._offsets:
            self._offsets[id(offsets)] = self._add(check_storable(offsets).long(), path, ":offsets")
        note = {
            "kind": node.kind,
            "batch": node.partition.batch,
            "axis": node.axis,
            "values": self._add_payload(node.values, path),
            "offsets": self._offsets[id(offsets)],
        }
        if (shapes := node.shapes()) is not None:
            note |= {"shape": node.row_shape(), "shapes": self._add(shapes, path, ":shapes")}
            self.version = max(self.version, BLOCKS_VERSION)
        return note

    def _encode_rows(self, node: ObjectsNode) -> TaggedRows:
        return tagged_rows(node)

    def _pack_objects(self, node: ObjectsNode, path: Path) -> dict[str, Any]:
        data, offsets, tags = self._encode_rows(node)
        if (tags is not None and (tags != JSON).any()) or _LATER_VALUE.search(data.data):
            self.version = max(self.version, TAGS_VERSION)
        note = {
            "kind": node.kind,
            "batch": node.batch,
            "type": node.declared.name,
            "values": self._add(torch.from_numpy(np.require(data, requirements="W")), path),
            "offsets": self._add(torch.from_numpy(offsets), path, ":offsets"),
        }
        if tags is not None:
            note["tags"] = self._add(torch.from_numpy(tags).view(node.batch), path, ":tags")
        return note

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


def write_parts(parts: Iterable[Branch], batch: Shape | None, path: FilePath) -> None:
    """Save one or more parts that come in order, and make up `batch` if that is known.

    The header comes first and a tensor's bytes are contiguous, so they wait in a temporary file.
    """
    remaining = iter(parts)
    head = list(itertools.islice(remaining, 2))
    if len(head) == 1:
        write_record(head[0], path)
        return
    folder = None  # the system's, for a URL
    if isinstance(target := place(path), pathlib.Path):
        (folder := target.absolute().parent).mkdir(parents=True, exist_ok=True)
    schema, rank = _data_of(head[0]._schema), len(head[0]._batch)
    with tempfile.TemporaryFile(dir=folder) as file:
        spool = _Spool(file, rank)
        for part in itertools.chain(head, remaining):
            spool.add(part)
        spool.drop_idle_tags()
        batch = (spool.rows,) if batch is None else batch
        tree = with_batch(spool.tree, batch, rank)
        write_packed(path, spool.version, schema, tree, spool.outlines(batch), spool.blocks)


class _PartPacker(Packer):
    """Gives all per-row values tags, as those of another part may need them."""

    def _encode_rows(self, node: ObjectsNode) -> TaggedRows:
        rows = tagged_rows(node)
        if rows.tags is not None:
            return rows
        return rows._replace(tags=np.full(len(rows.offsets) - 1, JSON, np.uint8))


class _Spool:
    """The tensors of consecutive parts, in a file."""

    def __init__(self, file: IO[bytes], rank: int) -> None:
        self._file, self._rank = file, rank
        self.tree: Any = None
        self.rows, self.version = 0, 1
        self._forms: dict[str, tuple[str, torch.dtype, Shape]] = {}
        self._lengths: dict[str, int] = defaultdict(int)
        self._ends: dict[str, int] = defaultdict(int)
        self._spans: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self._needed_tags: set[str] = set()

    def add(self, part: Branch) -> None:
        packer, is_first = _PartPacker(), self.tree is None
        tree = packer.pack(RecordNode(part))
        role_of = roles(tree)
        cuts = {"tensor": self._rank, "shared": 0}
        forms = {
            n: (role_of[n], t.dtype, tuple(t.shape[cuts.get(role_of[n], 1) :]))
            for n, t in packer.tensors.items()
        }
        if is_first:
            self.tree, self._forms = tree, forms
        elif (forms, with_batch(tree, (), self._rank)) != (
            self._forms,
            with_batch(self.tree, (), self._rank),
        ):
            raise mismatch(
                "the same fields, shapes and metadata throughout", f"others from row {self.rows} on"
            )
        self.rows += math.prod(part._batch)
        self.version = max(self.version, packer.version)
        tags = [leaf["tags"] for leaf, members in leaves_in(tree) if "tags" in members]
        self._needed_tags |= {name for name in tags if (packer.tensors[name] != JSON).any()}
        for name, tensor in packer.tensors.items():
            if role_of[name] == "offsets":
                tensor = (tensor if is_first else tensor[1:]) + self._ends[name]
                self._ends[name] = int(tensor[-1]) if len(tensor) else self._ends[name]
            if is_first or role_of[name] != "shared":
                self._lengths[name] += tensor.shape[0] if tensor.ndim else 0
                for block in blocks(tensor.detach()):
                    self._spans[name].append((self._file.tell(), self._file.write(block)))

    def drop_idle_tags(self) -> None:
        """Leave out the tags of values that are JSON in every part."""
        for leaf, members in leaves_in(self.tree):
            if "tags" in members and leaf["tags"] not in self._needed_tags:
                del self._forms[leaf.pop("tags")]

    def outlines(self, batch: Shape) -> dict[str, Tensor]:
        """Each whole tensor, without its values."""
        heads = {"tensor": batch, "shared": ()}
        return {
            name: torch.empty(
                (*heads.get(role, (self._lengths[name],)), *rest), dtype=dtype, device="meta"
            )
            for name, (role, dtype, rest) in self._forms.items()
        }

    def blocks(self, name: str) -> Iterator[bytes]:
        for start, size in self._spans[name]:
            self._file.seek(start)
            yield self._file.read(size)
