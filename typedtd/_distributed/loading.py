"""Records on their way out of a `torch.distributed.checkpoint`.

torch reads into spare tensors, and the records are written once all of them have passed their
checks. Nothing is refused before the reading is over, as the other ranks would be left waiting.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.errors import FileFormatError, mismatch
from .._base.keys import nest
from .._leaves import Index, Step, describe, run
from .._record import BINDING, Record
from .checkpoint import (
    OURS,
    RECORDS,
    WHERE,
    check_forms,
    checksum,
    dense_tensors,
    record_in,
    restoring,
)
from .nests import Place, found, replaced
from .saving import VERSION
from .structure import overwriting


class _Held(NamedTuple):
    """Hides a record's own `state_dict` from torch, so that `read` gets the record."""

    record: Any

    def state_dict(self) -> Any:
        return self.record

    def load_state_dict(self, state_dict: Any) -> None:
        pass


def load(original: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """torch's `load`."""
    if isinstance(state_dict, Record):
        return original({OURS: _Held(state_dict)}, *args, **kwargs)
    held = {key: _Held(value) for key, value in state_dict.items() if isinstance(value, RECORDS)}
    if not held:
        return original(state_dict, *args, **kwargs)
    result = original(given := {**state_dict, **held}, *args, **kwargs)
    state_dict.update({key: value for key, value in given.items() if key not in held})
    return result


class _Reading(NamedTuple):
    room: Any
    """What torch reads into, in place of a record."""
    stage: Callable[[Any], list[Step]]
    """Takes what is there afterwards."""


def read(
    original: Callable[..., Any], state_dict: Any, storage_reader: Any, *args: Any, **kwargs: Any
) -> Any:
    """What fills a state dict, once every object in it has given its own."""
    readings: dict[Place, _Reading] = {}
    saved: dict[str, Any] = {}

    def room_for(at: Place, value: Any) -> Any:
        if isinstance(value, tuple):  # torch replaces it with the one that it has pickled
            return value
        if not readings:
            saved.update(_contents(storage_reader, kwargs.get("process_group")))
        readings[at] = _reading(record_in(value), at, saved)
        return readings[at].room

    if isinstance(state_dict, dict) and isinstance(
        state_dict.get(OURS), Record
    ):  # a record is the whole state dict
        state_dict = state_dict[OURS]
    rooms = replaced(state_dict, (*RECORDS, tuple), room_for, fields=False)
    result = original(rooms, storage_reader, *args, **kwargs)
    if readings:
        steps = [step for at, (_, stage) in readings.items() for step in stage(_at(rooms, at))]
        with torch.no_grad():
            run(steps)
        _hand_back(state_dict, rooms, set(readings))
    return result


def _contents(reader: Any, group: Any) -> dict[str, Any]:
    """What a checkpoint has under each key. If it cannot be read, torch will say why."""
    for options in ({}, {"rank": dist.get_rank(group) if dist.is_initialized() else 0}):
        try:
            return reader.read_metadata(**options).state_dict_metadata  # type: ignore[no-any-return]
        except Exception:  # without collectives, each rank has saved its own list
            continue
    return {}


def _at(value: Any, at: Place) -> Any:
    try:
        for key in at:
            value = value[key]
    except (LookupError, TypeError):
        return None
    return value


def _hand_back(own: Any, loaded: Any, records: set[Place]) -> None:
    """Put the other values that torch has loaded into the containers that hold records."""
    if () in records:
        return
    within: dict[Any, set[Place]] = {}
    for key, *rest in records:
        within.setdefault(key, set()).add(tuple(rest))
    for key, value in list(loaded.items() if isinstance(loaded, dict) else enumerate(loaded)):
        if key in within:
            _hand_back(own[key], value, within[key])
        else:
            own[key] = value


def _reading(record: Any, at: Place, saved: Mapping[str, Any]) -> _Reading:
    """How to read a record, in whichever form the checkpoint has it."""
    names = [".".join(map(str, at[: depth + 1])) for depth in range(len(at))]
    prefix = f"{names[-1]}." if at else ""
    if f"{prefix}{OURS}.record" in saved:
        own = dense_tensors(record)
        room = {**_spares(own, prefix, saved), OURS: {"record": None}}
        return _Reading(room, partial(_whole, record, own, prefix))
    if any([name in saved for name in names]):
        return _Reading(None, partial(_pickled, record))
    if f"{prefix}rest" in saved and _is_checkpointed(record, prefix, saved):
        own = dense_tensors(record)
        room = {"tensors": _spares(own, f"{prefix}tensors.", saved), "rest": None}
        return _Reading(room, lambda got: restoring(record, own | got["tensors"], got["rest"]))
    return _reading_as_dict(record, prefix, saved)


def _is_checkpointed(record: Any, prefix: str, saved: Mapping[str, Any]) -> bool:
    """Whether the item `rest` is that of `Checkpointed.state_dict`, and not a field."""
    has_tensors = any(name.startswith(f"{prefix}tensors.") for name in saved)
    is_field = "rest" in record._data and not has_tensors
    return _form(saved[f"{prefix}rest"]) is None and not is_field


def _spares(own: Mapping[str, Tensor], prefix: str, saved: Mapping[str, Any]) -> dict[str, Tensor]:
    """Room for the tensors that the checkpoint has in the same dtype and shape."""
    return {
        name: torch.empty_like(tensor)
        for name, tensor in own.items()
        if _form(saved.get(f"{prefix}{name}")) == (tensor.dtype, tensor.shape)
    }


def _form(item: Any) -> tuple[torch.dtype, torch.Size] | None:
    return (item.properties.dtype, item.size) if hasattr(item, "size") else None


def _whole(record: Any, own: dict[str, Tensor], prefix: str, got: dict[str, Any]) -> list[Step]:
    """What `saving` writes."""
    version, *parts = got.pop(OURS)["record"]
    if version > VERSION:
        raise FileFormatError(
            f"{prefix[:-1]!r} {WHERE} has version {version}; upgrade typedtd to read it"
        )
    rest, crc, sums = parts
    damaged = [OURS] * (zlib.crc32(rest) != crc)
    steps = [] if damaged else restoring(record, own | got, rest)
    for name, expected in sums.items() if not damaged else ():
        if name not in got or (
            expected is not None and checksum(got[name]) not in (expected, None)
        ):
            damaged.append(name)
    if damaged:
        raise FileFormatError(
            f"{prefix[:-1]!r} {WHERE} is damaged: {damaged} do not match their checksums"
        )
    return steps


def _pickled(record: Any, got: Any) -> list[Step]:
    """What torch writes for a nested object that it does not know."""
    if not isinstance(source := record_in(got), Record):
        raise mismatch(f"a record {WHERE}", describe(source))
    return overwriting(record, source, WHERE)


def _reading_as_dict(record: Any, prefix: str, saved: Mapping[str, Any]) -> _Reading:
    """What torch writes for a dict, or for `state_dict()`. Objects that it lacks are kept."""
    own, entries, paths = dict[str, Tensor](), dict[str, Any](), {}

    def spare(at: Place, tensor: Tensor) -> Tensor:
        own[name := ".".join(map(str, at))] = tensor
        dtype, shape = _form(saved.get(f"{prefix}{name}")) or (tensor.dtype, tensor.shape)
        if (dtype, shape) == (tensor.dtype, tensor.shape):
            return tensor.detach().clone()
        return torch.empty(shape, dtype=dtype, device="cpu")

    for path, entry in record._dense()._walk():
        paths[name := ".".join(path)] = path
        if isinstance(entry, Tensor):
            entries[name] = entry
        elif not isinstance(entry, Record) and (entry._numeric or f"{prefix}{name}" in saved):
            entries[name] = entry._export()

    def stage(got: dict[str, Any]) -> list[Step]:
        tensors = {".".join(map(str, at)): tensor for at, tensor in found(got, Tensor).items()}
        check_forms(record, own, {name: (t.dtype, t.shape) for name, t in tensors.items()})
        values = nest([(paths[name], value) for name, value in got.items()])
        with torch.no_grad():
            return record._put_rows(Index.whole(record._batch), values, BINDING)  # type: ignore[no-any-return]

    return _Reading(replaced(entries, Tensor, spare), stage)
