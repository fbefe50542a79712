"""Running the parts of a command as Ray's tasks."""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import os
import site
import sys
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray import cloudpickle

from .._base.folders import working_in
from .._base.imports import module_name
from .._io.parts import Job
from ._instance import local_instance
from ._parcels import Classes, Parcel

_AHEAD = 2
"""How many jobs are begun for each CPU. Their results wait for their turn."""
_FILES_AT_ONCE = 32


@contextlib.contextmanager
def runner(cls: type) -> Iterator[Tasks]:
    """On the cluster that `RAY_ADDRESS` names, or else on this machine. Workers get the class."""
    with contextlib.ExitStack() as stack:
        quiet: Any = {"logging_level": logging.ERROR, "log_to_driver": False}
        if not ray.is_initialized() and os.environ.get("RAY_ADDRESS", "local") in ("local", ""):
            stack.enter_context(local_instance(**quiet))
        elif not ray.is_initialized():
            stack.enter_context(ray.init(**quiet))
        for module in _modules_beside(cls):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield stack.enter_context(contextlib.closing(Tasks()))


def _modules_beside(cls: type) -> list[Any]:
    """Those of a class's project, unless that is installed. A worker could not import them."""
    home = _folder_of(sys.modules.get(cls.__module__))
    if home is None or str(home) in (*site.getsitepackages(), site.getusersitepackages()):
        return []
    return [
        module
        for name, module in list(sys.modules.items())
        if _folder_of(module) == home and getattr(module, "__name__", None) == name
    ]


def _folder_of(module: Any) -> Path | None:
    """The one that a user's Python module was imported from."""
    names = getattr(module, "__dict__", {})
    file, package = str(names.get("__file__")), str(names.get("__name__")).partition(".")[0]
    return module_name(Path(file))[0] if file.endswith(".py") and package != "typedtd" else None


class _Failure(NamedTuple):
    """What a job raised. A pickle of it alone would not say where."""

    error: Exception
    places: list[tuple[str, int | None]]


class Tasks:
    """A `Runner`, which several files can use at once."""

    def __init__(self) -> None:
        self._threads, self._is_closed = ThreadPoolExecutor(_FILES_AT_ONCE), False

    def __call__(self, jobs: Sequence[Job]) -> Generator[Any]:
        """What the jobs yield, in their order."""
        if self._is_closed:
            raise CancelledError
        with contextlib.closing(_run(jobs)) as results:
            for result in results:
                yield result
                if self._is_closed:
                    raise CancelledError

    def begin(self, work: Callable[[], Any]) -> Callable[[], Any]:
        """Begin one file's work in a thread. The function that it gives waits for the result."""
        return partial(_result, self._threads.submit(work))

    def close(self) -> None:
        """End the threads. One that outlived the instance would have Ray start another."""
        self._is_closed = True
        self._threads.shutdown(cancel_futures=True)


def _result(future: Future[Any]) -> Any:
    """An error is reported with its last place outside typedtd, which must not be the pool."""
    if (error := future.exception()) is not None:
        raise error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
    return future.result()


def _run(jobs: Sequence[Job]) -> Generator[Any]:
    waiting, classes, folder = iter(jobs), Classes(jobs[:1]), Path.cwd()
    begun: collections.deque[Any] = collections.deque()
    try:
        while True:
            room = _AHEAD * max(1, int(ray.cluster_resources().get("CPU", 0))) - len(begun)
            for job in itertools.islice(waiting, max(room, 0)):
                begun.append(_work.remote(Parcel(job, classes), folder))
            if not begun:
                return
            for reference in begun[0]:
                if isinstance(result := classes.loads(ray.get(reference)), _Failure):
                    vars(result.error)["_places"] = result.places
                    raise result.error
                yield result
            begun.popleft()
    finally:
        if begun and ray.is_initialized():
            for task in begun:
                ray.cancel(task)
            ray.wait([task.completed() for task in begun], num_returns=len(begun))


@ray.remote(num_returns="streaming")  # type: ignore[untyped-decorator]
def _work(parcel: Parcel[Job], folder: Path) -> Iterator[bytes]:
    """Paths are as the user typed them, since reports repeat them."""
    with working_in(folder) if folder.is_dir() else contextlib.nullcontext():
        try:
            for result in parcel.open()():
                yield parcel.classes.dumps(result)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            yield parcel.classes.dumps(_Failure(error, [(f.filename, f.lineno) for f in frames]))
