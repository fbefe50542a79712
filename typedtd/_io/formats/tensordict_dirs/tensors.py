"""Reading the tensors that a node lists."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from ...._base.errors import brief
from ...._leaves import Entry, Ragged, Shape
from ...._leaves.partition import Partition
from ...damage import blaming
from ...recordfile.safetensors import Damage, parse_shape
from .files import Files
from .layout import DATA, DTYPES, SHAPES

_MAX_COMPONENTS = 1 << 28  # a sparse file can claim any number at no cost


def read_tensor(
    files: Files, directory: Path, key: str, member: dict[str, Any], batch: Shape
) -> Entry:
    """A dense tensor, or a strided nested one as a ragged field."""
    name, nested = member.get("dtype"), member.get("is_nested", False)
    if not isinstance(name, str) or name not in DTYPES:
        raise Damage(f"{brief(key)} has the unsupported dtype {brief(name)}")
    shape = parse_shape(member.get("shape"), f"the shape of {brief(key)}")
    if not isinstance(nested, bool):
        raise Damage(f"is_nested of {brief(key)} is {brief(nested)}")
    if nested and (len(shape) != 2 or 0 in shape or shape[0] * shape[1] > _MAX_COMPONENTS):
        raise Damage(f"the nested tensor {brief(key)} has the count and rank {list(shape)}")
    if (shape[:1] if nested else shape)[: len(batch)] != batch:
        raise Damage(
            f"the shape {list(shape)} of {brief(key)} does not start with "
            f"the batch size {list(batch)}"
        )
    if nested:
        return _ragged(files, directory, key, DTYPES[name], shape)
    return files.tensor(directory, key, DATA, DTYPES[name], shape)


def _ragged(files: Files, directory: Path, key: str, dtype: torch.dtype, shape: Shape) -> Ragged:
    shapes = files.tensor(directory, key, SHAPES, torch.int64, shape)
    with blaming(files.find(directory, key, SHAPES)):
        largest = parse_shape([len(shapes), *shapes.amax(0).tolist()], "its largest shape")[1:]
        if shapes.min() < 0:
            raise Damage("it holds a negative size")
        axis, *others = (shapes != shapes[0]).any(0).nonzero().flatten().tolist() or [0]
        if others:
            raise Damage(
                f"the rows of {brief(key)} differ in the dimensions {[axis, *others]}, "
                "and a ragged field has one such dimension"
            )
    partition = Partition.of(shapes[:, axis])
    rest = largest[:axis] + largest[axis + 1 :]
    values = files.tensor(directory, key, DATA, dtype, (int(partition.offsets[-1]), *rest))
    if axis == 0 or not values.numel():
        return Ragged(values, partition, axis)
    if files.writable:
        raise Damage(
            f"{brief(key)} is ragged after its first dimension, so it has to be copied, "
            "and writes would not reach its file; load it without writing"
        )
    parts = values.view(-1).split_with_sizes(shapes.prod(1).tolist())
    rows = [part.view(sizes) for part, sizes in zip(parts, shapes.tolist(), strict=True)]
    return Ragged(torch.cat([row.movedim(axis, 0) for row in rows]), partition, axis)
