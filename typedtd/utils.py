"""What `tensordict.utils` offers."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from contextlib import ContextDecorator
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar, overload

import torch
from torch import Tensor
from torch.nn import Buffer
from typing_extensions import Self

from ._api.casts import is_bool, is_floating, is_inexact, is_integer
from ._api.collection import TensorCollection
from ._api.destinations import TensorDictFuture
from ._api.indexing import RowIndex
from ._api.print_options import get_printoptions, set_printoptions
from ._api.reading_reprs import parse_tensor_dict_string
from ._api.tensorclass import is_tensorclass
from ._base.errors import mismatch
from ._base.keys import (
    KEY_SEPARATOR,
    NestedKey,
    to_path,
    unravel_key,
    unravel_key_list,
    unravel_key_to_tuple,
)
from ._base.switches import (
    capture_non_tensor_stack,
    lazy_legacy,
    list_to_stack,
    set_capture_non_tensor_stack,
    set_lazy_legacy,
    set_list_to_stack,
)
from ._io.paths import FilePath, local
from ._leaves import describe, is_non_tensor
from ._leaves.linked import LinkedList
from ._record import Device
from .testing import assert_close

__all__ = [
    "KEY_SEPARATOR",
    "Buffer",
    "DeviceType",
    "IndexType",
    "LinkedList",
    "NestedKey",
    "TensorDictFuture",
    "assert_allclose_td",
    "assert_close",
    "capture_non_tensor_stack",
    "expand_as_right",
    "expand_right",
    "get_printoptions",
    "is_bool",
    "is_floating",
    "is_inexact",
    "is_integer",
    "is_non_tensor",
    "is_tensorclass",
    "isin",
    "lazy_legacy",
    "list_to_stack",
    "logger",
    "parse_tensor_dict_string",
    "print_directory_tree",
    "remove_duplicates",
    "set_capture_non_tensor_stack",
    "set_lazy_legacy",
    "set_list_to_stack",
    "set_printoptions",
    "timeit",
    "unravel_key",
    "unravel_key_list",
    "unravel_key_to_tuple",
]

DeviceType: TypeAlias = Device
"""Whatever names a device."""
IndexType: TypeAlias = RowIndex
"""Whatever addresses rows."""
assert_allclose_td = assert_close
"""tensordict's other name for `assert_close`."""
logger: logging.Logger = logging.getLogger("typedtd")
"""Where `print_directory_tree` and `timeit` write."""

_Record = TypeVar("_Record", bound=TensorCollection)
_Shaped = TypeVar("_Shaped", bound=Tensor | TensorCollection)


def _shape_of(value: Tensor | TensorCollection) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, Tensor) else value._batch


def expand_right(tensor: _Shaped, shape: Sequence[int]) -> _Shaped:
    """A view of a tensor or a record in a larger shape, which adds dimensions at the end."""
    own = _shape_of(tensor)
    if len(own) > len(shape) or any([a not in (1, b) for a, b in zip(own, shape, strict=False)]):
        raise mismatch(f"a shape that {list(shape)} starts with", describe(tensor))
    widened: Any = tensor[(..., *[None] * (len(shape) - len(own)))]
    expand: Any = Tensor.expand if isinstance(tensor, Tensor) else TensorCollection.expand
    return expand(widened, tuple(shape))  # type: ignore[no-any-return]


def expand_as_right(tensor: _Shaped, dest: Tensor | TensorCollection) -> _Shaped:
    """`expand_right` to a tensor's shape, or a record's batch size."""
    return expand_right(tensor, _shape_of(dest))


def _slices(record: TensorCollection, key: NestedKey, dim: int) -> Tensor:
    """The tensor at a key, with a batch dimension first."""
    tensor = record._value_at(to_path(key), False)
    if not isinstance(tensor, Tensor):
        raise KeyError(f"{key!r} must name a tensor, and is {describe(tensor)}")
    if not -len(record._batch) <= dim < len(record._batch):
        raise ValueError(f"batch size {list(record._batch)} has no dimension {dim}")
    return tensor.movedim(record._dim(dim), 0)


def isin(
    input: TensorCollection, reference: TensorCollection, key: NestedKey, dim: int = 0
) -> Tensor:
    """For each position along a batch dimension, whether `reference` has its value at `key` too."""
    ours, theirs = _slices(input, key, dim), _slices(reference, key, dim)
    if len(input._batch) != len(reference._batch) or ours.shape[1:] != theirs.shape[1:]:
        raise mismatch(f"slices like those of {describe(ours)}", describe(theirs))
    _, groups = torch.cat([ours, theirs]).unique(dim=0, return_inverse=True)  # type: ignore[no-untyped-call]
    return torch.isin(groups[: len(ours)], groups[len(ours) :])


@overload
def remove_duplicates(
    input: _Record, key: NestedKey, dim: int = 0, *, return_indices: Literal[False] = False
) -> _Record: ...
@overload
def remove_duplicates(
    input: _Record, key: NestedKey, dim: int = 0, *, return_indices: Literal[True]
) -> tuple[_Record, Tensor]: ...
def remove_duplicates(
    input: _Record, key: NestedKey, dim: int = 0, *, return_indices: bool = False
) -> Any:
    """A copy of the first rows along `dim` that have each value of `key`, in that value's order.

    With `return_indices`, also the place in the result of each given row's value.
    """
    distinct, groups = _slices(input, key, dim).unique(dim=0, return_inverse=True)  # type: ignore[no-untyped-call]
    places = torch.arange(len(groups), device=groups.device)
    first = places.new_empty(len(distinct)).scatter_reduce(
        0, groups, places, "amin", include_self=False
    )
    result = input[(*[slice(None)] * input._dim(dim), first)]
    return (result, groups) if return_indices else result


def print_directory_tree(path: FilePath, indent: str = "", display_metadata: bool = True) -> str:
    """Log the files under a path, after their total size if `display_metadata`, and give that."""
    root = Path(local(path))
    found = [root, *sorted(root.rglob("*"))]
    lines = [
        f"{indent}{'    ' * len(item.relative_to(root).parts)}{item.name}{'/' * item.is_dir()}"
        for item in found
    ]
    if display_metadata:
        lines.insert(0, f"{sum([item.stat().st_size for item in found if item.is_file()]):,} bytes")
    text = "\n".join(lines)
    logger.info("%s", text)
    return text


class timeit(ContextDecorator):  # noqa: N801
    """Adds the time of a `with` block, or of each call of a function, to a name's total."""

    _totals: ClassVar[dict[str, tuple[int, float]]] = {}

    def __init__(self, name: str) -> None:
        self.name = name
        self._start = 0.0

    def _recreate_cm(self) -> Self:
        return type(self)(self.name)  # for each call, as they may overlap

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        count, seconds = self._totals.get(self.name, (0, 0.0))
        self._totals[self.name] = (count + 1, seconds + time.perf_counter() - self._start)

    @classmethod
    def print(cls, prefix: str | None = None) -> str:
        """Log each name's mean and total time, and give that text."""
        text = "\n".join(
            f"{f'{prefix} ' if prefix else ''}{name}: {1000 * seconds / count:.4g} ms each, "
            f"{seconds:.4g} s in {count} calls"
            for name, (count, seconds) in sorted(cls._totals.items())
        )
        logger.info("%s", text)
        return text

    @classmethod
    def erase(cls) -> None:
        """Forget all times."""
        cls._totals.clear()
