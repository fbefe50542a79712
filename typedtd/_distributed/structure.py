"""What must be alike in two records for one's tensors to stand for the other's."""

from __future__ import annotations

import json
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from .._base.dtypes import dtype_name
from .._base.errors import Fault, ValidationError, brief, gather
from .._base.keys import Path
from .._io.tree import check_storable, to_tagged_json
from .._leaves import Entry, Index, MetaData, Step, as_leaf
from .._record import BINDING, Record, new
from .wire import digest_of

_T = TypeVar("_T")

Facts: TypeAlias = dict[Path, str]
"""Each entry in words."""

_form = attrgetter("dtype", "shape", "layout", "is_meta")
_ORDINARY = (Tensor, torch.nn.Parameter)
IMMUTABLE = (str, int, bool, float, type(None))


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
        elif isinstance(entry, MetaData) and type(entry._value) in IMMUTABLE:
            parts.append((entry._kind, entry._type.name, repr(entry._value)))
        elif isinstance(entry, Record) and (inner := _signature(entry, tensors)):
            parts.append(inner)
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
    return record._kind == "lazy" and (
        -1 in record._batch or any([as_leaf(e)._kind == "uneven" for _, e in record._walk()])
    )


def parted(record: Any) -> Any:
    """A lazy stack's members as the entries of a record."""
    return new(
        Record._classes.plain, {str(at): member for at, member in enumerate(record._members)}, ()
    )


def facts_of(record: Any, *, values: bool = False, lengths: bool = False) -> Facts:
    """`values` adds those of metadata, and `lengths` those of ragged rows."""
    facts: Facts = {(): f"batch size {list(record._batch)}"}

    def add(key: str, entry: Entry) -> None:
        if isinstance(entry, Record):
            inner = facts_of(entry, values=values, lengths=lengths)
            facts.update({(key, *path): fact for path, fact in inner.items()})
        else:
            facts[(key,)] = _fact(as_leaf(entry), values, lengths)

    gather(record._data.items(), add, type(record).__name__)
    return facts


def _fact(leaf: Any, values: bool, lengths: bool) -> str:
    leaf._extent()  # raises for an entry that a lazy stack cannot put together
    if leaf._kind == "metadata" and values:
        stored = json.dumps(_unordered(to_tagged_json(leaf.data, leaf._type)))
        return f"metadata {_shortened(stored, stored[:70])}"
    if not leaf._numeric:
        return "metadata" if leaf._kind == "metadata" else "an object per row"
    tensor = check_storable(leaf._payload())
    if leaf._kind != "ragged":
        kind = "unbatched " * (leaf._kind == "unbatched")
        return f"{kind}{dtype_name(tensor.dtype)} {list(tensor.shape)}"
    shape = ", ".join(["~" if size is None else str(size) for size in leaf.row_shape()])
    fact = f"ragged {dtype_name(tensor.dtype)} rows [{shape}]"
    if lengths:
        sizes = leaf.partition.offsets.diff().tolist()
        fact += f" of the lengths {_shortened(str(sizes), brief(sizes))}"
    return fact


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
        if target._kind != source._kind or not target._arranged_as(source):
            raise ValidationError([Fault((), target._describe(), source._describe())], subject)
        pairs = zip(target._members, source._members, strict=False)
        if target._batch == source._batch:
            return [step for pair in pairs for step in overwriting(*pair, where)]
    if faults := differences(_form_of(target)[0], _form_of(source)[0], "here", where):
        raise ValidationError(faults, subject)
    with torch.no_grad():
        return target._put_rows(Index.whole(target._batch), source, BINDING)  # type: ignore[no-any-return]
