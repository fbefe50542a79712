"""tensordict's names for records on a store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Self

from .._leaves import describe
from .._record import BatchSize, Device, Record
from .._record.joins import lazy_stack
from .collection import TensorCollection, TensorDict
from .stores import StoreMethods, address_of, handle_of, uploaded


class _OnStore(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return handle_of(instance) is not None and (
            cls is not LazyStackedTensorDictStore or instance._is_lazy
        )


class TensorDictStore(TensorDict, metaclass=_OnStore):
    """An empty plain record on a new store. The other arguments are those of `to_store`.

    A store is a storage and not a class: any record on one counts as an instance of this.
    """

    __slots__ = ()

    _is_handle = True
    _dense_class = TensorDict

    def __new__(
        cls,
        name: str | None = None,
        url: str | None = None,
        *,
        batch_size: BatchSize | None = None,
        **options: Any,
    ) -> Self:
        """Make the store."""
        return TensorDict({}, batch_size).to_store(name, url, **options)  # type: ignore[return-value]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    @classmethod
    def from_tensordict(cls, td: TensorCollection, **options: Any) -> Any:
        """The same as `td.to_store`."""
        return StoreMethods.to_store(td, **options)

    @classmethod
    def from_dict(  # type: ignore[override]
        cls,
        input_dict: Mapping[Any, Any] | Record,
        *,
        batch_size: BatchSize | None = None,
        names: Sequence[str | None] | None = None,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        **options: Any,
    ) -> TensorDict:
        """`TensorDict.from_dict`, and then `to_store`, which takes the other keywords."""
        record = TensorDict.from_dict(
            input_dict,
            batch_size=batch_size,
            names=names,
            auto_batch_size=auto_batch_size,
            batch_dims=batch_dims,
        )
        return record.to_store(**options)

    @classmethod
    def from_schema(
        cls,
        schema: Mapping[Any, Any],
        *,
        batch_size: BatchSize | None = None,
        device: Device | None = None,
        **options: Any,
    ) -> Any:
        """`TensorDict.from_schema` on a new store. The other keywords are those of `to_store`."""
        options = {"storage": "redis"} | options
        return TensorDict.from_schema(schema, batch_size=batch_size, device=device, **options)

    @staticmethod
    def delete(record: TensorCollection) -> None:
        """Remove the whole store that a record is on from its server."""
        StoreMethods.clear_redis(record)


class LazyStackedTensorDictStore(TensorDictStore):
    """A lazy stack of empty plain records on a new store. Their keys and shapes may come to differ.

    Any lazy stack of records on a store counts as an instance of this. Each member takes requests
    of its own, so for many that are alike, `to_store` is quicker: it stacks them.

    Args:
        name: This, `url` and the other keywords are those of `to_store`.
        count: How many members it has.
        inner_batch_size: Each member's batch size.
        stack_dim: The dimension that they lie along.
    """

    __slots__ = ()

    def __new__(
        cls,
        name: str | None = None,
        url: str | None = None,
        *,
        count: int,
        inner_batch_size: BatchSize,
        stack_dim: int = 0,
        **options: Any,
    ) -> Self:
        """Make the store."""
        members = [TensorDict({}, inner_batch_size) for _ in range(count)]
        stored: Self = cls.from_lazy_stack(
            lazy_stack(members, stack_dim), name=name, url=url, **options
        )
        return stored

    @classmethod
    def from_lazy_stack(
        cls,
        lazy_td: TensorCollection,
        *,
        existsok: bool = False,
        device: Device | None = None,
        **options: Any,
    ) -> Any:
        """The same as `lazy_td.to_store`, except that the members stay apart in any case."""
        if not (isinstance(lazy_td, Record) and lazy_td._is_lazy and lazy_td._members):
            raise TypeError(f"expected a lazy stack that has members, not {describe(lazy_td)}")
        return uploaded(lazy_td, address_of(**options), existsok, device, lazily=True)
