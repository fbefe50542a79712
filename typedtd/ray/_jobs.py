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
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray import cloudpickle

from .._base.folders import working_in
from .._base.imports import module_name
from .._io.parts import Job, Runner
from ._instance import local_instance
from ._parcels import Parcel

_AHEAD = 2
"""How many jobs are begun for each CPU. Their results wait for their turn."""


@contextlib.contextmanager
def runner(cls: type) -> Iterator[Runner]:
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
        yield _run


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


def _run(jobs: Iterable[Job]) -> Generator[Any]:
    waiting, folder = iter(jobs), Path.cwd()
    begun: collections.deque[Any] = collections.deque()
    try:
        while True:
            room = _AHEAD * max(1, int(ray.cluster_resources().get("CPU", 0))) - len(begun)
            for job in itertools.islice(waiting, max(room, 0)):
                begun.append(_work.remote(Parcel(job), folder))
            if not begun:
                return
            for reference in begun[0]:
                if isinstance(result := cloudpickle.loads(ray.get(reference)), _Failure):
                    vars(result.error)["_places"] = result.places
                    raise result.error
                yield result
            begun.popleft()
    finally:
        if begun and ray.is_initialized():
            for task in begun:
                ray.cancel(task)
            ray.wait([task.completed() for task in begun], num_returns=len(begun))


@ray.remote(num_returns="streaming")
def _work(parcel: Parcel[Job], folder: Path) -> Iterator[bytes]:
    """Paths are as the user typed them, since reports repeat them."""
    with working_in(folder) if folder.is_dir() else contextlib.nullcontext():
        try:
            yield from map(cloudpickle.dumps, parcel.open()())
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            yield cloudpickle.dumps(_Failure(error, [(f.filename, f.lineno) for f in frames]))
