"""Running a function over a record's chunks in several processes."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch
from typing_extensions import Unpack

from .._base.errors import mismatch
from .._base.torch import version_of
from .._io.maps import is_shared_storage
from .._leaves import describe
from .._record import cat, stack
from .pieces import PieceMethods

if TYPE_CHECKING:
    from multiprocessing.pool import Pool


class Workers(TypedDict, total=False):
    """The keywords of `map` and `map_iter`."""

    chunksize: int | None
    """Rows for each call; 0 for single rows without the dimension."""
    num_chunks: int | None
    """Or how many calls; by default one for each worker."""
    pool: Pool | None
    """One to use instead of starting processes."""
    generator: torch.Generator | None
    """Seeds each worker differently."""
    max_tasks_per_child: int | None
    worker_threads: int
    mp_start_method: str | None
    pbar: bool
    index_with_generator: bool
    """No effect: a chunk is a view, and is pickled only when its turn comes."""


class WorkerMethods(PieceMethods):
    """`fn` must be picklable. With `num_workers=0` it runs in this process."""

    __slots__ = ()

    def map(
        self,
        fn: Callable[[Any], Any],
        dim: int = 0,
        num_workers: int | None = None,
        *,
        out: Any = None,
        **options: Unpack[Workers],
    ) -> Any:
        """The results of `fn` for chunks along a dimension, joined again; None if it gives None.

        With `out`, each result is written to its rows of that record as it comes.
        """
        dim = self._dim(dim)
        if out is not None and out._batch[dim : dim + 1] != self._batch[dim : dim + 1]:
            raise mismatch(f"`out` with {self._batch[dim]} rows along {dim}", describe(out))
        found = self._map_chunks(fn, dim, num_workers, options)
        if out is not None:
            for result, rows in zip(found, self._spans(dim, num_workers, options), strict=True):
                if result is not None:
                    out[(*[slice(None)] * dim, rows)] = result
            return out
        if not (results := [result for result in found if result is not None]):
            return None
        return (stack if options.get("chunksize") == 0 else cat)(results, dim)

    def map_iter(
        self,
        fn: Callable[[Any], Any],
        dim: int = 0,
        num_workers: int | None = None,
        *,
        shuffle: bool = False,
        **options: Unpack[Workers],
    ) -> Iterator[Any]:
        """Like `map`, giving each result as it comes. `shuffle` makes chunks of random rows."""
        dim, record = self._dim(dim), self
        if shuffle:
            order = torch.randperm(
                self._batch[dim], generator=options.get("generator"), device="cpu"
            )
            record = self._take_along(order, dim)
        return record._map_chunks(fn, dim, num_workers, options)

    def _spans(self, dim: int, count: int | None, options: Workers) -> list[int | slice]:
        """The index of each chunk along a dimension."""
        size, chunks, rows = options.get("chunksize"), options.get("num_chunks"), self._batch[dim]
        if size is not None and chunks is not None:
            raise ValueError("give chunksize or num_chunks, not both")
        if size == 0:
            return list(range(rows))
        size = size or -(-rows // (chunks or _count(count) or 1)) or 1
        return [slice(at, at + size) for at in range(0, rows or 1, size)]

    def _map_chunks(self, fn: Any, dim: int, count: int | None, options: Workers) -> Iterator[Any]:
        for name in options.keys() - Workers.__annotations__.keys():
            raise TypeError(f"there is no keyword {name!r}")
        record: Any = self
        parts = [record[(*[slice(None)] * dim, rows)] for rows in self._spans(dim, count, options)]
        with _pool(_count(count), options) as pool:
            results = map(fn, parts) if pool is None else pool.imap(_run, _tasks(fn, parts))
            if options.get("pbar"):
                from tqdm import tqdm

                results = iter(tqdm(results, total=len(parts)))
            yield from results


def _count(workers: int | None) -> int:
    return os.cpu_count() or 1 if workers is None else workers


def _tasks(fn: Any, parts: Any) -> Iterator[bytes]:
    """A pool waits for ever if a worker cannot unpickle its task, so `_run` does that itself."""
    return (bytes(ForkingPickler.dumps((fn, part, _copied(part)))) for part in parts)


def _copied(part: Any) -> list[bool]:
    """For each tensor, whether a worker gets a copy of it."""
    return [
        t.is_cpu and t.layout is torch.strided and not is_shared_storage(t.untyped_storage())
        for t in part._tensors()
    ]


def _run(task: bytes) -> Any:
    try:
        fn, part, copied = ForkingPickler.loads(task)
    except (AttributeError, ImportError) as error:
        raise RuntimeError(
            f"a worker cannot import the function or the record's class ({error}). "
            "Define them in a module, or pass num_workers=0"
        ) from None
    copies = list(itertools.compress(part._tensors(), copied))
    before = list(map(version_of, copies))
    result = fn(part)
    if result is None and list(map(version_of, copies)) != before:
        raise RuntimeError(
            "the function wrote in place to a worker's copy of its chunk, and returned nothing. "
            "Return the chunk, or call share_memory_() or memmap_() first"
        )
    return result


def _pool(count: int, options: Workers) -> Any:
    if options.get("pool") is not None or count == 0:
        return contextlib.nullcontext(options.get("pool"))
    context = torch.multiprocessing.get_context(options.get("mp_start_method"))
    seed = context.Value(
        "q", int(torch.randint(2**62, (), generator=options.get("generator"), device="cpu"))
    )
    arguments = (seed, options.get("worker_threads", 1))
    return context.Pool(count, _start_worker, arguments, options.get("max_tasks_per_child"))


def _start_worker(seed: Any, threads: int) -> None:
    with seed.get_lock():
        seed.value += 1
        torch.manual_seed(seed.value)
        np.random.seed(seed.value % 2**32)
    torch.set_num_threads(threads)
