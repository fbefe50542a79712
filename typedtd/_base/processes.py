"""What a copy of an object needs in another process: random draws of its own, and open locks."""

from __future__ import annotations

import hashlib
import os
import threading
import weakref
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import get_worker_info

_forks = 0
"""How many this process and its ancestors have made."""
_ancestry: tuple[int, ...] = ()
"""The numbers of the forks that led to this process."""

_forking = threading.RLock()
_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_held: list[threading.RLock] = []


def fork_count() -> int:
    """A number that every fork raises, in the parent and in the child."""
    return _forks


def fork_safe_lock() -> threading.RLock:
    """A lock that a fork waits for. So the child finds it open, and nothing half done."""
    with _forking:
        _locks.add(lock := threading.RLock())
    return lock


def _before_fork() -> None:
    global _forks
    _forking.acquire()
    for lock in list(_locks):
        lock.acquire()
        _held.append(lock)
    _forks += 1


def _after_fork() -> None:
    while _held:
        _held.pop().release()
    _forking.release()


def _in_child() -> None:
    global _ancestry
    _ancestry = (*_ancestry, _forks)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def keep_for_child(*values: Any) -> None:
    """Keep values alive with the process that is being spawned, which needs their descriptors."""
    if (child := get_spawning_popen()) is not None:
        weakref.finalize(child, id, values)


class Lineage:
    """Tells apart the copies of a generator's owner that forks and `multiprocessing` have made.

    A copy is known by its place among its siblings, and not by a process id, so a program that is
    run again draws the same. An ordinary pickle or `deepcopy` goes on as its original would.
    """

    def __init__(self, path: tuple[int, ...] = ()) -> None:
        self._begin(path)

    def _begin(self, path: tuple[int, ...]) -> None:
        self._path, self._ancestry, self._forks, self._sent = path, _ancestry, _forks, 0

    def _trace_path(self) -> tuple[int, ...]:
        if self._ancestry is _ancestry:
            return self._path
        return (*self._path, *[fork - self._forks for fork in _ancestry[len(self._ancestry) :]])

    def diverge(self, generator: torch.Generator) -> bool:
        """If this is the first use of a new copy, seed its generator anew, and say so."""
        if (self._ancestry is _ancestry and not self._path) or not (path := self._trace_path()):
            return False
        if (worker := get_worker_info()) is not None:  # which follows `torch.manual_seed`
            path = (*path[:-1], worker.seed)
        state = generator.get_state().numpy().tobytes()
        digest = hashlib.sha256(state + repr(path).encode()).digest()
        generator.manual_seed(int.from_bytes(digest[:8], "little"))
        self._begin(())
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return Lineage, (self._trace_path(),)

    def _reduce_for_process(self) -> tuple[Any, ...]:
        self._sent += 1
        return Lineage, ((*self._trace_path(), -self._sent),)


ForkingPickler.register(Lineage, Lineage._reduce_for_process)
