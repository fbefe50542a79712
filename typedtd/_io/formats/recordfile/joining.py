"""Joining the rows of record files as they are stored, so that no class is needed to keep them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._values import json
from ...paths import FilePath
from ...raw import blocks
from .header import roles, with_batch
from .reader import RecordFile
from .writer import write_packed


class Stored(NamedTuple):
    """All that a record file holds."""

    version: int
    schema: dict[str, Any] | None
    tree: Any
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, file: RecordFile) -> Stored:
        """An open file's contents, once they are verified."""
        file.verify(keep=True)
        tensors = {name: file.tensor(each, each.shape, 0) for name, each in file.tensors.items()}
        return cls(file.version, file.schema, file.root, tensors)

    def form(self) -> object:
        """Files can be joined if this is equal."""
        role_of = roles(self.tree)
        shapes = [
            (name, t.dtype, t.shape, b"".join(map(bytes, blocks(t))))
            if role_of[name] == "shared"
            else (name, t.dtype, t.shape[1:])
            for name, t in self.tensors.items()
        ]
        return json.compact([self.schema, with_batch(self.tree, (), 1)]), shapes


def write_joined(parts: list[Stored], path: FilePath) -> None:
    """Save the rows of files of one form, along the first batch dimension."""
    first, role_of = parts[0], roles(parts[0].tree)
    tensors = {
        name: _joined([part.tensors[name] for part in parts], role_of[name])
        for name in first.tensors
    }
    tree = with_batch(first.tree, (sum([part.tree["batch"][0] for part in parts]),), 1)
    write_packed(path, max([part.version for part in parts]), first.schema, tree, tensors)


def _joined(tensors: list[Tensor], role: str) -> Tensor:
    if role == "offsets":
        lengths = [offsets.diff() for offsets in tensors]
        return torch.cat([tensors[0][:1], *lengths]).cumsum(0)
    return tensors[0] if role == "shared" else torch.cat(tensors)
