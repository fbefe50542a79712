"""tensordict's name for a record on a store."""

from __future__ import annotations

from typing import Any

from typing_extensions import Self

from .._leaves import describe
from .._record import BatchSize
from .collection import TensorCollection, TensorDict


def storage_of(record: object) -> Any:
    """The storage of a record on a store, or of its first member."""
    if not isinstance(record, TensorCollection):
        return None
    if record._members:
        return storage_of(record._members[0])
    return record._data if type(record._data) is not dict and record._storage.reference() else None


class _OnStore(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return storage_of(instance) is not None


class TensorDictStore(TensorDict, metaclass=_OnStore):
    """An empty plain record on a new store. The other arguments are those of `to_store`.

    A store is a storage and not a class: any record on one counts as an instance of this.
    """

    __slots__ = ()

    def __new__(
        cls, name: str, url: str | None = None, *, batch_size: BatchSize = (), **options: Any
    ) -> Self:
        """Make the store."""
        return TensorDict({}, batch_size).to_store(name, url, **options)  # type: ignore[return-value]

    def __init__(
        self, name: str, url: str | None = None, *, batch_size: BatchSize = (), **options: Any
    ) -> None:
        pass

    @staticmethod
    def delete(record: TensorCollection) -> None:
        """Remove the whole store that a record is on from its server."""
        storage = storage_of(record)
        if storage is None:
            raise TypeError(f"expected a record on a store, not {describe(record)}")
        storage.handle.refresh()  # so as not to remove another that has taken its name
        storage.handle.server.delete()
