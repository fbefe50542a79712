"""The parts of a write that has passed its checks, and running them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.dtypes import SIGNED
from .._base.torch import can_fuse, is_compiling, shares_memory, storage_of

Step: TypeAlias = Callable[[], object]
_Writers: TypeAlias = Callable[[Tensor], int]
"""Counts the steps that write to a tensor's memory."""


class Assignment:
    """The step `target[key] = source`."""

    __slots__ = ("key", "source", "target")

    def __init__(self, target: Tensor, key: tuple[Any, ...], source: Tensor) -> None:
        self.target = target
        self.key = key
        self.source = source

    def __call__(self) -> None:
        target, source = self.target, self.source
        if target.dtype in SIGNED:  # torch cannot assign to some rows of these
            target, source = target.view(SIGNED[target.dtype]), source.view(SIGNED[target.dtype])
        target[self.key or ...] = source
        if target is not self.target and not is_compiling() and torch.is_inference_mode_enabled():
            torch.autograd.graph.increment_version(self.target)  # there, such a view has none

    def apart(self, writers: _Writers) -> Step:
        """This step, with a copy of what it reads if another may overwrite that."""
        if writers(self.source):
            return type(self)(self.target, self.key, self.source.clone())
        return self


class Update:
    """The step `fn(target, *operands, **options)`. `fused` does the same to lists of tensors."""

    __slots__ = ("fn", "fused", "operands", "options", "target")

    def __init__(
        self,
        fn: Callable[..., Any],
        fused: Callable[..., Any] | None,
        target: Tensor,
        operands: Sequence[Any],
        options: Mapping[str, Any],
    ) -> None:
        self.fn, self.fused = fn, fused
        self.target, self.operands, self.options = target, operands, options

    def __call__(self) -> None:
        self.fn(self.target, *self.operands, **self.options)

    def apart(self, writers: _Writers) -> Step:
        """This step, with copies of what it reads if another may overwrite that."""
        if writers(self.target) > 1:  # one tensor in two fields must change once
            result = self.fn(self.target.clone(), *self.operands, **self.options)
            return Assignment(self.target, (), result)
        self.operands = [
            other.clone() if isinstance(other, Tensor) and writers(other) else other
            for other in self.operands
        ]
        return self


class Joint:
    """A step that is carried out as one with the others of its owner, and before all the rest.

    Unlike them it may still fail, as a request to a server does.
    """

    owner: object

    def absorb(self, other: Any) -> None:
        """Take on the work of another step."""
        raise NotImplementedError

    def __call__(self) -> object:
        raise NotImplementedError


def joined(steps: list[Step]) -> list[Step]:
    """The steps, with the joint ones first, and of those one for each owner."""
    first: dict[int, Joint] = {}
    for step in steps:
        if isinstance(step, Joint) and first.setdefault(id(step.owner), step) is not step:
            first[id(step.owner)].absorb(step)
    return [*first.values(), *[step for step in steps if not isinstance(step, Joint)]]


def run(steps: list[Step]) -> None:
    """Carry out a staged write. Every step reads the values from before the first."""
    targets = [step.target for step in steps if isinstance(step, (Assignment, Update))]
    if targets:
        writers = _writer_count(targets)
        steps = [s.apart(writers) if isinstance(s, (Assignment, Update)) else s for s in steps]
        updates = [step for step in steps if isinstance(step, Update)]
        if len(updates) > 1 and _run_fused(updates):
            steps = [step for step in steps if not isinstance(step, Update)]
    for step in steps if len(steps) < 2 else joined(steps):
        step()


def _writer_count(targets: list[Tensor]) -> _Writers:
    if is_compiling():
        return lambda tensor: sum([shares_memory(tensor, target) for target in targets])
    counts = Counter(map(storage_of, targets))
    return lambda tensor: counts.get(storage_of(tensor), 0)


def _run_fused(updates: list[Update]) -> bool:
    """Do the updates of one write, which have one function, in one call if there is one."""
    first, targets = updates[0], [update.target for update in updates]
    columns = [list(column) for column in zip(*[u.operands for u in updates], strict=True)]
    tensors = [
        item for column in [targets, *columns] for item in column if isinstance(item, Tensor)
    ]
    if first.fused is None or not can_fuse(tensors):
        return False
    operands = [column if isinstance(column[0], Tensor) else column[0] for column in columns]
    try:
        first.fused(targets, *operands, **first.options)
    except TypeError:  # it has no form for such operands, and has not begun
        return False
    return True
