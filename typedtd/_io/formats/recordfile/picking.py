"""Reading chosen rows of many record files as one tree, with no map that a change could break."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...._base.keys import Path
from ...._leaves import Shape, Tree
from ...._schema import Schema
from ...._values import json
from ...damage import Damage
from ...raw import read_at
from .header import leaves_in, roles, with_batch
from .reader import RecordFile
from .safetensors import StoredTensor
from .unpacker import Unpacker


class RowForm:
    """What record files share if they differ only in their rows."""

    def __init__(self, file: RecordFile) -> None:
        self.tree = with_batch(file.root, (), 1)
        self.batch = file.batch[1:]
        self.roles = roles(file.root)
        self.parts: dict[str, tuple[torch.dtype, Shape]] = {}
        """By tensor: its dtype, and the shape of one row, or of one value if offsets divide it."""
        for name, role in self.roles.items():
            stored = file.tensors[name]
            shape = stored.shape[role != "shared" :]
            if role == "offsets":
                shape = ((stored.shape[0] - 1) // file.batch[0],)
            self.parts[name] = stored.dtype, shape
        self.divided: dict[str, list[str]] = {}
        """By tensor of offsets: the values that it divides."""
        for leaf, members in leaves_in(file.root):
            if "offsets" in members:
                self.divided.setdefault(leaf["offsets"], []).append(leaf["values"])
        self.key = json.dumps([self.tree, str(self.parts)])
        self.sizes = {
            name: dtype.itemsize * math.prod(shape) for name, (dtype, shape) in self.parts.items()
        }
        """Of those parts, in bytes."""


class Picked:
    """Rows of files of one form, in the order in which they were added."""

    def __init__(self, form: RowForm, path: str) -> None:
        self.form, self.path = form, path
        self._data = {name: bytearray() for name in form.roles}
        self._lengths: dict[str, list[NDArray[np.int64]]] = {name: [] for name in form.divided}
        self._made: dict[int, Tensor] = {}
        self._has_shared = False
        self.batch: Shape = (0, *form.batch)
        self.tensors: dict[str, StoredTensor] = {}
        self.owners: dict[str, Path] = {}
        self.shared_bytes: dict[str, int] = {}

    def add(
        self, file: io.RawIOBase, tensors: dict[str, StoredTensor], rows: NDArray[np.int64]
    ) -> None:
        """Read some rows of a file. Those that are consecutive take one read for each tensor."""
        runs = _runs(rows)
        for name, role in self.form.roles.items():
            if role == "tensor":
                self._read(file, name, tensors[name], runs)
            elif role == "offsets":
                spans = [self._read_span(file, name, tensors[name], *run) for run in runs]
                for values in self.form.divided[name]:
                    self._read(file, values, tensors[values], spans)
            elif role == "shared" and not self._has_shared:
                self._read(file, name, tensors[name], [(0, 1)])
        self._has_shared = True
        self.batch = (self.batch[0] + len(rows), *self.form.batch)

    def _read(
        self, file: io.RawIOBase, name: str, stored: StoredTensor, runs: list[tuple[int, int]]
    ) -> None:
        size, data = self.form.sizes[name], self._data[name]
        for start, stop in runs:
            if not 0 <= start <= stop or stored.start + stop * size > stored.stop:
                raise Damage(f"the offsets of {name} are out of order, or do not fit its values")
            data += read_at(file, stored.start + start * size, (stop - start) * size)

    def _read_span(
        self, file: io.RawIOBase, name: str, stored: StoredTensor, start: int, stop: int
    ) -> tuple[int, int]:
        """Read the lengths of some rows' values, and give where those lie."""
        [each] = self.form.parts[name][1]
        data = read_at(file, stored.start + 8 * start * each, 8 * ((stop - start) * each + 1))
        edges = np.frombuffer(data, np.int64)
        self._lengths[name].append(edges[1:] - edges[:-1])
        return int(edges[0]), int(edges[-1])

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
    runs: list[tuple[int, int]] = []
    for row in rows.tolist():
        start = runs.pop()[0] if runs and runs[-1][1] == row else row
        runs.append((start, row + 1))
    return runs
