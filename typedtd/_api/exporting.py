"""Records as dicts, lists, tuples, NumPy arrays and state dicts."""

from __future__ import annotations

import collections
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import Fault, Speller, ValidationError, gather, mismatch
from .._base.keys import Path, nest
from .._base.torch import storage_of, tree_unflatten
from .._leaves import Entry, Leaf, Shape, as_leaf, describe
from .._leaves.dense import Dense
from .._record import Record
from .._record.pieces import Pieces
from .._record.record import holds_values
from .._record.rekeying import Rekeying

PYTREE = "_pytree"
"""The key under which `from_pytree` keeps a tree's structure."""


class Exporting(Pieces, Rekeying):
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
            retain_none: Keep the keys whose value is None.
            convert_tensors: Give tensors as lists, or as NumPy arrays.
            tolist_first: Give a nested record that has batch dimensions as its `tolist()`.
        """
        if retain_none and not (convert_tensors or tolist_first):
            return self._export()

        def exported(key: str, entry: Entry) -> Any:
            options: dict[str, Any] = {
                "convert_tensors": convert_tensors,
                "tolist_first": tolist_first,
            }
            if not isinstance(entry, Exporting):
                value = as_leaf(entry)._export()
                return _converted(value, convert_tensors) if holds_values(entry) else value
            if tolist_first:
                return Exporting.tolist(entry, **options)
            return Exporting.to_dict(entry, retain_none=retain_none, **options)

        values = gather(self._data.items(), exported, type(self).__name__)
        return {key: value for key, value in values.items() if retain_none or value is not None}

    def _export(self) -> dict[str, Any]:
        return gather(self._data.items(), lambda _, e: as_leaf(e)._export(), type(self).__name__)

    def numpy(self) -> dict[str, Any]:
        """Nested dicts of NumPy arrays. A ragged field is a list of them."""
        return Exporting.to_dict(self, convert_tensors="numpy")

    def tolist(
        self,
        *,
        convert_nodes: bool = True,
        convert_tensors: bool | Literal["numpy"] = False,
        tolist_first: bool = False,
    ) -> Any:
        """Each row's `to_dict`, or without `convert_nodes` each row, in nested lists."""
        options: dict[str, Any] = {"convert_tensors": convert_tensors, "tolist_first": tolist_first}
        if self._batch:
            rows = self._unbound(0)
            return [Exporting.tolist(row, convert_nodes=convert_nodes, **options) for row in rows]
        return Exporting.to_dict(self, **options) if convert_nodes else self

    def to_namedtuple(self, dest_cls: type[Any] | None = None) -> Any:
        """A named tuple of the values, with one for each nested record."""
        values = {
            key: Exporting.to_namedtuple(e) if isinstance(e, Exporting) else as_leaf(e)._export()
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

    def state_dict(
        self,
        destination: dict[str, Any] | None = None,
        prefix: str = "",
        keep_vars: bool = False,
        flatten: bool = True,
    ) -> dict[str, Any]:
        """The tensors under their dotted keys, or without `flatten` in nested dicts.

        They are copies only if they share one buffer. As in a module's state dict, the rest is in
        the attribute `_metadata`.
        """
        state: Any = OrderedDict() if destination is None else destination
        record = self._dense() if keep_vars else self._dense()._aliased(torch.detach)
        kinds = {(storage_of(tensor), tensor.dtype) for tensor in record._tensors()}
        if len(kinds) > len(dict(kinds)):  # torch.save refuses a storage that has several dtypes
            record = record._map(torch.clone)
        notes: dict[str, Any] = {prefix[:-1]: {"batch_size": self._batch, "device": self._device}}
        for key, entry in (record._flat(".") if flatten else record)._data.items():
            if isinstance(entry, Exporting):
                state[prefix + key] = Exporting.state_dict(entry, None, "", True, False)
            elif holds_values(entry):
                state[prefix + key] = as_leaf(entry)._export()
            else:
                notes[prefix + key] = {"value": entry}
        if isinstance(state, OrderedDict):
            vars(state).setdefault("_metadata", OrderedDict()).update(notes)
        return state  # type: ignore[no-any-return]

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Self:
        """Copy in a state dict, flat or nested: all of it, or if anything is refused, none.

        Args:
            state_dict: What `state_dict` gave.
            strict: Refuse keys that only one side has. Without it, a plain record gains them.
            assign: Bind the tensors themselves, which may then have other shapes.
        """
        own = {".".join(p): (p, e) for p, e in self._walk() if not isinstance(e, Record)}
        given, faults = _flat_state(state_dict, ""), []
        for name, (path, entry) in own.items():
            value = given.get(name)
            if name not in given and strict and holds_values(entry):
                faults.append(Fault(path, describe(entry), "nothing"))
            elif isinstance(entry, Tensor) and isinstance(value, Tensor) and not assign:
                faults += [Fault(path, describe(entry), describe(value))] * (
                    value.shape != entry.shape
                )
        if unknown := [name for name in given if name not in own and strict]:
            near = Speller(own).suggest
            faults += [Fault((n,), "a key of the record", "another", near(n)) for n in unknown]
        if faults:
            raise ValidationError(faults, "the state dict")
        paths: list[Path] = [own[n][0] if n in own else tuple(n.split(".")) for n in given]
        with torch.no_grad():
            return self._update(nest(zip(paths, given.values(), strict=True)), not assign, True)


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
    if isinstance(leaf, Exporting):
        return Exporting.to_struct_array(leaf)
    if type(leaf) is Dense:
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


def _flat_state(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    notes = getattr(state, "_metadata", {})
    flat = {
        prefix + name: n["value"] for name, n in notes.items() if isinstance(n.get("value"), Leaf)
    }
    for name, value in state.items():
        flat |= (
            _flat_state(value, f"{prefix}{name}.")
            if isinstance(value, Mapping)
            else {prefix + name: value}
        )
    return flat
