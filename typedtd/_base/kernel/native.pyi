from collections.abc import Callable
from typing import Any

from torch import Tensor, dtype

class Constructing(type): ...

def bind(
    tensor: type[Tensor],
    table: object,
    dtypes: tuple[dtype | None, ...],
    watchers: list[Callable[[], int]],
    forward_ad: object,
    forward_level: str,
    count_threads: Callable[[], int],
    bump: Callable[[tuple[Tensor, ...]], None],
    empty: Callable[[tuple[int, ...], tuple[int, ...], dtype], Tensor],
    storage_offset: Callable[[Tensor], object],
    keys: tuple[int, int, int, int],
    /,
) -> bool | None: ...
def bind_records(base: type, /) -> bool | None: ...
def new(cls: type, data: object, batch: object, traits: object, /) -> Any: ...
def fits(plan: tuple[Any, ...], data: object, batch: object, /) -> bool | None: ...
def gather(
    tensors: tuple[Any, ...], fields: bytes | None, index: object, lengths: Tensor | None, /
) -> list[Tensor] | None: ...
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
