"""tensordict's names for records on a store."""

from __future__ import annotations

from typing import Any

from typing_extensions import Self

from .._leaves import describe
from .._record import BatchSize
from .collection import TensorCollection, TensorDict


def _handle_of(record: object) -> Any:
    """That of the store which a record, or its first member, is on."""
    from .._store.storage import Stored

    if not isinstance(record, TensorCollection):
        return None
    if record._members:
        return _handle_of(record._members[0])
    return record._data.handle if isinstance(record._data, Stored) else None


class _OnStore(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return _handle_of(instance) is not None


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
        if (handle := _handle_of(record)) is None:
            raise TypeError(f"expected a record on a store, not {describe(record)}")
        handle.refresh()  # so as not to remove another that has taken its name
        handle.server.delete()


class LazyStackedTensorDictStore(TensorDictStore):
    """A lazy stack on a store."""

    __slots__ = ()
