"""The parts of a write that has passed its checks, and running them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._compat import is_compiling, shares_memory, storage_of

Step: TypeAlias = Callable[[], object]

# torch cannot assign to some rows of these, but their bits are those of the signed dtype.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Assignment:
    """The step `target[key] = source`."""

    __slots__ = ("key", "source", "target")

    def __init__(self, target: Tensor, key: tuple[Any, ...], source: Any) -> None:
        self.target = target
        self.key = key
        self.source = source

    def __call__(self) -> None:
        target, source = self.target, self.source
        if target.dtype in _SIGNED:
            target, source = target.view(_SIGNED[target.dtype]), source.view(_SIGNED[target.dtype])
        target[self.key or ...] = source

    def apart(self, target_is_shared: bool) -> Step:
        """This step, with what it reads copied now."""
        return Assignment(self.target, self.key, self.source.clone())


class Update(Assignment):
    """The step `fn(target, source)`, where `fn` works in place."""

    __slots__ = ("fn",)

    def __init__(self, fn: Callable[[Any, Any], Any], target: Tensor, source: Any) -> None:
        super().__init__(target, (), source)
        self.fn = fn

    def __call__(self) -> None:
        self.fn(self.target, self.source)

    def apart(self, target_is_shared: bool) -> Step:
        source = self.source.clone() if isinstance(self.source, Tensor) else self.source
        if target_is_shared:  # one tensor in two fields must change once
            return Assignment(self.target, (), self.fn(self.target.clone(), source))
        return Update(self.fn, self.target, source)


def run(steps: list[Step]) -> None:
    """Carry out a staged write. Every step reads the values from before the first."""
    targets = [step.target for step in steps if isinstance(step, Assignment)]
    if targets:
        writers = _writer_count(targets)
        steps = [
            _guarded(step, writers) if isinstance(step, Assignment) else step for step in steps
        ]
    for step in steps:
        step()


def _writer_count(targets: list[Tensor]) -> Callable[[Tensor], int]:
    """A function that counts the steps which write to a tensor's memory."""
    if is_compiling():
        return lambda tensor: sum([shares_memory(tensor, target) for target in targets])
    counts = Counter(map(storage_of, targets))
    return lambda tensor: counts.get(storage_of(tensor), 0)


def _guarded(step: Assignment, writers: Callable[[Tensor], int]) -> Step:
    shared = isinstance(step, Update) and writers(step.target) > 1
    if shared or (isinstance(step.source, Tensor) and writers(step.source)):
        return step.apart(shared)
    return step
