"""HDF5's own types as entries."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...._base.errors import ValidationError
from ...._base.libraries import library
from ...._leaves import Entry, MetaData, Ragged, Repeated, Rows, Tree
from ...._leaves.dense import to_tensor
from ...._leaves.partition import Partition
from ...._schema import nested_schema, spec_of
from ...recordfile.safetensors import Damage


def array_of(dataset: Any) -> NDArray[Any]:
    """All of a dataset, which has to lie in its own file."""
    if not isinstance(dataset, library("h5py").Dataset):
        raise Damage("it is not a dataset")
    if dataset.is_virtual or dataset.external:
        raise Damage("its data lies in other files, which are not opened")
    if dataset.shape is None:
        raise Damage("it has neither a shape nor data")
    return dataset[...]  # type: ignore[no-any-return]


def numbers(array: NDArray[Any]) -> torch.Tensor:
    """An array as a tensor of the same dtype."""
    try:
        return to_tensor(array)
    except ValidationError:
        raise Damage(f"its type {array.dtype} is neither text nor one that torch has") from None


def texts(array: NDArray[Any], keep_bytes: bool = False) -> list[Any]:
    """The strings of an array, in order. Those that are not UTF-8 stay bytes."""
    items = array.reshape(-1).tolist()
    try:
        return [i.decode() if isinstance(i, bytes) and not keep_bytes else i for i in items]
    except UnicodeDecodeError:
        return items  # type: ignore[no-any-return]


def is_string(array: NDArray[Any]) -> bool:
    """Whether an array holds strings, of fixed or varying length."""
    return array.dtype.kind == "U" or library("h5py").check_string_dtype(array.dtype) is not None


def foreign_entry(array: NDArray[Any], spec: Any) -> Entry:
    """A dataset that we did not write. A declared field says which kind of entry it is."""
    kind = spec and spec.kind
    if array.dtype.names:
        schema = nested_schema(spec)
        names = array.dtype.names
        return Tree(
            {name: foreign_entry(array[name], spec_of(schema, name)) for name in names}, None
        )
    if is_string(array):
        items = texts(array, kind in ("rows", "metadata") and spec.type.hint is bytes)
    elif (inner := library("h5py").check_vlen_dtype(array.dtype)) is not None:
        return _ragged(array, inner)
    elif kind in ("rows", "metadata"):
        items = numbers(array).reshape(-1).tolist()
    else:
        return numbers(array)
    rows = Rows._of(items, array.shape)
    if kind == "metadata":
        return MetaData(rows.tolist())
    return rows if array.ndim else Repeated(items[0])


def _ragged(array: NDArray[Any], dtype: Any) -> Ragged:
    rows = array.reshape(-1).tolist()
    lengths = torch.tensor([len(row) for row in rows], dtype=torch.int64, device="cpu").view(
        array.shape
    )
    return Ragged(numbers(np.concatenate([np.empty(0, dtype), *rows])), Partition.of(lengths), 0)


def attribute_value(value: Any) -> Any:
    """An attribute as Python numbers, strings and lists."""
    if isinstance(value, library("h5py").Empty):
        return None
    array = np.asarray(value)
    if array.dtype.kind in "biufc":
        return array.tolist()
    if array.dtype.kind in "OSU" and all(isinstance(item, (str, bytes)) for item in array.flat):
        return Rows._of(texts(array), array.shape).tolist()
    raise TypeError(f"its type is {array.dtype}")
