"""Resuming torchdata's `StatefulDataLoader` over the version of a dataset that it began with.

A dataset's own `state_dict` could not do it. The loader restores its sampler first, from the length
that the dataset has now. With workers, it restores only their copies of the dataset.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Dataset, DistributedSampler

from ..imports import when_imported

_KEY = "typedtd_versions"
_FITTED = "_typedtd_fitted"
_FINISHED = "_iterator_finished"


class Position(NamedTuple):
    """Which version of which dataset."""

    version: int
    rows: int
    checksum: str


class Versioned:
    """A dataset that can go back to a version."""

    _position: Position

    def _return_to(self, position: Position) -> None:
        raise NotImplementedError


def _within(dataset: Any, seen: set[int]) -> Iterator[Any]:
    """The datasets that one wraps, as a `Subset` does, and then itself."""
    seen.add(id(dataset))
    for value in getattr(dataset, "__dict__", {}).values():
        is_list = isinstance(value, (list, tuple)) and value and isinstance(value[0], Dataset)
        for inner in value if is_list else [value]:
            if isinstance(inner, Dataset) and id(inner) not in seen:
                yield from _within(inner, seen)
    yield dataset


def _versioned(loader: Any) -> list[Versioned]:
    return [each for each in _within(loader.dataset, set()) if isinstance(each, Versioned)]


def _positions(loader: Any) -> list[dict[str, Any]]:
    return [dataset._position._asdict() for dataset in _versioned(loader)]


def _go_back(loader: Any, state: dict[str, Any] | None) -> None:
    _fit(loader)
    for dataset, saved in zip(_versioned(loader), (state or {}).get(_KEY, ()), strict=False):
        dataset._return_to(Position(**saved))
    _fit(loader)


def _fit(loader: Any) -> None:
    """Tell a change of version to two of torch's classes, which keep their first lengths."""
    positions = _positions(loader)
    if not positions or vars(loader).setdefault(_FITTED, positions) == positions:
        return
    setattr(loader, _FITTED, positions)
    for each in _within(loader.dataset, set()):
        if isinstance(each, ConcatDataset):
            each.cumulative_sizes = ConcatDataset(each.datasets).cumulative_sizes
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if isinstance(sampler, DistributedSampler):
            anew: DistributedSampler[Any] = DistributedSampler(
                sampler.dataset, sampler.num_replicas, sampler.rank, drop_last=sampler.drop_last
            )
            sampler.num_samples, sampler.total_size = anew.num_samples, anew.total_size


def _wrap(module: Any) -> None:
    cls = module.StatefulDataLoader
    begin, save, load = cls._get_iterator, cls.state_dict, cls.load_state_dict

    @functools.wraps(begin)
    def _get_iterator(loader: Any) -> Any:
        state = loader.next_iter_state
        if state and not state.get(_FINISHED):
            _go_back(loader, state)  # again, as a loop may refresh before each epoch
        _fit(loader)
        setattr(loader, _KEY, _positions(loader))
        return begin(loader)

    @functools.wraps(save)
    def state_dict(loader: Any) -> dict[str, Any]:
        state: dict[str, Any] = save(loader)
        positions = _positions(loader) if state.get(_FINISHED) else getattr(loader, _KEY, None)
        return {**state, _KEY: positions} if positions else state

    @functools.wraps(load)
    def load_state_dict(loader: Any, state_dict: dict[str, Any]) -> None:
        _go_back(loader, state_dict)
        load(loader, state_dict)

    cls._get_iterator, cls.state_dict = _get_iterator, state_dict
    cls.load_state_dict = load_state_dict


when_imported("torchdata.stateful_dataloader", _wrap)
