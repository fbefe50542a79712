"""A whole record in a `torch.distributed.checkpoint`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch

from ..._errors import Fault, ValidationError
from ..._formats import wire
from ..._formats.safetensors import Damage
from ..._formats.wire import Plan
from ..._leaves import describe, run
from .messages import copy_all, decode, described, explaining
from .structure import overwriting

if TYPE_CHECKING:
    from ..collection import TensorCollection

_Record = TypeVar("_Record", bound="TensorCollection")

_WHERE = "in the checkpoint"


class Checkpointed(Generic[_Record]):
    """Saves and loads all of a record through `torch.distributed.checkpoint`.

    A record's own `state_dict` is enough for dense tensors. This one also has the schema, metadata,
    and ragged and per-row fields. Loading writes into the record, as `recv` does.
    """

    def __init__(self, record: _Record) -> None:
        self.record: _Record = record

    def state_dict(self) -> dict[str, Any]:
        """Copies of the dense tensors, and the rest as bytes."""
        (header, plan), tensors = described(self.record)
        found, rest = dict(zip(plan.tensors, tensors, strict=True)), _rest_of(plan)
        buffer = wire.empty_buffer(rest.nbytes)
        dense = {name: found.pop(name).detach().clone() for name in _dense_names(plan.root)}
        copy_all(rest.views(buffer), list(found.values()))
        return {"tensors": dense, "rest": header.packed() + plan.descriptor + wire.as_bytes(buffer)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Write what `state_dict` gave: all of it, or if anything is refused, none."""
        data, dense = state_dict["rest"], state_dict.get("tensors", {})
        with explaining(_WHERE):
            header = wire.Header.parse(data[: wire.HEADER_BYTES])
            end = wire.HEADER_BYTES + header.descriptor_bytes
            plan = header.plan(data[wire.HEADER_BYTES : end])
            if len(data) - end != (rest := _rest_of(plan)).nbytes:
                raise Damage(f"it has {len(data) - end:,} of {rest.nbytes:,} bytes")
        names, others = _dense_names(plan.root), iter(rest.views(wire.as_buffer(data[end:])))
        faults = []
        for name in names:
            (dtype, shape, *_), own = plan.tensors[name], dense.get(name)
            if own is None or (own.dtype, own.shape) != (dtype, shape):
                saved = describe(torch.empty(shape, dtype=dtype, device="meta"))
                here = "nothing" if own is None else describe(own)
                faults.append(Fault((name,), f"{here} here", f"{saved} {_WHERE}"))
        if faults:
            raise ValidationError(faults, type(self.record).__name__)
        tensors = [dense[name] if name in names else next(others) for name in plan.tensors]
        source = decode(plan, tensors, self.record._kin, _WHERE, None)
        with torch.no_grad():
            run(overwriting(self.record, source, _WHERE))


def _dense_names(node: dict[str, Any]) -> dict[str, None]:
    """The tensors whose shapes the record to load into already has."""
    if node["kind"] != "record":
        return {node["tensor"]: None} if "tensor" in node else {}
    return {name: None for child in node["entries"].values() for name in _dense_names(child)}


def _rest_of(plan: Plan) -> wire.Arrangement:
    dense = _dense_names(plan.root)
    return wire.Arrangement([s[:2] for name, s in plan.tensors.items() if name not in dense])
