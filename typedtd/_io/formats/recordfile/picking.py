"""Reading chosen rows of many record files as one tree, with no map that a change could break."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...._base.dtypes import BY_NAME
from ...._base.keys import Path
from ...._leaves import Shape, Tree
from ...._schema import Schema
from ...._values import json
from ...damage import Damage
from .header import PACKED, leaves_in, roles, with_batch
from .safetensors import Span, StoredTensor
from .unpacker import Unpacker

Read: TypeAlias = Callable[[list[Span]], Sequence[bytes | bytearray]]
"""Gives the bytes of each span of one file."""

_WIDE = 2048  # bytes, which take longer to read than to skip
_ALIGNMENT = 16  # that of the widest dtype


class RowForm:
    """What record files share if they differ only in their rows.

    With `narrowing`, wide stretches of packed rows that the tree does not name are left out.
    """

    def __init__(
        self, root: Any, tensors: Mapping[str, StoredTensor], *, narrowing: bool = False
    ) -> None:
        self.tree = with_batch(root, (), 1)
        self.batch: Shape = tuple(root["batch"][1:])
        self.roles = roles(root)
        self.parts: dict[str, tuple[torch.dtype, Shape]] = {}
        """By tensor: its dtype, and the shape of one row, or of one value if offsets divide it."""
        for name, role in self.roles.items():
            stored = tensors[name]
            shape = stored.shape[role != "shared" :]
            if role == "offsets":
                shape = ((stored.shape[0] - 1) // max(root["batch"][0], 1),)
            self.parts[name] = stored.dtype, shape
        self.divided: dict[str, list[str]] = {}
        """By tensor of offsets: the values that it divides."""
        for leaf, members in leaves_in(root):
            if "offsets" in members:
                self.divided.setdefault(leaf["offsets"], []).append(leaf["values"])
        self.sizes = {
            name: dtype.itemsize * math.prod(shape) for name, (dtype, shape) in self.parts.items()
        }
        """Of those parts in a file, in bytes."""
        self.columns: dict[str, list[list[int]]] = {}
        """By tensor: the start and stop of each stretch of a row that is read, if not all are."""
        if narrowing and not self.batch:
            self._narrow([leaf for leaf, _ in leaves_in(self.tree) if leaf["kind"] == PACKED])
        self.key = json.dumps([self.tree, str(self.parts), self.columns, self.sizes])

    def _narrow(self, fields: list[Any]) -> None:
        """Describe rows that have only the stretches in which these packed fields lie."""
        if not fields:
            return
        name, columns, skipped = fields[0]["tensor"], [[0, 0]], 0
        (dtype, _), width = self.parts[name], self.sizes[name]
        for field in sorted(fields, key=itemgetter("offset")):
            start = field["offset"]
            stop = start + BY_NAME[field["dtype"]].itemsize * math.prod(field["shape"])
            if (gap := start - start % _ALIGNMENT - columns[-1][1]) >= _WIDE:
                columns.append([columns[-1][1] + gap] * 2)
                skipped += gap
            columns[-1][1] = min(width, max(columns[-1][1], stop + -stop % _ALIGNMENT))
            field["offset"] = start - skipped
        if skipped or width - columns[-1][1] >= _WIDE:
            self.columns[name] = [column for column in columns if column[1]]
            self.parts[name] = dtype, ((columns[-1][1] - skipped) // dtype.itemsize,)


class Pieces(NamedTuple):
    """Some rows of one file."""

    rows: int
    data: list[tuple[str, bytes | bytearray]]
    """The bytes of each tensor, in parts that are in order."""
    lengths: list[tuple[str, NDArray[np.int64]]]
    """The same of the steps between offsets."""


def read_rows(
    read: Read,
    form: RowForm,
    tensors: Mapping[str, StoredTensor],
    rows: NDArray[np.int64],
    with_shared: bool,
) -> Pieces:
    """Read what has a known place, and then the values that offsets point to."""
    runs, sizes = _runs(rows), form.sizes
    placed: list[Span] = []
    for name, role in form.roles.items():
        at, size = tensors[name].start, sizes[name]
        if columns := form.columns.get(name):
            firsts = (at + rows * size).tolist()
            placed += [(name, first + a, first + b) for first in firsts for a, b in columns]
        elif role in ("tensor", "offsets"):
            last = 8 * (role == "offsets")  # the end of the last row
            placed += [(name, at + start * size, at + stop * size + last) for start, stop in runs]
        elif role == "shared" and with_shared:
            placed.append((name, at, at + size))
    pieces, pointed = Pieces(len(rows), [], []), []
    for (name, _, _), data in zip(placed, read(placed), strict=True):
        if name not in form.divided:
            pieces.data.append((name, data))
            continue
        edges = np.frombuffer(data, np.int64)
        pieces.lengths.append((name, edges[1:] - edges[:-1]))
        for values in form.divided[name]:
            stored, size = tensors[values], sizes[values]
            start, stop = edges.item(0), edges.item(-1)
            if not 0 <= start <= stop or stored.start + stop * size > stored.stop:
                raise Damage(f"the offsets of {values} are out of order, or do not fit its values")
            pointed.append((values, stored.start + start * size, stored.start + stop * size))
    if pointed:
        pieces.data.extend(zip([span[0] for span in pointed], read(pointed), strict=True))
    return pieces


class Picked:
    """Rows of files of one form, in the order in which they were added."""

    def __init__(self, form: RowForm, path: str) -> None:
        self.form, self.path = form, path
        self._data = {name: bytearray() for name in form.roles}
        self._lengths: dict[str, list[NDArray[np.int64]]] = {name: [] for name in form.divided}
        self._made: dict[int, Tensor] = {}
        self.batch: Shape = (0, *form.batch)
        self.tensors: dict[str, StoredTensor] = {}
        self.owners: dict[str, Path] = {}
        self.shared_bytes: dict[str, int] = {}

    def add(self, pieces: Pieces) -> None:
        """Take more rows. The first that come have the tensors that all share."""
        for name, data in pieces.data:
            self._data[name] += data
        for name, lengths in pieces.lengths:
            self._lengths[name].append(lengths)
        self.batch = (self.batch[0] + pieces.rows, *self.form.batch)

    def tree(self, schema: Schema | None) -> tuple[Tree, Tensor | None]:
        """The entries, and the packed rows that they are views of, if any."""
        counts = {name: (self.batch[0],) for name in self.form.roles}
        for name, parts in self._lengths.items():
            offsets = torch.from_numpy(np.concatenate([np.zeros(1, np.int64), *parts]).cumsum())
            self._keep(name, offsets)
            counts |= dict.fromkeys(self.form.divided[name], (int(offsets[-1]),))
        for name, role in self.form.roles.items():
            if role != "offsets":
                (dtype, shape), data = self.form.parts[name], self._data[name]
                shape = shape if role == "shared" else (*counts[name], *shape)
                tensor: Any = torch.empty(0 if data else shape, dtype=dtype, device="cpu")
                if data:
                    storage = torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
                    tensor.set_(storage, 0, shape)
                self._keep(name, tensor)
        unpacker = Unpacker(self, None)
        tree = unpacker.unpack(with_batch(self.form.tree, self.batch[:1], 0), schema)
        return tree, next(iter(unpacker.buffers.values()), None)

    def _keep(self, name: str, tensor: Tensor) -> None:
        at = len(self._made)
        self._made[at], self.tensors[name] = (
            tensor,
            StoredTensor(tensor.dtype, (*tensor.shape,), at, at),
        )

    def tensor(self, stored: StoredTensor, shape: Shape, first: int) -> Tensor:
        """A whole tensor, which is all that is asked for without a window."""
        return self._made[stored.start]


def _runs(rows: NDArray[np.int64]) -> list[tuple[int, int]]:
    """The start and stop of each stretch of consecutive rows."""
    if len(rows) < 2:
        return [(row, row + 1) for row in rows.tolist()]
    breaks = np.flatnonzero(rows[1:] != rows[:-1] + 1)
    starts, stops = [rows.item(0), *rows[breaks + 1].tolist()], (rows[breaks] + 1).tolist()
    return list(zip(starts, [*stops, rows.item(-1) + 1], strict=True))
