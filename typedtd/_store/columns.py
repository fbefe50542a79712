"""Nodes as cells of bytes, and the notes in the header that say where those are.

A cell belongs to one place in the batch of the record that has the entry. The dense tensors that
are stored together, in records of one batch size, share their cells; any other entry has its own.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import secrets
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._base.dtypes import BY_NAME, dtype_name
from .._base.errors import mismatch
from .._io.damage import Damage
from .._io.tree import RecordNode, to_node, to_tagged_json, with_shapes
from .._leaves import (
    Branch,
    DenseNode,
    Entry,
    Node,
    ObjectsNode,
    RaggedNode,
    Shape,
    SharedTensorNode,
    SharedValueNode,
    describe,
    from_node,
)
from .._leaves.nodes import STRIDED
from .._leaves.ops import widened
from .._leaves.partition import Partition
from .._leaves.rows import check_rows, map_rows
from .._schema.info import describe_schema
from .._values import ValueType, json
from .server import UNEVEN, CellWrite, Digest, Span

Note: TypeAlias = dict[str, Any]
"""What the header says of a record or an entry, as JSON data."""

_split_copy: Any = torch.split_with_sizes_copy

_SIZE = np.dtype("<i8")
"""Of the shape that starts the cell of a row with several ragged dimensions."""

PART = 1 << 24
"""The most bytes in one field of the hash, and about the most in one argument of a script."""


class Selection(NamedTuple):
    """An entry at some places."""

    note: Note
    places: Tensor
    values: Any = None
    """What to write there: a tensor, or the node of ragged rows or of per-row objects."""


def node_of(entry: Entry) -> Node | RecordNode:
    """Any entry's node."""
    return RecordNode(entry) if isinstance(entry, Branch) else to_node(entry)


def cell_form(node: Node, rank: int) -> Note:
    """The part of a note that says what each cell holds, in a batch of this rank."""
    if isinstance(node, (DenseNode, SharedTensorNode)):
        shape = list(node.tensor.shape)[rank:]
        return {"kind": node.kind, "dtype": dtype_name(node.tensor.dtype), "shape": shape}
    if isinstance(node, RaggedNode):
        dtype, shape = dtype_name(node.values.dtype), list(node.values.shape)[1:]
        form = {"kind": node.kind, "dtype": dtype, "shape": shape, "axis": node.axis}
        return form | {"rows": list(node.row_shape())} if node.kind == STRIDED else form
    return {"kind": node.kind}


def check_objects(node: ObjectsNode) -> None:
    """Refuse those that their owner has edited out of their type, which no read would take."""
    check_rows(node.values, node.batch, node.declared)


class Planner:
    """Makes the notes of new entries."""

    def __init__(self, fresh: bool = False) -> None:
        self._numbers = map(str, itertools.count()) if fresh else iter(_random_name, None)
        self._dense: dict[Any, list[Note]] = {}

    def plan(self, node: Node | RecordNode, batch: Shape, rank: int) -> Note:
        """For a node whose first `rank` dimensions stand for `batch`."""
        if isinstance(node, RecordNode):
            return self._plan_record(RecordNode(node.record._make_dense(), node.path), batch, rank)
        if isinstance(node, SharedValueNode):
            return {"kind": node.kind, "value": to_tagged_json(node.value, node.declared)}
        if is_shared := isinstance(node, SharedTensorNode):
            batch, rank = (), 0
        note = {"kind": node.kind, "count": math.prod(batch)} | cell_form(node, rank)
        if isinstance(node, ObjectsNode):
            check_objects(node)
            return note | {"segment": next(self._numbers), "default": None}
        if isinstance(node, RaggedNode):
            return note | {"segment": next(self._numbers)}
        peers = self._dense.setdefault(id(note) if is_shared else batch, [])
        note["segment"] = peers[0]["segment"] if peers else next(self._numbers)
        note["offset"] = peers[-1]["offset"] + size_of(peers[-1]) if peers else 0
        peers.append(note)
        return note

    def _plan_record(self, node: RecordNode, batch: Shape, rank: int) -> Note:
        own, inner = batch + node.batch[rank:], len(node.batch)
        names = node.names if batch == node.batch[:rank] else None
        return {
            "kind": "record",
            "batch": list(own),
            "names": names and list(names),
            "schema": node.schema and describe_schema(node.schema).to_dict(),
            "entries": node.each(lambda _, child: self.plan(child, own, inner)),
        }

    def finish(self) -> None:
        """Tell the dense notes how wide their cells have become. Later ones get others."""
        for peers in self._dense.values():
            for note in peers:
                note["width"] = peers[-1]["offset"] + size_of(peers[-1])
        self._dense.clear()


def _random_name() -> str:
    return secrets.token_hex(4)


def size_of(note: Note) -> int:
    """The bytes of a dense entry in one cell, or of one element of a ragged one."""
    return math.prod(note["shape"]) * BY_NAME[note["dtype"]].itemsize


def leaves_of(note: Note) -> Iterator[Note]:
    """The notes at or under one that have cells."""
    for child in note.get("entries", {}).values():
        yield from leaves_of(child)
    if "segment" in note:
        yield note


def row_bytes(note: Note, keys: Collection[str] | None = None) -> int:
    """About how many bytes the cells of a record, or of some entries, have for each of its rows."""
    some = (
        note
        if keys is None
        else {"entries": {k: n for k, n in note["entries"].items() if k in keys}}
    )
    cells = {leaf["segment"]: leaf for leaf in leaves_of(some) if leaf["kind"] != "unbatched"}
    total = sum([leaf["count"] * leaf.get("width", 1024) for leaf in cells.values()])
    return max(1, total // max(1, math.prod(note["batch"])))


def prefixes_of(note: Note) -> list[str]:
    """Those of an entry's cells."""
    parts = -(-note["width"] // PART) if "width" in note else 1
    return [f"{note['segment']}.{part}:" for part in range(parts)]


def columns_of(
    note: Note, node: Node | RecordNode, places: Tensor, rank: int
) -> Iterator[Selection]:
    """What writing a node writes. `rank` is that of the stored record which holds it."""
    if isinstance(node, DenseNode):
        yield Selection(note, places, node.tensor)
    elif isinstance(node, RecordNode):
        inner, data = widened(places, note["batch"][rank:]), node.record._make_dense()._data
        for key, child in note["entries"].items():
            yield from columns_of(child, node_of(data[key]), inner, len(note["batch"]))
    elif isinstance(node, SharedTensorNode):
        yield Selection(note, torch.zeros((), dtype=torch.int64, device="cpu"), node.tensor)
    elif not isinstance(node, SharedValueNode):
        yield Selection(note, places, node)


# Dense entries


def _runs(columns: Sequence[Selection], with_gaps: bool) -> list[list[Selection]]:
    """The dense columns, in groups that one span covers."""
    runs: list[list[Selection]] = []
    dense = [column for column in columns if "offset" in column.note]
    for column in sorted(dense, key=lambda c: (c.note["segment"], c.note["offset"])):
        note, last = column.note, runs[-1][-1] if runs else None
        if (
            last is not None
            and last.note["segment"] == note["segment"]
            and (with_gaps or last.note["offset"] + size_of(last.note) == note["offset"])
            and (last.places is column.places or last.places.equal(column.places))
        ):
            runs[-1].append(column)
        else:
            runs.append([column])
    return runs


def _spans(run: Sequence[Selection], places: list[int]) -> Iterator[Span]:
    """One for each part of the cells that a run reaches into."""
    first, last = run[0].note, run[-1].note
    start, stop = first["offset"], last["offset"] + size_of(last)
    for part, prefix in enumerate(prefixes_of(first)):
        width = min(PART, first["width"] - part * PART)
        low, high = max(start - part * PART, 0), min(stop - part * PART, width)
        if low < high and places:
            yield Span(prefix, low, high, width, places)


def _bytes_of(tensor: Tensor, rows: int, size: int) -> Any:
    if rows == 1 and tensor.is_cpu:
        try:
            return np.frombuffer(tensor.numpy().tobytes(), np.uint8)[None]
        except (TypeError, RuntimeError):  # NumPy lacks the dtype, or it requires grad
            pass
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().reshape(rows, size)


def same_bytes(one: Tensor, other: Tensor) -> bool:
    """For tensors of one dtype and shape. Unlike `equal`, it knows NaN and the sign of zero."""
    size = one.numel() * one.itemsize
    return bool(np.array_equal(_bytes_of(one, 1, size), _bytes_of(other, 1, size)))


def _tensor_of(data: bytes) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _as(data: Tensor, note: Note, lead: Shape) -> Tensor:
    dtype, shape = BY_NAME[note["dtype"]], (*lead, *note["shape"])
    if not data.numel():
        return torch.empty(shape, dtype=dtype, device="cpu")
    return data.view(-1).view(dtype).view(shape)


# Writing


def encoded(columns: Sequence[Selection], rows: int, sparse: bool = False) -> list[CellWrite]:
    """`rows`: how many the outermost record has. `sparse`: absent cells, being zeros, may stay."""
    writes = []
    for run in _runs(columns, with_gaps=False):
        places = run[0].places.reshape(-1).numpy()
        data = np.concatenate([_bytes_of(c.values, len(places), size_of(c.note)) for c in run], 1)
        if sparse:
            places, data = places[kept := data.any(1)], data[kept]
        step, per_row = max(1, PART // max(data.shape[1], 1)), run[0].note["count"] // max(rows, 1)
        for first in range(0, len(places), step):
            at = 0
            for span in _spans(run, places[first : first + step].tolist()):
                block = data[first : first + step, at : (at := at + span.stop - span.start)]
                writes.append(CellWrite(span, block.tobytes(), per_row))
    for note, where, node in columns:
        if "offset" not in note:
            writes += _uneven(note, where.reshape(-1).tolist(), cells_of(node), max(rows, 1))
    return writes


def name_of(note: Note) -> str:
    """What tells an entry's bytes from all others, under any header."""
    return f"{note.get('segment')} {note.get('offset')} {note.get('shape')}"


def digests_of(columns: Sequence[Selection]) -> dict[str, list[Digest]]:
    """By `name_of` its note, what each column's cells hold once it has been written."""
    return {
        name_of(column.note): [_digest(*cells[:2], cells.lengths) for cells in encoded([column], 1)]
        for column in columns
        if column.note["kind"] != "unbatched"
    }


def _digest(span: Span, data: Any, lengths: Sequence[int] = ()) -> Digest:
    if span.stop == UNEVEN:
        edges = itertools.pairwise([0, *itertools.accumulate(lengths)])
        data = b"".join([b"%d:%b" % (stop - start, data[start:stop]) for start, stop in edges])
    return span, hashlib.sha1(data, usedforsecurity=False).hexdigest()


def cells_of(node: RaggedNode | ObjectsNode) -> list[bytes]:
    """One for each row."""
    if isinstance(node, ObjectsNode):
        store = node.declared.store
        return map_rows(lambda value: json.dump_row(store(value)), node.values, node.batch)
    values = node.values
    size = values.shape[1:].numel() * values.itemsize
    if not size and len(values):
        raise mismatch("ragged rows whose elements hold numbers", describe(from_node(node)))
    data, edges = _bytes_of(values, len(values), size), node.partition.offsets.tolist()
    cells = [data[start:stop].tobytes() for start, stop in itertools.pairwise(edges)]
    if (shapes := node.shapes()) is None:
        return cells
    heads = shapes.reshape(len(cells), shapes.shape[-1]).numpy(force=True).astype(_SIZE)
    return [head.tobytes() + cell for head, cell in zip(heads, cells, strict=True)]


def _uneven(note: Note, places: list[int], cells: list[bytes], rows: int) -> Iterator[CellWrite]:
    ends = itertools.accumulate(map(len, cells))
    for _, group in itertools.groupby(
        zip(ends, places, cells, strict=True), lambda c: c[0] // PART
    ):
        _, some, data = zip(*group, strict=True)
        span = Span(prefixes_of(note)[0], 0, UNEVEN, 0, list(some))
        yield CellWrite(span, b"".join(data), note["count"] // rows, list(map(len, data)))


# Reading


class ColumnReading:
    """The spans that some columns need, and what the answer makes of them."""

    def __init__(self, columns: Sequence[Selection]) -> None:
        self._runs = [
            (run, list(_spans(run, run[0].places.reshape(-1).tolist())))
            for run in _runs(columns, with_gaps=True)
        ]
        self._uneven = [column for column in columns if "offset" not in column.note]
        self.spans = [span for _, spans in self._runs for span in spans] + [
            Span(prefixes_of(note)[0], 0, UNEVEN, 0, places.reshape(-1).tolist())
            for note, places, _ in self._uneven
        ]

    def decoded(self, answers: Sequence[Any]) -> dict[int, Any]:
        """By the id of its note: each dense tensor, and each other entry's list of cells."""
        left, found = iter(answers), {}
        for run, spans in self._runs:
            lead = tuple(run[0].places.shape)
            parts = [_tensor_of(next(left)).view(len(s.places), -1) for s in spans]
            sizes, end = [], run[0].note["offset"]
            for column in run:
                sizes += [column.note["offset"] - end, size_of(column.note)]
                end += sizes[-2] + sizes[-1]
            pieces: Any = [_tensor_of(b"")] * len(sizes)
            if parts:
                whole = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
                pieces = _split_copy(whole, sizes, 1)
            for column, piece in zip(run, pieces[1::2], strict=True):
                found[id(column.note)] = _as(piece, column.note, lead)
        return found | {id(column.note): next(left) for column in self._uneven}

    def digests(self, answers: Sequence[Any]) -> dict[str, list[Digest]]:
        """By `name_of` its note, what each column's cells held."""
        left = iter(answers)
        found: dict[str, list[Digest]] = {}
        for run, spans in self._runs:
            parts = {span.prefix: (span, np.frombuffer(next(left), np.uint8)) for span in spans}
            for column in run:
                found[name_of(column.note)] = digests = []
                for own in _spans([column], spans[0].places if spans else []):
                    span, data = parts[own.prefix]
                    cut = slice(own.start - span.start, own.stop - span.start)
                    block = np.ascontiguousarray(data.reshape(len(span.places), -1)[:, cut])
                    digests.append(_digest(own, block))
        spans = self.spans[len(self.spans) - len(self._uneven) :]
        for column, span, cells in zip(self._uneven, spans, left, strict=True):
            found[name_of(column.note)] = [_digest(span, b"".join(cells), list(map(len, cells)))]
        return found


def ragged_of(
    note: Note, cells: list[bytes], batch: Shape, partitions: dict[Shape, Partition]
) -> RaggedNode:
    """Ragged rows, from their cells. torch combines only those that share their `partitions`."""
    size = max(size_of(note), 1)
    if any([len(cell) % size for cell in cells]):
        raise ValueError("a ragged row is not a whole number of elements")
    lengths = tuple([len(cell) // size for cell in cells])
    if lengths not in partitions:
        counts = torch.tensor(lengths, dtype=torch.int64, device="cpu")
        partitions[lengths] = Partition.of(counts.view(batch))
    values = _as(_tensor_of(b"".join(cells)), note, (sum(lengths),))
    return RaggedNode(values, partitions[lengths], note["axis"])


def strided_of(note: Note, cells: list[bytes], batch: Shape) -> RaggedNode:
    """Rows with several ragged dimensions, from their cells. An absent one has no elements."""
    form = note["rows"]
    blank = np.array([size or 0 for size in form], _SIZE).tobytes()
    heads = b"".join([cell[: len(blank)] or blank for cell in cells])
    shapes = np.frombuffer(heads, _SIZE).astype(np.int64).reshape(*batch, len(form))
    vectors = ragged_of(note, [cell[len(blank) :] for cell in cells], batch, {})
    try:
        return with_shapes(vectors, torch.from_numpy(shapes), form, "a field")
    except Damage as damage:
        raise ValueError(str(damage)) from None


def objects_of(note: Note, cells: list[bytes], batch: Shape, declared: ValueType) -> ObjectsNode:
    """Per-row objects, from their cells."""
    values = [declared.restore(json.load_row(cell) if cell else note["default"]) for cell in cells]
    check_rows(values, batch, declared)
    return ObjectsNode(values, batch, declared)
