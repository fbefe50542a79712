"""Records to and from dicts, lists, tuples, dataclasses, pytrees and arrays."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from .._base.errors import ValidationError, gather, mismatch
from .._base.keys import NestedKey
from .._base.torch import tree_flatten_with_path, tree_unflatten
from .._leaves import (
    Entry,
    LinkedList,
    MetaData,
    Rows,
    Shape,
    as_leaf,
    describe,
    infer_entry,
    is_mapping,
)
from .._leaves.dense import to_tensor
from .._record import BatchSize, Device, Record, entries_of, shared_start, stack, to_batch
from .._record.framing import fit_children
from .._record.joins import lazy_stack, maybe_dense_stack
from .._record.state import holds_values, read


class Framing(TypedDict, total=False):
    """The keywords of `from_dict`."""

    batch_size: BatchSize | None
    device: Device | None
    names: Sequence[str | None] | None
    auto_batch_size: bool
    batch_dims: int | None


class ImportMethods(Record):
    """Each makes a record of the class that it is called on. Most take `from_dict`'s keywords."""

    __slots__ = ()

    @classmethod
    def from_dict(
        cls,
        input_dict: Mapping[Any, Any] | Record,
        *,
        batch_size: BatchSize | None = None,
        device: Device | None = None,
        names: Sequence[str | None] | None = None,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
    ) -> Self:
        """A record from nested mappings, whose keys may be nested keys.

        With `auto_batch_size` and no `batch_size`, it is the longest start that all shapes share,
        of at most `batch_dims` dimensions. Each nested mapping then gets its own longest.
        """
        if batch_size is not None and batch_dims is not None:
            raise ValueError("give batch_size or batch_dims, not both")
        values = entries_of(input_dict)
        is_framed = batch_size is None and (auto_batch_size or batch_dims is not None)
        if is_framed:
            batch_size = (shared_start(values) or ())[:batch_dims]
        elif batch_size is None and isinstance(input_dict, Record):
            batch_size = input_dict._batch
        record = object.__new__(cls)
        record._construct(values, batch_size, device, names)
        if is_framed and record._schema is None and record._children():
            record = record._copy()  # so that no nested record of the caller's changes
            fit_children(record, batch_dims, False)
        return record

    @classmethod
    def _from(cls, values: Any, options: Framing) -> Self:
        made = Record._classes.plain if cls._is_lazy else cls  # values alone make no stack
        return ImportMethods.from_dict.__func__(made, values, **options)  # type: ignore[attr-defined, no-any-return]

    def from_dict_instance(self, input_dict: Mapping[Any, Any], **options: Unpack[Framing]) -> Self:
        """`from_dict` of this record's class, and of its nested records' classes."""
        values = entries_of(input_dict)
        for key, child in self._data.items() if self._schema is None else ():
            if isinstance(child, ImportMethods) and is_mapping(values.get(key)):
                own: Framing = {**options, "names": None}
                values[key] = ImportMethods.from_dict_instance(child, values[key], **own)
        return self._kin._from(values, options)  # type: ignore[no-any-return]

    @classmethod
    def fromkeys(cls, keys: Iterable[NestedKey], value: Any = 0) -> Self:
        """A record with one value under each key."""
        return cls._from(dict.fromkeys(keys, value), {})

    @classmethod
    def from_list(
        cls, input: Iterable[Any], *, lazy: bool | None = None, **options: Unpack[Framing]
    ) -> Self:
        """The stack of rows that are given as mappings or records, perhaps in nested lists.

        The keywords of `from_dict` describe the result, with the list's dimension first. The stack
        is lazy with `lazy`, and by default where the rows differ in their keys or shapes.
        """
        items, inner, names = list(input), options.copy(), options.get("names")
        inner["names"] = None
        if (batch_size := options.get("batch_size")) is not None:
            if to_batch(batch_size)[:1] != (len(items),):
                raise mismatch(f"a batch size that starts with {len(items)}", str(batch_size))
            inner["batch_size"] = to_batch(batch_size)[1:]
        if (batch_dims := options.get("batch_dims")) is not None:
            inner["batch_dims"] = max(batch_dims - 1, 0)
        rows: list[Any] = [
            ImportMethods.from_list.__func__(cls, row, lazy=lazy, **inner)  # type: ignore[attr-defined]
            if isinstance(row, list)
            else getattr(cls, "_dense_class", cls)._from(row, inner)
            for row in items
        ]
        if lazy is None and cls._schema is None and not cls._is_lazy:
            record = maybe_dense_stack(rows)
        else:
            record = (lazy_stack if lazy or (lazy is None and cls._is_lazy) else stack)(rows)
        if names is not None:
            record._rename(names)
        return record  # type: ignore[no-any-return]

    @classmethod
    def from_dataclass(
        cls,
        dataclass: Any,
        *,
        dest_cls: type[Any] | None = None,
        as_tensorclass: bool = False,
        **options: Unpack[Framing],
    ) -> Self:
        """A record of a dataclass instance's fields. Nested ones become nested records.

        With `as_tensorclass` or `dest_cls`, it is what `typedtd.from_dataclass` gives.
        """
        if as_tensorclass or dest_cls is not None:
            return Record._classes.from_dataclass(dataclass, dest_cls=dest_cls, **options)  # type: ignore[no-any-return]
        if isinstance(dataclass, Record):  # a `TensorClass` is one
            return cls._from(dataclass, options)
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
        """A record of a structured array's fields. By default its shape is the batch size.

        A field shares the array's memory if torch can view it, and is copied otherwise.
        """
        values = _opened(struct_array, cls, "a structured array")
        return cls._from(values, _shaped(struct_array, options))

    @classmethod
    def from_any(cls, obj: Any, **options: Unpack[Framing]) -> Any:
        """A record of any of those things, a `DataFrame`, an open HDF5 file, or a list of rows.

        Any other list becomes a tensor, or else `Rows`. Anything else comes back.
        """
        if isinstance(obj, np.ndarray) and obj.dtype.names:
            options = _shaped(obj, options)
        if _is_instance(obj, "pandas", "DataFrame"):
            return Record._classes.collection.from_pandas.__func__(cls, obj, **options)
        if isinstance(obj, list) and obj and all([_items(row) is not None for row in obj]):
            return stack([cls._from(_opened(row, cls, ""), options) for row in obj])
        if isinstance(obj, list):
            try:
                return read(infer_entry(obj, (len(obj),)))
            except ValidationError:
                return Rows(obj)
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


def _is_instance(value: Any, library: str, name: str) -> bool:
    """Without importing the library."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def _items(value: Any) -> Mapping[Any, Any] | None:
    """The fields of anything that has some."""
    if is_mapping(value):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, Record)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))
    if isinstance(value, np.ndarray) and value.dtype.names:
        return {name: _viewed(value[name]) for name in value.dtype.names}
    return None


def _shaped(array: np.ndarray[Any, Any], options: Framing) -> Framing:
    """The keywords, with an array's shape as the batch size unless they choose another."""
    if options.get("auto_batch_size") or options.get("batch_dims") is not None:
        return options
    return {"batch_size": array.shape, **options}


def _viewed(field: np.ndarray[Any, Any]) -> Any:
    """A structured array's field as a tensor in the same memory, if torch can have one there."""
    if field.dtype.kind in "biufc" and field.flags.writeable and field.flags.aligned:
        with contextlib.suppress(TypeError, ValueError):  # for its dtype, byte order or strides
            return torch.from_numpy(field)
    return field


def _opened(value: Any, cls: Any, expected: str) -> dict[Any, Any]:
    """A value's fields, with dicts for those that `cls` takes as nested records."""
    items = _items(value)
    if items is None:
        raise TypeError(f"expected {expected}, not {describe(value)}")
    opened = {}
    for name, item in items.items():
        field = cls._schema and cls._schema.fields.get(cls._schema.aliases.get(name, name))
        inner = getattr(field.spec, "cls", None) if field else Record._classes.plain
        item = item[()] if _is_instance(item, "h5py", "Dataset") else item
        if inner is not None and _items(item) is not None:
            item = _opened(item, inner, expected)
        elif isinstance(item, np.ndarray) and item.dtype.kind in "OSU":
            item = Rows._of(item.reshape(-1).tolist(), item.shape)
        elif isinstance(item, np.ndarray) and inner is None:
            item = to_tensor(item)
        opened[name] = item
    return opened


PYTREE = "_pytree"
"""The key under which `from_pytree` keeps a tree's structure."""


class ExportMethods(Record):
    """Metadata comes out as its value, and per-row values as lists."""

    __slots__ = ()

    def to_dict(
        self,
        *,
        retain_none: bool = True,
        convert_tensors: bool | Literal["numpy"] = False,
        tolist_first: bool = False,
    ) -> dict[str, Any]:
        """Nested dicts of the same tensors.

        Args:
            retain_none: Keep the keys whose value is None, as a `TensorClass`'s unset fields are.
            convert_tensors: Give tensors as lists, or as NumPy arrays.
            tolist_first: Give a nested record that has batch dimensions as its `tolist()`.
        """
        return self._to_dict(retain_none, retain_none, convert_tensors, tolist_first)

    def _to_dict(
        self, nones: bool, unset: bool, form: bool | Literal["numpy"], tolist_first: bool
    ) -> dict[str, Any]:
        """`nones` keeps the entries that are None, and `unset` adds the fields that are."""

        def exported(key: str, entry: Entry) -> Any:
            if type(entry) is Tensor and not form:
                return entry
            if not isinstance(entry, ExportMethods):
                value = as_leaf(entry)._export()
                return _converted(value, form) if holds_values(entry) else value
            if tolist_first:
                return ExportMethods.tolist(entry, convert_tensors=form, tolist_first=True)
            return entry._to_dict(nones, unset, form, False)

        values = gather(self._data.items(), exported, type(self).__name__)
        if not nones:
            return {key: value for key, value in values.items() if value is not None}
        if unset and self._schema is not None:
            values.update(self._list_nones())
        return values

    def _export(self) -> dict[str, Any]:
        return self._to_dict(True, False, False, False)

    def _list_nones(self) -> dict[str, None]:
        """The fields of a `TensorClass` that are None."""
        if self._schema is None or not self._schema.lenient:
            return {}
        return {key: None for key in self._schema.fields if key not in self._data}

    def numpy(self) -> dict[str, Any]:
        """Nested dicts of NumPy arrays. A ragged field is a list of them."""
        return self._to_dict(True, False, "numpy", False)

    def tolist(
        self,
        *,
        convert_nodes: bool = True,
        convert_tensors: bool | Literal["numpy"] = False,
        tolist_first: bool = False,
        as_linked_list: bool = False,
    ) -> Any:
        """Each row's `to_dict`, or without `convert_nodes` each row, in nested lists.

        With `as_linked_list`, assigning to an item of the list writes that row of the record too.
        """
        options: dict[str, Any] = {"convert_tensors": convert_tensors, "tolist_first": tolist_first}
        if convert_tensors and not convert_nodes:
            raise TypeError("convert_tensors needs convert_nodes=True, as a record holds tensors")
        if self._batch:
            rows = self._unbind_batch(0)
            items = [
                ExportMethods.tolist(row, convert_nodes=convert_nodes, **options) for row in rows
            ]
            return LinkedList(items, self) if as_linked_list else items
        return self._to_dict(True, False, convert_tensors, tolist_first) if convert_nodes else self

    def to_namedtuple(self, dest_cls: type[Any] | None = None) -> Any:
        """A named tuple of the values, with one for each nested record."""
        values = {
            key: ExportMethods.to_namedtuple(e)
            if isinstance(e, ExportMethods)
            else as_leaf(e)._export()
            for key, e in self._data.items()
        }
        return (dest_cls or collections.namedtuple("Record", list(values)))(**values)

    def to_pytree(self) -> Any:
        """The tree that `from_pytree` was given, with this record's values as its leaves."""
        if PYTREE not in self._data:
            raise ValueError("this record does not come from from_pytree(); see to_dict()")
        structure, paths = self._data[PYTREE]._read()
        return tree_unflatten([as_leaf(self._find(path))._export() for path in paths], structure)

    def to_struct_array(self) -> np.ndarray[Any, np.dtype[np.void]]:
        """A NumPy structured array with the batch's shape. Strings are as wide as the longest."""
        batch = self._batch
        columns = gather(self._data.items(), lambda _, e: _column(e, batch), type(self).__name__)
        layout = [(key, array.dtype, array.shape[len(batch) :]) for key, array in columns.items()]
        result = np.empty(batch, layout)
        for key, array in columns.items():
            result[key] = array
        return result


def _converted(value: Any, form: bool | str) -> Any:
    """An exported tensor, or nested lists of them, as lists or arrays."""
    if not form:
        return value
    if isinstance(value, list) or value.is_nested:
        return [
            _converted(row, form) for row in (value if isinstance(value, list) else value.unbind())
        ]
    try:
        return value.numpy(force=True) if form == "numpy" else value.tolist()
    except TypeError:
        raise mismatch("a dtype that NumPy has", describe(value)) from None


def _column(entry: Entry, batch: Shape) -> np.ndarray[Any, Any]:
    leaf = as_leaf(entry)
    if isinstance(leaf, ExportMethods):
        return ExportMethods.to_struct_array(leaf)
    if isinstance(entry, Tensor):
        return _converted(entry, "numpy")  # type: ignore[no-any-return]
    if holds_values(leaf):
        raise mismatch("rows of one shape", describe(leaf), "Pad it, or exclude() it")
    rows = leaf._as_rows(batch)
    shape = batch if rows is None else tuple(rows.shape)
    values = [leaf._read()] * int(np.prod(batch)) if rows is None else rows._flat()
    # NumPy's strings lose the zeros at their end.
    if all([type(value) is str and not value.endswith("\0") for value in values]):
        return np.array(values, str).reshape(shape)
    return np.fromiter(values, object, len(values)).reshape(shape)
