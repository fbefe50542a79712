"""Records to and from state dicts, laid out as tensordict's are."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import Fault, Suggester, ValidationError
from .._base.keys import Path, nest
from .._base.torch import storage_of
from .._leaves import Leaf, NonTensorData, Rows, Shape, as_leaf, describe, is_mapping
from .._record import Record
from .._record.state import holds_values


class StateDictMethods(Record):
    """`state_dict` and `load_state_dict`, as a module has them."""

    __slots__ = ()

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
        record = self._make_dense() if keep_vars else self._make_dense()._map_aliasing(torch.detach)
        kinds = {(storage_of(tensor), tensor.dtype) for tensor in record._tensors()}
        if len(kinds) > len(dict(kinds)):  # torch.save refuses a storage that has several dtypes
            record = record._map(torch.clone)
        nested = [(".".join(p), e) for p, e in record._walk() if flatten and isinstance(e, Record)]
        notes: dict[str, Any] = {
            prefix + name if name else prefix[:-1]: {
                "batch_size": torch.Size(part._batch),
                "device": part._device,
            }
            for name, part in [("", record), *nested]
        }
        for key, entry in (record._flatten_keys(".") if flatten else record)._data.items():
            if isinstance(entry, StateDictMethods):
                state[prefix + key] = StateDictMethods.state_dict(entry, None, "", True, False)
            elif holds_values(entry):
                state[prefix + key] = as_leaf(entry)._export()
            else:
                notes[prefix + key] = {"value": entry}
        if isinstance(state, OrderedDict):
            vars(state).setdefault("_metadata", OrderedDict()).update(notes)
        return state  # type: ignore[no-any-return]

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any],
        strict: bool = True,
        assign: bool = False,
        from_flatten: bool | None = None,
    ) -> Self:
        """Copy in a state dict, flat or nested: all of it, or if anything is refused, none.

        The record takes the batch size that the state dict has, if that has one.

        Args:
            state_dict: What `state_dict` gave, here or in any version of tensordict.
            strict: Refuse keys that only one side has. Without it, a plain record gains them.
            assign: Bind the tensors themselves, which may then have other shapes.
            from_flatten: False says that a dot in a key is no step into a nested record.
        """
        given: dict[Path, Any] = {}
        batches: dict[Path, Any] = {}
        _collect(state_dict, (), given, batches)
        own = {path: entry for path, entry in self._walk() if not isinstance(entry, Record)}
        if from_flatten is not False:
            known = {".".join(path): path for path, _ in self._walk()}
            given, batches = (
                {_locate(p, known): v for p, v in d.items()} for d in (given, batches)
            )
        if faults := _compare(own, given, batches, strict, assign):
            raise ValidationError(faults, "the state dict")
        changes, batch = nest(given.items()), batches.get((), self._batch)
        with torch.no_grad():
            if batch == self._batch:
                return self._update(changes, not assign, True)
            self._check_resizable(batch)
            kept = {} if assign else {path: e for path, e in own.items() if holds_values(e)}
            whole = _framed({**own, **given, **kept}, batches, ())
            if not assign:
                self._update(changes, True, True)
            return self._update_resizing(whole, dict(whole._data))


def _collect(state: Any, at: Path, values: dict[Path, Any], batches: dict[Path, Any]) -> None:
    """Add a state dict's values, and the batch sizes of its records, by path."""
    for name, note in getattr(state, "_metadata", {}).items():
        path = (*at, name) if name else at
        if isinstance(note.get("value"), Leaf):
            values[path] = note["value"]
        elif note.get("_type") == "NonTensorData":
            values[path] = NonTensorData(note["_non_tensor"]["data"], note["batch_size"])
        elif "batch_size" in note:
            batches[path] = tuple(note["batch_size"])
            values |= _objects_of(note.get("_non_tensor", {}), path)
    for name, value in state.items():
        if name == "__batch_size":  # as older versions of tensordict wrote it
            batches[at] = tuple(value)
        elif name == "_tensordict":  # this and the next are the two halves of an old tensorclass
            _collect(value, at, values, batches)
        elif name == "_non_tensordict":
            values |= _objects_of(value, at)
        elif is_mapping(value):
            _collect(value, (*at, name), values, batches)
        elif name != "__device":
            values[(*at, name)] = value


def _objects_of(fields: Mapping[str, Any], at: Path) -> dict[Path, Any]:
    """The fields of a tensorclass that are neither tensors nor None."""
    return {(*at, key): NonTensorData(value) for key, value in fields.items() if value is not None}


def _locate(path: Path, known: Mapping[str, Path]) -> Path:
    """Where a path with dotted keys leads. The record's own keys may have dots too."""
    name = ".".join(path)
    return known.get(name) or (tuple(name.split(".")) if path else ())


def _compare(
    own: dict[Path, Any], given: dict[Path, Any], noted: Container[Path], strict: bool, assign: bool
) -> list[Fault]:
    """`noted` has the paths with a batch size, which is all that tensordict keeps of `Rows`."""
    faults = []
    for path, entry in own.items():
        value = given.get(path)
        if path not in given and strict and holds_values(entry):
            faults.append(Fault(path, describe(entry), "nothing"))
        elif path not in given and strict and isinstance(entry, Rows) and path not in noted:
            hint = (
                "The old values would stand beside the new rows. They are in the state dict's "
                "_metadata, which a copy lacks: load the original, or pass strict=False"
            )
            faults.append(Fault(path, describe(entry), "nothing", hint))
        elif isinstance(entry, Tensor) and isinstance(value, Tensor) and not assign:
            faults += [Fault(path, describe(entry), describe(value))] * (value.shape != entry.shape)
    if unknown := [".".join(path) for path in given if path not in own and strict]:
        near = Suggester([".".join(path) for path in own]).suggest
        faults += [Fault((n,), "a key of the record", "another", near(n)) for n in unknown]
    return faults


def _framed(values: Mapping[Path, Any], batches: Mapping[Path, Shape], at: Path) -> Record:
    """A plain record of values by path, whose nested records have their stored batch sizes."""
    entries: dict[str, Any] = {}
    inner: dict[str, dict[Path, Any]] = {}
    for (key, *rest), value in values.items():
        if rest:
            inner.setdefault(key, {})[tuple(rest)] = value
        else:
            entries[key] = value
    for key, group in inner.items():
        entries[key] = _framed(group, {(*at, key): batches[at], **batches}, (*at, key))
    return Record._classes.plain(entries, batches[at])  # type: ignore[no-any-return]
