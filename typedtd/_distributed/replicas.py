"""Splitting records among the replicas of `nn.DataParallel`, and joining what those return.

Every tensor changes device through torch's own `scatter` or `gather`, which see to streams.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from .._base.errors import ValidationError, gather, mismatch
from .._leaves import Entry, Join, Leaf, Rebatch, as_leaf, describe
from .._leaves.ops import probe
from .._record import Record, cat, new, stack
from .nests import Place, fetched, found, mapped, replaced


def scatter(original: Callable[..., Any], inputs: Any, target_gpus: Any, dim: int = 0) -> Any:
    """torch's `scatter`, which would give every device the whole of a record."""
    records = found(inputs, fields=False)
    copies = original(inputs, target_gpus, dim)
    if not records:
        return copies
    pieces = {at: _chunks(fetched(record), len(target_gpus), dim) for at, record in records.items()}

    def share(number: int) -> Any:
        def move(tensor: Tensor) -> Tensor:
            return original(tensor[None], [target_gpus[number]], 0)[0].squeeze(0)  # type: ignore[no-any-return]

        return replaced(
            copies[number], Record, lambda at, _: mapped(pieces[at][number], move), fields=False
        )

    return [share(number) for number in range(min(map(len, [copies, *pieces.values()])))]


def _chunks(entry: Entry, count: int, dim: int) -> Sequence[Entry]:
    """What `Tensor.chunk` gives. Where a record's batch lacks the dimension, its entries split."""
    extent = as_leaf(entry)._extent()
    if extent is None:
        return [entry] * count
    if isinstance(entry, Record) and not 0 <= dim < len(extent):
        entry = entry._dense()
        columns = gather(entry._data.items(), lambda _, e: _chunks(e, count, dim), "scatter")
        numbers = range(min(map(len, columns.values()), default=count))
        parts = [{key: column[number] for key, column in columns.items()} for number in numbers]
        return [_of_entries(entry, part)._rechecked() for part in parts]
    if not -len(extent) <= dim < len(extent) or (dim < 0 and not isinstance(entry, Tensor)):
        hint = "Mark a tensor that every replica needs with UnbatchedTensor"
        raise mismatch(f"a dimension {dim} to split along", describe(entry), hint)
    if isinstance(entry, Tensor):
        return entry.chunk(count, dim)
    numbers = range(len(probe((extent[dim],)).chunk(count)))
    return [entry._rebatch(_chunking(count, dim, number)) for number in numbers]


def _chunking(count: int, dim: int, number: int) -> Rebatch:
    return Rebatch(lambda tensor: tensor.chunk(count, dim)[number])


def _of_entries(model: Any, data: dict[str, Entry]) -> Any:
    """A record like another, if its batch size still holds."""
    Record._classes.plain._admit(data, model._batch)
    return new(model._kin, data, model._batch, model._derived_traits())


def join(original: Callable[..., Any], outputs: Any, target_device: Any, dim: int = 0) -> Any:
    """torch's `gather`, which would take a record for a sequence."""
    records = [found(output, fields=False) for output in outputs]
    if not any(records):
        return original(outputs, target_device, dim)
    if any([places.keys() != records[0].keys() for places in records]):
        raise ValueError("every replica must return its records in the same places")

    def move(tensor: Tensor) -> Tensor:
        return original([tensor[None]], target_device, 0).squeeze(0)  # type: ignore[no-any-return]

    def joined(at: Place, _: None) -> Any:
        if at not in records[0]:
            return None
        return _joined([mapped(places[at], move) for places in records], dim)

    rest = [replaced(output, Record, lambda *_: None, fields=False) for output in outputs]
    return replaced(original(rest, target_device, dim), NoneType, joined, fields=False)


def _joined(parts: list[Any], dim: int) -> Entry:
    """The inverse of `_chunks`. As in torch, scalars become a vector."""
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat(parts, dim) if first.ndim or dim else torch.stack(parts)
    if not isinstance(first, Record):
        return _joined_leaf(first, parts, dim)
    if 0 <= dim < len(first._batch):
        return cat(parts, dim)
    if first._schema and not dim and _is_one_row(first):
        return stack(parts)
    tables = [part._dense()._data for part in parts]
    if any([table.keys() != tables[0].keys() for table in tables]):
        raise mismatch("the same keys from every replica", str([list(table) for table in tables]))
    columns = [(key, [table[key] for table in tables]) for key in tables[0]]
    data = gather(columns, lambda _, column: _joined(column, dim), "gather")
    record = _of_entries(first, data)
    try:
        return record._rechecked()
    except ValidationError:  # such as a scalar loss beside logits
        return new(Record._classes.plain, data, record._batch, record._traits)


def _joined_leaf(first: Leaf, parts: list[Any], dim: int) -> Entry:
    extents = [part._extent() for part in parts]
    stacking = extents[0] == ()
    return first._join(parts, Join(dim, stacking=stacking), [extent or () for extent in extents])


def _is_one_row(record: Any) -> bool:
    """Whether a record of no batch dimensions holds only scalars, such as losses."""
    return not any([as_leaf(entry)._extent() for _, entry in record._walk()])
