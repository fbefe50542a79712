"""The parts of torch that look only into lists, dicts and dataclasses, and where they do so."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from .detours import Wrapper, detour
from .imports import when_imported


class Feature(NamedTuple):
    """Places are written `module:name`, without `torch.` in front."""

    title: str
    module: str
    """Once this is imported, so are all the places."""
    entrances: tuple[str, ...]
    """Its public functions and classes of modules, in `module`."""
    places: dict[str, str]
    """The functions to wrap, and the role of each."""
    newer: tuple[str, ...] = ()
    """The places that older releases of torch do without."""


_FSDP2 = "distributed.fsdp._fully_shard._fsdp_state:FSDPState"
_DCP = "distributed.checkpoint"
_MOVE = {"distributed.utils:_recursive_to": "move"}
_CAST = {"distributed.utils:_apply_to_tensors": "open"}

FEATURES = [
    Feature(
        "DistributedDataParallel",
        "nn.parallel",
        ("DistributedDataParallel",),
        {"nn.parallel.distributed:_find_tensors": "open", **_MOVE, **_CAST},
    ),
    Feature(
        "DataParallel",
        "nn.parallel",
        ("DataParallel",),
        {"nn.parallel:scatter": "scatter", "nn.parallel:gather": "gather"},
    ),
    Feature(
        "FullyShardedDataParallel",
        "distributed.fsdp",
        ("FullyShardedDataParallel",),
        _MOVE | _CAST,
    ),
    Feature(
        "fully_shard",
        "distributed.fsdp",
        ("FSDPModule",),
        {
            f"{_FSDP2}._pre_forward": "enter",
            f"{_FSDP2}._post_forward": "leave",
            f"{_FSDP2}._cast_output_dtype": "leave",
        },
        newer=(f"{_FSDP2}._cast_output_dtype",),
    ),
    Feature(
        "torch.utils.checkpoint",
        "utils.checkpoint",
        ("checkpoint",),
        {
            "utils.checkpoint:CheckpointFunction.apply": "recompute with reentry",
            "utils.checkpoint:_checkpoint_without_reentrant_generator": "recompute",
        },
    ),
    Feature(
        "torch.distributed.checkpoint",
        _DCP,
        ("save", "async_save", "load"),
        {
            f"{_DCP}.state_dict_saver:_stateful_to_state_dict": "collect",
            f"{_DCP}.state_dict_saver:_save_state_dict": "save",
            f"{_DCP}._dedup_save_plans:dedup_save_plans": "deduplicate",
            f"{_DCP}.state_dict_loader:load": "load",
            f"{_DCP}.state_dict_loader:_load_state_dict": "read",
        },
    ),
]

_wrapped: set[str] = set()


def show_to_torch(wrappers: Mapping[str, Wrapper], is_ours: Callable[[Any], bool]) -> None:
    """Wrap each feature's places, by role, once torch has imported it.

    A feature that lacks a place refuses the arguments and results that `is_ours`.
    """
    for feature in FEATURES:
        install = functools.partial(_install, feature, wrappers, is_ours)
        when_imported(f"torch.{feature.module}", install)


def _located(place: str) -> tuple[Any, str]:
    """The owner of a place, or None, and its name there."""
    module, _, dotted = place.partition(":")
    *classes, name = dotted.split(".")
    owner = sys.modules.get(f"torch.{module}")
    for cls in classes:
        owner = getattr(owner, cls, None)
    return owner if hasattr(owner, name) else None, name


def _install(
    feature: Feature, wrappers: Mapping[str, Wrapper], is_ours: Callable[[Any], bool], module: Any
) -> None:
    found = {place: _located(place) for place in feature.places}
    missing = [p for p, (owner, _) in found.items() if owner is None and p not in feature.newer]
    if missing:
        _close(feature, module, missing[0], is_ours)
        return
    for place, (owner, name) in found.items():
        if owner is not None and place not in _wrapped:
            _wrapped.add(place)
            detour(owner, name, wrappers[feature.places[place]])


def _close(feature: Feature, module: Any, missing: str, is_ours: Callable[[Any], bool]) -> None:
    def checked(value: Any) -> Any:
        if is_ours(value):
            raise NotImplementedError(
                f"{feature.title} cannot take records on torch {torch.__version__}, which lacks "
                f"torch.{missing.replace(':', '.')}. Upgrade typedtd, or use dicts from to_dict()"
            )
        return value

    def guard(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        checked((args, kwargs))
        return checked(original(*args, **kwargs))

    def call(cls: Any) -> Any:
        return lambda self, /, *args, **kwargs: guard(super(cls, self).__call__, *args, **kwargs)

    for name in feature.entrances:
        if isinstance(entrance := getattr(module, name, None), type):
            entrance.__call__ = call(entrance)  # type: ignore[method-assign]
        elif entrance is not None:
            detour(module, name, guard)
