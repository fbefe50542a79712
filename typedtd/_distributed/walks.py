"""What other libraries do to a dict of tensors, done to a record so that its rows stay whole."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .._base.errors import ValidationError
from .._base.torch import tree_leaves, tree_map_only
from .._leaves import Entry, Leaf, Rebatch, as_leaf
from .._record import Record, new
from .nests import holding


def count_rows(entry: Entry) -> int | None:
    """The first size of a batch. In a record without one, that of the first entry that has any."""
    if extent := as_leaf(entry)._extent():
        return extent[0]
    counts = map(count_rows, entry._data.values()) if isinstance(entry, Record) else ()
    return next((count for count in counts if count is not None), None)


def rows_at(entry: Entry, index: Any) -> Entry:
    """Some of the rows that `count_rows` counts."""
    if isinstance(entry, Record) and not entry._batch:
        data = {key: rows_at(item, index) for key, item in entry._data.items()}
        return new(entry._kin, data, (), entry._derived_traits())._recheck()
    if isinstance(entry, (Record, Tensor)):
        return entry[index]  # type: ignore[index]
    return entry._rebatch(Rebatch(itemgetter(index), narrows=True)) if entry._extent() else entry


def visited(record: Any, fn: Callable[[Tensor], Any]) -> Any:
    """`tree_map`, in which a typed record survives a cast, and what is no tensor comes in dicts."""
    whole = record._fetch_local()
    with contextlib.suppress(ValidationError):  # the members of a lazy stack may differ
        whole = whole._densify_deeply(torch.strided)
    result = tree_map_only(Tensor, fn, whole)
    before, after = tree_leaves(whole), tree_leaves(result)
    if not all([isinstance(leaf, Tensor) for leaf in after]):
        return _unwrapped(result)
    if list(map(id, before)) == list(map(id, after)):
        return record
    is_elementwise = [leaf.shape for leaf in before] == [leaf.shape for leaf in after]
    return _typed_like(whole, result) if is_elementwise else result


def _typed_like(model: Any, result: Any) -> Any:
    if model._members:
        return result._rebuild_around(list(map(_typed_like, model._members, result._members)))
    data = {
        key: _typed_like(model._data[key], entry) if isinstance(entry, Record) else entry
        for key, entry in result._data.items()
    }
    typed = holding(model, data)
    return new(type(typed), typed._data, typed._batch, result._traits)


def _unwrapped(entry: Entry) -> Any:
    if not isinstance(entry, Record):
        return entry._payload() if isinstance(entry, Leaf) else entry
    if entry._members:
        return list(map(_unwrapped, entry._members))
    items = entry._data.items()
    return {k: _unwrapped(e) for k, e in items if not isinstance(e, Leaf) or e._numeric}
