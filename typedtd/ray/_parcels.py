"""Sending what may hold credentials to workers, and to nowhere else."""

from __future__ import annotations

import io
from typing import Any, Generic, TypeVar

import ray
from ray import cloudpickle

from .._io.remote.access import Access

_T = TypeVar("_T")


class Parcel(Generic[_T]):
    """Its contents are in Ray's object store, so a plan, a log or a pickle has only their id."""

    def __init__(self, contents: _T) -> None:
        file = io.BytesIO()
        _Revealing(file).dump(contents)
        self._reference = ray.put(file.getvalue())

    def open(self) -> _T:
        """The contents, in any process of the cluster."""
        return cloudpickle.loads(ray.get(self._reference))  # type: ignore[no-any-return]


class _Revealing(cloudpickle.CloudPickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Access):
            return Access, (obj.links, obj.options)
        return super().reducer_override(obj)
