"""Entries as cells of bytes, and the nodes of the header that say where those are.

A cell belongs to one place in the batch of the record that has the entry. The dense tensors that
are stored together, in records of one batch size, share their cells; any other entry has its own.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._base.dtypes import BY_NAME, dtype_name
from .._base.errors import gather, mismatch
from .._leaves import Branch, Entry, Ragged, Rows, Shape, as_leaf, describe
from .._leaves.ops import widened
from .._leaves.partition import Partition
from .._leaves.rows import check_rows, map_rows
from .._schema import describe_schema
from .._values import ValueType, json
from .server import UNEVEN, Cells, Digest, Span

Node: TypeAlias = dict[str, Any]

_split_copy: Any = torch.split_with_sizes_copy

PART = 1 << 24
"""The most bytes in one field of the hash, and about the most in one argument of a script."""


class Selection(NamedTuple):
    """An entry at some places."""

    node: Node
    places: Tensor
    entry: Entry = None
    """What to write there."""


class Planner:
    """Makes the nodes of new entries."""

    def __init__(self, fresh: bool = False) -> None:
        self._numbers = map(str, itertools.count()) if fresh else iter(_random_name, None)
        self._dense: dict[Any, list[Node]] = {}

    def node(self, entry: Entry, batch: Shape, rank: int) -> Node:
        """For an entry whose first `rank` dimensions stand for `batch`."""
        if isinstance(entry, Branch):
            return self._record(entry._dense(), batch, rank)  # type: ignore[attr-defined]
        leaf = as_leaf(entry)
        leaf._extent()  # raises for an entry that a lazy stack cannot put together
        node: Node = {"kind": leaf._kind}
        if leaf._kind in ("metadata", "repeated"):
            return node | {"value": entry._type.store(entry._value)}
        node["count"] = 1 if leaf._kind == "unbatched" else math.prod(batch)
        if (tensor := leaf._payload()) is None:
            return node | {"segment": next(self._numbers), "default": None}
        if tensor.is_meta or tensor.is_quantized or tensor.layout is not torch.strided:
            raise mismatch("a dense tensor that holds its own values", describe(tensor))
        node["dtype"] = dtype_name(tensor.dtype)
        if isinstance(entry, Ragged):
            form = {"shape": list(tensor.shape[1:]), "axis": entry.axis}
            return node | form | {"segment": next(self._numbers)}
        node["shape"] = list(tensor.shape[0 if leaf._kind == "unbatched" else rank :])
        peers = self._dense.setdefault(id(node) if leaf._kind == "unbatched" else batch, [])
        node["segment"] = peers[0]["segment"] if peers else next(self._numbers)
        node["offset"] = peers[-1]["offset"] + size_of(peers[-1]) if peers else 0
        peers.append(node)
        return node

    def _record(self, record: Any, batch: Shape, rank: int) -> Node:
        own, inner = batch + record._batch[rank:], len(record._batch)
        names = record._names if batch == record._batch[:rank] else None
        return {
            "kind": "record",
            "batch": list(own),
            "names": names and list(names),
            "schema": record._schema and describe_schema(record._schema).to_dict(),
            "entries": gather(
                record._data.items(), lambda _, e: self.node(e, own, inner), type(record).__name__
            ),
        }

    def finish(self) -> None:
        """Tell the dense nodes how wide their cells have become. Later ones get others."""
        for peers in self._dense.values():
            for node in peers:
                node["width"] = peers[-1]["offset"] + size_of(peers[-1])
        self._dense.clear()


def _random_name() -> str:
    return secrets.token_hex(4)


def size_of(node: Node) -> int:
    """The bytes of a dense entry in one cell, or of one element of a ragged one."""
    return math.prod(node["shape"]) * BY_NAME[node["dtype"]].itemsize


def leaves_of(node: Node) -> Iterator[Node]:
    """The nodes at or under one that have cells."""
    for child in node.get("entries", {}).values():
        yield from leaves_of(child)
    if "segment" in node:
        yield node


def prefixes_of(node: Node) -> list[str]:
    """Those of an entry's cells."""
    parts = -(-node["width"] // PART) if "width" in node else 1
    return [f"{node['segment']}.{part}:" for part in range(parts)]


def columns_of(node: Node, entry: Entry, places: Tensor, rank: int) -> Iterator[Selection]:
    """What writing an entry writes. `rank` is that of the stored record which holds it."""
    if node["kind"] == "record":
        inner, data = widened(places, node["batch"][rank:]), entry._dense()._data
        for key, child in node["entries"].items():
            yield from columns_of(child, data[key], inner, len(node["batch"]))
    elif node["kind"] == "unbatched":
        yield Selection(node, torch.zeros((), dtype=torch.int64, device="cpu"), entry.tensor)
    elif "segment" in node:
        yield Selection(node, places, entry)


# Dense entries


def _runs(columns: Sequence[Selection], with_gaps: bool) -> list[list[Selection]]:
    """The dense columns, in groups that one span covers."""
    runs: list[list[Selection]] = []
    dense = [column for column in columns if "offset" in column.node]
    for column in sorted(dense, key=lambda c: (c.node["segment"], c.node["offset"])):
        node, last = column.node, runs[-1][-1] if runs else None
        if (
            last is not None
            and last.node["segment"] == node["segment"]
            and (with_gaps or last.node["offset"] + size_of(last.node) == node["offset"])
            and (last.places is column.places or last.places.equal(column.places))
        ):
            runs[-1].append(column)
        else:
            runs.append([column])
    return runs


def _spans(run: Sequence[Selection], places: list[int]) -> Iterator[Span]:
    """One for each part of the cells that a run reaches into."""
    first, last = run[0].node, run[-1].node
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


def _as(data: Tensor, node: Node, lead: Shape) -> Tensor:
    dtype, shape = BY_NAME[node["dtype"]], (*lead, *node["shape"])
    if not data.numel():
        return torch.empty(shape, dtype=dtype, device="cpu")
    return data.view(-1).view(dtype).view(shape)


# Writing


def encoded(columns: Sequence[Selection], rows: int, sparse: bool = False) -> list[Cells]:
    """`rows`: how many the outermost record has. `sparse`: absent cells, being zeros, may stay."""
    writes = []
    for run in _runs(columns, with_gaps=False):
        places = run[0].places.reshape(-1).numpy()
        data = np.concatenate([_bytes_of(c.entry, len(places), size_of(c.node)) for c in run], 1)
        if sparse:
            places, data = places[kept := data.any(1)], data[kept]
        step, per_row = max(1, PART // max(data.shape[1], 1)), run[0].node["count"] // max(rows, 1)
        for first in range(0, len(places), step):
            at = 0
            for span in _spans(run, places[first : first + step].tolist()):
                block = data[first : first + step, at : (at := at + span.stop - span.start)]
                writes.append(Cells(span, block.tobytes(), per_row))
    for node, where, entry in columns:
        if "offset" not in node:
            writes += _uneven(node, where.reshape(-1).tolist(), cells_of(entry), max(rows, 1))
    return writes


def name_of(node: Node) -> str:
    """What tells an entry's bytes from all others, under any header."""
    return f"{node.get('segment')} {node.get('offset')} {node.get('shape')}"


def digests_of(columns: Sequence[Selection]) -> dict[str, list[Digest]]:
    """By `name_of` its node, what each column's cells hold once it has been written."""
    return {
        name_of(column.node): [_digest(*cells[:2], cells.lengths) for cells in encoded([column], 1)]
        for column in columns
        if column.node["kind"] != "unbatched"
    }


def _digest(span: Span, data: Any, lengths: Sequence[int] = ()) -> Digest:
    if span.stop == UNEVEN:
        edges = itertools.pairwise([0, *itertools.accumulate(lengths)])
        data = b"".join([b"%d:%b" % (stop - start, data[start:stop]) for start, stop in edges])
    return span, hashlib.sha1(data, usedforsecurity=False).hexdigest()


def cells_of(entry: Entry) -> list[bytes]:
    """Those of a ragged entry, or of per-row values."""
    if isinstance(entry, Ragged):
        size = entry.values.shape[1:].numel() * entry.values.itemsize
        data = _bytes_of(entry.values, len(entry.values), size)
        edges = itertools.pairwise(entry.partition.offsets.tolist())
        if not size and len(entry.values):
            raise mismatch("ragged rows whose elements hold numbers", describe(entry))
        return [data[start:stop].tobytes() for start, stop in edges]
    store = entry._type.store
    return map_rows(lambda value: json.dump_row(store(value)), entry._flat(), tuple(entry.shape))


def _uneven(node: Node, places: list[int], cells: list[bytes], rows: int) -> Iterator[Cells]:
    ends = itertools.accumulate(map(len, cells))
    for _, group in itertools.groupby(
        zip(ends, places, cells, strict=True), lambda c: c[0] // PART
    ):
        _, some, data = zip(*group, strict=True)
        span = Span(prefixes_of(node)[0], 0, UNEVEN, 0, list(some))
        yield Cells(span, b"".join(data), node["count"] // rows, list(map(len, data)))


# Reading


class Reading:
    """The spans that some columns need, and what the answer makes of them."""

    def __init__(self, columns: Sequence[Selection]) -> None:
        self._runs = [
            (run, list(_spans(run, run[0].places.reshape(-1).tolist())))
            for run in _runs(columns, with_gaps=True)
        ]
        self._uneven = [column for column in columns if "offset" not in column.node]
        self.spans = [span for _, spans in self._runs for span in spans] + [
            Span(prefixes_of(node)[0], 0, UNEVEN, 0, places.reshape(-1).tolist())
            for node, places, _ in self._uneven
        ]

    def decoded(self, answers: Sequence[Any]) -> dict[int, Any]:
        """By the id of its node: each dense tensor, and each other entry's list of cells."""
        left, found = iter(answers), {}
        for run, spans in self._runs:
            lead = tuple(run[0].places.shape)
            parts = [_tensor_of(next(left)).view(len(s.places), -1) for s in spans]
            sizes, end = [], run[0].node["offset"]
            for column in run:
                sizes += [column.node["offset"] - end, size_of(column.node)]
                end += sizes[-2] + sizes[-1]
            pieces: Any = [_tensor_of(b"")] * len(sizes)
            if parts:
                whole = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
                pieces = _split_copy(whole, sizes, 1)
            for column, piece in zip(run, pieces[1::2], strict=True):
                found[id(column.node)] = _as(piece, column.node, lead)
        return found | {id(column.node): next(left) for column in self._uneven}

    def digests(self, answers: Sequence[Any]) -> dict[str, list[Digest]]:
        """By `name_of` its node, what each column's cells held."""
        left = iter(answers)
        found: dict[str, list[Digest]] = {}
        for run, spans in self._runs:
            parts = {span.prefix: (span, np.frombuffer(next(left), np.uint8)) for span in spans}
            for column in run:
                found[name_of(column.node)] = digests = []
                for own in _spans([column], spans[0].places if spans else []):
                    span, data = parts[own.prefix]
                    cut = slice(own.start - span.start, own.stop - span.start)
                    block = np.ascontiguousarray(data.reshape(len(span.places), -1)[:, cut])
                    digests.append(_digest(own, block))
        spans = self.spans[len(self.spans) - len(self._uneven) :]
        for column, span, cells in zip(self._uneven, spans, left, strict=True):
            found[name_of(column.node)] = [_digest(span, b"".join(cells), list(map(len, cells)))]
        return found


def ragged_of(node: Node, cells: list[bytes], batch: Shape) -> Ragged:
    """A ragged entry, from its cells."""
    size = max(size_of(node), 1)
    lengths = torch.tensor([len(cell) // size for cell in cells], dtype=torch.int64, device="cpu")
    if any([len(cell) % size for cell in cells]):
        raise ValueError("a ragged row is not a whole number of elements")
    values = _as(_tensor_of(b"".join(cells)), node, (int(lengths.sum()),))
    return Ragged(values, Partition.of(lengths.view(batch)), node["axis"])


def rows_of(node: Node, cells: list[bytes], batch: Shape, declared: ValueType) -> Rows[Any]:
    """Per-row values, from their cells."""
    values = [declared.restore(json.load_row(cell) if cell else node["default"]) for cell in cells]
    check_rows(values, batch, declared)
    return Rows._of(values, batch, declared)
