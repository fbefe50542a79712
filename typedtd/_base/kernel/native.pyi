from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

class Constructing(type): ...

def bind(
    tensor: type[Tensor],
    table: object,
    dtypes: tuple[torch.dtype | None, ...],
    watchers: list[Callable[[], int]],
    count_threads: Callable[[], int],
    bump: Callable[[tuple[Tensor, ...]], None],
    empty: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor],
    storage_offset: Callable[[Tensor], object],
    dtype: object,
    requires_grad: object,
    places: tuple[int, int, int, int, int],
    names: tuple[str, str, str, str, str],
    /,
) -> bool | None: ...
def bind_records(base: type, /) -> bool | None: ...
def is_alone() -> bool | None: ...
def new(cls: type, data: object, batch: object, traits: object, /) -> Any: ...
def fits(plan: tuple[Any, ...], data: object, batch: object, /) -> bool | None: ...
def copy_if_plain(data: object, /) -> dict[str, Any] | None: ...
def gather(
    tensors: tuple[Any, ...],
    fields: bytes | None,
    index: object,
    lengths: Tensor | None,
    keys: dict[Any, Any],
    /,
) -> dict[Any, Tensor] | None: ...
def scatter(
    tensors: tuple[Any, ...],
    fields: bytes | None,
    index: object,
    lengths: Tensor | None,
    sources: tuple[Any, ...],
    /,
) -> bool | None: ...
def join(tensors: tuple[Any, ...], stacking: bool, /) -> Tensor | None: ...
def interleave(planes: Tensor, /) -> Tensor | None: ...
def set_weights(
    sums: tuple[Tensor, ...], leasts: tuple[Tensor, ...], places: Tensor, weights: Tensor, /
) -> bool | None: ...
def draw(sums: tuple[Tensor, ...], fractions: Tensor, /) -> Tensor | None: ...
