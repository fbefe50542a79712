"""A whole record as a state dict: its dense tensors, and the rest as bytes.

The manual has the layout.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final, Generic, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.errors import Fault, FileFormatError, ValidationError, mismatch
from .._base.keys import nest
from .._io.damage import Damage
from .._leaves import Step, describe
from .._record import R, Record
from .._values import json
from . import wire
from .messages import decode, described
from .nests import Place, found, replaced
from .structure import commit, copy_all, is_uneven, overwriting, parted, spelled_facts, staged_whole
from .wire import Plan, digest_of, explaining

WHERE: Final = "in the checkpoint"
OURS: Final = "__typedtd__"
"""In a checkpoint, the key beside a record's dense tensors that holds all else."""


class Checkpointed(Generic[R]):
    """All of a record behind `state_dict` and `load_state_dict`, in tensors and bytes alone.

    It is for tools that keep only the items of a state dict, and so would drop a record's
    metadata. `torch.distributed.checkpoint` treats it as the record itself.
    """

    def __init__(self, record: R) -> None:
        self.record: R = record

    def state_dict(self) -> dict[str, Any]:
        """Copies of the dense tensors, and the rest as bytes."""
        dense, rest = dismantled(self.record)
        return {"tensors": {name: tensor.clone() for name, tensor in dense.items()}, "rest": rest}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Write what `state_dict` gave: all of it, or if anything is refused, none."""
        commit(restoring(self.record, state_dict.get("tensors", {}), state_dict["rest"]))


RECORDS: Final = (Record, Checkpointed)


def record_in(value: Any) -> Any:
    """The record that one of `RECORDS` stands for."""
    return value.record if isinstance(value, Checkpointed) else value


def dense_tensors(record: Any) -> dict[str, Tensor]:
    """A record's dense tensors, by their names in a checkpoint."""
    (_, plan), tensors = described(record)
    found = dict(zip(plan.tensors, tensors, strict=True))
    return {name: found[name].detach() for name in plan.dense}


def dismantled(record: Any) -> tuple[dict[str, Tensor], bytes]:
    """`dense_tensors`, and a message without those."""
    (header, plan), tensors = described(record)
    found, rest = dict(zip(plan.tensors, tensors, strict=True)), _rest_of(plan)
    buffer = wire.empty_buffer(rest.nbytes)
    dense = {name: found.pop(name).detach() for name in plan.dense}
    copy_all(rest.views(buffer), list(found.values()))
    return dense, header.packed() + plan.descriptor + wire.as_bytes(buffer)


def parsed(data: bytes) -> tuple[Plan, dict[str, Tensor]]:
    """The descriptor in the bytes that `dismantled` gave, and the tensors there."""
    with explaining(WHERE):
        header = wire.Header.parse(data[: wire.HEADER_BYTES])
        end = wire.HEADER_BYTES + header.descriptor_bytes
        plan = header.plan(data[wire.HEADER_BYTES : end])
        if len(data) - end != (rest := _rest_of(plan)).nbytes:
            raise Damage(f"it has {len(data) - end:,} of {rest.nbytes:,} bytes")
    names = [name for name in plan.tensors if name not in plan.dense]
    return plan, dict(zip(names, rest.views(wire.as_buffer(data[end:])), strict=True))


def restoring(record: Any, dense: Mapping[str, Tensor], data: bytes) -> list[Step]:
    """Stage writing what `dismantled` gave into a record."""
    plan, others = parsed(data)
    saved = {name: plan.tensors[name][:2] for name in plan.dense}
    check_forms(record, dense, saved)
    tensors = [dense[name] if name in saved else others[name] for name in plan.tensors]
    return overwriting(record, decode(plan, tensors, record._kin, WHERE, None, record), WHERE)


def check_forms(record: Any, own: Mapping[str, Tensor], saved: Mapping[str, Any]) -> None:
    """Refuse saved dtypes and shapes that are not the record's: torch would cast the values."""
    faults = []
    for name, (dtype, shape) in saved.items():
        if name not in own or (own[name].dtype, own[name].shape) != (dtype, shape):
            theirs = describe(torch.empty(shape, dtype=dtype, device="meta"))
            theirs = theirs.removesuffix(" on meta")
            ours = describe(own[name]) if name in own else "nothing"
            faults.append(Fault((name,), f"{ours} here", f"{theirs} {WHERE}"))
    if faults:
        raise ValidationError(faults, type(record).__name__)


def checksum(tensor: Tensor) -> int | None:
    """The CRC-32 of a tensor's values; None for a `DTensor`, of which a rank has only a part."""
    if hasattr(tensor, "device_mesh"):
        return None
    buffer = wire.empty_buffer(tensor.nbytes)
    wire.Arrangement([(tensor.dtype, tuple(tensor.shape))]).views(buffer)[0].copy_(tensor)
    return zlib.crc32(buffer.numpy().data)


def _rest_of(plan: Plan) -> wire.Arrangement:
    return wire.Arrangement([s[:2] for name, s in plan.tensors.items() if name not in plan.dense])


# Into a `torch.distributed.checkpoint`

VERSION = 1
_DIGEST = f"{OURS}.digest "


def collect(original: Callable[..., Any], state_dict: Any) -> Any:
    """Take records apart before torch calls their `state_dict`, and those that other objects give.

    This is before `async_save` copies what it is to write.
    """
    return _expanded(original(_expanded(state_dict)))


def _expanded(state_dict: Any) -> Any:
    # torch pickles a tuple whole, and a record's pickle is all of it.
    return replaced(state_dict, (*RECORDS, tuple), _expand, fields=False)


def _expand(at: Place, value: Any) -> Any:
    if isinstance(value, tuple):
        return value
    record = record_in(value)._fetch_local()
    dense, rest = dismantled(record)
    facts = spelled_facts(parted(record) if is_uneven(record) else record)
    return {**dense, OURS: (rest, facts)}


def save(original: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Add checksums. For `async_save` this is in the background."""
    return original(_sealed(_expanded(state_dict)), *args, **kwargs)


def _sealed(value: Any) -> Any:
    if not isinstance(value, (dict, list)):
        return value
    if isinstance(value, list):
        items = [_sealed(item) for item in value]
        return value if all([a is b for a, b in zip(items, value, strict=True)]) else items
    if not isinstance(value.get(OURS), tuple):
        entries = {key: _sealed(item) for key, item in value.items()}
        return value if all([entries[key] is value[key] for key in value]) else entries
    dense = dict(value)
    rest, facts = dense.pop(OURS)
    sums = {name: checksum(tensor) for name, tensor in dense.items()}
    others = [checksum(tensor) for tensor in parsed(rest)[1].values()]
    # Unlike the bytes, this does not depend on the order of the keys.
    digest = digest_of(json.dumps([facts, sums, sorted(map(str, others))], sort_keys=True).encode())
    record = VERSION, rest, zlib.crc32(rest), sums
    return {**dense, OURS: {"record": record, f"digest {digest.hex()}": None}}


def deduplicate(original: Callable[..., Any], all_plans: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuse ranks whose records differ: torch would save each field from a rank of its choice."""
    first: dict[str, tuple[int, str]] = {}
    for rank, plan in enumerate(all_plans):
        for item in plan.items:
            key, is_digest, digest = item.index.fqn.rpartition(_DIGEST)
            if is_digest and first.setdefault(key, (rank, digest))[1] != digest:
                raise ValueError(
                    f"ranks {first[key][0]} and {rank} have different records under {key[:-1]!r}, "
                    "and a checkpoint holds one for each key. Put the rank in the key"
                )
    return original(all_plans, *args, **kwargs)


# Out of one. torch reads into spare tensors, and the records are written once all have passed their
# checks. Nothing is refused before the reading is over, as the other ranks would be left waiting.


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

    if isinstance(state_dict, dict) and isinstance(state_dict.get(OURS), Record):
        state_dict = state_dict[OURS]  # a record is the whole state dict
    rooms = replaced(state_dict, (*RECORDS, tuple), room_for, fields=False)
    result = original(rooms, storage_reader, *args, **kwargs)
    if readings:
        steps = [step for at, (_, stage) in readings.items() for step in stage(_at(rooms, at))]
        commit(steps)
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
    """What `save` writes."""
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

    for path, entry in record._make_dense()._walk():
        paths[name := ".".join(path)] = path
        if isinstance(entry, Tensor):
            entries[name] = entry
        elif not isinstance(entry, Record) and (entry._numeric or f"{prefix}{name}" in saved):
            entries[name] = entry._export()

    def stage(got: dict[str, Any]) -> list[Step]:
        tensors = {".".join(map(str, at)): tensor for at, tensor in found(got, Tensor).items()}
        check_forms(record, own, {name: (t.dtype, t.shape) for name, t in tensors.items()})
        return staged_whole(record, nest([(paths[name], value) for name, value in got.items()]))

    return _Reading(replaced(entries, Tensor, spare), stage)
