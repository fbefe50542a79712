"""Putting together the pieces in which a dataset holds its episodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._io.formats.datasets.manifest import Shard
from .._steps.places import Flags, Places


class Stitched(NamedTuple):
    """Episodes, in the order of their first steps."""

    order: Places
    """The positions of their steps, one episode after another."""
    edges: Places
    """Where each starts in that order, and then where the last one stops."""


def _follow(keys: Sequence[NDArray[Any]]) -> tuple[Places, Flags]:
    """Positions in an order that keeps equal keys together, and where the next has the same."""
    order = np.lexsort(keys)
    goes_on = np.arange(len(order)) < len(order) - 1
    for key in keys:
        goes_on[:-1] &= (ordered := key[order])[:-1] == ordered[1:]
    return order, goes_on


def stitch(keys: Sequence[NDArray[Any]], ended: Flags, padding: Flags) -> Stitched:
    """A step is followed by the next one with the same keys, unless it has ended or either pads."""
    order, goes_on = _follow(keys or [np.zeros_like(ended)])
    is_step = ~padding[order]
    goes_on &= ~ended[order] & np.roll(is_step, -1)
    order, stops = order[is_step], np.flatnonzero(~goes_on[is_step]) + 1
    lengths = np.diff(stops, prepend=0)
    by_age = order[stops - lengths].argsort()
    edges = np.concatenate([np.zeros(1, np.int64), lengths[by_age].cumsum()])
    moves = np.repeat(stops[by_age] - edges[1:], lengths[by_age])
    return Stitched(order[np.arange(len(order)) + moves], edges)


def number_writers(shards: list[Shard]) -> Places:
    """For each shard, a number for the writer that made it. They count up as writers appear."""
    numbers: dict[str, int] = {}
    writers = [numbers.setdefault(shard.file.partition("-")[0], len(numbers)) for shard in shards]
    return np.array(writers, np.int64)


def are_successive(shards: list[Shard]) -> bool:
    """Whether each writer may have gone on from the one before: by name, and by never returning."""
    has_one_name = len({shard.writer for shard in shards}) <= 1
    return has_one_name and bool((np.diff(number_writers(shards)) >= 0).all())


def share_ids(keys: Sequence[NDArray[Any]], ended: Flags, writers: Places) -> bool:
    """Whether an id whose episode has ended is used again by another writer."""
    order, goes_on = _follow(keys)
    return bool((goes_on & ended[order] & (writers[order] != np.roll(writers[order], -1))).any())


def find_handovers(
    keys: Sequence[NDArray[Any]], ended: Flags, writers: Places
) -> tuple[Places, Places]:
    """The steps that by their keys are followed by one of another writer, and those that follow."""
    order, goes_on = _follow(keys or [np.zeros_like(ended)])
    at = np.flatnonzero(goes_on & ~ended[order] & (writers[order] != np.roll(writers[order], -1)))
    return order[at], order[at + 1]
