"""Stacking samples whose tensors differ in size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from .._base.errors import brief, mismatch
from .._base.keys import NestedKey, Path, nest, to_path
from .._leaves import Entry, Ragged, describe
from .._leaves.padding import Padding, crossed
from .._leaves.strided import Strided
from .._record import stack
from .padded_forms import specs_in
from .sequences import for_each_path

_Dims: TypeAlias = int | Sequence[int] | None
Uneven: TypeAlias = Sequence[NestedKey] | Mapping[Any, _Dims]


def collated(
    rows: list[Any], pad_keys: Uneven, nested_keys: Uneven, mask_key: NestedKey | None
) -> Any:
    """`collate`."""
    to_pad = _by_path(pad_keys)
    if not (named := to_pad | _by_path(nested_keys)):
        return stack(rows)
    record = stack([row._keep_keys(tuple(named), False, True) for row in rows])
    specs = {} if rows[0]._batch else specs_in(rows[0])
    masks: dict[Path, Tensor] = {}

    def joined(path: Path, _: Entry) -> Entry:
        tensors, dims = [row[path] for row in rows], named[path]
        if not isinstance(first := tensors[0], Tensor):
            raise mismatch("a tensor", describe(first))
        if dims is None and path in specs:
            dims = specs[path].axes(first.ndim)
        is_masked = path in to_pad and mask_key is not None
        leaf = _as_ragged(tensors, _find_axes(tensors, dims, is_masked))
        if path not in to_pad:
            return leaf
        padded, partitions = leaf._pad_rows(lambda _: Padding())
        if mask_key is not None:
            masks[(*to_path(mask_key), *path)] = crossed(Padding().masks(partitions[()]))
        return padded

    entries = for_each_path(rows[0], named, joined)
    return record._update(nest((entries | masks).items()), False, True)


def _by_path(keys: Uneven) -> dict[Path, _Dims]:
    given = keys if isinstance(keys, Mapping) else dict.fromkeys(keys)
    return {to_path(key): dims for key, dims in given.items()}


def _find_axes(tensors: list[Tensor], dims: _Dims, is_masked: bool) -> list[int]:
    rank = tensors[0].ndim
    if dims is not None:
        axes = [dims] if isinstance(dims, int) else list(dims)
        if not axes or not all([-rank <= axis < rank for axis in axes]):
            raise mismatch(f"dimensions of {describe(tensors[0])}", brief(dims))
        return sorted({axis % rank for axis in axes})
    columns = enumerate(zip(*{getattr(tensor, "shape", ()) for tensor in tensors}, strict=False))
    others = [axis for axis, sizes in columns if axis and len(set(sizes)) > 1]
    if others and is_masked:  # or the mask's rank would change from batch to batch
        hint = f"Name the dimensions to mask: pad_keys={{key: {tuple(others)}}}"
        raise mismatch("samples that differ only in their first dimension", "others", hint)
    return [0, *others]


def _as_ragged(tensors: list[Tensor], axes: list[int]) -> Ragged | Strided:
    if len(axes) == 1:
        return Ragged.of(tensors, (len(tensors),), lambda rank: axes[0])
    return Strided.of(tensors, (len(tensors),)).ragged_in(axes)
