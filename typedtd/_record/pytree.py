"""The flatten primitive: records as torch pytrees.

Tensors are leaves, nested records are nodes, and the rest is context. The context holds no batch
size, which `torch.export` would fix and `vmap` would outdate. It holds how many dimensions each
tensor has after the batch, and unflattening reads the batch size off whatever tensors come back.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.errors import ValidationError
from .._base.torch import MappingKey, is_compiling, is_mapped, register_pytree_node, storage_of
from .._base.torch.patches import (
    crossing_vmap,
    follow_vmap_with,
    is_differentiating,
    mark_differentiation_of,
)
from .._leaves import Entry, Leaf, Names, Rebatch, Shape, restore
from .._leaves.base import holds_row_objects
from .._leaves.ops import common_start, widened
from .._leaves.unmapped import Stranded, Unmapped, is_in_step
from .._schema import Scope, TensorSpec, ValidationOptions
from .._values.codec import decode, encode
from .base import RecordBase
from .row_moves import appoint_witness, moved_rows
from .state import new, traits_of
from .transforms import Crossing

_UNSCANNED = ValidationOptions(scanning=False)


class _Slot(NamedTuple):
    """One entry's place in the context."""

    key: str
    leaf: Leaf | None
    """What is not a child: a whole leaf, or one without its payload. None for a bare child."""
    is_child: bool
    after: int | None = None
    """A child's dimensions after the batch, if it tells the batch size."""
    is_tensor: bool = False


class _Context(NamedTuple):
    slots: list[_Slot]
    rank: int
    batch: Shape | None
    """Only where no child tells it."""
    names: Names | None
    device: torch.device | None
    witness: int = 0
    """The id of the tensor that shows where per-row and ragged fields' rows go, if there is one."""
    memory: int = 0
    """Its storage."""
    origin: Shape | None = None
    """The batch size, only if the tensors that come back may be Jacobians."""

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __eq__(self, other: object) -> bool:
        # Ranks are left out, so that a record lines up with its own reductions and Jacobians.
        return (
            isinstance(other, _Context)
            and [slot.key for slot in self.slots] == [slot.key for slot in other.slots]
            and (self.batch is None or other.batch is None or self.batch == other.batch)
            and all(
                [
                    ours.leaf is theirs.leaf
                    or (ours.leaf is not None and ours.leaf._is_alike(theirs.leaf))
                    for ours, theirs in zip(self.slots, other.slots, strict=True)
                ]
            )
        )

    def __hash__(self) -> int:
        return hash(tuple([slot.key for slot in self.slots]))

    def __repr__(self) -> str:
        parts = [
            f"{s.key}: {s.leaf._describe()}" if not s.is_child and s.leaf is not None else s.key
            for s in self.slots
        ]
        return f"[{', '.join(parts)}]"


class _Arrangement(NamedTuple):
    """The context of a record that is made of records, which are its children."""

    model: Any

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Arrangement) and self.model._is_arranged_as(other.model)

    def __hash__(self) -> int:
        return len(self.model._members)

    def __repr__(self) -> str:
        return str(self.model._describe())


def _flatten(record: RecordBase) -> tuple[list[Any], Any]:
    if record._members and not crossing_vmap():
        return list(record._members), _Arrangement(record)
    record = record._make_dense()
    data, rank, mapping = record._data, len(record._batch), crossing_vmap()
    fields = {} if record._schema is None else record._schema.fields
    children, slots = [], []
    for key in [key for key in fields if key in data] + [key for key in data if key not in fields]:
        entry = data[key]
        if isinstance(entry, RecordBase) or not isinstance(entry, Leaf):
            shape = _shape_of(entry)
            children.append(entry)
            after = None if shape is None else len(shape) - rank
            slots.append(_Slot(key, None, True, after, isinstance(entry, Tensor)))
        elif mapping or entry._payload() is None:  # vmap would map a payload as if it had rows
            if mapping:
                _check_unmapped(key, entry)
            slots.append(_Slot(key, entry, False))
        else:
            children.append(entry._payload())
            slots.append(_Slot(key, entry._with_payload(None), True))
    told = any([slot.after is not None for slot in slots])
    is_watched = not (mapping or is_compiling()) and _has_unseen_rows(record)
    witness = appoint_witness(_dense_tensors(data), rank) if is_watched else None
    marks = (0, 0) if witness is None else (id(witness), storage_of(witness))
    batch = None if told else record._batch
    origin = record._batch if told and not mapping and is_differentiating() else None
    return children, _Context(slots, rank, batch, record._names, record._device, *marks, origin)


def _own_rows(entry: Entry) -> Entry:
    """Beside new tensors, per-row values must be new too, or a row write would reach the old."""
    is_bare = isinstance(entry, RecordBase) and not entry._tensors()
    return entry._map(Tensor.clone) if is_bare or holds_row_objects(entry) else entry


def _has_unseen_rows(record: RecordBase) -> bool:
    """Whether it has a field with rows that neither its own leaves nor a nested record's show."""
    return any(
        [
            _shape_of(entry) is None and _has_unseen_rows(entry)
            if isinstance(entry, RecordBase)
            else isinstance(entry, Leaf) and entry._has_rows
            for entry in record._data.values()
        ]
    )


def _dense_tensors(data: Mapping[str, Entry]) -> list[Tensor]:
    children = [e for e in data.values() if isinstance(e, RecordBase) and type(e._data) is dict]
    own = [entry for entry in data.values() if isinstance(entry, Tensor)]
    return own or [tensor for child in children for tensor in _dense_tensors(child._data)]


def _check_unmapped(key: str, leaf: Leaf) -> None:
    payload = leaf._payload()
    if isinstance(payload, Tensor) and not is_compiling() and is_mapped(payload):
        raise ValueError(f"{key} is {leaf._describe()}, so it cannot depend on what vmap maps over")


def _shape_of(child: Any) -> Shape | None:
    """The shape of a tensor, or the batch size of a record that holds one."""
    if isinstance(child, RecordBase):
        if child._members:
            return child._batch
        told = any([_shape_of(entry) is not None for entry in child._data.values()])
        return child._batch if told else None
    return tuple(child.shape) if isinstance(child, (Tensor, np.ndarray)) else None


def _unflatten(cls: type[RecordBase], children: Iterable[Any], context: Any) -> RecordBase:
    if isinstance(context, _Arrangement):
        return context.model._rebuild_around(list(children))  # type: ignore[no-any-return]
    cls, remaining = getattr(cls, "_dense_class", cls), list(children)[::-1]
    data, batch = {}, context.batch
    for key, leaf, is_child, after, _ in context.slots:
        child = remaining.pop() if is_child else leaf
        data[key] = leaf._with_payload(child) if is_child and leaf is not None else child
        if after is not None and (shape := _shape_of(child)) is not None:
            own = shape[: max(len(shape) - after, 0)]
            batch = own if batch is None else common_start(batch, own)
    if context.origin is not None and (kept := _jacobian_batch(cls, data, context)) is not None:
        batch = kept
        data = {key: _widened_to(entry, batch) for key, entry in data.items()}
    is_told, batch = batch is not None, batch or ()
    moved: Tensor | bool = False
    if context.witness and not is_compiling():
        results = _dense_tensors(data)
        moved = moved_rows(context.witness, results, context.rank, batch)
        if moved is False and results and context.memory not in map(storage_of, results):
            data |= {k: _own_rows(e) for k, e in data.items()}
    for key, _, _, after, _ in context.slots:
        if after is None:
            data[key] = _following(data[key], context.rank, batch, moved if is_told else None)
    device = context.device
    if device is not None and any(
        [isinstance(t, Tensor) and t.device != device for t in data.values()]
    ):
        device = None
    names = context.names if len(batch) == context.rank else None
    record = new(cls, data, batch, traits_of(names, device))
    return (
        record
        if _keeps_class(record)
        else new(RecordBase._classes.plain, data, batch, record._traits)
    )


def _jacobian_batch(cls: type[RecordBase], data: dict[str, Any], context: _Context) -> Shape | None:
    """The batch size that a record had, if that is to be the one of its Jacobians too.

    Their shapes are an output's and then an input's. In a record of inputs, a typed class and
    per-row values both need all but the input's last dimensions for a batch, so they keep that.
    """
    origin = context.origin or ()
    told = [slot for slot in context.slots if slot.after is not None]
    # A record of outputs gets records, or tuples, in the place of its tensors.
    is_outer = any([s.is_tensor and not isinstance(data[s.key], Tensor) for s in told])
    if not is_outer and (cls._schema is not None or context.witness):
        return None
    shapes = [tuple(t.shape) for s in told for t in _tensors_in(data[s.key])]
    # `jacfwd` has its outputs with one more dimension, for the directions.
    for batch in (origin, origin[1:]) if is_outer else (origin,):
        if all([shape[: len(batch)] == batch for shape in shapes]):
            return batch
    return None


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, RecordBase):
        value = list(value._members or value._data.values())
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _widened_to(entry: Entry, batch: Shape) -> Entry:
    """A nested record has at least its parent's batch dimensions."""
    is_short = isinstance(entry, RecordBase) and len(entry._batch) < len(batch)
    return entry._resize_batch(batch) if is_short and _shape_of(entry) is not None else entry


def _keeps_class(record: RecordBase) -> bool:
    """Whether the results of a function fit the class of the record that it was given.

    What is no tensor or array does not count. torch lines trees of such labels up with records by
    their class, as for `in_dims` and `dynamic_shapes`, and a Hessian has records for leaves.
    """
    schema, data = record._schema, record._data
    if schema is None or record._fits(data, record._batch):
        return True
    scope = Scope(record._batch, _UNSCANNED)
    for key, field in schema.fields.items():
        if key in data and not (isinstance(field.spec, TensorSpec) and _is_label(data[key])):
            try:
                schema.take(key, data[key], scope)
            except ValidationError:
                return False
    return True


def _is_label(entry: Entry) -> bool:
    if isinstance(entry, Leaf) and not isinstance(entry, RecordBase):
        return entry._numeric and _is_label(entry._payload())
    return not isinstance(entry, (Tensor, np.ndarray))


def _following(entry: Entry, rank: int, batch: Shape, moved: Tensor | bool | None) -> Entry:
    """An entry that had no say in the batch size, brought in line with it as far as can be.

    `moved` is what `moved_rows` has found, or None if no result is a tensor.
    """
    if isinstance(entry, RecordBase):
        if _shape_of(entry) is not None:
            return entry
        own = batch + entry._batch[rank:]
        moved = widened(moved, entry._batch[rank:]) if isinstance(moved, Tensor) else moved
        data = {k: _following(e, len(entry._batch), own, moved) for k, e in entry._data.items()}
        return new(type(entry), data, own, entry._traits if own == entry._batch else None)
    if not isinstance(entry, Leaf):
        return entry
    if crossing_vmap():
        return Unmapped.across(entry, rank, batch)
    if isinstance(moved, Tensor) and holds_row_objects(entry):
        return entry._rebatch(Rebatch(lambda rows: rows.take(moved), copies=True))
    if moved is None or not entry._has_rows:
        return entry
    return entry if moved is False and is_in_step(entry, rank, batch) else Stranded()


def _flatten_with_keys(record: RecordBase) -> tuple[list[tuple[Any, Any]], Any]:
    children, context = _flatten(record)
    if isinstance(context, _Arrangement):
        return [(MappingKey(at), member) for at, member in enumerate(children)], context
    keys: list[Any] = [MappingKey(slot.key) for slot in context.slots if slot.is_child]
    return list(zip(keys, children, strict=True)), context


def _dump(context: _Context) -> Any:
    """The context as JSON data, for `torch.export.save`."""
    slots = [
        [key, None if leaf is None else (leaf._kind, leaf._parts()), is_child, after]
        for key, leaf, is_child, after, _ in context.slots
    ]
    return encode([1, slots, context.rank, context.batch, context.names, context.device])


def _undump(cls: type[RecordBase], dumped: Any) -> _Context:
    classes: dict[str, type] = {}
    for field in cls._schema.fields.values() if cls._schema else ():
        declared = getattr(field.spec, "type", None)
        classes |= declared.classes if declared else {}
    version, slots, *rest = decode(dumped, classes)
    slots = [_Slot(key, leaf and restore(version, *leaf), *more) for key, leaf, *more in slots]
    return _Context(slots, *rest)


def register(cls: type[RecordBase]) -> None:
    """Make a record class a pytree node. torch looks nodes up by their exact class."""
    module = "typedtd" if cls.__module__.startswith("typedtd.") else cls.__module__
    register_pytree_node(
        cls,
        _flatten,
        partial(_unflatten, cls),
        serialized_type_name=f"{module}.{cls.__qualname__}",
        to_dumpable_context=_dump,
        from_dumpable_context=partial(_undump, cls),
        flatten_with_keys_fn=_flatten_with_keys,
    )


follow_vmap_with(Crossing)
mark_differentiation_of(RecordBase)
