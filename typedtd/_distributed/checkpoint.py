"""A whole record as a state dict: its dense tensors, and the rest as bytes."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Final, Generic, TypeVar

import torch
from torch import Tensor

from .._base.errors import Fault, ValidationError
from .._io.damage import Damage
from .._leaves import Step, describe, run
from .._record import Record
from . import wire
from .messages import copy_all, decode, described, explaining
from .structure import overwriting
from .wire import Plan

if TYPE_CHECKING:
    from .._api.collection import TensorCollection

_Record = TypeVar("_Record", bound="TensorCollection")

WHERE: Final = "in the checkpoint"
OURS: Final = "__typedtd__"
"""In a checkpoint, the key beside a record's dense tensors that holds all else."""


class Checkpointed(Generic[_Record]):
    """All of a record behind `state_dict` and `load_state_dict`, in tensors and bytes alone.

    It is for tools that keep only the items of a state dict, and so would drop a record's
    metadata. `torch.distributed.checkpoint` treats it as the record itself.
    """

    def __init__(self, record: _Record) -> None:
        self.record: _Record = record

    def state_dict(self) -> dict[str, Any]:
        """Copies of the dense tensors, and the rest as bytes."""
        dense, rest = dismantled(self.record)
        return {"tensors": {name: tensor.clone() for name, tensor in dense.items()}, "rest": rest}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Write what `state_dict` gave: all of it, or if anything is refused, none."""
        steps = restoring(self.record, state_dict.get("tensors", {}), state_dict["rest"])
        with torch.no_grad():
            run(steps)


RECORDS: Final = (Record, Checkpointed)


def record_in(value: Any) -> Any:
    """The record that one of `RECORDS` stands for."""
    return value.record if isinstance(value, Checkpointed) else value


def dense_tensors(record: Any) -> dict[str, Tensor]:
    """A record's dense tensors, by their names in a checkpoint."""
    (_, plan), tensors = described(record)
    found = dict(zip(plan.tensors, tensors, strict=True))
    return {name: found[name].detach() for name in _dense_names(plan.root)}


def dismantled(record: Any) -> tuple[dict[str, Tensor], bytes]:
    """`dense_tensors`, and a message without those."""
    (header, plan), tensors = described(record)
    found, rest = dict(zip(plan.tensors, tensors, strict=True)), _rest_of(plan)
    buffer = wire.empty_buffer(rest.nbytes)
    dense = {name: found.pop(name).detach() for name in _dense_names(plan.root)}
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
    dense = _dense_names(plan.root)
    names = [name for name in plan.tensors if name not in dense]
    return plan, dict(zip(names, rest.views(wire.as_buffer(data[end:])), strict=True))


def restoring(record: Any, dense: Mapping[str, Tensor], data: bytes) -> list[Step]:
    """Stage writing what `dismantled` gave into a record."""
    plan, others = parsed(data)
    saved = {name: plan.tensors[name][:2] for name in _dense_names(plan.root)}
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


def _dense_names(node: dict[str, Any]) -> dict[str, None]:
    """The tensors whose shapes the record to load into already has."""
    if node["kind"] != "record":
        return {node["tensor"]: None} if "tensor" in node else {}
    return {name: None for child in node["entries"].values() for name in _dense_names(child)}


def _rest_of(plan: Plan) -> wire.Arrangement:
    dense = _dense_names(plan.root)
    return wire.Arrangement([s[:2] for name, s in plan.tensors.items() if name not in dense])
