"""Records from dicts, lists, tuples, dataclasses, pytrees and NumPy arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from typing_extensions import Self, Unpack

from .._base.keys import NestedKey
from .._base.torch import tree_flatten_with_path
from .._leaves import MetaData, Rows, describe
from .._leaves.dense import to_tensor
from .._record import BatchSize, Device, Record, entries_of, shared_start, stack
from .exporting import PYTREE

if TYPE_CHECKING:
    from .collection import TensorCollection


class Framing(TypedDict, total=False):
    """The keywords of `from_dict`."""

    batch_size: BatchSize | None
    device: Device | None
    names: Sequence[str | None] | None
    auto_batch_size: bool
    batch_dims: int | None


class Importing(Record):
    """Each makes a record of the class that it is called on. Most take `from_dict`'s keywords."""

    __slots__ = ()

    def _construct(self, values: dict[str, Any], batch_size: Any, device: Any, names: Any) -> None:
        """What `__init__` does, from a dict."""
        raise NotImplementedError

    @classmethod
    def from_dict(
        cls,
        input_dict: Mapping[Any, Any] | TensorCollection,
        *,
        batch_size: BatchSize | None = None,
        device: Device | None = None,
        names: Sequence[str | None] | None = None,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
    ) -> Self:
        """A record from nested mappings, whose keys may be nested keys.

        With `auto_batch_size`, the batch size is the longest start that all shapes share, of at
        most `batch_dims` dimensions.
        """
        values = entries_of(input_dict)
        if batch_size is None and (auto_batch_size or batch_dims is not None):
            batch_size = (shared_start(values) or ())[:batch_dims]
        elif batch_size is None and isinstance(input_dict, Record):
            batch_size = input_dict._batch
        record = object.__new__(cls)
        record._construct(values, batch_size, device, names)
        return record

    @classmethod
    def _from(cls, values: Any, options: Framing) -> Self:
        return Importing.from_dict.__func__(cls, values, **options)  # type: ignore[attr-defined, no-any-return]

    def from_dict_instance(self, input_dict: Mapping[Any, Any], **options: Unpack[Framing]) -> Self:
        """`from_dict` of this record's class."""
        return self._kin._from(input_dict, options)  # type: ignore[no-any-return]

    @classmethod
    def fromkeys(cls, keys: Iterable[NestedKey], value: Any = 0) -> Self:
        """A record with one value under each key."""
        return cls._from(dict.fromkeys(keys, value), {})

    @classmethod
    def from_list(cls, input: Iterable[Any], *, device: Device | None = None) -> Self:
        """The stack of rows that are given as mappings or records, perhaps in nested lists."""
        rows: list[Any] = [
            Importing.from_list.__func__(cls, row, device=device)  # type: ignore[attr-defined]
            if isinstance(row, list)
            else cls._from(row, {"device": device})
            for row in input
        ]
        return stack(rows)  # type: ignore[no-any-return]

    @classmethod
    def from_dataclass(cls, dataclass: Any, **options: Unpack[Framing]) -> Self:
        """A record of a dataclass instance's fields. Nested ones become nested records."""
        return cls._from(_opened(dataclass, cls, "a dataclass instance"), options)

    @classmethod
    def from_namedtuple(cls, named_tuple: tuple[Any, ...], **options: Unpack[Framing]) -> Self:
        """A record of a named tuple's fields."""
        return cls._from(_opened(named_tuple, cls, "a named tuple"), options)

    @classmethod
    def from_tuple(cls, obj: tuple[Any, ...], **options: Unpack[Framing]) -> Self:
        """A record of a tuple's items, under "0", "1" and so on."""
        return cls._from(_opened(obj, cls, "a tuple"), options)

    @classmethod
    def from_struct_array(
        cls, struct_array: np.ndarray[Any, Any], **options: Unpack[Framing]
    ) -> Self:
        """A record of a structured array's fields. By default its shape is the batch size."""
        values = _opened(struct_array, cls, "a structured array")
        return cls._from(values, {"batch_size": struct_array.shape, **options})

    @classmethod
    def from_any(cls, obj: Any, **options: Unpack[Framing]) -> Any:
        """A record of any of those things, or of a list of rows. Anything else comes back."""
        if isinstance(obj, np.ndarray) and obj.dtype.names:
            options = {"batch_size": obj.shape, **options}
        if isinstance(obj, list) and obj and all([_items(row) is not None for row in obj]):
            return stack([cls._from(_opened(row, cls, ""), options) for row in obj])  # type: ignore[type-var]
        return obj if _items(obj) is None else cls._from(_opened(obj, cls, ""), options)

    @classmethod
    def from_pytree(cls, pytree: Any, **options: Unpack[Framing]) -> Self:
        """A record of a pytree's leaves, which keeps the tree's structure for `to_pytree`."""
        found, structure = tree_flatten_with_path(pytree)
        paths = [tuple([_name(step) for step in steps]) or ("0",) for steps, _ in found]
        if len(set(paths)) < len(paths):
            raise KeyError("two keys of the tree are the same as text")
        values: dict[Any, Any] = {path: leaf for path, (_, leaf) in zip(paths, found, strict=True)}
        return cls._from({**values, PYTREE: MetaData((structure, paths))}, options)


def _name(step: Any) -> str:
    return str(next(getattr(step, part) for part in ("key", "idx", "name") if hasattr(step, part)))


def _items(value: Any) -> Mapping[Any, Any] | None:
    """The fields of anything that has some."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))
    if isinstance(value, np.ndarray) and value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    return None


def _opened(value: Any, cls: Any, expected: str) -> dict[Any, Any]:
    """A value's fields, with dicts for those that `cls` takes as nested records."""
    items = _items(value)
    if items is None:
        raise TypeError(f"expected {expected}, not {describe(value)}")
    opened = {}
    for name, item in items.items():
        field = cls._schema and cls._schema.fields.get(cls._schema.aliases.get(name, name))
        inner = getattr(field.spec, "cls", None) if field else cls._classes.plain
        if inner is not None and _items(item) is not None:
            item = _opened(item, inner, expected)
        elif isinstance(item, np.ndarray) and item.dtype.kind in "OSU":
            item = Rows._of(item.reshape(-1).tolist(), item.shape)
        elif isinstance(item, np.ndarray) and inner is None:
            item = to_tensor(item)
        opened[name] = item
    return opened
