"""What must be alike in two records for one to be written into the other, and that write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from .._base.dtypes import dtype_name
from .._base.errors import Fault, ValidationError, brief, gather
from .._base.keys import Path
from .._base.torch import foreach
from .._io.tree import to_node, to_tagged_json
from .._leaves import (
    DenseNode,
    Entry,
    Index,
    Leaf,
    RaggedNode,
    SharedTensorNode,
    SharedValueNode,
    Step,
    as_leaf,
    run,
)
from .._leaves.base import holds_row_objects
from .._leaves.nodes import REPEATED
from .._record import BINDING, Record, new
from .._values import json
from .wire import digest_of

_T = TypeVar("_T")

Facts: TypeAlias = dict[Path, str]
"""Each entry in words."""

_form = attrgetter("dtype", "shape", "layout", "is_meta")
_ORDINARY = (Tensor, torch.nn.Parameter)


def _signature(record: Any, tensors: list[Tensor]) -> Any:
    """All that there is to a record besides its tensors' values, if that is quick to tell."""
    data = record._data
    if type(data) is not dict and not data.is_direct:
        return None
    parts = [record._kin, record._batch, record._traits and record._traits[:2], *data]
    for entry in data.values():
        if type(entry) in _ORDINARY and not entry.is_nested:
            tensors.append(entry)
            parts.append(_form(entry))
        elif isinstance(entry, Record) and (inner := _signature(entry, tensors)):
            parts.append(inner)
        elif isinstance(entry, Leaf) and (constant := entry._as_constant()):
            parts.append(constant)
        else:
            return None
    return tuple(parts)


def by_structure(
    work: Callable[[Any], tuple[_T, list[Tensor]]],
) -> Callable[[Any], tuple[_T, list[Tensor]]]:
    """Cache a function that gives a result and some of a record's tensors, whatever they hold."""
    cache: dict[Any, tuple[_T, list[int]]] = {}

    def cached(record: Any, /) -> tuple[_T, list[Tensor]]:
        tensors: list[Tensor] = []
        signature = _signature(record, tensors)
        if (known := cache.get(signature)) is not None:
            return known[0], [tensors[at] for at in known[1]]
        result, chosen = work(record)
        places = {id(tensor): at for at, tensor in enumerate(tensors)}
        if signature and len(places) == len(tensors):  # else which field is meant is not known
            if len(cache) >= 64:
                cache.clear()
            cache[signature] = result, [places[id(tensor)] for tensor in chosen]
        return result, chosen

    return cached


def is_direct(record: Any) -> bool:
    """Whether a record holds the very tensors that it gives."""
    return (type(record._data) is dict or record._data.is_direct) and all(
        [is_direct(entry) for entry in record._data.values() if isinstance(entry, Record)]
    )


def is_uneven(record: Any) -> bool:
    """Whether a record is a lazy stack whose members do not stack."""
    if not record._is_lazy:
        return False
    return -1 in record._batch or any(  # an entry that cannot be put together has no node
        [as_leaf(e)._form is None for _, e in record._walk() if not isinstance(e, Record)]
    )


def parted(record: Any) -> Any:
    """An uneven lazy stack's members as the entries of a record."""
    members = {str(at): member for at, member in enumerate(record._members)}
    return new(Record._classes.plain, members, ())


def facts_of(record: Any, *, values: bool = False, lengths: bool = False) -> Facts:
    """`values` adds those of metadata, and `lengths` those of ragged rows."""
    facts: Facts = {(): f"batch size {list(record._batch)}"}

    def add(key: str, entry: Entry) -> None:
        if isinstance(entry, Record):
            inner = facts_of(entry, values=values, lengths=lengths)
            facts.update({(key, *path): fact for path, fact in inner.items()})
        else:
            facts[(key,)] = _fact(entry, values, lengths)

    gather(record._data.items(), add, type(record).__name__)
    return facts


def _fact(entry: Entry, values: bool, lengths: bool) -> str:
    if holds_row_objects(entry):  # whose node would list them all
        return "an object per row"
    node = to_node(entry)
    if isinstance(node, (DenseNode, SharedTensorNode)):
        kind = "unbatched " * isinstance(node, SharedTensorNode)
        return f"{kind}{dtype_name(node.tensor.dtype)} {list(node.tensor.shape)}"
    if isinstance(node, RaggedNode):
        shape = ", ".join(["~" if size is None else str(size) for size in node.row_shape()])
        fact = f"ragged {dtype_name(node.values.dtype)} rows [{shape}]"
        if lengths:
            shapes = node.shapes()
            sizes = (node.partition.offsets.diff() if shapes is None else shapes).tolist()
            fact += f" of the lengths {_shortened(str(sizes), brief(sizes))}"
        return fact
    if not isinstance(node, SharedValueNode) or node.kind == REPEATED:
        return "an object per row"
    if not values:
        return "metadata"
    stored = json.dumps(_unordered(to_tagged_json(node.value, node.declared)))
    return f"metadata {_shortened(stored, stored[:70])}"


def spelled_facts(record: Any) -> str:
    """All of a record but its numbers and per-row objects, in whatever order its keys are."""
    return json.dumps(sorted(facts_of(record, values=True, lengths=True).items()))


def _unordered(data: Any) -> Any:
    """A stored value in which equal dicts are alike. Some are stored as lists of pairs."""
    if isinstance(data, list):
        return [_unordered(item) for item in data]
    if not isinstance(data, dict):
        return data
    found = {key: _unordered(data[key]) for key in sorted(data)}
    return {"$dict": sorted(found["$dict"], key=repr)} if "$dict" in found else found


def _shortened(whole: str, short: str) -> str:
    """Short texts that differ wherever the whole ones do."""
    return whole if short == whole else f"{short} (digest {digest_of(whole.encode()).hex()})"


def differences(ours: Facts, theirs: Facts, here: str, there: str) -> list[Fault]:
    """Where two records differ. A nested record that one lacks counts once."""
    return [
        Fault(path, f"{ours.get(path, 'nothing')} {here}", f"{theirs.get(path, 'nothing')} {there}")
        for path in sorted(ours.keys() | theirs.keys())
        if ours.get(path) != theirs.get(path) and path[:-1] in ours and path[:-1] in theirs
    ]


def _bare_facts(record: Any) -> tuple[Facts, list[Tensor]]:
    return facts_of(record), []


_form_of = by_structure(_bare_facts)


def overwriting(target: Any, source: Any, where: str) -> list[Step]:
    """Stage writing a record into one of the same keys, dtypes and shapes."""
    subject = f"the {type(target).__name__} to receive into"
    if is_uneven(target) or is_uneven(source):
        if target._is_lazy != source._is_lazy or not target._is_arranged_as(source):
            raise ValidationError([Fault((), target._describe(), source._describe())], subject)
        pairs = zip(target._members, source._members, strict=False)
        if target._batch == source._batch:
            return [step for pair in pairs for step in overwriting(*pair, where)]
    if faults := differences(_form_of(target)[0], _form_of(source)[0], "here", where):
        raise ValidationError(faults, subject)
    return staged_whole(target, source)


def staged_whole(target: Record, values: Any) -> list[Step]:
    """Stage a write to all rows, unseen by autograd."""
    with torch.no_grad():
        return target._put_rows(Index.whole(target._batch), values, BINDING)


def commit(steps: list[Step]) -> None:
    """Carry out what has been staged, unseen by autograd."""
    with torch.no_grad():
        run(steps)


_copy_all = foreach("copy_")


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy values, unseen by autograd."""
    if targets:
        with torch.no_grad():
            _copy_all(targets, sources)
