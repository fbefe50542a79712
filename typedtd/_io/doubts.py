"""Tensors that were loaded without being verified, which must not be given fresh checksums."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from .._base.errors import FileFormatError
from .._base.torch import has_storage
from .._base.torch.backports import lasting
from .._storage.fetching import is_fetched


class _Doubt:
    def __init__(self, settle: Callable[[], object]) -> None:
        self.settle = settle


_doubts: weakref.WeakSet[_Doubt] = weakref.WeakSet()


def doubt(tensors: Iterable[Tensor], settle: Callable[[], object]) -> None:
    """Have these tensors, and their views, saved only if `settle` raises no FileFormatError."""
    _doubts.add(found := _Doubt(settle))
    for tensor in filter(has_storage, tensors):
        storage: Any = tensor.untyped_storage()
        lasting(storage)._typedtd_doubt = found


def distrust(tensors: Iterable[Tensor], damage: str) -> None:
    """Have these tensors never saved, as their file is known to be damaged."""

    def refuse() -> None:
        raise FileFormatError(damage)

    doubt(tensors, refuse)


def check_trusted(record: Any) -> None:
    """Refuse to store a record whose values may be damaged."""
    if not _doubts or is_fetched(record):
        return
    storages = [tensor.untyped_storage() for tensor in record._tensors() if has_storage(tensor)]
    try:
        for found in {getattr(storage, "_typedtd_doubt", None) for storage in storages}:
            if found is not None:
                found.settle()
    except FileFormatError as error:
        raise FileFormatError(
            f"{error}. Saving values from it would hide that; to accept them as they are, "
            "save the record's clone()"
        ) from None
