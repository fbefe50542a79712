"""Writing one record file from consecutive parts, in bounded memory.

The header comes first and a tensor's bytes are contiguous, so the parts wait in a temporary file.
"""

from __future__ import annotations

import itertools
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from ..._base.errors import mismatch
from ..._leaves import Branch, Shape
from ..paths import FilePath, local
from ..tree import RecordNode
from .safetensors import blocks
from .trees import roles, with_batch
from .writer import Packer, write_packed, write_record


def write_parts(parts: Iterable[Branch], batch: Shape | None, path: FilePath) -> None:
    """Save one or more parts that come in order, and make up `batch` if that is known."""
    remaining = iter(parts)
    head = list(itertools.islice(remaining, 2))
    if len(head) == 1:
        write_record(head[0], path)
        return
    folder = Path(local(path)).absolute().parent
    folder.mkdir(parents=True, exist_ok=True)
    schema, rank = head[0]._schema, len(head[0]._batch)
    with tempfile.TemporaryFile(dir=folder) as file:
        spool = _Spool(file, rank)
        for part in itertools.chain(head, remaining):
            spool.add(part)
        batch = (spool.rows,) if batch is None else batch
        write_packed(
            path, schema, with_batch(spool.tree, batch, rank), spool.outlines(batch), spool.blocks
        )


class _Spool:
    def __init__(self, file: IO[bytes], rank: int) -> None:
        self._file, self._rank = file, rank
        self.tree: Any = None
        self.rows = 0
        self._forms: dict[str, tuple[str, torch.dtype, Shape]] = {}
        self._lengths: dict[str, int] = defaultdict(int)
        self._ends: dict[str, int] = defaultdict(int)
        self._spans: dict[str, list[tuple[int, int]]] = defaultdict(list)

    def add(self, part: Branch) -> None:
        packer, is_first = Packer(), self.tree is None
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
        for name, tensor in packer.tensors.items():
            if role_of[name] == "offsets":
                tensor = (tensor if is_first else tensor[1:]) + self._ends[name]
                self._ends[name] = int(tensor[-1]) if len(tensor) else self._ends[name]
            if is_first or role_of[name] != "shared":
                self._lengths[name] += tensor.shape[0] if tensor.ndim else 0
                for block in blocks(tensor.detach()):
                    self._spans[name].append((self._file.tell(), self._file.write(block)))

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
